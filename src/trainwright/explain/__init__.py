"""The root cause from any training log, or an honest "cannot tell".

`reading` turns text into events by the `rules`, and `judging` turns those into findings.
"""

from __future__ import annotations

from trainwright.explain.files import explain_sources
from trainwright.explain.judging.judge import root_cause
from trainwright.explain.judging.verdict import restated
from trainwright.explain.reading.reader import Log, Reader
from trainwright.explain.reading.sources import Source
from trainwright.explain.rule import Role
from trainwright.findings import Finding, Platform, Report

__all__ = ["explain", "is_aftermath", "own_failure"]


def explain(text: str | bytes) -> Report:
    """The report on a log that is held in memory. Print it, or take its `to_dict()`."""
    stored = text if isinstance(text, bytes) else text.encode(errors="replace")
    return explain_sources([Source("log", None, stored)])


def own_failure(text: str, *, source: str, platform: Platform) -> Finding | None:
    """What one rank's output shows to have gone wrong in that rank itself.

    None if it shows nothing, or only what a peer's failure did to it. The summary reads on after
    "rank 2: ".
    """
    log = _read(text, source)
    if log.verdicts:
        return restated(log.verdicts[0], platform)
    verdict = root_cause(log)
    return verdict.findings(platform, name_ranks=False)[0] if verdict and verdict.is_own else None


def is_aftermath(text: str) -> bool:
    """Whether the last error in one rank's output is what a peer's death or absence causes."""
    events = _read(text, "log").events
    errors = [e for e in events if e.is_fatal and not (e.exit or e.survived)]
    return bool(errors) and errors[-1].rule.role is Role.AFTERMATH


def _read(text: str, source: str) -> Log:
    reader = Reader()
    reader.read([text.encode(errors="replace")], source)
    return reader.log
