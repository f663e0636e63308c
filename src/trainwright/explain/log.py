"""Read logs into events and facts about the job, in one pass and in bounded memory."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import Any, TypeVar

from trainwright.explain import events, exits, progress, tracebacks, versions
from trainwright.explain.events import Event
from trainwright.explain.lines import MOST_RANKS, Line, printed_lines
from trainwright.explain.patterns import Patterns, WordIndex, lazy
from trainwright.explain.prefilter import Prefilter, Priority
from trainwright.explain.progress import Progress
from trainwright.explain.rule import Role, Rule
from trainwright.explain.tracebacks import Raised, TracebackParser
from trainwright.findings import Finding, Platform
from trainwright.findings.vote import grouped

T = TypeVar("T")

_N = r"\d{1,7}"

_MOST_EVENTS = 6000
_MOST_WRITERS = 2048
_MOST_DUMPS = 64

# Launchers quote a rank's output, or sum it up, under a heading.
_HEADINGS = Patterns.of(
    r"^\W*\bhost +: (?P<host>\S+)$",
    r"^\W*\brank +: (?P<rank>\d{1,7}) \(local_rank: (?P<local>\d{1,7})",
    r"-Begin global rank (?P<rank>\d{1,7}) ",
    r"-- Process (?P<rank>\d{1,7}) terminated with the following",
    r"^Traceback \(most recent call last\): \(RANK (?P<rank>\d{1,7})\)",
    r"-End global rank \d+ ",
)
_RULE_OFF = lazy(r" *={20,}$")
_RANK_TAG = lazy(r"Rank \d+\]")


@dataclass
class Job:
    ranks: set[int] = field(default_factory=set)  # Those that wrote a line.
    has_rank_files: bool = False
    world_size: int = 0
    nodes: set[str] = field(default_factory=set)
    node_count: int = 0
    hosts: dict[int, str] = field(default_factory=dict)  # By rank.
    first_ranks: dict[str, int | None] = field(default_factory=dict)  # By file; None if several.
    platform: Platform = Platform.UNKNOWN
    has_nested_launcher: bool = False  # So srun's tasks are launchers, and not ranks.
    stopped_pids: set[int] = field(default_factory=set)  # Those that the launcher signalled.
    idle_at: dict[int, int] = field(default_factory=dict)  # A rank's last collective, all done.
    versions: set[tuple[str, str]] = field(default_factory=set)  # Of libraries, by name.
    uses_p2p: bool = False
    uses_shm: bool = False

    @property
    def spans_nodes(self) -> bool:
        return max(self.node_count, len(self.nodes), len(set(self.hosts.values()))) > 1

    def note(self, line: Line) -> None:
        if line.rank is not None:
            _add(self.ranks, line.rank)
        if line.host:
            _add(self.nodes, line.host)
        for patterns in (_ALWAYS_READ, _SAMPLED):
            for record, match in patterns.matches(line.text):
                record(self, match)

    def note_first_rank(self, source: str, rank: int) -> None:
        """A launcher in `source` numbers its ranks from this one."""
        if self.first_ranks.setdefault(source, rank) != rank:
            self.first_ranks[source] = None

    def _world_size(self, match: re.Match[str]) -> None:
        self.world_size = min(max(self.world_size, int(match["n"])), MOST_RANKS)

    def _node_count(self, match: re.Match[str]) -> None:
        self.node_count = max(self.node_count, int(match["n"]))

    def _node(self, match: re.Match[str]) -> None:
        _add(self.nodes, match["host"])

    def _versions(self, match: re.Match[str]) -> None:
        for stated in versions.stated_in(match.string):
            _add(self.versions, stated)

    def _stopped(self, match: re.Match[str]) -> None:
        _add(self.stopped_pids, int(match["pid"]))

    def _idle(self, match: re.Match[str]) -> None:
        if match["enqueued"] == match["completed"] and len(self.idle_at) < MOST_RANKS:
            self.idle_at.setdefault(int(match["rank"]), int(match["completed"]))


Record = Callable[[Job, re.Match[str]], None]


def _add(items: set[T], item: T) -> None:
    if len(items) < MOST_RANKS:
        items.add(item)


def _sets(name: str, value: object = True) -> Record:
    return lambda job, _: setattr(job, name, value)


# Every one of these counts.
_ALWAYS_READ: Patterns[Record] = Patterns(
    [
        (rf"Sending process (?P<pid>{_N}) closing signal", Job._stopped),
        (rf"Unable to shutdown process (?P<pid>{_N}) ", Job._stopped),
        (rf"Killing global rank \d+ \(PID (?P<pid>{_N})\)", Job._stopped),
        (
            rf"Rank (?P<rank>{_N})\].* last enqueued (NCCL )?work: (?P<enqueued>-?\d{{1,18}}), "
            r"last completed (NCCL )?work: (?P<completed>-?\d{1,18})",
            Job._idle,
        ),
    ]
)


# A long log repeats these, and a sample of them is enough.
_SAMPLED: Patterns[Record] = Patterns(
    [
        (rf"(\b|_)(world_size|world size|nranks)\W{{1,40}}(?P<n>{_N})\b", Job._world_size),
        (rf"\b(nnodes|num_nodes|num_machines)\W{{1,40}}(?P<n>{_N})\b", Job._node_count),
        (r"^(?P<host>[\w.-]+):\d+:\d+ \[\d+\] NCCL ", Job._node),
        (
            r"\b(nccl|torch|pytorch|transformers|deepspeed|flash\Wattn|trl|peft|accelerate|datasets"
            r"|diffusers|vllm|triton|numpy|bitsandbytes)\W+(info: )?version\b"
            r"|LLM engine \(",
            Job._versions,
        ),
        (r"\] via P2P/", _sets("uses_p2p")),
        (r"leaked shared_memory objects|\] via SHM/|streaming/base/", _sets("uses_shm")),
        (
            r"torch\Wdistributed\W(elastic|run)\b|\[launch\.py:\d+|composer\.cli\.launcher",
            _sets("has_nested_launcher"),
        ),
        (r"\b(srun|slurmstepd): |SLURM_JOB_ID|/slurm_script\b", _sets("platform", Platform.SLURM)),
        (r"\b(kubectl|kubelet|pytorchjob)\b", _sets("platform", Platform.KUBERNETES)),
        (r"\.svc\.cluster\.local|Reason: +OOMKilled", _sets("platform", Platform.KUBERNETES)),
        (r"sagemaker-training-toolkit|/opt/ml/code/", _sets("platform", Platform.SAGEMAKER)),
    ]
)


def _wordings(priority: Priority, *sets: Patterns[Any]) -> Iterator[tuple[Any, str, Priority]]:
    return chain.from_iterable(patterns.entries(lambda _: priority) for patterns in sets)


def _priority_of(rule: Rule) -> Priority:
    return Priority.ESSENTIAL if rule.role is Role.AFTERMATH else Priority.ERROR


_PRIORITIES = WordIndex(
    chain(
        events.KNOWN_MESSAGES.entries(_priority_of),
        _wordings(Priority.ESSENTIAL, exits.REPORTS, _ALWAYS_READ, _HEADINGS),
        _wordings(Priority.ERROR, tracebacks.FRAMES, tracebacks.LANDMARKS, events.HEADLINES),
        _wordings(Priority.ROUTINE, progress.MARKS, _SAMPLED),
    )
)


@dataclass
class Log:
    """Everything that was read, from one file or many."""

    job: Job = field(default_factory=Job)
    progress: dict[str, Progress] = field(default_factory=dict)  # By file.
    events: list[Event] = field(default_factory=list)
    dumps: list[Raised] = field(default_factory=list)
    verdicts: list[Finding] = field(default_factory=list)  # trainwright's own, quoted in the log.
    is_sampled: bool = False  # Something was left out, so a rank may only seem to be silent.
    order: Iterator[int] = field(default_factory=count)  # Numbers the events of all files.
    prefilter: Prefilter = field(default_factory=lambda: Prefilter(_PRIORITIES))

    def read(self, blocks: Iterable[bytes], source: str, rank: int | None = None) -> None:
        """`rank` is the one that wrote the whole file, if its name says so."""
        if rank is not None:  # Even an empty file tells of a rank, and that it was silent.
            self.job.ranks.add(rank)
            self.job.has_rank_files = True
        file = _File(self, source, rank)
        for number, stored in self.prefilter.select(blocks):
            for line in printed_lines(stored, source, number):
                file.take(line)
        self.events += file.finish(self.prefilter.last_number)
        self.is_sampled |= self.prefilter.is_sampled or len(self.events) > _MOST_EVENTS
        if len(self.events) > _MOST_EVENTS:
            self.events = _sampled(self.events)


class _File:
    """The state of one file: whose lines these are, and who is in the middle of a traceback."""

    def __init__(self, log: Log, source: str, rank: int | None) -> None:
        self._log, self._order = log, log.order
        self._progress = self._log.progress[source] = Progress(log.order)
        self._reports = events.ReportReader(self._log.verdicts)
        self._file_rank = rank
        self._heading_rank: int | None = None
        self._heading_host: str | None = None
        self._last_native: Line | None = None
        self._parsers: dict[Hashable, TracebackParser] = {}
        self._unfinished: dict[Hashable, tuple[Raised, int, int]] = {}
        self._events: dict[Hashable, Event] = {}

    def take(self, line: Line) -> None:
        if self._reports.take(line):
            return
        line = self._attributed(line)
        self._log.job.note(line)
        is_in_traceback = self._parse_traceback(line)
        if exit := exits.exit_in(line, is_exception=is_in_traceback):
            self._add(events.read_exit(exit))
        if is_in_traceback:
            return
        if self._progress.note(line):
            self._parsers[line.writer].interrupt()
        if event := events.read_printed(line):
            self._add(event)

    def finish(self, last_number: int) -> list[Event]:
        for writer in list(self._unfinished):
            self._close(writer)
        found = sorted(self._events.values(), key=lambda event: event.order)
        self._progress.settle(found, last_number)
        return [*found, self._progress.nan] if self._progress.nan else found

    def _attributed(self, line: Line) -> Line:
        """`line` with the rank of its heading or its file, if it has no prefix of its own."""
        if heading := _HEADINGS.first(line.text):
            named = heading.groupdict()
            self._heading_rank = int(named["rank"]) if "rank" in named else None
            if self._heading_rank is not None and self._heading_host:
                self._log.job.hosts[self._heading_rank] = self._heading_host
            self._heading_host = named.get("host")
            if "local" in named:
                self._log.job.note_first_rank(line.source, int(named["rank"]) - int(named["local"]))
        elif _RULE_OFF.match(line.text):
            self._heading_rank = None
        if line.rank is None and (thrower := self._last_native):
            continued = replace(line, rank=thrower.rank)  # torch prefixes only the first line.
            parser = self._parsers.get(continued.writer)
            if continued.writer == thrower.writer and parser and parser.expects(line):
                return continued
        rank = self._file_rank if self._heading_rank is None else self._heading_rank
        return line if line.rank is not None or rank is None else replace(line, rank=rank)

    def _parse_traceback(self, line: Line) -> bool:
        writer = line.writer
        if writer not in self._parsers:
            if len(self._parsers) >= _MOST_WRITERS:
                oldest = next(iter(self._parsers))
                self._close(oldest)
                del self._parsers[oldest]
            self._parsers[writer] = TracebackParser()
        parser = self._parsers[writer]
        if not (parser.take(line) and parser.current):
            return False
        if writer in self._unfinished and self._unfinished[writer][0] is not parser.current:
            self._close(writer)
        self._last_native = line if parser.current.is_native else None
        order = self._unfinished[writer][1] if writer in self._unfinished else next(self._order)
        self._unfinished[writer] = parser.current, order, self._progress.steps
        return True

    def _close(self, writer: Hashable) -> None:
        if writer not in self._unfinished:
            return
        raised, order, steps = self._unfinished.pop(writer)
        if raised.exceptions or raised.is_cut_short:
            event = events.read_own_error(raised) or events.read_error(raised)
            event.order, event.steps = order, steps
            del raised.messages[:], raised.exceptions[:]  # The event keeps the line that matters.
            raised.interrupted = None
            self._keep(event)
        elif raised.is_dump and len(self._log.dumps) < _MOST_DUMPS:
            self._log.dumps.append(raised)

    def _add(self, event: Event) -> None:
        event.order, event.steps = next(self._order), self._progress.steps
        self._keep(event)

    def _keep(self, event: Event) -> None:
        """Of a writer's repeats, keep the first since the job last made progress."""
        text, tag = event.line.text, _RANK_TAG.search(event.line.text)
        key = (
            (event.rule, event.line.writer, event.ranks, tag and tag[0], "SeqNum" in text),
            (event.is_fatal, event.exit and (event.exit.ranks, event.exit.pid)),
            event.raised and text.partition(":")[0],
        )
        if key not in self._events or self._progress.went_on_between(self._events[key], event):
            self._events[key] = event
        if len(self._events) > _MOST_EVENTS:
            kept = set(map(id, _sampled(list(self._events.values()))))
            self._events = {key: e for key, e in self._events.items() if id(e) in kept}
            self._log.is_sampled = True


def _sampled(found: list[Event]) -> list[Event]:
    """Half as many as may be kept: the first and last of each cause, so no flood hides another."""
    groups = grouped(found, lambda event: (event.rule.cause, event.rule.role, event.is_fatal))
    share = max(_MOST_EVENTS // 4 // len(groups), 1)
    for group in groups.values():
        del group[share:-share]
    kept = [event for group in groups.values() for event in group][: _MOST_EVENTS // 2]
    return sorted(kept, key=lambda event: event.order)
