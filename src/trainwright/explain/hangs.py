"""When every error in a log is a survivor's, reason from who complained and who did not."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from trainwright.explain import exits
from trainwright.explain.events import Event
from trainwright.explain.lines import MOST_RANKS, Line
from trainwright.explain.log import Log
from trainwright.explain.patterns import lazy
from trainwright.explain.rules import TIMED_OUT
from trainwright.explain.verdict import Verdict
from trainwright.findings import Fix
from trainwright.findings.catalogue import CAUSES
from trainwright.findings.text import format_list, format_ranks
from trainwright.findings.vote import grouped, minority

WATCH = CAUSES["rank-stalled"].fixes[0]  # The same fix, so that a report gives it once.
PROBE = Fix(
    "try collectives alone; if they hang too, the job's code is not at fault:",
    "trainwright check --probe",
)
OTHER_LOGS = Fix(
    "find the rank that failed first: explain the whole output of every node together:",
    "trainwright explain LOG...",
)

_FIRST_COLLECTIVES = 8  # Setting up DDP alone takes a few.
_BREAKS_LINKS = ("infiniband-error", "gpu-hardware", "network-interface", "node-lost", "p2p-broken")
_STOPS_A_RANK = ("gpu-oom", "host-oom", "shm-exhausted", "open-files-limit", "disk-full")
_RANKS = r"(\d{1,7}(?:, \d{1,7})*)"
_NAMED_LATE = lazy(rf"Ranks? {_RANKS} failed to pass monitoredBarrier|missing_ranks=[\[{{]{_RANKS}")
_AWAITED_ID = lazy(r"retrieving ncclUniqueId from \[(\d{1,7})\]")
_ONE_RANK_WORKS = lazy(r"main_process_first|zero_first|_goes_first|download_and_wait|save")
_REMOTE_PEER = lazy(
    r"(peer|error) \[?(?!127\.|::1|localhost)[\w.:-]+\]?[:<]\d|remote process|ezvous|NET/OFI"
)

_WORK = lazy(r"SeqNum=(\d{1,18}), OpType=(\w+)(?=[,)])(?:, NumelIn=(\d+),)?")
_GROUP_RANK = lazy(r"\bRank (\d{1,7})\]")
_GROUP = lazy(r"\[PG (?:ID \d+ PG GUID |GUID )?(\w+)")
_COMPARED = lazy(r"\b[Rr]ank (\d{1,7}) (?:has|is running)\b")
_CALL = lazy(r"all_reduce|all_gather|broadcast|barrier|reduce_scatter|gather|scatter|reduce")
_PAIRWISE = lazy(r"SEND|RECV|COALESCED|ALLTOALL|UNKNOWN")  # Healthy ranks differ in these.
_SAME_SIZE = ("ALLREDUCE", "BROADCAST", "ALLGATHER", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")


def judge_aftermath(log: Log, aftermath: list[Event]) -> Verdict:
    if named := next((event for event in aftermath if not event.is_vague), None):
        return replace(Verdict.of(named, []), is_own=False)
    survivors = _Survivors(log, aftermath)
    if not survivors.timeouts and any(event.rule.cause != "unknown-failure" for event in aftermath):
        return survivors.early_exit() or survivors.silent_failure() or survivors.lost_peer()
    return (
        _mismatch(survivors.waits)
        or survivors.early_exit()
        or survivors.late_rank()
        or survivors.first_collective()
        or survivors.hang()
    )


def judge_silence(log: Log, last: Line) -> Verdict:
    """The job's last words were about connecting its ranks, and no step followed."""
    suspects: tuple[str, ...] = ("p2p-broken", "rank-stalled", "collective-mismatch")
    if not re.search("(?i)nccl(?! *$)|registered", last.text):
        suspects = ("rendezvous-unreachable", "p2p-broken", "network-interface")
    elif log.job.spans_nodes:
        suspects = ("network-interface", "infiniband-error", "p2p-broken", "rank-stalled")
    summary = "the job went silent as its ranks connected, with no error and no step"
    return Verdict(
        suspects, "possible", summary, (), (last,), fix=PROBE, alternatives=_BREAKS_LINKS
    )


class _Survivors:
    """The ranks that timed out had arrived. Those that say nothing are the suspects."""

    def __init__(self, log: Log, aftermath: list[Event]) -> None:
        self._log, self._aftermath = log, aftermath
        self.timeouts = [event for event in aftermath if event.rule is TIMED_OUT]
        self.waits = _waits_in(aftermath)
        self._numbers = {wait.number for wait in self.waits if wait.number is not None}
        self._shown = self.waits[0].event if self.waits else (self.timeouts or aftermath)[0]
        self._members = _members(log)
        self._waiting = {rank for event in self.timeouts for rank in event.ranks}
        failures = self.timeouts + [e for e in aftermath if "dump signal" not in e.line.text]
        self._failed = {rank for event in failures for rank in event.ranks}
        is_reliable = self._failed and not log.is_sampled and not _has_groups(self.waits)
        self._silent = self._members - self._failed if is_reliable else set()
        files = log.progress.values()
        self._slow_work = next((file.slow_work for file in files if file.slow_work), None)
        self._exit_lines = {r: line for file in files for r, line in file.exit_lines.items()}
        ranks = self._members or {0}
        is_partial = min(ranks) > 0 or log.job.world_size > max(ranks) + 1
        self._spans_nodes = log.job.spans_nodes or is_partial

    def early_exit(self) -> Verdict | None:
        """A rank said that it was done, or its launcher lists no failure for it."""
        for said_by, exit_line in self._exit_lines.items():
            is_before = exit_line.source != self._shown.line.source or (
                exit_line.number <= self._aftermath[0].line.number
            )
            if is_before and said_by not in self._failed:
                return self._left(self._leavers(said_by, exit_line), (exit_line,))
        ended = [e for e in self._log.events if e.exit and e.ranks and not e.survived]
        missing = self._silent - {r for e in ended if e.rule is not exits.STOPPED for r in e.ranks}
        were_all_running = len(_pids(self._log)) >= len(self._members)
        is_doubtful = self.timeouts or self._spans_nodes or were_all_running
        return self._left(missing, ()) if ended and len(missing) == 1 and not is_doubtful else None

    def _leavers(self, said_by: int | None, exit_line: Line) -> set[int]:
        if said_by:  # 0 may be a guess.
            return {said_by}
        is_one_node = exit_line.host == self._shown.line.host
        return self._silent if len(self._silent) == 1 and is_one_node else self._silent & {said_by}

    def _left(self, ranks: set[int], lines: tuple[Line, ...]) -> Verdict:
        who = format_ranks(ranks) if ranks else "a rank"
        summary = f"{who} left with no error while the others were still in a collective"
        return Verdict(
            ("rank-exited-early",), "likely", summary, (self._shown,), lines, tuple(sorted(ranks))
        )

    def silent_failure(self) -> Verdict | None:
        """The launcher lists a rank that failed, and that is not among those who lost a peer."""
        failed = (e for e in self._log.events if e.rule is exits.FAILED and not e.survived)
        silent = [e for e in failed if len(e.ranks) == 1 and e.ranks[0] in self._silent]
        if not silent or not all(event.ranks for event in self._aftermath):
            return None
        ranks = tuple(sorted({event.ranks[0] for event in silent}))
        return Verdict(
            ("rank-exited-early", "user-exception"),
            "possible",
            f"{format_ranks(ranks)} failed with no traceback here, and the others lost a peer",
            (silent[0], self._shown),
            ranks=ranks,
            fix=Fix("read that rank's last lines: `sys.exit` prints only its message"),
            alternatives=_STOPS_A_RANK,
        )

    def late_rank(self) -> Verdict | None:
        for event in self.timeouts:
            if named := _NAMED_LATE.search(event.line.text):
                return self._stalled(set(map(int, (named[1] or named[2]).split(", "))))
        if len(self._numbers) > 1 and not self._slow_work:
            return None
        idle = self._log.job.idle_at.items()
        if behind := {rank for rank, done in idle if done < min(self._numbers, default=done)}:
            return self._stalled(behind)
        # Without the launcher's list of ranks, a silent one may only be missing from an excerpt.
        job = self._log.job
        is_listed = job.has_rank_files or job.stopped_pids or any(e.exit for e in self._log.events)
        if len(self._silent) == 1 and len(self._failed) > 1 and is_listed:
            return self._stalled(self._silent)
        waits_for_one = any(
            _AWAITED_ID.search(e.line.text)
            or (e.raised and _ONE_RANK_WORKS.search(e.raised.context))
            for e in self.timeouts
        )
        if self._silent == {0} and (self._slow_work or waits_for_one):
            return self._stalled({0})
        if self._slow_work and len(self._failed) > 1 and 0 not in self._failed:
            return self._stalled({0})
        return None

    def _stalled(self, late: set[int]) -> Verdict:
        wait = self.waits[0] if self.waits else None
        awaited = f"{wait.operation} {wait.number or ''}".strip() if wait else "a collective"
        return Verdict(
            ("rank-stalled",),
            "likely",
            f"{format_ranks(late)} never reached {awaited}, and the others timed out waiting",
            (self._shown,),
            lines=(self._slow_work,) if self._slow_work else (),
            ranks=tuple(sorted(late)),
            alternatives=("gpu-hardware", "node-lost"),
        )

    def first_collective(self) -> Verdict | None:
        """No collective has carried data yet, so the link itself is the first suspect."""
        if not self._numbers or max(self._numbers) > _FIRST_COLLECTIVES:
            return None
        if (self._slow_work and 0 not in self._failed) or self._silent == {0}:
            return None
        what = f"{self._who} timed out at the job's first collectives"
        has_all_arrived = len(self._waiting) > 1 and self._waiting == self._members
        if has_all_arrived and self._log.job.uses_p2p and not self._spans_nodes:
            summary = f"{what}: nobody was late, so NCCL's peer-to-peer path carries no data"
            return Verdict(
                ("p2p-broken",), "likely", summary, self._examples, alternatives=_BREAKS_LINKS
            )
        link = ("network-interface", "infiniband-error") if self._spans_nodes else ("p2p-broken",)
        return Verdict(
            (link[0], "rank-stalled", *link[1:], "collective-mismatch"),
            "possible",
            f"{what}, and the log does not show why",
            self._examples,
            fix=PROBE,
            alternatives=_BREAKS_LINKS,
        )

    def hang(self) -> Verdict:
        link = "node-lost" if self._spans_nodes else "p2p-broken"
        return Verdict(
            ("rank-stalled", "collective-mismatch", "rank-exited-early", link),
            "possible",
            f"{self._who} gave up waiting in a collective, and the log does not show why",
            self._examples,
            lines=(self._slow_work,) if self._slow_work else (),
            fix=WATCH,
            alternatives=(*_BREAKS_LINKS, *_STOPS_A_RANK),
        )

    def lost_peer(self) -> Verdict:
        is_remote = self._spans_nodes or _REMOTE_PEER.search(self._shown.line.text)
        suspects: tuple[str, ...]
        suspects = ("rank-exited-early", "host-oom", "terminated-externally", "native-crash")
        if any(event.rule.cause == "network-interface" for event in self._aftermath):
            suspects = ("network-interface", "node-lost", "rank-exited-early", "host-oom")
        elif "NET/OFI" in self._shown.line.text and not self._shown.steps:
            suspects = ("infiniband-error", "node-lost", "rank-exited-early")  # It never worked.
        elif is_remote:
            suspects = ("node-lost", "rank-exited-early", "infiniband-error", "host-oom")
        return Verdict(
            suspects,
            "possible",
            "a peer went away, and this log holds only the errors of the ranks that it left behind",
            (self._shown,),
            fix=OTHER_LOGS,
            alternatives=(*_BREAKS_LINKS, *_STOPS_A_RANK, "port-in-use"),
        )

    @property
    def _who(self) -> str:
        return format_ranks(self._waiting) if self._waiting else "a rank"

    @property
    def _examples(self) -> tuple[Event, ...]:
        """One event for each collective in which a rank waited."""
        distinct = grouped(self.waits, lambda wait: (wait.operation, wait.number))
        return tuple(waits[0].event for waits in distinct.values()) or (self._shown,)


def _pids(log: Log) -> set[int]:
    """The processes that the launcher stopped, or saw fail."""
    return log.job.stopped_pids | {e.exit.pid for e in log.events if e.exit and e.exit.pid}


def _members(log: Log) -> set[int]:
    """The ranks whose output this log would hold."""
    job = log.job
    seen = job.ranks | {rank for event in log.events for rank in event.ranks}
    if not seen:
        return set()
    first, end = min(seen) if min(seen) > 1 else 0, max(seen) + 1
    if not any(progress.has_restarted for progress in log.progress.values()):
        end = max(end, first + len(_pids(log)))
    if job.world_size == end + 1:  # The last rank may be the silent one.
        end += 1
    return set(range(first, end)[:MOST_RANKS])


@dataclass(frozen=True)
class Wait:
    event: Event
    operation: str
    number: int | None = None  # Its place in its group. gloo does not say, but its calls block.
    size: str | None = None


def _waits_in(aftermath: list[Event]) -> list[Wait]:
    waits = []
    for event in aftermath:
        if work := _WORK.search(event.line.text):
            waits.append(Wait(event, work[2], int(work[1]), work[3]))
        elif event.raised and "gloo" in event.line.text:
            calls = (f.function for f in event.raised.frames if f.file.endswith("_c10d.py"))
            if call := _CALL.match(next(calls, "")):
                waits.append(Wait(event, call[0]))
    return waits


def odd_ones_out(events: list[Event]) -> tuple[int, ...]:
    """Each of torch's own reports compares two ranks. Those that are in every pair differ."""
    pairs = [set(map(int, _COMPARED.findall(event.line.text))) for event in events]
    pairs = [pair for pair in pairs if len(pair) == 2]
    return tuple(sorted(set.intersection(*pairs) or set.union(*pairs))) if pairs else ()


def _has_groups(waits: list[Wait]) -> bool:
    """Whether the ranks waited in several process groups, each of which counts for itself."""
    groups = {group[1] for wait in waits if (group := _GROUP.search(wait.event.line.text))}
    return len(groups) > 1 or any(
        (within := _GROUP_RANK.search(wait.event.line.text))
        and wait.event.ranks != (int(within[1]),)
        for wait in waits
    )


def _mismatch(waits: list[Wait]) -> Verdict | None:
    """Different operations at one place in a group's sequence. Different places prove nothing."""
    places: dict[int | None, dict[int, Wait]] = {}
    for wait in [] if _has_groups(waits) else waits:
        if wait.event.ranks and not _PAIRWISE.search(wait.operation):
            places.setdefault(wait.number, {}).setdefault(wait.event.ranks[0], wait)
    for number, by_rank in places.items():
        if len(sides := _sides(by_rank)) > 1:
            calls = format_list(f"{format_ranks(ranks)} in {call}" for call, ranks in sides.items())
            place = "at the same time" if number is None else f"at collective {number}"
            return Verdict(
                ("collective-mismatch",),
                "likely",
                f"the ranks waited in different calls {place}: {calls}",
                tuple(by_rank[ranks[0]].event for ranks in sides.values()),
                ranks=tuple(sorted(minority(sides.values()))),
            )
    return None


def _sides(by_rank: dict[int, Wait]) -> dict[str, list[int]]:
    is_one_operation = len({wait.operation for wait in by_rank.values()}) == 1

    def call(wait: Wait) -> str:
        is_sized = is_one_operation and wait.size and wait.operation in _SAME_SIZE
        return wait.operation + (f" of {wait.size} elements" if is_sized else "")

    return grouped(by_rank, lambda rank: call(by_rank[rank]))
