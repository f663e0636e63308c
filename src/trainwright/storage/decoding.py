"""From bytes to text. What is not UTF-8 is in the encoding that chardet finds."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

from trainwright.findings.notices import note

#: A byte that does not decode becomes a surrogate, so that its record can be named by its line.
MARKED = "trainwright.marked"

_BLOCK = 1 << 16
# chardet's encodings of the modern web, and Latin-2, which it would take for cp1250.
_CANDIDATES = (
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1259))),
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32", "utf-32-be", "utf-32-le"),
    *("big5hkscs", "gb18030", "euc_jis_2004", "euc_kr", "koi8-r", "koi8-u", "iso8859-2"),
)
# A few accents fit many encodings about equally well, and then the commonest is meant.
_HEAD_START = {"cp1252": 0.02}
_ASCII = bytes(range(128))
# é, ñ or an apostrophe after a letter: no other encoding spells anything so.
_UTF8_IN_A_WORD = re.compile(rb"[a-z](\xc3[\xa0-\xbf]|\xe2\x80\x99)[\0-\x7f]")


def _mark(error: Any) -> tuple[str, int]:
    return "\udcff", error.end


codecs.register_error(MARKED, _mark)


def as_utf8(stream: IO[bytes], file: str, told: str | None, may_guess: bool) -> Iterator[bytes]:
    """ASCII fits every encoding, so the choice waits for the first other byte, however late."""
    blocks = iter(lambda: stream.read(_BLOCK) + stream.readline(_BLOCK), b"")
    for block in blocks:
        if block.isascii() and b"\0" not in block and not (told and b"\x1b" in block):
            yield block
            continue
        sample = block + next(blocks, b"")
        encoding = _encoding(sample, told, may_guess)
        if is_guess := not told and not encoding.startswith("utf"):
            note(f"{file} is not UTF-8, and is read as {encoding}")
        rest = chain([sample], blocks)
        yield from rest if encoding == "utf-8" else _transcoded(rest, encoding, is_guess)


def _encoding(sample: bytes, told: str | None, may_guess: bool) -> str:
    """`told` is for the files that are not Unicode."""
    is_wide = b"\0" in sample
    if not (told or is_wide) and _is_meant_as_utf8(sample):
        return "utf-8"
    import chardet

    # Pages of English would drown a Czech line.
    telling = b"".join(line for line in sample.splitlines(keepends=True) if not line.isascii())
    guesses = chardet.detect_all(
        sample[:_BLOCK] if is_wide else sample if told else telling,
        ignore_threshold=True,
        include_encodings=_CANDIDATES,
        compat_names=False,
    )
    best = max(guesses, key=lambda g: g["confidence"] + _HEAD_START.get(g["encoding"] or "", 0))
    found = best["encoding"]
    if found and found.startswith("utf"):
        return found
    return told or (found if found and may_guess and not _is_meant_as_utf8(sample) else "utf-8")


def _is_meant_as_utf8(data: bytes) -> bool:
    """chardet rules UTF-8 out for one bad byte, and every good letter would turn to mojibake."""
    text = data.decode(errors="ignore")
    stray_bytes = len(data) - len(text.encode())
    if not stray_bytes:
        return True
    letters = len(text) - len(data) + len(data.translate(None, _ASCII))
    return letters >= stray_bytes or _UTF8_IN_A_WORD.search(data) is not None


def _transcoded(blocks: Iterator[bytes], encoding: str, is_guess: bool) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)(MARKED)
    for block in blocks:
        is_mixed = is_guess and not block.isascii() and _is_meant_as_utf8(block)
        text = block.decode("ascii", MARKED) if is_mixed else decoder.decode(block)
        yield text.encode(errors="surrogateescape")
    yield decoder.decode(b"", final=True).encode(errors="surrogateescape")
