"""From bytes to text. No encoding is guessed, since a wrong guess trains on other letters."""

from __future__ import annotations

import json

from trainwright.findings import TrainwrightError

NOT_TEXT = "the line has bytes that are not text in the encoding that is read, by default UTF-8"
SAVE_AS_UTF8 = "save the file as UTF-8, or convert it, as with `iconv -f cp1252 -t utf-8`"

_MARKED = ("utf-8-sig", "utf-16", "utf-32")


def encoding_of(head: bytes, told: str | None = None) -> str:
    """UTF-8, 16 or 32, as the first bytes show. `told` gives way only to a byte-order mark."""
    found = json.detect_encoding(head)
    return told if told and found not in _MARKED else found


def decode(data: bytes, name: str, cause: str) -> str:
    try:
        return data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TrainwrightError(
            f"{name}:{line}: {NOT_TEXT}", cause=cause, fix=SAVE_AS_UTF8
        ) from None
