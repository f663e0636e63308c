"""Real ranks, whose all_reduce is broken on purpose."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import assert_clear_error, trainwright
from trainwright.launch.children import free_port
from trainwright.launch.job import Layout
from trainwright.probe.trial import TrialRunner

SABOTAGE = """
import gc, os, signal, threading, time
gc.disable()  # It would take a quarter of torch's import.
if "RANK" in os.environ:
    import torch.distributed as dist
    def all_reduce(tensor, real=dist.all_reduce, rank=int(os.environ["RANK"]), **options):
        {before}
        real(tensor, **options)
        {after}
    dist.all_reduce = all_reduce
"""


def sabotaged(folder, before="", after=""):
    (folder / "sitecustomize.py").write_text(SABOTAGE.format(before=before, after=after))
    return {"PYTHONPATH": str(folder), "TMPDIR": str(folder), "CUDA_VISIBLE_DEVICES": ""}


def probe(*flags, env):
    result = trainwright("check", "--probe", "--json", *flags, env=env)
    return result.returncode, json.loads(result.stdout)


def probe_on_nodes(count, *flags, env):
    shared = [
        "-n",
        1,
        "--nnodes",
        count,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        free_port(),
    ]
    with ThreadPoolExecutor(count) as nodes:
        return list(
            nodes.map(lambda n: probe(*shared, *flags, "--node-rank", n, env=env), range(count))
        )


def test_a_hang_is_bisected_to_the_least_restrictive_setting(tmp_path):
    cured = 'os.getenv("NCCL_P2P_LEVEL") == "NVL" or os.getenv("NCCL_P2P_DISABLE")'
    env = sabotaged(tmp_path, before=f"if not ({cured}): threading.Event().wait()")
    status, report = probe("-n", 1, "--probe-timeout", 4, env=env)
    finding = report["findings"][0]
    assert (status, finding["cause"]) == (1, "p2p-broken")
    assert finding["summary"] == "the ranks hung in all_reduce, and pass with NCCL_P2P_LEVEL=NVL"
    assert finding["fixes"][0]["command"] == "export NCCL_P2P_LEVEL=NVL"
    assert "ACS" in finding["fixes"][1]["text"] and "host memory" in finding["notes"][0]
    assert report["probe"]["passed"]


@pytest.mark.slow
def test_nodes_keep_in_step_when_one_of_them_crashes(tmp_path):
    crash = 'if rank and not os.getenv("NCCL_IB_DISABLE"): os.kill(os.getpid(), signal.SIGKILL)'
    for status, report in probe_on_nodes(2, "--probe-timeout", 8, env=sabotaged(tmp_path, crash)):
        assert (status, report["findings"][0]["cause"]) == (1, "infiniband-error")
        assert report["probe"]["settings"] == {"NCCL_IB_DISABLE": "1"}


def test_every_node_names_the_slow_one(tmp_path):
    env = sabotaged(tmp_path, before="if rank == 1: time.sleep(0.5)")
    for status, report in probe_on_nodes(3, "--probe-timeout", 60, env=env):
        assert (status, report["probe"]["passed"]) == (0, True)
        assert report["probe"]["bus_bytes_per_second"] > 0
        assert report["probe"]["slowest_node"].startswith("node 1 ")
        assert any(f["summary"].startswith("node 1 ") for f in report["findings"])


def test_one_wrong_value_fails_a_trial(tmp_path):
    layout = Layout.single_node(2)
    runner = TrialRunner(
        layout=layout, python=sys.executable, backend="gloo", stage_seconds=8, folder=tmp_path
    )
    trial = runner.run(0, sabotaged(tmp_path, after="tensor[5] += rank"))
    assert trial.outcome == "failed in all_reduce"
    assert "1 of 65536 values arrived wrong" in trial.errors[1].error


def test_without_torch_it_says_what_to_install(tmp_path):
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    python.chmod(0o755)
    result = trainwright("check", "--probe", "--python", python)
    assert_clear_error(result, "the probe needs torch", "pip install")


@pytest.mark.gpu
def test_nccl_passes_on_this_machines_gpus():
    _, report = probe(env={})
    assert (report["probe"]["backend"], report["probe"]["passed"]) == ("nccl", True)
    assert report["probe"]["ranks"] == 1 or report["probe"]["transports"]
