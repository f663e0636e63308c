"""Explain logs, and name each that could not be read to its end."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

from trainwright.explain.judging.judge import judge
from trainwright.explain.reading.reader import Reader
from trainwright.explain.reading.sources import Empty, NotText, Source, find_sources
from trainwright.findings import Finding, Fix, Report
from trainwright.findings.text import format_list

_MOST_NAMED = 3
_AS_TEXT = Fix(
    "give the job's output as text or gzip, with its standard error, where the errors go:",
    "YOUR LAUNCH COMMAND 2>&1 | tee job.log",
)


def explain_files(names: Iterable[str]) -> Report:
    """One report on all these files and folders, as the output of one job. `-` is stdin."""
    return explain_sources(find_sources(names))


def explain_sources(sources: Sequence[Source]) -> Report:
    reader = Reader()
    empty: list[str] = []
    unreadable: list[str] = []
    ends: list[str] = []
    for source in sources:
        on_break = partial(ends.append, f"the end of {source.name} is damaged or missing")
        try:
            reader.read(source.blocks(on_break), source.name, source.rank)
        except NotText as reason:
            (empty if isinstance(reason, Empty) else unreadable).append(f"{source.name} {reason}")
    if len(empty) + len(unreadable) == len(sources):
        return Report.of([_not_read("nothing to explain", unreadable + empty)])
    report = judge(reader.log)
    if left_out := unreadable + ends:
        return Report.of([*report.findings, _not_read("left out", left_out)])
    return report


def _not_read(outcome: str, reasons: list[str]) -> Finding:
    """A warning, since what was not read shows no healthy job either."""
    more = [f"{len(reasons) - _MOST_NAMED:,} more"] if reasons[_MOST_NAMED:] else []
    summary = f"{outcome}: {format_list(reasons[:_MOST_NAMED] + more)}"
    return Finding("not-checked", summary, "warning", fixes=(_AS_TEXT,))
