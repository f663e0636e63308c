"""Gather this node's evidence: from the agents in its ranks, and from the kernel.

The agents report over a Unix socket that has no file and no port. The gauges measure as the job
runs, since what they read is gone once a process has died.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import re
import resource
import selectors
import shutil
import signal
import socket
import struct
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from trainwright.agent import MESSAGE_BYTES
from trainwright.findings import Finding
from trainwright.findings.secrets import remember
from trainwright.findings.vote import grouped
from trainwright.host.cgroup import read_cgroup, reread_memory
from trainwright.host.files import ROOT, read_counters
from trainwright.launch.children import Child, Children
from trainwright.launch.evidence import SILENT_AFTER, Activity, Node, Rank, Worker, decoded
from trainwright.launch.meters import Watched, count_open_files
from trainwright.launch.output import Log
from trainwright.launch.reaper import read_stat, with_descendants
from trainwright.launch.stacks import is_fetching, is_waiting_for_loader, parse_fault

_QUIET = 1.0  # From when a rank's CPU and I/O are measured.
_STACK_REQUEST_EVERY = 5.0


_RETRYING = re.compile(
    r"\b(retry|retrying|attempt|try(ing)? again|waiting for|sleeping|timed out|refused)\b", re.I
)
_TIME = re.compile(r"\d+:\d\d(:\d\d)?([.,]\d+)?|\b1\d{9}(\.\d+)?\b")
_ADVANCING_IO = 1 << 20  # Bytes a second, as of a checkpoint that is being written.
_MOST_FAULT_BYTES = 16_000
_EXIT_CODE_FIELD = 49  # In read_stat's numbering.

_SHM_FULL, _ROOMY_SHM = 0.98, 16 << 30
_LIMITS_EVERY = 30.0
_ACTIVITY_WINDOW = 2.0
_CPU_FIELDS = slice(11, 15)  # In read_stat's numbering: its own time, and its dead children's.
_TICKS = os.sysconf("SC_CLK_TCK")


class LocalNode:
    def __init__(self, identity: Node, children: Children, agents: Agents) -> None:
        self.machine = MachineGauge()
        self._identity = identity
        self._children = children
        self._agents = agents
        self._clock = 0.0
        self._said: dict[str, deque[str]] = defaultdict(partial(deque, maxlen=64))  # By log.
        self._news_at: dict[str, float] = {}
        self._is_retrying: dict[str, bool] = {}

    def rank_agents(self, index: int) -> list[Agent]:
        """The ranks under one child, without the launchers between it and them."""
        agents = [a for a in self._agents.all.values() if a.child == index and a.report]
        numbered = [agent for agent in agents if agent.rank is not None]
        launchers = {agent.within for agent in numbered or agents}
        return [a for a in numbered or agents if a.report["generation"] or a.pid not in launchers]

    def watched(self) -> list[Watched]:
        """One process for each rank. Of several, the one that trains, or else the latest."""
        agents = [
            (agent, child)
            for index, child in enumerate(self._children.all)
            for agent in self.rank_agents(index)
        ]
        agents.sort(key=lambda pair: (pair[0].has_vitals, pair[0].exited_at is None))
        by_rank = {
            agent.rank or 0: Watched(
                rank=agent.rank or 0,
                world_size=agent.report["world_size"] or 1,
                stage=agent.report.get("stage"),
                pid=agent.pid,
                is_alive=agent.is_alive,
                workers=tuple(agent.workers),
                messages=agent.vitals,
                log=child.log,
            )
            for agent, child in agents
        }
        return [by_rank[rank] for rank in sorted(by_rank)]

    def sample_limits(self, now: float) -> None:
        self.machine.sample_shm(now)
        self.machine.sample_memory(now)
        for agent in self._agents.all.values():
            if agent.connection:
                agent.gauge.sample_files()

    def sample(self, now: float, clock: float) -> None:
        """Once a second. `clock` stands still while the whole job is suspended."""
        self._clock = clock
        self.sample_limits(now)
        for index, child in enumerate(self._children.all):
            self._sample_output(child.log)
            for agent in self.rank_agents(index):
                if agent.exited_at is None:
                    self._sample_agent(agent)

    def snapshot(self, now: float) -> Node:
        ranks = [
            rank
            for index, child in enumerate(self._children.all)
            for rank in self._ranks_under(index, child)
        ]
        return self._identity._replace(updated_at=now, ranks=tuple(ranks), **self.machine.readings)

    def _sample_output(self, log: Log) -> None:
        """A line shows progress, unless only its time is new, or it tells of a retry."""
        said = self._said[log.name]
        for line in (_TIME.sub("", line) for line in log.last_lines):
            is_retrying = self._is_retrying[log.name] = _RETRYING.search(line) is not None
            if line not in said and not is_retrying:
                said.append(line)
                self._news_at[log.name] = self._clock

    def _sample_agent(self, agent: Agent) -> None:
        if agent.heard[0] != agent.reports:
            agent.heard = agent.reports, self._clock
        silent, report = self._silence(agent), agent.report
        if silent + (report["quiet"] if report["generation"] else report["still"]) >= _QUIET:
            agent.gauge.sample_activity(self._clock)
        else:
            agent.gauge.rest()
        is_due = self._clock - agent.asked_at >= _STACK_REQUEST_EVERY
        if silent >= SILENT_AFTER and is_due and agent.connection and not report["final"]:
            agent.asked_at = self._clock
            ask_for_stack(agent.pid)
        elif is_due and report["still"] and _waits_for_loader(report):
            agent.asked_at = self._clock
            for pid in agent.workers:
                ask_for_stack(pid)

    def _silence(self, agent: Agent) -> float:
        reports, since = agent.heard
        return self._clock - since if 0 < reports == agent.reports else 0.0

    def _ranks_under(self, index: int, child: Child) -> list[Rank]:
        agents = self.rank_agents(index)
        pid, status = child.process.pid, child.process.returncode
        processes = [self._rank_of(agent, child) for agent in agents]
        ranks = [
            max(reversed(same_rank), key=lambda rank: _relevance(child, rank))
            for same_rank in grouped(processes, lambda rank: rank.rank).values()
        ]
        ranks = [rank for rank in ranks if not _is_finished_helper(rank, child)]
        if child.rank is not None and len(ranks) == 1 and ranks[0].pid != pid:
            ranks = [_wrapped(ranks[0], child)]
        if not ranks or (status and not any(rank.has_failed for rank in ranks)):
            # The child has no agent, or it failed and no rank under it did.
            agent = self._agents.all.get(pid)
            itself = self._rank_of(agent, child) if agent else self._bare(child)
            ranks = [*ranks, itself._replace(rank=None if ranks else child.rank)]
        return [rank._replace(tail=child.log.tail) if _needs_tail(rank) else rank for rank in ranks]

    def _bare(self, child: Child) -> Rank:
        return Rank(
            rank=child.rank,
            host=self._identity.host,
            pid=child.process.pid,
            log=child.log.name,
            exited_at=child.exited_at,
            failed_at=child.exited_at,
            status=child.process.returncode,
        )

    def _rank_of(self, agent: Agent, child: Child) -> Rank:
        fields: dict[str, Any] = decoded(agent.report)
        silent = self._silence(agent) if agent.exited_at is None else 0.0
        if agent.connection is None and agent.exited_at is None and silent >= SILENT_AFTER:
            fields = {"rank": agent.rank}  # It closed our descriptors, or became another program.
        elif silent >= SILENT_AFTER and agent.fault.startswith("Stack"):
            fields["stack"] = parse_fault(agent.fault) or fields["stack"]
        advanced_at = max(self._news_at.get(child.log.name, 0.0), agent.gauge.moved_at)
        fields["stagnant"] = min(fields.get("stagnant", 0.0) + silent, self._clock - advanced_at)
        if fields.get("still") and is_waiting_for_loader(fields["stack"]):
            workers = (Worker(pid, parse_fault(text)) for pid, text in agent.workers.items())
            fields["workers"] = tuple(each for each in workers if is_fetching(each.stack))
        return Rank(
            **fields,
            **agent.gauge.readings,
            host=self._identity.host,
            pid=agent.pid,
            log=child.log.name,
            finding=agent.finding,
            fault=agent.fault if agent.fault.startswith("Fatal") else "",
            silent=silent,
            is_retrying=self._is_retrying.get(child.log.name, False),
            exited_at=agent.exited_at,
            failed_at=agent.failed_at,
            status=agent.status,
            has_other_launcher=agent.pid != child.process.pid or child.rank is None,
        )


def _waits_for_loader(report: dict[str, Any]) -> bool:
    return is_waiting_for_loader(decoded({"stack": report["stack"]})["stack"])


def _needs_tail(rank: Rank) -> bool:
    return rank.has_failed or (rank.idle > 0 and is_waiting_for_loader(rank.stack))


def _relevance(child: Child, rank: Rank) -> tuple[bool, ...]:
    """Of the Python programs that a script runs in turn, the greatest stands for the rank."""
    explains_failure = bool(child.process.returncode) and rank.has_failed
    return explains_failure and not _is_finished_helper(rank, child), rank.generation > 0


def _is_finished_helper(rank: Rank, child: Child) -> bool:
    """A program that a script ran and then went on from, whether or not it failed."""
    if rank.generation or rank.exited_at is None or rank.pid == child.process.pid:
        return False
    if child.rank is None and rank.rank is not None:  # Another launcher's rank.
        return False
    status = child.process.returncode
    passed_on = 1 if rank.status is None else rank.status if rank.status > 0 else 128 - rank.status
    ended_together = child.exited_at is not None and child.exited_at - rank.exited_at < 1.5
    return not (ended_together or (rank.has_failed and status == passed_on))


def _wrapped(rank: Rank, wrapper: Child) -> Rank:
    """A rank that a shell script runs lasts as long as the script, and ends as it ends."""
    status = wrapper.process.returncode
    if status is None:
        return rank._replace(has_other_launcher=False, status=None if rank.status else rank.status)
    own_status = rank.status if status and rank.status else status
    return rank._replace(has_other_launcher=False, status=own_status, exited_at=wrapper.exited_at)


@dataclass(eq=False)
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
    gauge: ProcessGauge = field(init=False)
    heard: tuple[int, float] = (0, 0.0)  # Its reports at the last look, and since when so many.
    asked_at: float = 0.0  # For its stack.
    workers: dict[int, str] = field(default_factory=dict)  # The last stack of each, by its pid.
    vitals: deque[dict[str, Any]] = field(default_factory=partial(deque, maxlen=16))  # Unread.
    has_vitals: bool = False

    def __post_init__(self) -> None:
        self.gauge = ProcessGauge(self.pid)

    @property
    def rank(self) -> int | None:
        return self.report.get("rank")

    def is_alive(self) -> bool:
        return self.exited_at is None and not self.report.get("final")


def ask_for_stack(pid: int) -> None:
    """faulthandler writes the stack of the thread that is signalled, without the GIL."""
    with contextlib.suppress(AttributeError):  # Absent before glibc 2.30.
        ctypes.CDLL(None).tgkill(pid, pid, signal.SIGURG)


class Agents:
    def __init__(
        self,
        selector: selectors.BaseSelector,
        address: str,
        on_trouble: Callable[[], None],
        on_finding: Callable[[Finding], None],
        on_restart: Callable[[], None],
    ) -> None:
        """`on_trouble` is called while a failing process still holds what it used."""
        self.all: dict[int, Agent] = {}
        self.now = 0.0  # Set by the loop, so that events of one round are simultaneous.
        self._selector = selector
        self._on_trouble = on_trouble
        self._on_finding, self._on_restart = on_finding, on_restart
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
            if "worker_of" in greeting:
                owner = self.all.get(greeting["worker_of"])
                stacks = owner.workers if owner else {}
                stacks[pid] = ""
                read = partial(self._read_worker, stacks)
                self._selector.modify(connection, selectors.EVENT_READ, read)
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
            elif agent and "vitals" in message:
                agent.vitals.append(message["vitals"])
                agent.has_vitals = True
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
            if not newcomer.report:
                self._on_restart()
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

    def _read_worker(self, stacks: dict[int, str], connection: socket.socket) -> None:
        pid = self._pids[connection]
        while text := self._receive(connection).decode(errors="replace"):
            earlier = "" if text.startswith("Stack (") else stacks[pid]
            stacks[pid] = (earlier + text)[:_MOST_FAULT_BYTES]
        if connection not in self._pids:
            stacks.pop(pid, None)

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


class MachineGauge:
    """/dev/shm and the cgroup's memory. `readings` holds fields of a Node."""

    def __init__(self) -> None:
        self.readings: dict[str, Any] = {"shm_peak": 0, "memory_peak": 0}
        self.is_roomy = False
        self._cgroup, self._read_at = read_cgroup(), time.time()
        self._oom_kills_before = self._cgroup.oom_kills

    def sample_shm(self, now: float) -> None:
        with contextlib.suppress(OSError):
            size, _, free = shutil.disk_usage("/dev/shm")
            used, self.is_roomy = size - free, free >= _ROOMY_SHM
            if size:
                self.readings.update(shm_size=size, shm_peak=max(used, self.readings["shm_peak"]))
                if used >= _SHM_FULL * size:
                    self.readings["shm_full_at"] = now

    def sample_memory(self, now: float) -> None:
        if now - self._read_at >= _LIMITS_EVERY:  # A running pod can be resized.
            self._cgroup, self._read_at = read_cgroup(), now
        cgroup = reread_memory(self._cgroup)
        peak = max(cgroup.memory_used or 0, self.readings["memory_peak"])
        self.readings.update(memory_limit=cgroup.memory_limit, memory_peak=peak)
        if cgroup.oom_kills is not None and self._oom_kills_before is not None:
            kills = cgroup.oom_kills - self._oom_kills_before
            if kills > self.readings.get("oom_kills", 0):
                self.readings["oom_killed_at"] = now
            self.readings["oom_kills"] = kills


class ProcessGauge:
    """One rank's open files, CPU and I/O. `readings` holds fields of a Rank."""

    def __init__(self, pid: int) -> None:
        self.readings: dict[str, Any] = {"open_files_peak": 0, "idle": 0.0, "activity": None}
        self.moved_at = 0.0  # When it last read or wrote a lot.
        self._pid = pid
        self._last: tuple[float, float, int] | None = None

    def sample_files(self) -> None:
        with contextlib.suppress(OSError):
            count = count_open_files(self._pid)
            self.readings["open_files_peak"] = max(count, self.readings["open_files_peak"])
            self.readings["open_files_limits"] = resource.prlimit(self._pid, resource.RLIMIT_NOFILE)

    def rest(self) -> None:
        """The rank is making progress, so what it uses does not matter."""
        self._last = None
        self.readings.update(activity=None, idle=0.0)

    def sample_activity(self, clock: float) -> None:
        if self._last and clock - self._last[0] < _ACTIVITY_WINDOW:
            return
        family = with_descendants(self._pid)
        stats = list(filter(None, map(read_stat, family)))
        states = [fields[0] for fields in stats]
        cpu = sum(int(ticks) for fields in stats for ticks in fields[_CPU_FIELDS]) / _TICKS
        io = sum(map(_bytes_moved, family))
        if self._last:
            elapsed = clock - self._last[0]
            activity = Activity(
                cores=max(cpu - self._last[1], 0) / elapsed,
                io_per_second=max(io - self._last[2], 0) / elapsed,
                is_stopped=states[:1] in ([b"T"], [b"t"]),
                is_in_disk_wait=b"D" in states,
            )
            if activity.io_per_second >= _ADVANCING_IO:
                self.moved_at = clock
            is_busy = activity.uses_cpu or activity.does_io
            idle = 0.0 if is_busy else self.readings["idle"] + elapsed
            self.readings.update(activity=activity, idle=idle)
        self._last = clock, cpu, io


def _bytes_moved(pid: int) -> int:
    counters = read_counters(ROOT / f"proc/{pid}/io")
    return sum(counters.get(name, 0) for name in ("rchar", "wchar", "read_bytes"))
