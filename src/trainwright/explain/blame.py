"""Which ranks an event is about, and which failures came of themselves and not of another."""

from __future__ import annotations

from dataclasses import replace

from trainwright.explain import exits
from trainwright.explain.events import OWN_CODE, Event
from trainwright.explain.log import Log
from trainwright.explain.patterns import lazy
from trainwright.explain.progress import NAN_LOSS
from trainwright.explain.rule import Role
from trainwright.explain.rules import STACKS, TIMED_OUT
from trainwright.explain.verdict import Verdict
from trainwright.findings.text import format_ranks

_RANK_TAG = lazy(r"\b[Rr]ank:? ?(\d{1,7})\]|^\W*rank(\d{1,7})\[")
_QUOTED_RANK = lazy(r"\(RANK (\d{1,7})\)")  # A failed checkpoint is raised on every rank.
_MOST_OTHERS = 3

_OF_THE_KERNEL = lazy(r"NVRM: |Kill(ed)? process \d|invoked oom-killer|oom-kill:")
_BROKEN_BY_A_DEAD_PEER = ("infiniband-error", "network-interface")
_OF_TEARDOWN_OR_RESTART = ("native-crash", "launch-env-missing", "port-in-use")


def assign_ranks(log: Log) -> None:
    """Give each event its global ranks, where the log shows them."""
    by_pid = {e.exit.pid: e.exit.ranks for e in log.events if e.exit and e.exit.scope == "global"}
    tasks_are_ranks = not log.job.has_nested_launcher
    for event in log.events:
        line, exit = event.line, event.exit
        if line.text.startswith(("srun:", "slurmstepd:")):
            event.ranks = (exit.ranks if exit else event.ranks) if tasks_are_ranks else ()
        elif event.ranks:
            continue
        elif exit and exit.ranks:
            # A launcher's own numbers are the ranks only where it is the only launcher.
            stated = () if exit.scope == "local" and log.job.spans_nodes else exit.ranks
            event.ranks = by_pid.get(exit.pid, stated) if exit.pid else stated
        elif event.raised and (quoted := _QUOTED_RANK.search(event.raised.start.text)):
            event.ranks = (int(quoted[1]),)
        elif line.rank is not None:
            event.ranks = (line.rank,)
        elif tag := _RANK_TAG.search(line.text):
            event.ranks = (int(tag[1] or tag[2]),)
        elif line.task is not None and line.is_local:
            first = log.job.first_ranks.get(line.source, 0)
            event.ranks = () if first is None else (first + line.task,)
        elif line.task is not None and tasks_are_ranks:
            event.ranks = (line.task,)


def _was_stopped(event: Event, log: Log) -> bool:
    """Whether this is the exit of a process that its launcher had signalled."""
    return event.exit is not None and event.exit.pid in log.job.stopped_pids


def with_ranks(verdict: Verdict, log: Log, own: list[Event], aftermath: list[Event]) -> Verdict:
    """Add what else is known of the guilty ranks, and what became of the others."""
    ranks = verdict.ranks or _store_host(verdict) or _by_elimination(verdict, log, aftermath)
    victims = {rank for event in aftermath for rank in event.ranks} - set(ranks)
    notes = [f"{format_ranks(victims)} failed as a result"] if victims and ranks else []
    others: dict[str, set[int]] = {}
    for event in own:
        if event.raised and not event.is_vague and (elsewhere := set(event.ranks) - set(ranks)):
            others.setdefault(event.line.text, set()).update(elsewhere)
    for text, who in list(others.items())[:_MOST_OTHERS] if ranks else ():
        notes.append(f"{format_ranks(who)} also failed: {text}")
    hosts = {log.job.hosts[rank] for rank in ranks if rank in log.job.hosts}
    if verdict.is_own:
        first = verdict.events[0]
        hosts.update(filter(None, (first.line.host, first.exit.host if first.exit else None)))
    dumps = [dump for dump in log.dumps if dump.user_frame and dump.start.rank in (None, *ranks)]
    return replace(
        verdict,
        ranks=ranks,
        hosts=tuple(sorted(hosts)),
        dump=max(dumps, key=lambda dump: "Current thread" in dump.start.text, default=None),
        notes=tuple(notes),
    )


def _store_host(verdict: Verdict) -> tuple[int, ...]:
    """Of the ranks, only the first listens on the master's port."""
    raised = verdict.events[0].raised if verdict.suspects[0] == "port-in-use" else None
    return (0,) if raised and "in init_process_group" in raised.context else ()


def _by_elimination(verdict: Verdict, log: Log, aftermath: list[Event]) -> tuple[int, ...]:
    """Name the ranks behind an error that has no prefix, from the launcher's list of exits."""
    if not verdict.is_own or not all(event.ranks for event in aftermath):
        return ()
    ended = {
        rank
        for event in log.events
        if event.exit and not event.survived and event.rule is not exits.STOPPED
        if event.rule is exits.FAILED or not _was_stopped(event, log)
        for rank in event.ranks
    }
    return tuple(sorted(ended - {rank for event in aftermath for rank in event.ranks}))


def own_failures(failures: list[Event], log: Log) -> list[Event]:
    """The most telling first."""
    failures = [event for event in failures if event.rule.role is not Role.ECHO]
    if any(event.rule is TIMED_OUT for event in failures):  # They tell more of the same hang.
        failures = [event for event in failures if event.rule is not STACKS]
    if any(event.rule is OWN_CODE for event in failures):  # dmesg reaches back to other jobs.
        failures = [e for e in failures if e.raised or not _OF_THE_KERNEL.search(e.line.text)]
    past = _EarlierFailures(log, has_errors=any(not event.exit for event in failures))
    own = []
    for event in failures:
        past.add(event)
        if event.rule.role is not Role.AFTERMATH and not past.explains(event):
            own.append(event)
    return sorted(own, key=_precedence)


class _EarlierFailures:
    """What had gone wrong up to some failure."""

    def __init__(self, log: Log, *, has_errors: bool) -> None:
        self._log, self._has_errors = log, has_errors
        self._first: dict[str, Event] = {}  # By file.
        self._first_end: dict[str, Event] = {}  # The first that is no survivor's.
        self._hung: set[str] = set()  # The files in which a collective timed out.
        self._lost_peers: set[int] = set()  # The ranks that lost their peers.

    def add(self, event: Event) -> None:
        file = event.line.source
        self._first.setdefault(file, event)
        if event.rule.role is Role.AFTERMATH:
            self._lost_peers.update(event.ranks)
        else:
            self._first_end.setdefault(file, event)
        if event.rule is TIMED_OUT:
            self._hung.add(file)

    def explains(self, event: Event) -> bool:
        rule, file = event.rule, event.line.source
        first, has_hung = self._first[file], file in self._hung
        if rule in (exits.FAILED, NAN_LOSS):  # They stand only where there is nothing else.
            return True
        if first.is_stop and not first.exit and event.raised and not event.is_stop:
            # It was cut off in its work. But srun also cancels the tasks of a step that has failed.
            is_cut_off = not first.is_bare_stop or rule.confidence == "likely"
            if is_cut_off:
                return True
        if rule is exits.ABORTED:  # How a watchdog, or any C++ error, ends a process.
            return self._has_errors
        if rule in (exits.STOPPED, exits.KILLED):  # Also how a launcher ends the survivors.
            began = self._first_end[file] if rule is exits.KILLED and not has_hung else first
            return began.rule is not rule or _was_stopped(event, self._log)
        if event.is_stop:  # A scheduler also cancels a job that has hung or failed.
            end = self._first_end[file]
            has_crashed = bool(end.raised and end.raised.is_uncaught and not end.is_stop)
            return has_hung or has_crashed or (event.is_bare_stop and first is not event)
        if event.is_common and self._lost_peers.intersection(event.ranks):
            return True  # It went on without what the late rank was making.
        if event.exit or event.is_vague or event.is_unknown:
            # A rank that has lost its peers may fail again as it cleans up.
            return bool(self._lost_peers.intersection(event.ranks)) if event.ranks else has_hung
        return False


def _precedence(event: Event) -> tuple[int, bool, int]:
    """The first failure wins, unless a later one says more."""
    may_be_handled = bool(event.raised and event.raised.starts_in_a_library)
    return _vagueness(event), may_be_handled and not event.ranks, event.order


def _vagueness(event: Event) -> int:
    is_loose = event.is_unknown and not (event.raised and event.raised.frames)
    is_loose |= event.is_common and not event.raised  # It may have been handled.
    if is_loose or (event.is_vague and not event.exit) or event.rule is exits.STOPPED:
        return 3
    # The files' order is not that of time, and another node's failure causes all of these.
    if event.rule.cause in _BROKEN_BY_A_DEAD_PEER or event.is_bare_stop:
        return 2
    is_specific = not (event.is_unknown or event.is_common or event.exit)
    is_specific &= event.rule.cause not in _OF_TEARDOWN_OR_RESTART
    return 0 if is_specific and not event.is_stop else 1
