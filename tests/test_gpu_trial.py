"""`make gpu-trial` at toy size. Its parts judge themselves: the memory plan to within 10%, too."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import REPOSITORY


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_part_runs_without_a_gpu_and_one_that_fails_stops_no_other(tmp_path):
    command = [sys.executable, REPOSITORY / "benchmarks/gpu_trial.py", "--out", tmp_path / "file"]
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTEST_ADDOPTS": "--no-such-flag"}

    ended = subprocess.run(command, env=env, capture_output=True, text=True)

    parts = json.loads((tmp_path / "file").read_text())["parts"]
    failed = parts.pop("tests")
    assert (ended.returncode, failed["status"]) == (1, "failed")
    assert "--no-such-flag" in failed["output"]
    assert {part["status"] for part in parts.values()} == {"passed"}, ended.stdout
    rows = {name: len(part["rows"]) for name, part in parts.items()}
    assert rows == {"guard": 4, "kernels": 9, "memory": 12, "pretraining": 3, "finetuning": 3}
