"""Real jobs, on a fast clock and with several faults each. test_grid.py takes them one by one."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.health.watching import JOBS, LOOP, events_of, small_disk, warnings_of
from tests.launch.running import FAST, cause_of, line_of, run, script, seen, started, wait_for
from tests.support import assert_clear_error, read_report, trainwright
from trainwright.launch.children import free_port


def status_of(folder):
    return json.loads(trainwright("status", "run", "--json", cwd=folder).stdout)


def test_each_fault_is_named_with_its_rank_and_line_and_the_job_still_succeeds(tmp_path):
    habits = "slow leaking opening filling same-data"
    finished = run(tmp_path, "-n", 2, LOOP, 36, *habits.split(), **small_disk(**FAST))
    assert finished.returncode == 0, finished.stderr
    report = read_report(tmp_path / "run")
    found = {finding["cause"]: finding for finding in report["findings"]}
    found.pop("shm-exhausted")  # A note of the remedy for a small /dev/shm.
    assert {cause: finding["ranks"] for cause, finding in found.items()} == {
        **{cause: [1] for cause in ("slow-rank", "memory-leak", "open-files-limit", "disk-full")},
        "data-repeated": [0, 1],
    }
    assert report["status"] == "warning" and len(warnings_of(tmp_path)) == len(found)
    assert line_of(LOOP, "time.sleep") in seen(found["slow-rank"])
    assert line_of(LOOP, "# Saving.") in seen(found["disk-full"])
    assert line_of(LOOP, "# The loader.") in seen(found["data-repeated"])
    assert "of 2,000 allowed" in seen(found["open-files-limit"])
    assert "left at this rate" in found["memory-leak"]["summary"]

    waiting, slow = status_of(tmp_path)["ranks"]
    assert waiting["waiting_share"] > slow["waiting_share"] + 0.1
    assert slow["memory"] > waiting["memory"] + 2**26 and slow["open_files"] > 50
    assert slow["steps"] == waiting["steps"] > 50
    job = report["job"]
    assert sum(report["time"].values()) == pytest.approx(job["ended"] - job["started"], rel=0.2)
    assert "in all: start-up" in finished.stderr.splitlines()[-1]

    families = text_string_to_metric_families((tmp_path / "run/metrics.prom").read_text())
    samples = {family.name.removeprefix("trainwright_"): family.samples for family in families}
    assert {each.labels["cause"] for each in samples["warning"] if each.value} == {*found}
    assert [each.value for each in samples["steps"]] == [slow["steps"]] * 2
    assert samples["running"][0].value == 0


def test_look_alikes_get_no_warning_and_a_fault_that_passes_is_withdrawn(tmp_path):
    habits = "slow-at-first sawing rotating slicing scaler one-nan"
    finished = run(tmp_path, "-n", 2, LOOP, 54, *habits.split(), **small_disk(**FAST))
    assert warnings_of(tmp_path) == warnings_of(tmp_path, "resolved") == [("slow-rank", [1])]
    assert (finished.returncode, read_report(tmp_path / "run")["status"]) == (0, "ok")
    assert "no longer holds" in finished.stderr


def test_two_nodes_tell_once_show_it_live_and_stop_on_request(tmp_path):
    flags = ["--nnodes", 2, "--master-port", free_port(), "--stop-on", "disk-full,nan-loss"]
    flags += ["--no-check"]  # It would warn that other nodes cannot reach the loopback.
    job = [LOOP, 200, "outside", "no-epoch", "starved-one", "nan-on-request"]
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(
                started(tmp_path, *flags, "--node-rank", n, *job, name=f"node{n}", env=FAST)
            )
            for n in (0, 1)
        ]
        wait_for((tmp_path / "run/evidence/ranks-from-1.json").exists)
        command = [sys.executable, "-m", "trainwright", "status", "run", "--watch", "--json"]
        watch = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, stdout=-1))
        stack.callback(watch.kill)
        expected = {
            "replicas-diverged": [],
            "data-repeated": [0, 1],
            "data-starved": [1],
            "slow-rank": [1],
        }
        for status in map(json.loads, watch.stdout):
            found = {finding["cause"]: finding for finding in status["findings"]}
            if {cause: finding["ranks"] for cause, finding in found.items()} == expected:
                break
        assert status["running"] and status["ranks"][1]["loader_share"] > 0.3
        assert "temperature differs" in found["replicas-diverged"]["summary"]
        assert "waits for its loader" in seen(found["slow-rank"])
        wait_for(lambda: "warning[slow-rank]" in (tmp_path / "node1").read_text())
        (tmp_path / "nan").touch()
        assert [node.wait(120) for node in nodes] == [124, 124]
        assert not json.loads(watch.stdout.readlines()[-1])["running"] and watch.wait() == 0
    told = [cause for cause, _ in warnings_of(tmp_path)]
    assert told == sorted([*expected, "nan-loss"])
    cause = cause_of(tmp_path)
    assert (cause["cause"], cause["severity"], cause["ranks"]) == ("nan-loss", "error", [1])
    assert events_of(tmp_path)[-1]["event"] == "failure"


def test_a_watched_job_ends_bit_for_bit_as_an_unwatched_one_and_compiles_the_same(tmp_path):
    place = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    command = ["env", *(f"{k}={v}" for k, v in place.items()), f"MASTER_PORT={free_port()}"]
    with subprocess.Popen([*command, sys.executable, JOBS / "exact.py"], stdout=-1) as plain:
        watched = run(tmp_path, JOBS / "exact.py", env=FAST)
        assert watched.stdout == plain.communicate()[0].decode() != "", watched.stderr
    assert read_report(tmp_path / "run")["time"]["steps"] > 1  # They were seen all the while.


BUGS = """
    import torch
    vitals = sys.modules["_trainwright_agent.taps"].TAPS
    net = torch.nn.Linear(2, 1)
    for name in ("backward", "report", "registering"):
        setattr(vitals.vitals, name, lambda *_: 1 / 0)
    for _ in range(20):
        net(torch.ones(2)).sum().backward()
        time.sleep(0.03)
    print("done")
"""


def test_a_bug_in_the_agent_costs_only_evidence(tmp_path):
    finished = run(tmp_path, script(tmp_path, BUGS), env=FAST)
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, "done\n", "")


HARMLESS = """
    import gc, weakref, torch, torch.distributed as dist
    class Lazy(dict):
        def values(self): raise SystemExit("its items were computed")
        __getitem__ = items = values
    class Alarm(Exception): ...
    def ring(*_): raise Alarm
    def train():
        own = locals()
        net = torch.nn.Linear(2, 1)
        model = torch.nn.parallel.DistributedDataParallel(net, process_group=group())
        optimizer = torch.optim.SGD([*model.parameters(), torch.ones(1, requires_grad=True)], 0.1)
        for _ in torch.utils.data.DataLoader(range(8), shuffle=True, collate_fn=lambda _: Lazy()):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        assert own == {}
    dist.init_process_group("gloo")
    group = weakref.ref(dist.new_group())
    train()
    dist.destroy_process_group()
    gc.collect()
    assert group() is None
    signal.signal(signal.SIGUSR1, ring)
    vitals = sys.modules["_trainwright_agent.taps"].TAPS.vitals
    vitals.registering = lambda *_: signal.raise_signal(signal.SIGUSR1)
    try:
        torch.nn.Linear(1, 1)
    except Alarm:
        print("rang")
"""


def test_the_agent_keeps_nothing_computes_nothing_and_lets_a_signals_error_through(tmp_path):
    finished = run(tmp_path, script(tmp_path, HARMLESS))
    assert (finished.returncode, finished.stdout) == (0, "rang\n"), finished.stderr


PRINTING = """
    for step in range(60):
        is_bad = step == 3 or (step > 10 and sys.argv[1] == "lasting")
        print({"loss": float("nan") if is_bad else 2.5, "val_loss": float("nan"), "step": step})
        time.sleep(0.05)
"""


@pytest.mark.parametrize(
    ("how", "flags", "warned"),
    [("lasting", [], True), ("once", [], False), ("lasting", ["--no-health"], False)],
)
def test_a_printed_nan_counts_if_it_lasts(tmp_path, how, flags, warned):
    assert run(tmp_path, *flags, script(tmp_path, PRINTING), how, env=FAST).returncode == 0
    assert warnings_of(tmp_path) == [("nan-loss", [])] * warned
    assert not warned or "'step': 11" in seen(cause_of(tmp_path))
    assert [rank["rank"] for rank in status_of(tmp_path)["ranks"]] == [0]


def test_a_job_that_was_stopped_on_request_is_not_restarted(tmp_path):
    flags = ["--stop-on", "nan-loss", "--max-restarts", 2]
    job = script(tmp_path, PRINTING + "    time.sleep(100)")
    assert (
        run(tmp_path, *flags[:2], "--", sys.executable, job, "lasting", env=FAST).returncode == 124
    )
    assert run(tmp_path, *flags, job, "lasting", env=FAST).returncode == 124
    assert read_report(tmp_path / "run")["job"]["attempts"] == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--stop-on", "nan"], "nan-loss"), (["--stop-on", "nan-loss", "--no-health"], "turns off")],
)
def test_stop_on_is_refused_if_it_could_never_act(tmp_path, flags, words):
    assert_clear_error(run(tmp_path, *flags, script(tmp_path, "")), words)


ON_A_GPU = """
    import torch
    net = torch.nn.Linear(64, 64).cuda()
    optimizer, rows, kept = torch.optim.SGD(net.parameters(), 0.01), torch.ones(64).cuda(), []
    spoilt = rows * torch.nan
    torch.cuda.set_sync_debug_mode("error")
    for step in range(400):
        net(spoilt if step == 300 else rows).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        kept.append(torch.empty(1 << 20, device="cuda"))
        time.sleep(0.03)
"""


@pytest.mark.gpu
def test_a_gpu_is_read_without_waiting_for_it(tmp_path):
    assert run(tmp_path, script(tmp_path, ON_A_GPU), env=FAST).returncode == 0
    assert warnings_of(tmp_path) == [("memory-leak", [0]), ("nan-loss", [0])]
    assert status_of(tmp_path)["ranks"][0]["gpu_memory"] > 2**30
