"""Two nodes on loopback."""

import json
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.launch.running import (
    FAST,
    SHAPES,
    cause_of,
    is_gone,
    line_of,
    needs_recorder,
    pid_in,
    run,
    script,
    seen,
    started,
    verdict_of,
    wait_for,
)
from tests.support import read_report, trainwright
from trainwright.launch.children import free_port


@pytest.fixture
def two_nodes(tmp_path):
    port = free_port()
    with ExitStack() as stack:

        def start(*arguments, run_dirs=("run", "run"), elastic=False, env=None):
            def flags(node):
                if not elastic:
                    return ["--nnodes", "2", "--node-rank", node, "--master-port", port]
                return [
                    *("--nnodes", "2:3", "--rdzv-backend", "c10d", "--local-addr", "127.0.0.1"),
                    *("--rdzv-endpoint", f"127.0.0.1:{port}", "--rdzv-conf", "last_call_timeout=1"),
                ]

            def node(n):
                place = {"run_dir": run_dirs[n], "name": f"node{n}", "env": env}
                return stack.enter_context(started(tmp_path, *flags(n), *arguments, **place))

            return [node(0), node(1)]

        yield start


def test_both_nodes_name_a_culprit_that_dies_after_its_victim(tmp_path, two_nodes):
    assert [node.wait() for node in two_nodes(SHAPES, "dies_last")] == [1, 1]
    assert verdict_of(tmp_path) == ("user-exception", [1])
    assert cause_of(tmp_path)["hosts"]
    assert line_of(SHAPES, 'KeyError("labels")') in seen(cause_of(tmp_path))
    assert "rank 1: KeyError" in (tmp_path / "node0").read_text()
    explained = json.loads(trainwright("explain", "--json", tmp_path / "run").stdout)
    assert explained["findings"][0] == cause_of(tmp_path)


def test_two_nodes_recover_from_a_crash_and_from_a_hang_and_tell_each_once(tmp_path, two_nodes):
    body = """
        import torch.distributed as dist
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        dist.init_process_group("gloo")
        dist.barrier()
        if (attempt, RANK) == (0, 3):
            raise KeyError("once")
        if (attempt, RANK) == (1, 2):
            time.sleep(1000)
        if attempt == 0:  # As on NCCL, where no rank notices that a peer has gone.
            time.sleep(1000)
        dist.barrier()
        """
    flags = ["--nproc-per-node", 2, "--max-restarts", 2, "--stall-kill", 20]
    nodes = two_nodes(*flags, "--on-event", "cat >> heard", script(tmp_path, body))
    assert [node.wait() for node in nodes] == [0, 0], (tmp_path / "node0").read_text()
    report = read_report(tmp_path / "run")
    restarts = [f for f in report["findings"] if "restarted" in "".join(f["notes"])]
    blamed = [(finding["cause"], finding["ranks"]) for finding in restarts]
    assert blamed == [("user-exception", [3]), ("rank-stalled", [2])]
    assert report["job"]["attempts"] == 3
    heard = [json.loads(line)["event"] for line in (tmp_path / "heard").read_text().splitlines()]
    assert heard == ["start", "restart", "restart", "finish"]


def test_the_first_node_outlasts_the_others(tmp_path, two_nodes):
    body = "ready(); after('ready0'), after('ready1'); time.sleep(2); RANK and after('go')"
    first, second = two_nodes(script(tmp_path, body))
    worker = pid_in(tmp_path / "ready0")
    wait_for(lambda: is_gone(worker))
    with pytest.raises(subprocess.TimeoutExpired):
        first.wait(2)
    (tmp_path / "go").touch()
    assert (first.wait(), second.wait()) == (0, 0)


SAVING_NODE = """
import sys
from pathlib import Path
from trainwright.launch import run_job
from trainwright.launch.job import Job, Layout, Supervision

layout = Layout(1, 2, int(sys.argv[1]), 2, int(sys.argv[1]))
job = Job(command=(sys.executable, "job.py"), layout=layout)
limits = Supervision(run_dir=Path("run"), grace=3, saved_so_far=lambda: Path("save").stat().st_size)
sys.exit(run_job(job, limits).exit_status)
"""


@pytest.mark.slow
def test_a_save_outlasts_the_grace_on_a_node_that_was_not_told_to_stop(tmp_path):
    body = """
        signal.signal(signal.SIGTERM, lambda *_: ready(f"told{RANK}"))
        with open("save", "ab", 0) as save:
            ready()
            while not Path("told0").exists() or time.time() < os.path.getmtime("told0") + 6:
                save.write(b"x"), time.sleep(0.05)
        ready(f"saved{RANK}")
    """
    script(tmp_path, body)
    nodes = [subprocess.Popen([sys.executable, "-c", SAVING_NODE, n], cwd=tmp_path) for n in "01"]
    pid_in(tmp_path / "ready0"), pid_in(tmp_path / "ready1")
    nodes[1].terminate()
    assert [node.wait() for node in nodes] == [128 + signal.SIGTERM] * 2
    assert (tmp_path / "saved0").exists()


def test_separate_run_directories_say_how_to_merge_and_merge(tmp_path, two_nodes):
    for node in two_nodes(SHAPES, "exception", run_dirs=("a", "b")):
        node.wait()
    victim = cause_of(tmp_path, "a")
    assert (victim["confidence"], victim["ranks"]) == ("possible", [])
    assert victim["fixes"][0]["command"].startswith("trainwright explain")
    merged = json.loads(trainwright("explain", "--json", "a", "b", cwd=tmp_path).stdout)
    assert (merged["findings"][0]["cause"], merged["findings"][0]["ranks"]) == (
        "user-exception",
        [1],
    )


def test_the_cause_on_a_node_that_never_started_outlasts_its_waiting_peer(tmp_path):
    flags = ["--nnodes", "2", "--master-port", free_port(), "--stall-warn", "1", "--node-rank"]
    job = script(tmp_path, "ready()\nwhile not Path('go').exists(): pass\ntime.sleep(600)")
    with started(tmp_path, *flags, "0", job, env=FAST) as first:
        pid_in(tmp_path / "ready0")
        (tmp_path / "unusable").write_text("#!/absent")
        (tmp_path / "unusable").chmod(0o755)
        assert run(tmp_path, *flags, "1", "--no-python", "./unusable").returncode == 1
        refusal = cause_of(tmp_path)
        (tmp_path / "go").touch()
        wait_for(lambda: "[rank-stalled]" in (tmp_path / "console").read_text())
        first.terminate()
        assert first.wait() == 143
    assert cause_of(tmp_path) == refusal


def test_a_node_that_goes_silent_is_lost(tmp_path, two_nodes):
    first, second = two_nodes("--stall-warn", "2", SHAPES, "slow_save", env=FAST)
    wait_for(lambda: "waiting in barrier" in (tmp_path / "node1").read_text())
    first.kill()
    assert second.wait() == 1
    assert verdict_of(tmp_path) == ("node-lost", [0])
    assert "--exclude=" in cause_of(tmp_path)["fixes"][-1]["command"]


@needs_recorder
def test_a_deadlock_across_the_nodes_of_an_elastic_job(tmp_path, two_nodes):
    assert [node.wait() for node in two_nodes(SHAPES, "mismatch", elastic=True)] == [124, 124]
    assert verdict_of(tmp_path) == ("collective-mismatch", [0, 1])


def test_slurm_tasks_of_one_node_tell_of_a_failure_once(tmp_path):
    job = script(
        tmp_path, "ready()\nafter(f'go{RANK}')\nassert RANK == 1, 'bad shard'\nafter('never')"
    )
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", **FAST}

    def task(number):
        env = step | dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), str(number))
        flags = ["--master-port", port, "--on-failure", f"touch hook{number}"]
        return started(tmp_path, *flags, job, name=f"task{number}", env=env)

    port = free_port()
    with task(0) as first, task(1) as second:
        pid_in(tmp_path / "ready0"), pid_in(tmp_path / "ready1")
        second.send_signal(signal.SIGSTOP)  # So that the first task is the first to report.
        (tmp_path / "go0").touch()
        assert first.wait() == 1
        second.send_signal(signal.SIGCONT)
        assert second.wait() == 1
    assert verdict_of(tmp_path) == ("user-exception", [0])
    assert "error[user-exception]" in (tmp_path / "task0").read_text()
    assert "note[user-exception]: as another task" in (tmp_path / "task1").read_text()
    assert [path.name for path in tmp_path.glob("hook*")] == ["hook0"]
