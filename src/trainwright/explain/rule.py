"""What one message of a program means and what mends it, and the file format that says so."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from trainwright.explain.patterns import lazy
from trainwright.findings import Confidence, Fix
from trainwright.findings.catalogue import CAUSES

Stated = Collection[tuple[str, str]]  # The libraries and versions that a log names.

_RELEASES = lazy(r"(?P<library>\S+) (?P<before>before )?(?P<at>[\d.]+)(?P<later> or later)?")
_WORDINGS = lazy(r"\nmatch: (.*)")
_STANDING = lazy(r"\n(role|confidence|name): (.*)")


class Role(Enum):
    ERROR = auto()  # A failure when it is raised. Merely printed, it can only explain another.
    FATAL = auto()  # A failure even when it is only printed.
    GUESS = auto()  # Too loose for any line but an exception that no other rule reads.
    HINT = auto()  # Harmless alone; decides between the causes that a failure could have.
    AFTERMATH = auto()  # What a rank says when a peer died or never came.
    ECHO = auto()  # A launcher saying that a child failed, or a child obeying it.
    NOISE = auto()  # Looks like an error, and healthy jobs print it.


_ROLES = {role.name.lower(): role for role in Role}


@dataclass(eq=False, slots=True)
class Rule:
    """The wordings of one message, the cause that it shows, and its own advice.

    A pattern is a case-insensitive regular expression for one line. Its literal words must be
    whole words of that line, and it needs at least one. A group named `it` is added to the
    summary, and the numbers in one named `ranks` are the guilty ranks.
    """

    cause: str
    patterns: list[str] = field(default_factory=list)
    example: str = ""
    says: str = ""  # The summary, where the cause's title is not enough.
    role: Role = Role.ERROR
    confidence: Confidence = "proven"
    within: str = ""  # Must also be found in the traceback: its frames or its messages.
    unless: str = ""  # Must not be found there.
    alternatives: tuple[str, ...] = ()  # Other causes of this message, which the log may show.
    why: str = ""  # In place of the cause's.
    step: Fix | None = None  # Goes before all fixes. If in doubt, the step that decides.
    fixes: tuple[Fix, ...] = ()  # In place of the cause's.
    versions: dict[Fix, str] = field(default_factory=dict)  # The releases that a fix is for.
    changes_versions: bool = False  # One of its fixes is to use other releases.
    sources: tuple[str, ...] = ()  # The addresses of what the fixes rest on.
    library: str = ""
    name: str = ""  # Only where a judge asks for this very rule.

    @property
    def summary(self) -> str:
        return self.says or CAUSES[self.cause].title

    def fixes_with(self, stated: Stated) -> tuple[Fix, ...]:
        """Without those that are for other releases than a log states, unless all are."""
        apt = (f for f in self.fixes if f not in self.versions or _fits(self.versions[f], stated))
        return tuple(apt) or self.fixes


def _fits(releases: str, stated: Stated) -> bool:
    """Whether any stated version of the library is among these releases, or none is stated."""
    wanted = _releases(releases)
    at, library = _numbers(wanted["at"]), wanted["library"].lower().replace("-", "_")
    found = [_numbers(version)[: len(at)] for name, version in stated if name == library]
    return not found or any(
        n < at if wanted["before"] else n >= at if wanted["later"] else n == at for n in found
    )


def _releases(text: str) -> re.Match[str]:
    if not (match := _RELEASES.match(text)):
        raise ValueError(f"{text!r} is not `NAME 1.2`, `NAME 1.2 or later` or `NAME before 1.2`")
    return match


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def parse(text: str, library: str = "") -> Iterator[Rule]:
    """The rules of a `.rules` file, whose format docs/explain.md gives."""
    for block in text.replace("\n    ", " ").split("\n\n"):
        while block.startswith(("#", "\n")):
            block = block.partition("\n")[2]
        if block:
            yield _Skimmed.of(block, library)


class _Skimmed(Rule):
    """A rule of which only what finds and ranks it is read, until more is asked for."""

    __slots__ = ("_block",)
    _block: str

    @classmethod
    def of(cls, block: str, library: str) -> Rule:
        rule = cls.__new__(cls)
        rule._block, rule.library, rule.cause = block, library, block[1 : block.find("]")]
        rule.patterns = _WORDINGS.findall(block)
        given = dict(_STANDING.findall(block))
        rule.name, rule.confidence = given.get("name", ""), given.get("confidence", "proven")
        if role := _ROLES.get(given.get("role", "error")):
            rule.role = role
        return rule

    def __getattr__(self, name: str) -> object:
        if name not in Rule.__dataclass_fields__:
            raise AttributeError(name)
        lines = [line for line in self._block.splitlines() if not line.startswith("#")]
        try:
            whole = _rule(lines, self.library)
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"the rule {lines[0]!r} is malformed: {error}") from None
        for key in Rule.__dataclass_fields__:
            setattr(self, key, getattr(whole, key))
        return getattr(whole, name)


def _rule(lines: list[str], library: str) -> Rule:
    cause, says = lines[0].removeprefix("[").split("]", 1)
    patterns, example, sources = [], [], []
    advice: list[list[str]] = []  # The key, the text and the command of each.
    versions: dict[int, str] = {}  # By place in `advice`.
    fields: dict[str, Any] = {}
    for line in lines[1:]:
        key, value = line.split(": ", 1)
        if key == "match":
            patterns.append(value)
        elif key == "example":
            example.append(value)
        elif key == "source":
            sources.append(value)
        elif key in ("step", "fix"):
            advice.append([key, value])
        elif key == "command":
            advice[-1].append(value)
        elif line == "versions: other":
            fields["changes_versions"] = True
        elif key == "versions":
            advice[-1][1] = f"with {value}: {advice[-1][1]}"
            versions[len(advice) - 1] = _releases(value).string
        elif key == "role":
            fields[key] = _ROLES[value]
        else:
            fields[key] = tuple(value.split()) if key == "alternatives" else value
    fields["versions"] = {Fix(*advice[place][1:]): text for place, text in versions.items()}
    step = Fix(*advice.pop(0)[1:]) if advice and advice[0][0] == "step" else None
    return Rule(
        cause,
        patterns,
        "\n".join(example),
        says.strip(),
        step=step,
        fixes=tuple([Fix(*parts[1:]) for parts in advice]),
        sources=tuple(sources),
        library=library,
        **fields,
    )
