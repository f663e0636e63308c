"""An event is a rule's reading of an error, a printed line or an exit.

trainwright's own errors and reports, where a log quotes them, are taken as they stand.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from trainwright.explain import exits
from trainwright.explain.exits import Exit
from trainwright.explain.guesses import GUESSES
from trainwright.explain.lines import LONGEST, Line
from trainwright.explain.patterns import Patterns, compiled, lazy, search_parts
from trainwright.explain.rule import Role, Rule
from trainwright.explain.rules import COMMON, NO_GROUP, RULES, SHAPES
from trainwright.explain.tracebacks import Raised
from trainwright.findings import Confidence, Evidence, Finding, TrainwrightError
from trainwright.findings.catalogue import CAUSES
from trainwright.findings.text import printable

Matcher = Callable[[str], Iterator[tuple[Rule, re.Match[str]]]]

KNOWN_MESSAGES = Patterns((p, r) for r in RULES for p in r.patterns)
_PRECEDENCE = {rule: position for position, rule in enumerate((*RULES, *GUESSES))}

# An error that no rule knows is the job's own for certain only if the job's code raised it.
OWN_CODE = Rule(
    "user-exception",
    example="ZeroDivisionError: division by zero",
    alternatives=("driver-mismatch", "fabric-manager"),
)
UNFAMILIAR = replace(
    OWN_CODE,
    confidence="possible",
    alternatives=(*OWN_CODE.alternatives, "gpu-arch-unsupported"),
    why="no rule knows this error; if it also comes on one process, it is the code's own",
)

CUT_SHORT = Rule(
    "unknown-failure",
    example="Traceback (most recent call last):",
    says="a traceback is cut off before its exception",
    role=Role.ECHO,
    confidence="possible",
)
LAST_WORDS = Rule(
    "unknown-failure",
    role=Role.GUESS,
    confidence="possible",
    why="no rule knows this error, and the log shows no progress after it",
)

_WRAPPED_LINES = 5
_FEWEST_WORDS = 4
_FROM_SCHEDULER = ("terminated-externally", "host-oom", "node-lost")
_BUG = lazy(r"(Key|Type|Index|Name|Attribute|ZeroDivision|UnboundLocal|Syntax)Error\b")
_OF_THE_MACHINE = lazy(
    r"(?i)\b(cu(da|blas|dnn|fft|rand|solver|sparse)|gpus?|nccl|triton|driver|memory|errno"
    r"|install\w*|corrupt\w*)\b"
)
# The job's line called into C, which met something outside the program.
_OF_THE_OUTSIDE = lazy(
    r"(\w+\.)*(OS|IO|EOF|Unpickling|UnicodeDecode|Timeout|Connection\w*|BlockingIO|System)Error\b"
    r"|\w+\.error\b"
)
_RELAYS = lazy(r": Caught \w+ in ")  # The worker's own message follows, with the details.
_QUOTED_ERROR = r"(?-i:\b[A-Z]\w+Error): .*"
_SOURCE = lazy(r"\s*raise [\w.]+\(")  # Of a traceback whose start is missing.
_GOES_ON = lazy(r"(?i)^(continuing|ignoring|skipping)\b|\b(falling back|retrying)\b")
_CALLED_ERROR = lazy(
    r"\[[EF]\d* |\b(?:ERROR|FATAL|CRITICAL)\b|NCCL WARN (?:Cuda|NET/IB|NET/OFI Req)"
)
_CALLED_HARMLESS = lazy(
    r"\b\w*Warning\b|\b(WARNING|INFO|DEBUG)\b|\bwarning:|\[W\d* |^W\d{4} |\bW tensorflow"
    r"|(?i:\bretry(ing)?\b(?! count)|\bskipping\b|\bfalling back|\bignor(ed|ing)\b)"
)

_CAUSE = r"\[(?P<cause>[a-z0-9]+(-[a-z0-9]+)+)\]"
HEADLINES = Patterns.of(
    rf"^(?P<severity>error|warning|note){_CAUSE}"
    r"( \((?P<confidence>likely|possible)\))?: (?P<summary>.*)"
)

_MOST_VERDICTS = 8
_LONGEST_REPORT = 80
_OWN_ERROR = lazy(rf"[\w.]+: {_CAUSE} ")
_BODY = lazy(r"  (?:seen|why|fix|note|more): | {4}")
_LEADING_RANK = lazy(r"rank (\d{1,7})\b")


@dataclass(slots=True)
class Event:
    rule: Rule
    line: Line
    summary: str
    raised: Raised | None = None
    exit: Exit | None = None
    ranks: tuple[int, ...] = ()
    words: str = ""  # Those of the line that its rule matched.
    message: str = ""  # All the lines of the exception that it reads.
    shape: Rule | None = None  # What kind of slip it is, where the job's own code made it.
    is_fatal: bool = False  # Unless the job went on, it failed here.
    is_warning: bool = False  # The program itself called it harmless.
    order: int = 0
    steps: int = 0  # The steps that its file had shown before it.
    survived: bool = False  # The job went on afterwards.

    @property
    def is_by_class(self) -> bool:
        """Whether only the exception's class was recognised, which proves no cause."""
        return self.words.endswith("Error") and " " not in self.words

    @property
    def confidence(self) -> Confidence:
        is_capped = self.is_by_class and self.rule.confidence == "proven"
        return "likely" if is_capped else self.rule.confidence

    @property
    def is_vague(self) -> bool:
        """Whether its message has several causes."""
        return self.rule.confidence == "possible" and not self.is_unknown

    @property
    def is_stop(self) -> bool:
        return self.rule.cause == "terminated-externally"

    @property
    def is_from_scheduler(self) -> bool:
        """Whether it is the word of a scheduler or the kernel that the job was ended."""
        return self.rule.role is Role.FATAL and self.rule.cause in _FROM_SCHEDULER

    @property
    def is_bare_stop(self) -> bool:
        """Whether it is a signal from outside that gives no reason."""
        return self.is_stop and self.rule.confidence != "proven"

    @property
    def is_common(self) -> bool:
        """Whether healthy programs also meet this error, and handle it."""
        return self.rule in COMMON or self.rule.cause == "missing-module"

    @property
    def is_the_jobs(self) -> bool:
        """Whether the job's code worded this error itself, or made a slip in plain Python."""
        raised = self.raised
        if not (raised and raised.is_in_own_code):
            return False
        return raised.statement.startswith(("raise", "assert")) or bool(_BUG.match(self.line.text))

    @property
    def is_unknown(self) -> bool:
        """Whether it is an exception whose message no rule knows."""
        return self.rule.cause == "user-exception" or self.rule.role is Role.GUESS


def read_error(raised: Raised) -> Event:
    """The reading of the exception that matters in a chain."""
    if not raised.exceptions:
        return Event(CUT_SHORT, raised.start, CUT_SHORT.says, raised, is_fatal=True)
    event, last = _most_specific(raised), raised.exceptions[-1]
    if event.is_common and event.line.number < last.number and _is_bug(raised):
        event = _unmatched(raised)  # The first error was expected, and its handler has a bug.
    elif raised.interrupted and (event.rule.role is Role.AFTERMATH or event.rule is NO_GROUP):
        first = _most_specific(raised.interrupted)
        event = first if first.is_unknown else event  # Cleaning up after it failed too.
    lines = raised.lines_from(last if event.is_unknown else event.line)
    event.message = "\n".join(line.text for line in lines)[:LONGEST]
    goes_on = any(_GOES_ON.search(line.text) for line in raised.lines_from(last)[1:2])
    event.is_warning = raised.was_handled or goes_on or event.rule.role is Role.NOISE
    # A thread's death ends no job, but one that runs into a limit leaves it hanging.
    is_aside = raised.is_in_thread and (event.is_unknown or event.is_vague)
    event.is_fatal = not (event.is_warning or is_aside)
    return event


def _most_specific(raised: Raised) -> Event:
    context, last = raised.context, raised.exceptions[-1]
    # A terminal, or rich, may have broken the message in the middle of a phrase.
    rejoined = " ".join(line.text.strip() for line in raised.lines_from(last)[:_WRAPPED_LINES])
    event = (
        _best(KNOWN_MESSAGES.matches, raised.messages, context)
        or _best(KNOWN_MESSAGES.matches, [replace(last, text=rejoined[:LONGEST])], context)
        or _guess([*raised.exceptions[-2:-1], replace(last, text=raised.message)], context)
        or _unmatched(raised)
    )
    if event.rule in SHAPES and raised.is_in_own_code:
        is_meant = raised.statement.startswith(("raise", "assert"))
        event = replace(_unmatched(raised), shape=None if is_meant else event.rule)
    summary = raised.message if event.is_unknown else event.summary
    return replace(event, summary=summary, raised=raised)


def _is_bug(raised: Raised) -> bool:
    """Whether the last exception was an accident, and no rewording of the one before."""
    is_unmeant = raised.is_in_users_code and raised.statement and "raise" not in raised.statement
    return bool(_BUG.match(raised.exceptions[-1].text) or (raised.interrupted and is_unmeant))


def read_printed(line: Line) -> Event | None:
    """The reading of a line that is part of no traceback."""
    event = next(_readings(KNOWN_MESSAGES.matches, line, line.text), None)
    if event is None or event.rule.role is Role.NOISE or _SOURCE.match(line.text):
        return None
    # Launchers log the signal that ends them, or the loss of a node, as a mere warning.
    if not (event.is_stop or (event.is_from_scheduler and event.rule.cause == "node-lost")):
        event.is_warning = _CALLED_HARMLESS.search(line.text) is not None
    is_logged_so = line.is_error or bool(_CALLED_ERROR.search(line.text))
    is_called_error = event.rule.role is Role.ERROR and is_logged_so
    is_failure = (is_called_error and not event.is_vague) or event.rule.role in (
        Role.FATAL,
        Role.AFTERMATH,
    )
    event.is_fatal = is_failure and not event.is_warning
    return event


def read_error_line(line: Line) -> Event:
    """A printed error that no rule knows, with what its words suggest."""
    quoted = compiled(_QUOTED_ERROR).search(line.text)
    error = replace(line, text=quoted[0]) if quoted else line
    event = _guess([error], line.text) or Event(LAST_WORDS, line, "")
    return replace(event, line=line, summary=line.text)


def read_piece(line: Line) -> Event | None:
    """A few bare words, as a piece of the only known message that holds them, or by a guess."""
    words = line.text.strip(" .\"'").lower()
    if len(words.split()) < _FEWEST_WORDS:
        return None
    rules = [rule for rule in RULES if rule.role is Role.ERROR and words in rule.example.lower()]
    if len(rules) == 1:
        return Event(rules[0], line, rules[0].summary)
    return None if (guessed := read_error_line(line)).rule is LAST_WORDS else guessed


def is_harmless(line: Line) -> bool:
    """Whether healthy jobs print this line, or it says itself that the job goes on."""
    readings = _readings(KNOWN_MESSAGES.matches, line, line.text)
    is_noise = any(event.rule.role in (Role.NOISE, Role.HINT) for event in readings)
    return is_noise or _CALLED_HARMLESS.search(line.text) is not None


def read_exit(exit: Exit) -> Event:
    rule = exits.BY_SIGNAL.get(-exit.status, exits.FAILED)
    summary = rule.summary.format(signal=exit.signal_name)
    return Event(rule, exit.line, summary, exit=exit, is_fatal=True)


def _guess(lines: list[Line], context: str) -> Event | None:
    """The first that fits, so that the patterns of the rest are never compiled."""

    def matches(rule: Rule, text: str) -> Iterator[tuple[Rule, re.Match[str]]]:
        return ((rule, match) for p in rule.patterns if (match := search_parts(p, text)))

    return next(filter(None, (_best(partial(matches, r), lines, context) for r in GUESSES)), None)


def _best(matches: Matcher, lines: list[Line], context: str) -> Event | None:
    readings = (event for line in lines for event in _readings(matches, line, context))
    known = (event for event in readings if _applies_to_exceptions(event.rule))
    return min(known, key=_preference, default=None)


def _preference(event: Event) -> tuple[int, bool, bool]:
    return _PRECEDENCE[event.rule], _RELAYS.search(event.line.text) is not None, event.is_by_class


def _applies_to_exceptions(rule: Rule) -> bool:
    return rule.role is not Role.HINT and (rule.role is not Role.NOISE or bool(rule.within))


def _readings(matches: Matcher, line: Line, context: str) -> Iterator[Event]:
    for rule, match in matches(line.text):
        if rule.within and not compiled(rule.within).search(context):
            continue
        if rule.unless and compiled(rule.unless).search(context):
            continue
        groups = match.groupdict()
        detail = f" ({groups['it'].strip('(). ')})" if groups.get("it") else ""
        ranks = exits.expanded(groups.get("ranks") or "")
        yield Event(rule, line, rule.summary + detail, ranks=ranks, words=match[0])


def _unmatched(raised: Raised) -> Event:
    last = raised.exceptions[-1]
    is_plain = _BUG.match(last.text) or not _OF_THE_MACHINE.search(last.text)
    is_plain = is_plain and last.text != "AssertionError"  # It does not say what it checked.
    is_plain = is_plain and ("raise" in raised.statement or not _OF_THE_OUTSIDE.match(last.text))
    rule = OWN_CODE if is_plain and raised.is_in_own_code else UNFAMILIAR
    return Event(rule, last, raised.message, raised)


def read_own_error(raised: Raised) -> Event | None:
    """The finding that an exception of ours carries in its text, anywhere in the chain."""
    for line in reversed(raised.exceptions):
        named = _OWN_ERROR.match(line.text)
        if named and (named["cause"] in CAUSES or "TrainwrightError" in named[0]):
            text = "\n".join(part.text for part in raised.lines_from(line))
            finding = TrainwrightError(printable(text)).finding
            rule = Rule(finding.cause, step=next(iter(finding.fixes), None))
            return Event(rule, line, finding.summary, raised, is_fatal=not raised.was_handled)
    return None


class ReportReader:
    """Takes a printed report's errors as they stand, and hides all of it from the rules."""

    def __init__(self, verdicts: list[Finding]) -> None:
        self._verdicts = verdicts
        self._headline: Line | None = None
        self._in_summary = False

    def take(self, line: Line) -> bool:
        """Whether `line` belongs to a report."""
        headline = HEADLINES.first(line.text)
        if headline and headline["cause"] in CAUSES:
            self._begin(headline, line)
            return True
        if not self._headline or line.writer != self._headline.writer:
            return False
        if line.number - self._headline.number > _LONGEST_REPORT or not _BODY.match(line.text):
            self._headline = None
            return False
        self._in_summary &= line.text.startswith("    ")
        if self._in_summary:
            last = self._verdicts[-1]
            self._verdicts[-1] = replace(last, summary=f"{last.summary} {line.text.strip()}")
        return True

    def _begin(self, headline: re.Match[str], line: Line) -> None:
        self._headline = line
        self._in_summary = headline["severity"] == "error" and len(self._verdicts) < _MOST_VERDICTS
        if self._in_summary:
            rank = _LEADING_RANK.match(headline["summary"])
            finding = Finding(
                headline["cause"],
                headline["summary"],
                confidence=cast(Confidence, (headline["confidence"] or "proven").lower()),
                ranks=(int(rank[1]),) if rank else (),
                evidence=(Evidence(line.text, line.source, line.number),),
            )
            self._verdicts.append(finding)
