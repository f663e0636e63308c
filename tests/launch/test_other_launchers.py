"""`run -- COMMAND` gives the same verdicts as `run SCRIPT`."""

import sys

import pytest

from tests.launch.running import (
    JOBS,
    SHAPES,
    cause_of,
    needs_package,
    run,
    script,
    seen,
    verdict_of,
)
from trainwright.launch.children import free_port

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]


def test_torchrun_with_a_rank_that_is_killed(tmp_path):
    result = run(tmp_path, "--", *TORCHRUN, "--master-port", free_port(), SHAPES, "killed")
    assert (result.returncode, cause_of(tmp_path)["ranks"]) == (137, [1])


def test_mp_spawn(tmp_path):
    run(tmp_path, SHAPES, "--spawn", "exception", tmp_path / "store")
    assert verdict_of(tmp_path) == ("user-exception", [1])


@needs_package("lightning")
@pytest.mark.slow
def test_lightnings_own_spawning(tmp_path):
    run(tmp_path, "--", sys.executable, JOBS / "lightning_job.py")
    assert verdict_of(tmp_path) == ("user-exception", [1])


@needs_package("accelerate")
def test_accelerate_launching_a_stock_trainer(tmp_path):
    accelerate = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu"]
    flags = ["--num_processes", "2", "--main_process_port", free_port()]
    run(tmp_path, "--", *accelerate, *flags, JOBS / "trainer_job.py", "fail")
    assert verdict_of(tmp_path) == ("user-exception", [1])
    assert "in collate" in seen(cause_of(tmp_path))


@pytest.mark.parametrize(
    ("failure", "status", "starts"), [("raise OSError('blip')", 0, 2), ("import nowhere", 1, 1)]
)
def test_an_elastic_job_restarts_only_where_that_can_help(tmp_path, failure, status, starts):
    job = script(
        tmp_path,
        f"""
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            print("first start")
            {failure}
        time.sleep(3)
        print("later start")
        """,
    )
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
    result = run(tmp_path, *rendezvous, "--local-addr", "127.0.0.1", "--max-restarts", "3", job)
    assert (result.returncode, result.stdout.count("start")) == (status, starts)


def test_a_command_that_is_no_launcher_and_no_python(tmp_path):
    result = run(tmp_path, "--", "sh", "-c", "echo 'cannot go on' >&2; exit 7")
    assert (result.returncode, cause_of(tmp_path)["ranks"]) == (7, [])
    assert "cannot go on" in seen(cause_of(tmp_path))
