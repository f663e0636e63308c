"""Which ranks are to blame when they disagree."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TypeVar

Voter = TypeVar("Voter")


def minority(sides: Collection[Sequence[Voter]]) -> list[Voter]:
    """All but the largest side; everyone, if there is a tie for that."""
    most = max(map(len, sides), default=0)
    is_tie = sum(len(side) == most for side in sides) > 1
    return [voter for side in sides if is_tie or len(side) < most for voter in side]
