"""The kinds of value that a config holds, beyond Python's own."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal


@dataclass(frozen=True)
class Rule:
    """Narrows a type. `words` complete "must be ..."."""

    words: str
    holds: Callable[[Any], bool]


def _compiles(pattern: str) -> bool:
    try:
        re.compile(pattern)
    except re.error:
        return False
    return True


Count = Annotated[int, Rule("a whole number above 0", lambda value: value > 0)]
Whole = Annotated[int, Rule("a whole number, 0 or more", lambda value: value >= 0)]
Positive = Annotated[float, Rule("a number above 0", lambda value: value > 0)]
NonNegative = Annotated[float, Rule("a number, 0 or more", lambda value: value >= 0)]
Fraction = Annotated[float, Rule("a number from 0 to 1", lambda value: 0 <= value <= 1)]
Beta = Annotated[float, Rule("a number from 0 to below 1", lambda value: 0 <= value < 1)]
Regex = Annotated[str, Rule("a regular expression", _compiles)]

Unit = Literal["steps", "epochs", "samples", "tokens", "fraction"]

_DURATION = re.compile(
    r"(?P<number>[\d_]*\.?\d+(?:e[+-]?\d+)?) ?"
    r"(?:(?P<percent>%)|(?P<scale>[kmbt])? ?(?:(?P<unit>step|epoch|sample|token)s?)?)",
    re.IGNORECASE,
)
_SCALES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12, "%": 0.01}
_UNITS: dict[str, Unit] = {
    "step": "steps",
    "epoch": "epochs",
    "sample": "samples",
    "token": "tokens",
    "%": "fraction",
}
_LONGEST = 1e100  # So that sums and products of durations stay finite.


@dataclass(frozen=True)
class Duration:
    """A stretch of training. A `fraction` is of the whole run, rounded down to whole steps."""

    amount: float
    unit: Unit

    @classmethod
    def parse(cls, text: str) -> Duration:
        """Read `300`, `300 steps`, `2 epochs`, `2.5B tokens`, `3%` or `0.03`."""
        if (match := _DURATION.fullmatch(" ".join(text.split()))) is None:
            raise ValueError(text)
        scale = _SCALES[(match["scale"] or match["percent"] or "").lower()]
        amount = float(f"{float(match['number']) * scale:.15g}")
        if amount >= _LONGEST:
            raise ValueError(text)
        bare = "%" if 0 < amount < 1 else "step"
        return cls(amount, _UNITS[(match["unit"] or match["percent"] or bare).lower()])

    def __str__(self) -> str:
        if self.unit == "fraction":
            return f"{self.amount * 100:.15g}%"
        return f"{self.amount:.15g} {self.unit[:-1] if self.amount == 1 else self.unit}"
