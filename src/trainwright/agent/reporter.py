"""Tell the launcher, once a second and at the end, where this process is.

Both connections are opened at the start, so a full disk or a process out of files still reports.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import faulthandler
import json
import os
import select
import signal
import socket
import struct
import sys
import threading
import time
from typing import Any

from . import (
    CHILD_VARIABLE,
    CLOCK_SPEED,
    CONFIRMED_AFTER,
    MESSAGE_BYTES,
    PATIENCE_VARIABLE,
    collectives,
    frames,
)
from .taps import TAPS

_INTERVAL = 1
_GOLDEN = 0.618
_RECORDER_SHARE = 0.005  # Of the time, at most, for reading its entries before they are due.
_MEMBER = ("joined", "left")


class Reporter:
    def __init__(self, address: str, rank: int | None, within: int | None) -> None:
        self._rank = rank
        launched = os.environ.get("WORLD_SIZE", "")
        self._world_size = int(launched) if launched.isdecimal() and rank is not None else None
        self._thread = threading.main_thread().ident or 0  # Before gevent can replace it.
        self._phase = "starting"
        self._generation = 0  # Group names and numbers start again at each init_process_group.
        self._joined_ns = 0
        self._error: dict[str, Any] | None = None
        self._exit_error: dict[str, Any] | None = None
        self._in_flight: dict[str, Any] | None = None
        self._uncaught: BaseException | None = None
        self._exit_stack: list[tuple[str, int, str]] = []
        self._progress: object = None
        self._stack: object = None
        self._quiet = self._still = 0.0
        self._history: dict[str, Any] | None = None
        self._history_at = self._rested_at = 0.0
        self._work: object = None
        self._workless = 0.0
        self._patience = float(os.environ[PATIENCE_VARIABLE])
        self._beat_at = time.monotonic()
        self._lock = _thread.allocate_lock()
        self._finished = False
        self._given: object = None

        self._reports = _connect(
            address, {"child": int(os.environ[CHILD_VARIABLE]), "within": within}
        )
        self._requests = select.poll()
        self._requests.register(self._reports, select.POLLIN)
        self._inode = os.fstat(self._reports.fileno()).st_ino
        self._faults = _connect(address, {"faults": True})
        # With so small a buffer, a crashing process waits for the launcher to read its stack, and
        # the launcher measures /dev/shm while the process still holds its share.
        self._faults.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        self._handles_faults = not faulthandler.is_enabled()
        # One thread only: walking all of them crashes a job whose threads come and go.
        if self._handles_faults:
            faulthandler.enable(self._faults, all_threads=False)
        faulthandler.register(signal.SIGURG, self._faults, all_threads=False)

        self._report()
        atexit.register(self.finish)
        _thread.start_new_thread(self._beat, ())

    def joining(self, rank: int | None, world_size: int | None) -> None:
        self._rank = self._rank if rank is None else rank
        self._world_size = world_size
        self._phase, self._joined_ns = "joining", time.time_ns()
        self._generation += 1
        self._report()

    def joined(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size, self._phase = rank, world_size, "joined"
        self._report()

    def failing(self, error: BaseException) -> None:
        self._error = frames.describe(error)

    def exiting(self, status: object) -> None:
        """`sys.exit` or `os._exit` was called, perhaps by a handler that caught the real error.

        The job may yet catch the SystemExit, so that error counts only in the last report.
        """
        stack = frames.stack_of(sys._getframe())
        if self._exit_stack and stack and "/multiprocessing/" in stack[0][0]:
            return  # It has caught its child's SystemExit, and only passes the status on.
        self._exit_stack = stack
        handled = sys.exc_info()[1]
        is_failure = status and isinstance(handled, Exception)
        self._exit_error = frames.describe(handled) if handled and is_failure else None

    def finish(self) -> None:
        """Send the last report and stop: a thread inside torch would abort Python's shutdown."""
        self._error = self._error or self._exit_error
        self._report(thorough=True, final=True)

    def abandon(self) -> None:
        """In a forked child, let go of what belongs to the parent."""
        self._finished = True
        faulthandler.unregister(signal.SIGURG)
        if self._handles_faults:
            faulthandler.disable()
        self._faults.close()
        self._reports.close()

    def send(self, message: dict[str, Any]) -> None:
        """Never blocks: a launcher that does not read loses the message."""
        with contextlib.suppress(OSError):
            if self._is_connected():
                data = json.dumps(message).encode()
                if len(data) > MESSAGE_BYTES:
                    data = json.dumps({**message, "history": None}).encode()
                self._reports.send(data, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def _is_connected(self) -> bool:
        # A job may close every descriptor, and then open something else under our number.
        return os.fstat(self._reports.fileno()).st_ino == self._inode

    def _beat(self) -> None:
        with contextlib.suppress(Exception):
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            report_at, phase = time.monotonic() + _INTERVAL / CLOCK_SPEED, 0.0
            while not self._finished:
                seconds = report_at - time.monotonic()
                if is_sampling := self._is_sampling():
                    phase = (phase + _GOLDEN) % 1  # So that it keeps time with no step.
                    seconds = min(seconds, (0.5 + phase) * TAPS.vitals.sample_every)
                is_asked = self._requests.poll(max(seconds, 0) * 1000)
                if is_asked or time.monotonic() >= report_at:
                    if not self._is_connected() or (is_asked and not self._reports.recv(1)):
                        return
                    self._report(thorough=bool(is_asked))  # It asks when a rank has failed.
                    report_at = time.monotonic() + _INTERVAL / CLOCK_SPEED
                elif is_sampling:
                    with self._lock, contextlib.suppress(Exception):
                        if not self._finished:
                            TAPS.vitals.sample()

    def _is_sampling(self) -> bool:
        has_peers = self._phase == "joined" and self._world_size != 1
        return bool(has_peers and TAPS.vitals and TAPS.vitals.steps)

    def _report(self, thorough: bool = False, final: bool = False) -> None:
        if self._finished or not self._lock.acquire(timeout=2):
            return
        try:
            with contextlib.suppress(Exception):
                self._tell_what_to_mask()
            with contextlib.suppress(Exception):
                if TAPS.vitals and (vitals := TAPS.vitals.report()):
                    self.send({"vitals": {**vitals, "work": TAPS.work}})
            with contextlib.suppress(Exception):
                if not self._finished:
                    self.send({**self._observe(thorough), "final": final})
        finally:
            self._finished = self._finished or final
            self._lock.release()

    def _tell_what_to_mask(self) -> None:
        """A wrapper script or a `.env` file gives the job secrets that the launcher never had."""
        given = {"environment": dict(os.environ), "arguments": list(map(str, sys.argv))}
        if given != self._given:
            self._given = given
            self.send(given)

    def _observe(self, thorough: bool) -> dict[str, Any]:
        now = time.monotonic()
        # Capped, so that the time for which a scheduler suspended the job is not a stall.
        elapsed, self._beat_at = min((now - self._beat_at) * CLOCK_SPEED, 2 * _INTERVAL), now
        if (uncaught := frames.uncaught_exception()) is not None and uncaught is not self._uncaught:
            self._uncaught, self._error, thorough = uncaught, frames.describe(uncaught), True

        recorded, own = self._counters()
        progress, stack = (
            (self._phase, self._generation, recorded, own),
            frames.main_stack(self._thread),
        )
        self._quiet = self._quiet + elapsed if progress == self._progress else 0.0
        self._still = self._still + elapsed if self._quiet and stack == self._stack else 0.0
        self._progress, self._stack = progress, stack
        if not self._quiet:
            self._history = None
        work = TAPS.steps, TAPS.batches
        self._workless = self._workless + elapsed if self._quiet and work == self._work else 0.0
        self._work = work
        has_recorder = self._phase in _MEMBER and (bool(recorded) or collectives.has_recorder())
        has_recorder = has_recorder and not collectives.is_blocking()
        if has_recorder and (thorough or self._is_history_due(now)):
            self._history_at = self._quiet
            with contextlib.suppress(Exception):
                self._history = collectives.history(self._joined_ns, self._error is not None)
            self._rested_at = now + (time.monotonic() - now) / _RECORDER_SHARE
        if thorough or self._history or self._in_flight:
            handled = frames.exception_in_flight(self._thread)
            self._in_flight = None if handled is None else frames.describe(handled)
        return {
            "rank": self._rank,
            "world_size": self._world_size,
            "phase": self._phase,
            "generation": self._generation,
            "has_recorder": has_recorder,
            "quiet": self._quiet,
            "still": self._still,
            "stagnant": self._workless,
            "steps": TAPS.steps,
            "stage": TAPS.stage,
            "has_ended_loader": TAPS.has_ended_loader,
            "stack": stack or self._exit_stack,
            "exit_stack": self._exit_stack,
            "history": self._history,
            "error": self._error,
            "in_flight": self._in_flight,
        }

    def _is_history_due(self, now: float) -> bool:
        """Once when progress has stopped, and once more to confirm what is unfinished."""
        if self._history is None:
            return self._quiet >= self._patience or (self._quiet > 0 and now >= self._rested_at)
        is_waiting = any(group["pending"] for group in self._history["groups"].values())
        return is_waiting and self._history_at < CONFIRMED_AFTER <= self._quiet

    def _counters(self) -> tuple[list[Any], list[int]]:
        if self._phase in _MEMBER:
            with contextlib.suppress(Exception):
                self._phase = "joined" if collectives.is_initialized() else "left"
                return collectives.counters()
        return [], []


def tell_stack_on_request(address: str, rank_pid: int) -> socket.socket:
    """For a DataLoader's worker, which otherwise reports nothing."""
    connection = _connect(address, {"worker_of": rank_pid})
    faulthandler.register(signal.SIGURG, connection, all_threads=False)
    return connection


def _connect(address: str, greeting: dict[str, Any]) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        connection.settimeout(None)
        connection.connect("\0" + address)
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", credentials)[1] != os.geteuid():
            raise PermissionError("another user listens at the launcher's address")
        connection.send(json.dumps(greeting).encode())
    except OSError:
        connection.close()
        raise
    return connection
