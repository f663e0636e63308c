"""Sizes and counts as users write them: `64mb`, `1.5k`, `1e6`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from trainwright.storage.errors import invalid

_QUANTITY = re.compile(r"\s*(\d+\.?\d*(?:e\+?\d{1,2})?)\s*([a-z]*)\s*")
_COUNT_UNITS = {unit: 1000**power for power, unit in enumerate(["", "k", "m", "b", "t"])}
_BYTE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: 1024**power
    for power, prefix in enumerate("kmgtpezy", start=1)
    for suffix in ("", "b", "ib")
}


def parse_bytes(name: str, value: float | str) -> int:
    return _parse(name, value, _BYTE_UNITS, "a number of bytes, such as 1000000 or '64mb'")


def parse_count(name: str, value: float | str) -> int:
    return _parse(name, value, _COUNT_UNITS, "a count, such as 20000 or '20k'")


def _parse(name: str, value: float | str, units: Mapping[str, int], expected: str) -> int:
    match = _QUANTITY.fullmatch(str(value).lower().replace("_", ""))
    if match is None or match[2] not in units:
        raise invalid(f"{name} cannot be {value!r}", f"give {expected}")
    return int(Decimal(match[1]) * units[match[2]])


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """Also from a string, a tensor, or a float such as YAML makes of `1.0e6`."""
    with suppress(TypeError, ValueError, OverflowError):
        is_whole = isinstance(value, str) or int(value) == value
        if is_whole and not isinstance(value, bool) and int(value) >= least:
            return int(value)
    raise invalid(f"{name} cannot be {value!r}", f"give a whole number, {least} or more")
