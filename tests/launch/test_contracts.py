"""A command gives the ranks that its own launcher gives, or is refused where that refuses it."""

import json
import re
import shlex
import subprocess
import sys

import pytest

from tests.launch.running import run, script
from trainwright.cli.main import parse
from trainwright.findings import TrainwrightError
from trainwright.launch.arguments import job_to_run

MEETING = "MASTER_ADDR=127.0.0.1 MASTER_PORT=29511"
# Variables, flags, and what composer 0.32 makes of them: (world size, first rank, ranks here).
COMPOSER = [
    ("", "-n 2", (2, 0, 2)),
    ("WORLD_SIZE=4", "-n 2 --node_rank 0", (4, 0, 2)),
    ("WORLD_SIZE=4", "-n 2 --node_rank 1", (4, 2, 2)),
    ("WORLD_SIZE=4 NODE_RANK=1", "--nproc 2", (4, 2, 2)),
    ("WORLD_SIZE=4 BASE_RANK=2 LOCAL_WORLD_SIZE=2", "", (4, 2, 2)),
    ("LOCAL_WORLD_SIZE=2", "", (2, 0, 2)),
    ("WORLD_SIZE=8 LOCAL_WORLD_SIZE=8", "-n 2", (2, 0, 2)),
    ("WORLD_SIZE=8", "-n 2 --world_size 4 --node_rank 1", (4, 2, 2)),
    ("", "-n 2 --world_size 5 --base_rank 3 --node_rank 1", (5, 3, 2)),
    ("", "-n 2 --world_size 5 --node_rank 1", None),
    ("WORLD_SIZE=4", "-n 2", None),
    ("WORLD_SIZE=1", "-n 2", None),
    ("", "-n 2 --node_rank 1", None),
]
TORCHRUN = [
    ("WORLD_SIZE=4 NODE_RANK=1 LOCAL_WORLD_SIZE=3", "--nproc-per-node 2 job.py"),
    ("PET_NPROC_PER_NODE=2 PET_MODULE=1 PET_MAX_RESTARTS=3 PET_ROLE=trainer", "job"),
]


def variables(text):
    return dict(word.split("=") for word in text.split())


@pytest.mark.parametrize(("given", "flags", "place"), COMPOSER)
def test_as_composer(given, flags, place, monkeypatch):
    for name, value in variables(f"{given} {MEETING}").items():
        monkeypatch.setenv(name, value)
    args = parse("run", [*flags.split(), __file__])
    if place is None:
        with pytest.raises(TrainwrightError, match="wrong-usage"):
            job_to_run(args)
    else:
        layout = job_to_run(args).layout
        assert (layout.world_size, layout.base_rank, layout.nproc) == place


@pytest.mark.parametrize(("given", "words"), TORCHRUN)
def test_as_torchrun(given, words, tmp_path, monkeypatch):
    def environments():
        return [json.loads((tmp_path / f"env{rank}").read_text()) for rank in (0, 1)]

    script(tmp_path, "import json; Path(f'env{RANK}').write_text(json.dumps(dict(os.environ)))")
    for name, value in variables(given).items():
        monkeypatch.setenv(name, value)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, "--standalone", *shlex.split(words)], cwd=tmp_path, check=True)
    theirs = environments()
    result = run(tmp_path, *shlex.split(words))

    assert ("WORLD_SIZE=4 is ignored" in result.stderr) == ("WORLD_SIZE=4" in given)
    own_to_each = ("MASTER_", "_RUN_ID", "_ERROR_FILE", "_AGENT_STORE", "_SIGNALS_", "NODE_RANK")
    for ours, expected in zip(environments(), theirs, strict=True):
        contract = [name for name in expected if re.search("TORCHELASTIC|RANK|WORLD", name)]
        assert {*contract} - {*ours} <= {"TORCHELASTIC_SIGNALS_TO_HANDLE"}
        for name in contract:
            assert any(part in name for part in own_to_each) or ours[name] == expected[name], name
        assert len(ours["TORCHELASTIC_RUN_ID"]) > 8
