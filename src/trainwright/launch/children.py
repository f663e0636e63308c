"""The processes that the launcher starts, their variables, and the end of all that they start."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainwright import agent
from trainwright.findings.errors import from_os_error
from trainwright.launch import reaper
from trainwright.launch.job import Job, Layout, Supervision
from trainwright.launch.output import Log

_SET_CHILD_SUBREAPER = 36
# Where there is a shell, it does the reaper's waiting, and Python starts only if the launcher dies.
_WAITER = ("/bin/sh", "-c", 'last=; while read -r line; do last=$line; done; exec "$@" $last', "sh")
_BOOT = Path(agent.__file__).parent / "boot"


@dataclass
class Child:
    rank: int | None  # None for a command that starts the ranks itself.
    process: subprocess.Popen[bytes]
    log: Log
    exited_at: float | None = None

    def catches(self, number: int) -> bool:
        caught = reaper.read_proc(f"{self.process.pid}/status").partition(b"\nSigCgt:")[2].split()
        return bool(caught and int(caught[0], 16) >> (number - 1) & 1)


class Children:
    """Each child leads a session, so the terminal's signals reach the launcher alone."""

    def __init__(self, marker: str) -> None:
        self.all: list[Child] = []
        self._marker = marker.encode()
        self._sessions: set[int] = set()
        waiter = _WAITER if os.access(_WAITER[0], os.X_OK) else ()
        self._reaper = subprocess.Popen(
            [*waiter, sys.executable, "-I", "-S", reaper.__file__, marker],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self._not_the_jobs = reaper.children_of(os.getpid())
        _adopt_orphans(True)

    @property
    def running(self) -> list[Child]:
        return [child for child in self.all if child.exited_at is None]

    def start(
        self,
        rank: int | None,
        command: Sequence[str],
        env: Mapping[str, str],
        log: Log,
        outputs: tuple[int, int],
    ) -> None:
        try:
            process = subprocess.Popen(
                command,
                env=env,
                stdout=outputs[0],
                stderr=outputs[1],
                close_fds=False,  # Those that we inherited, as from `<(...)`; ours close on exec.
                start_new_session=True,
            )
        except OSError as error:
            raise from_os_error(error, "run") from error
        finally:
            for descriptor in set(outputs):
                os.close(descriptor)
        self.all.append(Child(rank, process, log))
        self._set_sessions(self._sessions | {process.pid})

    def poll(self, now: float, *, thorough: bool) -> None:
        """Note exits. After one, or if `thorough`, also find the job's sessions anew."""
        for child in self.running:
            if child.process.poll() is not None:
                child.exited_at, thorough = now, True
        if not thorough:
            return
        # The number of an empty session may go to a stranger.
        sessions = {pid for pid in self._sessions if _signal_group(pid, 0)}
        running = {child.process.pid for child in self.running}
        for orphan in reaper.children_of(os.getpid()) - self._not_the_jobs - running:
            with contextlib.suppress(OSError):
                if (session := os.getsid(orphan)) != os.getsid(0):
                    sessions |= set() if os.waitpid(orphan, os.WNOHANG)[0] else {session}
        if sessions != self._sessions:
            self._set_sessions(sessions)

    def signal_group(self, child: Child, number: int) -> None:
        if child.process.pid in self._sessions:
            _signal_group(child.process.pid, number)

    def signal_everything(self, number: int) -> None:
        reaper.signal_all(self._processes(), number)

    def close(self) -> None:
        """Leave no process behind, but give helpers a moment to flush and tidy up."""
        if self.running or not self._have_helpers_left():
            reaper.kill_all(self._marker, self._sessions)
        for child in self.running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(1)
        self.poll(time.time(), thorough=True)
        _adopt_orphans(False)
        self._reaper.kill()
        self._reaper.communicate()

    def _processes(self) -> set[int]:
        return reaper.find_processes(self._marker, self._sessions)

    def _have_helpers_left(self) -> bool:
        """Wait half a second for them, then ask them to go and wait two more."""
        for tenths in range(25):
            if not (pids := self._processes()):
                return True
            if tenths == 5:
                reaper.signal_all(pids, signal.SIGTERM)
            time.sleep(0.1)
        return False

    def _set_sessions(self, sessions: set[int]) -> None:
        self._sessions = sessions
        with contextlib.suppress(OSError):
            if self._reaper.stdin:
                self._reaper.stdin.write(" ".join(map(str, sessions)).encode() + b"\n")


def _adopt_orphans(adopt: bool) -> None:
    """A daemon with a clean environment and a dead parent can be found in no other way."""
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, int(adopt), 0, 0, 0)


def _signal_group(leader: int, number: int) -> bool:
    try:
        os.killpg(leader, number)
    except OSError:
        return False
    return True


def job_environment(job: Job, supervision: Supervision, address: str) -> dict[str, str]:
    env = {"PYTHONUNBUFFERED": "1", **os.environ, **job.env}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_BOOT), env.get("PYTHONPATH")]))
    env[agent.ADDRESS_VARIABLE] = address
    env[agent.PATIENCE_VARIABLE] = str(max(min(agent.PATIENCE, supervision.stall_warn - 1), 0.5))
    env.pop(agent.HEALTH_VARIABLE, None)
    return env | ({agent.HEALTH_VARIABLE: "1"} if supervision.health else {})


def environments(
    job: Job, shared: dict[str, str], restarts: int, errors: Path
) -> dict[int | None, dict[str, str]]:
    """By the rank of each child, which is None for a command that starts the ranks itself."""
    if job.layout is None:
        return {None: shared}
    layout = job.layout._replace(master_port=job.layout.master_port or free_port())
    return {
        rank: _for_rank(job, shared, layout, rank, restarts)
        | {"TORCHELASTIC_ERROR_FILE": str(errors / f"rank{rank}.{restarts}.json")}
        for rank in layout.ranks
    }


def _for_rank(
    job: Job, shared: dict[str, str], layout: Layout, rank: int, restarts: int
) -> dict[str, str]:
    local_world_size = layout.local_world_size or layout.nproc
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if local_world_size > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    variables = {
        "RANK": rank,
        "LOCAL_RANK": layout.first_local_rank + rank - layout.base_rank,
        "WORLD_SIZE": layout.world_size,
        "LOCAL_WORLD_SIZE": local_world_size,
        "NODE_RANK": layout.node_rank,
        "GROUP_RANK": layout.node_rank,
        "GROUP_WORLD_SIZE": layout.nnodes,
        "ROLE_NAME": layout.role,
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": layout.world_size,
        "MASTER_ADDR": layout.master_addr,
        "MASTER_PORT": layout.master_port,
        "TORCHELASTIC_RESTART_COUNT": restarts,
        "TORCHELASTIC_MAX_RESTARTS": job.max_restarts,
        "TORCHELASTIC_RUN_ID": job.id,  # Lightning and others take it for "already launched".
        "TORCHELASTIC_USE_AGENT_STORE": False,  # Rank 0 hosts the store.
    }
    return {**defaults, **shared, **{name: str(value) for name, value in variables.items()}}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        port: int = probe.getsockname()[1]
    return port
