"""What one message of a program means."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from trainwright.findings import Confidence, Fix
from trainwright.findings.catalogue import CAUSES


class Role(Enum):
    ERROR = auto()  # A failure when it is raised. Merely printed, it can only explain another.
    FATAL = auto()  # A failure even when it is only printed.
    GUESS = auto()  # Too loose for any line but an exception that no other rule reads.
    HINT = auto()  # Harmless alone; decides between the causes that a failure could have.
    AFTERMATH = auto()  # What a rank says when a peer died or never came.
    ECHO = auto()  # A launcher saying that a child failed, or a child obeying it.
    NOISE = auto()  # Looks like an error, and healthy jobs print it.


def errno(numbers: str) -> str:
    """A pattern for an error's number, which is the same in every locale and language."""
    return rf"\b(errno|os error|Os \W code)\W{{1,3}}(?:{numbers})\b"


@dataclass(frozen=True, eq=False)
class Rule:
    """The wordings of one message, and the cause that it shows.

    A pattern is a case-insensitive regular expression for one line. Its literal words must be
    whole words of that line, and it needs at least one. A group named `it` is added to the
    summary, and the numbers in one named `ranks` are the guilty ranks.
    """

    cause: str
    patterns: list[str]
    example: str
    says: str = ""  # The summary, where the cause's title is not enough.
    role: Role = Role.ERROR
    confidence: Confidence = "proven"
    within: str = ""  # Must also be found in the traceback: its frames or its messages.
    unless: str = ""  # Must not be found there.
    alternatives: tuple[str, ...] = ()  # Other causes of this message, which the log may show.
    fix: Fix | None = None  # Goes before the cause's fixes. If in doubt, the step that decides.

    @property
    def summary(self) -> str:
        return self.says or CAUSES[self.cause].title
