"""From a file's bytes to its text: compression and encoding are told by content, not by name."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import IO, Any, TextIO

from trainwright.sources.records.model import LONGEST_RECORD, too_long

_BLOCK = 1 << 16
_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")
# Western languages spell few letters in a row outside ASCII; other scripts spell most so.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{3}|[\x81\x8d\x8f\x90\x9d\xfe\xff]")

#: What becomes of a byte that does not decode: a surrogate, so that its record can be named by
#: its line; or the letter that it is in Windows-1252.
MARKED, WESTERN = "trainwright.marked", "trainwright.western"


def _mark(error: Any) -> tuple[str, int]:
    return "\udcff", error.end


def _read_as_western(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252", MARKED), error.end


codecs.register_error(MARKED, _mark)
codecs.register_error(WESTERN, _read_as_western)


class _Chunks(io.RawIOBase):
    """An iterator of bytes as a file."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._unread:
            if (chunk := next(self._chunks, None)) is None:
                return 0
            self._unread = memoryview(chunk)
        size = min(len(buffer), len(self._unread))
        buffer[:size], self._unread = self._unread[:size], self._unread[size:]
        return size


def peek(stream: IO[bytes]) -> tuple[bytes, IO[bytes]]:
    """The first bytes, and a stream that still begins with them. Pipes cannot rewind."""
    head = stream.read(_BLOCK)
    if isinstance(stream, io.BufferedReader) and stream.seekable():
        stream.seek(0)
        return head, stream
    return head, forward_only(stream, head)


def forward_only(stream: IO[bytes], head: bytes = b"") -> IO[bytes]:
    """`head`, then the rest of `stream`, as a file that does not claim that it can seek."""
    rest = iter(partial(stream.read, _BLOCK), b"")
    return io.BufferedReader(_Chunks(chain([head], rest)), _BLOCK)


def decompressed(stream: IO[bytes]) -> tuple[bytes, IO[bytes]]:
    """As `peek`, for the content of a stream that may be compressed."""
    head, stream = peek(stream)
    if head.startswith(b"\x1f\x8b"):
        return peek(gzip.GzipFile(fileobj=stream))  # type: ignore[arg-type]
    if _ZSTD.match(head):
        return peek(io.BufferedReader(_Chunks(_unzstd(stream))))
    if _BZIP2.match(head):
        return peek(bz2.BZ2File(stream))
    if head.startswith(b"\xfd7zXZ\0"):
        return peek(lzma.LZMAFile(stream))
    return head, stream


def _unzstd(stream: IO[bytes]) -> Iterator[bytes]:
    """zstandard's own reader takes a truncated file for a short one."""
    import zstandard

    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    frame = None
    # Small reads bound the memory: a byte of input can give 32 KiB.
    while data := stream.read(1 << 12):
        while data:
            frame = frame or decompressor.decompressobj()
            yield frame.decompress(data)
            data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame is not None:
        raise EOFError("it ends in the middle of a zstd frame")


def find_encoding(head: bytes, told: str | None) -> str:
    """A byte-order mark decides; then the user; then UTF-16's zeros. Otherwise it is UTF-8."""
    if marked := next((name for mark, name in _MARKS if head.startswith(mark)), told):
        return marked
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 4 and min(even, odd) <= len(head) // 50:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def is_windows_western(head: bytes) -> bool:
    """Whether Excel or Notepad saved this in their default, Windows-1252."""
    text = head.decode(errors="surrogateescape")
    is_cut = len(head) == _BLOCK
    outside_ascii = set(re.findall(r"[^\0-\x7f]", text[:-3] if is_cut else text))
    are_all_stray = all("\udc80" <= character <= "\udcff" for character in outside_ascii)
    return bool(outside_ascii) and are_all_stray and not _NOT_WESTERN.search(head)


def decoded(stream: IO[bytes], encoding: str, stray_bytes: str = MARKED) -> TextIO:
    """Every kind of line end becomes `\\n`."""
    return io.TextIOWrapper(stream, encoding, stray_bytes)


def lines(text: TextIO, file: str, first: int = 1) -> Iterator[str]:
    for number, line in enumerate(iter(partial(text.readline, LONGEST_RECORD + 1), ""), first):
        if len(line) > LONGEST_RECORD:
            raise too_long(file, number)
        yield line
