"""The ranks of a job that was started without the guard, and their stacks, read by py-spy."""

from __future__ import annotations

import json
import os
import shutil
import socket
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from trainwright.findings import TrainwrightError
from trainwright.findings.errors import missing_extra
from trainwright.launch.evidence import Activity, Frame, Rank, Stack, Worker
from trainwright.launch.stacks import is_fetching, is_waiting_for_loader

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "LOCAL_RANK", "SLURM_PROCID")
_JOB_VARIABLES = ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")
_SECONDS = 20


def ranks_around(pid: int) -> list[Rank]:
    """`pid` is a launcher, a rank or a rank's worker. Only this node's ranks are found."""
    try:
        process = psutil.Process(pid)
        found = _by_environment(process) or _by_spawn(process) or {None: process}
    except psutil.NoSuchProcess:
        raise TrainwrightError(
            f"there is no process {pid} on this machine",
            cause="wrong-usage",
            fix="give the pid of the job's launcher or of a rank, from inside the job's container",
        ) from None
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(_read, found, found.values()))


def _environment(process: psutil.Process) -> dict[str, str]:
    with suppress(psutil.Error):
        return process.environ()
    return {}


def _is_python(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return "python" in os.path.basename(process.exe())
    return False


def _by_environment(process: psutil.Process) -> dict[int | None, psutil.Process]:
    """A rank is the outermost Python with its variables. Its workers inherit them."""
    family = [process, *process.children(recursive=True)]
    for variable in _RANK_VARIABLES:
        known = next((each for each in family if variable in _environment(each)), None)
        if known is None:
            continue
        job = [_environment(known).get(name) for name in _JOB_VARIABLES]
        launcher = next((p for p in known.parents() if variable not in _environment(p)), known)
        ranks: dict[int | None, psutil.Process] = {}
        for each in sorted(launcher.children(recursive=True), key=lambda p: len(p.parents())):
            env = _environment(each)
            is_ours = [env.get(name) for name in _JOB_VARIABLES] == job and _is_python(each)
            if is_ours and env.get(variable, "").isdecimal():
                ranks.setdefault(int(env[variable]), each)
        if variable == "LOCAL_RANK" and 0 not in ranks and _is_python(launcher):
            ranks[0] = launcher  # Lightning's first rank starts the others.
        if len(ranks) > 1 or variable == "RANK":
            return ranks
    return {}


def _by_spawn(process: psutil.Process) -> dict[int | None, psutil.Process]:
    """`mp.spawn` gives its ranks no variables, and starts them in order."""
    for launcher in filter(_is_python, [*reversed(process.parents()[:2]), process]):
        spawned = [p for p in launcher.children() if "spawn_main" in " ".join(p.cmdline())]
        is_around = launcher == process or any(p in spawned for p in [process, *process.parents()])
        if spawned and is_around:
            return dict(enumerate(sorted(spawned, key=lambda p: (p.create_time(), p.pid))))
    return {}


def _read(number: int | None, process: psutil.Process) -> Rank:
    stack, workers = _stack(process), []
    for child in process.children() if is_waiting_for_loader(stack) else ():
        with suppress(TrainwrightError, psutil.Error):
            workers.append(Worker(child.pid, _stack(child)))
    is_stopped = process.status() == psutil.STATUS_STOPPED
    return Rank(
        rank=number,
        host=socket.gethostname(),
        pid=process.pid,
        phase="joined",
        stack=stack,
        workers=tuple(worker for worker in workers if is_fetching(worker.stack)),
        activity=Activity(0, 0, is_stopped=True) if is_stopped else None,
    )


def _stack(process: psutil.Process) -> Stack:
    is_stopped = process.status() == psutil.STATUS_STOPPED
    # A stopped process cannot be paused, and needs no pause.
    command = [_py_spy(), "dump", "--json", "--full-filenames", "--pid", str(process.pid)]
    command += ["--nonblocking"] * is_stopped
    try:
        dumped = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS)
        threads = json.loads(dumped.stdout)
    except subprocess.TimeoutExpired:  # In uninterruptible I/O.
        threads = []
    except ValueError:
        raise _unreadable(process.pid, dumped.stderr + dumped.stdout) from None
    main = [thread for thread in threads if thread.get("os_thread_id") == process.pid]
    main = main or [thread for thread in threads if thread.get("thread_name") == "MainThread"]
    frames = (main or threads[-1:] or [{"frames": []}])[0]["frames"]
    return tuple(Frame(each["filename"], each["line"], each["name"]) for each in frames)


def _py_spy() -> str:
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if found := shutil.which("py-spy", path=path):
        return found
    raise missing_extra("stacks", "`stacks --pid`", "py-spy")


def _unreadable(pid: int, said: str) -> TrainwrightError:
    if "permission" in said.lower() or "not permitted" in said.lower():
        return TrainwrightError(
            f"this process may not read the stack of process {pid}, which takes ptrace",
            cause="permission-denied",
            fix="run this command as root. In Docker use `docker exec --privileged`, or create the "
            "container with --cap-add SYS_PTRACE; on Kubernetes add it to the capabilities. "
            "On a host, this allows it for all of a user's own processes:",
            command="sudo sysctl kernel.yama.ptrace_scope=0",
        )
    reason = next(iter(said.strip().splitlines()), "py-spy gave no reason")
    return TrainwrightError(
        f"cannot read the stack of process {pid}: {reason}",
        cause="wrong-usage",
        fix="give the pid of a Python job's launcher, or of one of its ranks",
    )
