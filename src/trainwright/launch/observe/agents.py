"""The launcher's end of the agents' connections: a Unix socket with no file and no port."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import selectors
import signal
import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from trainwright.agent import MESSAGE_BYTES
from trainwright.findings import Finding
from trainwright.findings.secrets import remember
from trainwright.launch.reaper import read_stat

_MOST_FAULT_BYTES = 16_000
_EXIT_CODE_FIELD = 49  # In read_stat's numbering.


@dataclass
class Agent:
    """One reporting process: a rank, or a launcher that the job runs."""

    pid: int
    child: int  # Index of the launcher's child that it is, or descends from.
    within: int | None  # The nearest ancestor that reports too.
    connection: socket.socket | None
    report: dict[str, Any] = field(default_factory=dict)
    reports: int = 0
    finding: Finding | None = None
    fault: str = ""
    failed_at: float | None = None
    exited_at: float | None = None
    status: int | None = None

    @property
    def rank(self) -> int | None:
        return self.report.get("rank")

    def ask_for_stack(self) -> None:
        """faulthandler writes the stack of the thread that is signalled, without the GIL."""
        with contextlib.suppress(AttributeError):  # Absent before glibc 2.30.
            ctypes.CDLL(None).tgkill(self.pid, self.pid, signal.SIGURG)


class Agents:
    def __init__(
        self,
        selector: selectors.BaseSelector,
        address: str,
        on_trouble: Callable[[], None],
        on_finding: Callable[[Finding], None],
    ) -> None:
        """`on_trouble` is called while a failing process still holds what it used."""
        self.all: dict[int, Agent] = {}
        self.now = 0.0  # Set by the loop, so that events of one round are simultaneous.
        self._selector = selector
        self._on_trouble = on_trouble
        self._on_finding = on_finding
        self._pids: dict[socket.socket, int] = {}
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind("\0" + address)
        self._listener.listen(1024)
        self._listener.setblocking(False)
        selector.register(self._listener, selectors.EVENT_READ, self._accept)

    def ask_all(self) -> None:
        """Have every agent report at once and in full, before someone kills its process."""
        for agent in self.all.values():
            if agent.connection:
                with contextlib.suppress(OSError):
                    agent.connection.send(b"?")

    def poll(self) -> None:
        """A closed connection is usually an exit, and a zombie still shows how it ended."""
        for agent in self.all.values():
            is_recent = agent.exited_at is None or self.now - agent.exited_at < 2
            if agent.connection is None and agent.status is None and is_recent:
                fields = read_stat(agent.pid)
                code = int(fields[_EXIT_CODE_FIELD]) if len(fields) > _EXIT_CODE_FIELD else 0
                if not fields:
                    self.ended(agent.pid, None)
                elif fields[0] == b"Z" or (code and fields[0] not in b"Tt"):
                    self.ended(agent.pid, os.waitstatus_to_exitcode(code))

    def ended(self, pid: int, status: int | None) -> None:
        if agent := self.all.get(pid):
            agent.status = agent.status if status is None else status
            agent.exited_at = agent.exited_at or self.now
            agent.failed_at = agent.failed_at or self.now

    def close(self) -> None:
        for connection in [self._listener, *self._pids]:
            self._selector.unregister(connection)
            connection.close()

    def _accept(self, listener: socket.socket) -> None:
        connection, _ = listener.accept()
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, user, _ = struct.unpack("iII", credentials)
        if user != os.geteuid():  # The abstract namespace has no permissions of its own.
            connection.close()
            return
        connection.setblocking(False)
        self._pids[connection] = pid
        self._selector.register(connection, selectors.EVENT_READ, self._greet)

    def _greet(self, connection: socket.socket) -> None:
        if data := self._receive(connection):
            greeting, pid = json.loads(data), self._pids[connection]
            if "faults" in greeting:
                self._selector.modify(connection, selectors.EVENT_READ, self._read_faults)
                return
            self.all.pop(pid, None)  # An exec keeps the pid.
            self.all[pid] = Agent(pid, greeting["child"], greeting["within"], connection)
            self._selector.modify(connection, selectors.EVENT_READ, self._read_reports)
            self._read_reports(connection)

    def _read_reports(self, connection: socket.socket) -> None:
        agent = self.all.get(self._pids[connection])
        while data := self._receive(connection):
            message = json.loads(data)
            if "ended" in message:
                if os.WIFEXITED(code := message["wait_status"]) or os.WIFSIGNALED(code):
                    self.ended(message["ended"], os.waitstatus_to_exitcode(code))
            elif "environment" in message:
                remember(message["environment"], message["arguments"])
            elif agent and "finding" in message:
                self._take_finding(agent, Finding.from_dict(message["finding"]))
            elif agent:
                self._take_report(agent, message)
        if agent and agent.connection is connection and connection not in self._pids:
            agent.connection = None
            if not agent.report.get("final"):
                self._trouble(agent)

    def _take_finding(self, agent: Agent, finding: Finding) -> None:
        if finding.severity == "error":
            agent.finding = agent.finding or finding
            self._trouble(agent)
        else:
            self._on_finding(finding)

    def _take_report(self, agent: Agent, report: dict[str, Any]) -> None:
        is_launched_anew = not agent.report and agent.within is not None
        if is_launched_anew or report["generation"] > agent.report.get("generation", 0):
            self._forget_earlier_round(agent, report["rank"])
        if report["error"] != agent.report.get("error"):
            self._trouble(agent)
        elif report["final"]:
            agent.failed_at = agent.failed_at or self.now
        agent.report = report
        agent.reports += 1

    def _trouble(self, agent: Agent) -> None:
        agent.failed_at = agent.failed_at or self.now
        self._on_trouble()
        self.ask_all()

    def _forget_earlier_round(self, newcomer: Agent, rank: int | None) -> None:
        """A rank that starts again, as after torchrun's restart, outdates those that exited."""
        dead = [a for a in self.all.values() if a.child == newcomer.child and a.exited_at]
        if rank is not None and any(agent.rank == rank for agent in dead):
            for agent in dead:
                del self.all[agent.pid]

    def _read_faults(self, connection: socket.socket) -> None:
        self._on_trouble()
        agent = self.all.get(self._pids[connection])
        while data := self._receive(connection):
            if agent:
                text = data.decode(errors="replace")
                starts_anew = text.startswith("Fatal Python error") or (
                    text.startswith("Stack (") and not agent.fault.startswith("Fatal")
                )
                agent.fault = (text if starts_anew else agent.fault + text)[:_MOST_FAULT_BYTES]

    def _receive(self, connection: socket.socket) -> bytes:
        """The next message; nothing if there is none yet, or if the connection has closed."""
        try:
            data = connection.recv(MESSAGE_BYTES + 1)
        except BlockingIOError:
            return b""
        except ConnectionResetError:
            # It left a request unread. Its own last messages are still queued behind this error.
            return self._receive(connection)
        if not data:
            self._selector.unregister(connection)
            del self._pids[connection]
            connection.close()
        return data
