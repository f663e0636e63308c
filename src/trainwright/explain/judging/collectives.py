"""The collectives in which ranks were waiting when they gave up, and whether those agree."""

from __future__ import annotations

import re
from dataclasses import dataclass

from trainwright.explain.judging.verdict import Verdict
from trainwright.explain.reading.events import Event
from trainwright.findings.text import format_list, format_ranks
from trainwright.findings.vote import minority

_WORK = re.compile(r"SeqNum=(\d{1,18}), OpType=(\w+)(?=[,)])(?:, NumelIn=(\d+),)?")
_GROUP_RANK = re.compile(r"\bRank (\d{1,7})\]")
_GROUP = re.compile(r"\[PG (?:ID \d+ PG GUID |GUID )?(\w+)")
_COMPARED = re.compile(r"\b[Rr]ank (\d{1,7}) (?:has|is running)\b")
_CALL = re.compile(r"all_reduce|all_gather|broadcast|barrier|reduce_scatter|gather|scatter|reduce")
_PAIRWISE = re.compile(r"SEND|RECV|COALESCED|ALLTOALL|UNKNOWN")  # Healthy ranks differ in these.
_SAME_SIZE = ("ALLREDUCE", "BROADCAST", "ALLGATHER", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")


@dataclass(frozen=True)
class Wait:
    event: Event
    operation: str
    number: int | None = None  # Its place in its group. gloo does not say, but its calls block.
    size: str | None = None


def waits_in(aftermath: list[Event]) -> list[Wait]:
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


def has_groups(waits: list[Wait]) -> bool:
    """Whether the ranks waited in several process groups, each of which counts for itself."""
    groups = {group[1] for wait in waits if (group := _GROUP.search(wait.event.line.text))}
    return len(groups) > 1 or any(
        (within := _GROUP_RANK.search(wait.event.line.text))
        and wait.event.ranks != (int(within[1]),)
        for wait in waits
    )


def mismatch(waits: list[Wait]) -> Verdict | None:
    """Different operations at one place in a group's sequence. Different places prove nothing."""
    places: dict[int | None, dict[int, Wait]] = {}
    for wait in [] if has_groups(waits) else waits:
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
    sides: dict[str, list[int]] = {}
    is_one_operation = len({wait.operation for wait in by_rank.values()}) == 1
    for rank, wait in by_rank.items():
        is_sized = is_one_operation and wait.size and wait.operation in _SAME_SIZE
        call = wait.operation + (f" of {wait.size} elements" if is_sized else "")
        sides.setdefault(call, []).append(rank)
    return sides
