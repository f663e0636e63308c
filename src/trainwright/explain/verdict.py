"""A conclusion about a log, and the findings that state it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from trainwright.explain import leads
from trainwright.explain.events import Event
from trainwright.explain.libraries import library_of
from trainwright.explain.lines import LONGEST as LONGEST_LINE
from trainwright.explain.lines import Line
from trainwright.explain.patterns import lazy
from trainwright.explain.rule import Role, Rule, Stated
from trainwright.explain.rules import OF_LIBRARIES, SHAPES
from trainwright.explain.tracebacks import Raised
from trainwright.findings import Confidence, Evidence, Finding, Fix, Platform
from trainwright.findings.catalogue import CAUSES, fixes_for
from trainwright.findings.fixes import Wanted, limit_fixes
from trainwright.findings.text import excerpt, format_ranks, printable

_MOST_SUSPECTS = 4
_MOST_QUOTES = 5
_OF_THE_CALLER = ("user-exception", "config-invalid", "dtype-mismatch", "library-limit")
_UNEXPLAINED = ("user-exception", "unknown-failure")
_LACKS_A_NAME = lazy(r"import|No module|attribute|argument|defined|KeyError|[Mm]odel|Transformers")
_WHOLE_TRACEBACK = Fix("many faults end in these words: explain the whole traceback, which decides")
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
            event.confidence,
            event.summary,
            (event,),
            ranks=tuple(sorted({rank for other in alike for rank in other.ranks})),
            fix=rule.step,
            alternatives=rule.alternatives,
            is_own=True,
        )

    def in_doubt(self, deciding: Fix | None, *likelier: str) -> Verdict:
        """Merely possible, with the step that would decide and any suspects that come first."""
        suspects = tuple(dict.fromkeys((*likelier, *self.suspects)))
        return replace(self, suspects=suspects, confidence="possible", fix=deciding)

    def at_most_likely(self) -> Verdict:
        return self if self.confidence == "possible" else replace(self, confidence="likely")

    def findings(
        self, platform: Platform, versions: Stated, *, name_ranks: bool = True
    ) -> list[Finding]:
        """One finding or, where the log does not decide, one for each suspect."""
        verdict, exact = self, self._exact_fix(versions)
        is_general = exact and exact.command and not self.events[0].rule.library
        if is_general and self.suspects[0] in _UNEXPLAINED:
            sure: Confidence = "likely" if self.confidence == "proven" else self.confidence
            verdict = replace(self, suspects=("version-mismatch",), confidence=sure)
        return verdict._findings(exact, platform, versions, name_ranks)

    def _findings(
        self, exact: Fix | None, platform: Platform, versions: Stated, name_ranks: bool
    ) -> list[Finding]:
        cause, *others = self.suspects[:_MOST_SUSPECTS]
        summary = cleaned(self.summary)
        if name_ranks and self.is_own and self.ranks:
            summary = f"{format_ranks(self.ranks)}: {summary}"
        if others and CAUSES[cause].title not in summary:
            summary = (
                f"{summary}{'' if summary.endswith('.') else '.'} Perhaps {CAUSES[cause].title}"
            )
        rule = self._rule_for(cause)
        vague = (_other_versions(self.events[0]), _WHOLE_TRACEBACK) if exact else ()
        fixes = [fix for fix in self._fixes(rule, platform, versions) if fix not in vague]
        fixes.insert(1 if rule.library and rule.confidence == "proven" else 0, exact)
        first = Finding(
            cause,
            summary,
            confidence=self.confidence,
            ranks=self.ranks,
            hosts=tuple(map(cleaned, self.hosts)),
            evidence=tuple(dict.fromkeys(self._evidence()))[:_MOST_QUOTES],
            why=rule.why or (CAUSES[cause].why if cause in CAUSES else ""),
            fixes=tuple(dict.fromkeys(filter(None, fixes))),
            notes=(*map(cleaned, self.notes), *(f"source: {url}" for url in rule.sources[:1])),
        )
        return [first, *(self._alternative(other, first, platform) for other in others)]

    def _exact_fix(self, versions: Stated) -> Fix | None:
        """For a name that is missing: the file that hides it, or the releases that have it."""
        if not (self.events and self.is_own):
            return None
        error = self.events[0]
        text = f"{error.line.text}\n{error.message}"
        knows_better = error.rule.changes_versions and error.rule.confidence == "proven"
        if knows_better or not _LACKS_A_NAME.search(text):
            return None
        from trainwright.explain import drift  # Few logs need it.

        return leads.hiding(text, error.raised) or drift.advice(text, error.raised, versions)

    def _rule_for(self, cause: str) -> Rule:
        """The rule of the message that showed this cause; an empty one if none did."""
        rules = [event.rule for event in self.events if event.rule.cause == cause]
        return max(rules, key=lambda rule: bool(rule.fixes), default=Rule(cause))

    def _fixes(self, rule: Rule, platform: Platform, versions: Stated) -> Iterator[Fix | None]:
        error = self.events[0] if self.events and self.is_own else None
        advice = leads.advice_in(error.message or error.line.text) if error else None
        is_open = self.confidence == "possible"
        if error and not advice and rule in SHAPES and not (error.raised and error.raised.frames):
            yield _WHOLE_TRACEBACK
        if self.suspects[:2] == ("shm-exhausted", "memlock-limit"):  # One restart rules out both.
            yield from (self.fix, *limit_fixes(platform, Wanted.shm() | Wanted(memlock=True)))
            yield from rule.fixes_with(versions)
        elif rule.fixes:
            yield from (advice if is_open else None, self.fix, *rule.fixes_with(versions))
            yield _other_versions(error) if error and _may_be_a_librarys_bug(error, rule) else None
        elif error and error.is_unknown:
            general, others = fixes_for(rule.cause, platform), _other_versions(error)
            is_own = error.raised and error.raised.is_in_own_code
            yield from (advice, self.fix, None if is_own else others, *general)
            yield from error.shape.fixes if error.shape else [others]
        else:
            # A limit is raised in the platform's own way, whatever the message says.
            has_limit = rule.cause in CAUSES and CAUSES[rule.cause].limit
            yield self.fix or (None if has_limit else advice)
            yield from fixes_for(rule.cause, platform)
        if error and (is_open or not rule.fixes) and error.is_unknown and not error.is_the_jobs:
            yield leads.search(error.summary, leads.raiser(error.raised, error.summary)[0])

    def _alternative(self, cause: str, first: Finding, platform: Platform) -> Finding:
        return Finding(
            cause,
            f"or perhaps {CAUSES[cause].title}",
            confidence="possible",
            ranks=first.ranks,
            evidence=first.evidence[:1],
            fixes=(self._rule_for(cause).fixes or fixes_for(cause, platform))[:2],
        )

    def _evidence(self) -> Iterator[Evidence]:
        for event in self.events:
            yield quote(event.line, event.words)
            yield from _users_frame(event.raised)
            yield from _librarys_frame(event)
        yield from _users_frame(self.dump)
        yield from map(quote, self.lines)


def restated(finding: Finding, platform: Platform) -> Finding:
    """A finding that was read back from its printed headline, with its advice again."""
    rules = (r for r in OF_LIBRARIES if r.cause == finding.cause and r.summary in finding.summary)
    rule = next(rules, Rule(finding.cause))
    return replace(
        finding,
        summary=cleaned(finding.summary),
        evidence=tuple(replace(item, text=cleaned(item.text)) for item in finding.evidence),
        why=rule.why or CAUSES[finding.cause].why,
        fixes=rule.fixes or fixes_for(finding.cause, platform),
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


def _other_versions(error: Event) -> Fix | None:
    return None if error.is_the_jobs else leads.other_versions(error.raised, error.summary)


def _may_be_a_librarys_bug(error: Event, rule: Rule) -> bool:
    """Whether a message blames its caller, that may be a library, and its fixes overlook this."""
    is_sure = rule.confidence == "proven" or rule.cause not in _OF_THE_CALLER
    frames = error.raised.frames if error.raised else ()
    is_between = any(library_of(frame.file) not in ("", "torch") for frame in frames)
    return (is_between or rule.role is Role.GUESS) and not (is_sure or rule.changes_versions)


def _librarys_frame(event: Event) -> Iterator[Evidence]:
    if (raised := event.raised) and event.is_unknown:
        library, frame = leads.raiser(raised, event.summary)
        if frame and frame is not raised.user_frame:
            file = frame.file.replace("\\", "/").rpartition("-packages/")[2]
            text = cleaned(f"at {file}:{frame.line}, where {library} raised it")
            yield Evidence(text, raised.start.source, frame.seen_at)


def _users_frame(raised: Raised | None) -> Iterator[Evidence]:
    if raised and (frame := raised.user_frame):
        place = ":".join(filter(None, (frame.file, frame.line)))
        function = f", in {frame.function}" if frame.function else ""
        statement = f": {raised.statement}" if raised.statement else ""
        text = cleaned(f"at {place}{function}{statement}")
        yield Evidence(text, raised.start.source, frame.seen_at)
