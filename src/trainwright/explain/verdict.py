"""A conclusion about a log, and the findings that state it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from trainwright.explain.events import Event
from trainwright.explain.lines import LONGEST as LONGEST_LINE
from trainwright.explain.lines import Line
from trainwright.explain.rule import Role
from trainwright.explain.tracebacks import Raised
from trainwright.findings import Confidence, Evidence, Finding, Fix, Platform
from trainwright.findings.catalogue import CAUSES, fixes_for
from trainwright.findings.fixes import Wanted, limit_fixes
from trainwright.findings.text import excerpt, format_ranks, printable

_MOST_SUSPECTS = 4
_MOST_QUOTES = 5
_LONGEST, _ROOM_FOR_A_MESSAGE, _LEAD_IN = 300, 80, 60


@dataclass(frozen=True)
class Verdict:
    suspects: tuple[str, ...]  # Most probable first. Only a `possible` verdict has several.
    confidence: Confidence
    summary: str
    events: tuple[Event, ...]
    lines: tuple[Line, ...] = ()  # Further evidence.
    ranks: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()
    dump: Raised | None = None
    fix: Fix | None = None
    alternatives: tuple[str, ...] = ()  # Causes that are worth naming only if the log shows them.
    notes: tuple[str, ...] = ()
    is_own: bool = False  # The ranks failed by themselves; the summary reads on after "rank 2: ".

    @classmethod
    def of(cls, event: Event, alike: list[Event] | None = None) -> Verdict:
        """What the event's rule says. `alike` are the events of all ranks that failed so."""
        rule, alike = event.rule, [event] if alike is None else alike
        others = (
            rule.alternatives if event.is_vague else rule.alternatives[: rule.role is Role.GUESS]
        )
        return cls(
            (rule.cause, *others),
            rule.confidence,
            event.summary,
            (event,),
            ranks=tuple(sorted({rank for other in alike for rank in other.ranks})),
            fix=rule.fix,
            alternatives=rule.alternatives,
            is_own=True,
        )

    def in_doubt(self, deciding: Fix | None, *likelier: str) -> Verdict:
        """Merely possible, with the step that would decide and any suspects that come first."""
        suspects = tuple(dict.fromkeys((*likelier, *self.suspects)))
        return replace(self, suspects=suspects, confidence="possible", fix=deciding)

    def at_most_likely(self) -> Verdict:
        return self if self.confidence == "possible" else replace(self, confidence="likely")

    def findings(self, platform: Platform, *, name_ranks: bool = True) -> list[Finding]:
        """One finding or, where the log does not decide, one for each suspect."""
        cause, *others = self.suspects[:_MOST_SUSPECTS]
        summary = cleaned(self.summary)
        if name_ranks and self.is_own and self.ranks:
            summary = f"{format_ranks(self.ranks)}: {summary}"
        if others and CAUSES[cause].title not in summary:
            summary = (
                f"{summary}{'' if summary.endswith('.') else '.'} Perhaps {CAUSES[cause].title}"
            )
        first = Finding(
            cause,
            summary,
            confidence=self.confidence,
            ranks=self.ranks,
            hosts=tuple(map(cleaned, self.hosts)),
            evidence=tuple(dict.fromkeys(self._evidence()))[:_MOST_QUOTES],
            why=CAUSES[cause].why if cause in CAUSES else "",
            fixes=(*filter(None, [self.fix]), *self._remedies(platform)),
            notes=tuple(map(cleaned, self.notes)),
        )
        return [first, *(_alternative(other, first, platform) for other in others)]

    def _remedies(self, platform: Platform) -> tuple[Fix, ...]:
        if self.suspects[:2] == ("shm-exhausted", "memlock-limit"):  # One restart rules out both.
            return limit_fixes(platform, Wanted.shm() | Wanted(memlock=True))
        return fixes_for(self.suspects[0], platform)

    def _evidence(self) -> Iterator[Evidence]:
        for event in self.events:
            yield quote(event.line, event.words)
            yield from _users_frame(event.raised)
        yield from _users_frame(self.dump)
        yield from map(quote, self.lines)


def restated(finding: Finding, platform: Platform) -> Finding:
    """A finding that was read back from its printed headline, with the catalogue's advice."""
    return replace(
        finding,
        summary=cleaned(finding.summary),
        evidence=tuple(replace(item, text=cleaned(item.text)) for item in finding.evidence),
        why=CAUSES[finding.cause].why,
        fixes=fixes_for(finding.cause, platform),
    )


def quote(line: Line, words: str = "") -> Evidence:
    return Evidence(cleaned(line.text, words), line.source, line.number)


def cleaned(text: str, showing: str = "") -> str:
    """One short line that is safe to print, from where it keeps `showing` in view."""
    text = excerpt(" ".join(printable(text).split()), LONGEST_LINE)
    start = text.find(" ".join(showing.split()))
    if len(text) > _LONGEST and start > _LONGEST - _ROOM_FOR_A_MESSAGE:
        text = "..." + text[start - _LEAD_IN :]
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 3]}..."


def _alternative(cause: str, first: Finding, platform: Platform) -> Finding:
    return Finding(
        cause,
        f"or perhaps {CAUSES[cause].title}",
        confidence="possible",
        ranks=first.ranks,
        evidence=first.evidence[:1],
        fixes=fixes_for(cause, platform)[:2],
    )


def _users_frame(raised: Raised | None) -> Iterator[Evidence]:
    if raised and (frame := raised.user_frame):
        place = ":".join(filter(None, (frame.file, frame.line)))
        function = f", in {frame.function}" if frame.function else ""
        statement = f": {raised.statement}" if raised.statement else ""
        text = cleaned(f"at {place}{function}{statement}")
        yield Evidence(text, raised.start.source, frame.seen_at)
