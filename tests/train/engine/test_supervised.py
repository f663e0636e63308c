"""Under the real launcher, as the command and the demo start it."""

import fcntl
import os
import signal
import subprocess
import sys
import time

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import container, read_report
from tests.train.engine import tiny
from tests.train.engine.ranks import checkpoints, metrics
from trainwright.config import save
from trainwright.findings import TrainwrightError
from trainwright.launch.job import Job, Layout, Supervision
from trainwright.train.supervise import rank_arguments, train

SUPERVISOR = """
import sys
from pathlib import Path
from trainwright.launch.job import Job, Layout, Supervision
from trainwright.config import load
from trainwright.train.supervise import rank_arguments, train

config, out = map(Path, sys.argv[1:])
job = Job(command=(sys.executable, *rank_arguments(out)), layout=Layout.single_node(2))
sys.exit(train(load(config), out, job, Supervision()).exit_status)
"""


def refused(config, out):
    job = Job(command=(sys.executable, *rank_arguments(out)), layout=Layout())
    with pytest.raises(TrainwrightError) as caught:
        train(config, out, job, Supervision())
    return str(caught.value)


def test_fsdp_trains_saves_and_stops_on_sigterm_in_a_full_dev_shm(examples, tmp_path):
    sections = {
        "parallel": "fsdp",
        "checkpoints": {"every": 2},
        "log": {"trackers": {"tensorboard": {}}},
    }
    save(tiny.config(examples, duration=10**6, **sections), tmp_path / "config.json")
    out = tmp_path / "out"
    command = [sys.executable, "-c", SUPERVISOR, tmp_path / "config.json", out]
    with subprocess.Popen(
        [*container("--fill"), *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
    ) as launcher:
        while 5 not in metrics(out, "loss") and launcher.poll() is None:
            time.sleep(0.05)
        launcher.terminate()
        said = launcher.communicate()[0]

    assert launcher.returncode == 128 + signal.SIGTERM, said
    assert (
        "tokens/s  MFU" in said and "the same command goes on" in said and "Traceback" not in said
    )
    assert f"step-{max(metrics(out, 'loss'))}" in checkpoints(out)
    assert read_report(out)["findings"][0]["cause"] == "terminated-externally"
    tracked = EventAccumulator(str(out / "tensorboard")).Reload()
    assert all(event.value > 0 for event in tracked.Scalars("mfu"))


SLOW_SAVE = """
import os, signal, sys, time
from pathlib import Path

folder = Path(sys.argv[1], "checkpoints/.step-1.a/checkpoint")
folder.mkdir(parents=True)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
with open(folder / "__0_0.distcp", "wb", buffering=0) as file:
    file.write(b"x")
    os.kill(os.getppid(), signal.SIGTERM)
    for _ in range(100):
        file.write(b"x")
        time.sleep(0.05)
Path(sys.argv[1], "written").touch()
time.sleep(1000)
"""


def test_a_save_outlasts_the_grace_for_as_long_as_it_advances(tmp_path):
    save(tiny.config(), tmp_path / "config.json")
    supervisor = SUPERVISOR.replace("*rank_arguments(out)", f"'-c', {SLOW_SAVE!r}, str(out)")
    supervisor = supervisor.replace("node(2)", "node(1)").replace("ion())", "ion(grace=2))")

    ended = subprocess.run(
        [sys.executable, "-c", supervisor, tmp_path / "config.json", tmp_path], timeout=120
    )

    assert ended.returncode == 128 + signal.SIGTERM and (tmp_path / "written").exists()


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()

    assert f"cannot write to {tmp_path}/file/out" in refused(tiny.config(), tmp_path / "file/out")


def test_a_folder_that_a_run_is_using_is_refused(tmp_path):
    with open(tmp_path / ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)

        assert "another run is training" in refused(tiny.config(), tmp_path)
