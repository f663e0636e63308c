"""Find the logs that the user named, and read each as blocks of whole UTF-8 lines."""

from __future__ import annotations

import codecs
import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

from trainwright.explain.patterns import lazy
from trainwright.findings import TrainwrightError
from trainwright.findings.errors import missing_file

_BLOCK = 2**20
_MOST_FILES = 20_000

_COMPRESSED = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma"}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROLS = bytes(set(range(1, 32)) - set(b"\a\b\t\n\f\r\x1b"))
_LOG_NAME = lazy(
    r"(\.(log|out|err|txt|stdout|stderr|[oe]\d+)|^(std(out|err)|error\.json|dmesg)|^[^.]*log[^.]*)"
    r"(\.\d+)?(\.(gz|bz2|xz))?$|(^|[-_.])rank[-_.]?\d+$",
    re.IGNORECASE,
)
_NO_LOGS = ("vocab.txt", "merges.txt", "requirements.txt", "a.out")
_RANK_IN_PATH = lazy(
    r"(?:^|[/_.-])rank[-_.]?(\d{1,7})(?:[_.-][^/]*|/std\w+)?$|attempt_\d+/(\d{1,7})/[^/]+$"
)
_ATTEMPT = lazy(r"attempt_(\d+)")


class NotText(Exception):
    """The file is empty or binary; the message says which."""


class Empty(NotText):
    """As the log of a rank that said nothing is."""


@dataclass(frozen=True)
class Source:
    name: str
    path: Path | None  # None is standard input, unless `stored` holds the log.
    stored: bytes | None = None

    @property
    def rank(self) -> int | None:
        found = self.path and _RANK_IN_PATH.search(self.path.as_posix())
        return int(found[1] or found[2]) if found else None

    def blocks(self, on_break: Callable[[], None]) -> Iterator[bytes]:
        if self.stored is not None:
            yield from _blocks_of(io.BufferedReader(io.BytesIO(self.stored)), on_break)
            return
        with open(self.path or sys.stdin.fileno(), "rb", closefd=self.path is not None) as file:
            yield from _blocks_of(file, on_break)


def find_sources(names: Iterable[str]) -> list[Source]:
    """Each file that is named, and the files that look like logs in each folder."""
    sources = []
    for name in dict.fromkeys(names):
        path = Path(name)
        if name == "-":
            sources.append(Source("stdin", None))
        elif path.is_dir():
            sources += [Source(str(log), log) for log in _logs_in(path)]
        elif path.exists():
            sources.append(Source(name, path))
        else:
            raise missing_file(name, "the log")
    return sources


def _logs_in(folder: Path) -> list[Path]:
    logs: list[Path] = []
    for parent, folders, files in os.walk(folder):
        # Of torchrun's attempts, only the last can have ended the job.
        attempts = sorted(filter(_ATTEMPT.fullmatch, folders), key=_natural)
        kept = (f for f in folders if not f.startswith(".") and f not in attempts[:-1])
        folders[:] = sorted(kept, key=_natural)
        paths = (Path(parent, f) for f in sorted(files, key=_natural) if _is_log(f))
        logs += filter(Path.is_file, paths)
        if len(logs) > _MOST_FILES:
            raise TrainwrightError(
                f"{folder} holds more than {_MOST_FILES:,} logs",
                cause="input-invalid",
                fix="name the folder of one job",
            )
    if not logs:
        raise TrainwrightError(
            f"{folder} holds no file that looks like a log (*.log, *.out, *.err, *.txt)",
            cause="file-not-found",
            fix="name the files themselves",
        )
    return logs


def _is_log(name: str) -> bool:
    return name not in _NO_LOGS and _LOG_NAME.search(name) is not None


def _natural(name: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split("([0-9]+)", name))]


def _blocks_of(file: io.BufferedReader[Any], on_break: Callable[[], None]) -> Iterator[bytes]:
    """`on_break` hears of an archive of which only the start could be unpacked."""
    chunks = _decompressed(file, on_break)
    head = next(chunks, b"")
    if encoding := _wide_encoding(head):
        chunks = map(str.encode, codecs.iterdecode(chain([head], chunks), encoding, "replace"))
        head = next(chunks, b"")
    if len(head) < _BLOCK and not head.strip(b" \t\r\n\xef\xbb\xbf"):
        raise Empty("is empty")
    sample = head.lstrip(b"\0")[:8192]  # A log that was rotated while open begins with a hole.
    if len(sample.translate(None, _CONTROLS)) < 0.95 * len(sample):
        raise NotText("is not text")
    chunks = chain([head], chunks)
    if b"\r" in head and b"\n" not in head.rstrip() and not head.startswith(b"\r"):
        chunks = (chunk.replace(b"\r", b"\n") for chunk in chunks)  # CR alone ends its lines.
    yield from _whole_lines(chunks)


def _decompressed(file: io.BufferedReader[Any], on_break: Callable[[], None]) -> Iterator[bytes]:
    start = file.peek(8)
    module = next((name for magic, name in _COMPRESSED.items() if start.startswith(magic)), None)
    if not module:
        yield from iter(partial(file.read, _BLOCK), b"")
        return
    opener: Callable[[IO[bytes]], io.BufferedIOBase] = __import__(module).open
    unpacked, chunk = opener(file), bytearray()
    try:
        while piece := unpacked.read1(_BLOCK):
            chunk += piece
            if len(chunk) >= _BLOCK:
                yield bytes(chunk)
                chunk.clear()
    except Exception:  # A killed job leaves its archive cut short, and each codec has its error.
        if not unpacked.tell():
            raise NotText(f"is a damaged {module} file") from None
        on_break()
    yield bytes(chunk)


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[0:400:2], head[1:400:2]
    for zeros, letters, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > 0.8 * len(zeros) and letters.count(0) < 0.1 * len(letters):
            return encoding
    return None


def _whole_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Cut at line ends or, where a line outgrows a block, at a space."""
    rest = b""
    for chunk in chunks:
        block = rest + chunk
        end = block.rfind(b"\n") + 1
        if len(block) - end > _BLOCK:
            end = max(block.rfind(b"\r", -4096, -1), block.rfind(b" ", -4096)) + 1 or len(block)
        rest = block[end:]
        if end:
            yield block[:end]
    if rest:
        yield rest
