"""From a file's bytes to its lines. Compression is told by content, not by name."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import IO, Any, TextIO

from trainwright.sources.records.model import LONGEST_RECORD, too_long

_BLOCK = 1 << 16
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")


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


def _joined(chunks: Iterable[bytes]) -> IO[bytes]:
    return io.BufferedReader(_Chunks(chunks), _BLOCK)


def peek(stream: IO[bytes]) -> tuple[bytes, IO[bytes]]:
    """The first bytes, and a stream that still begins with them. Pipes cannot rewind."""
    head = stream.read(_BLOCK)
    if isinstance(stream, io.BufferedReader) and stream.seekable():
        stream.seek(0)
        return head, stream
    return head, forward_only(stream, head)


def forward_only(stream: IO[bytes], head: bytes = b"") -> IO[bytes]:
    """`head`, then the rest of `stream`, as a file that does not claim that it can seek."""
    return _joined(chain([head], iter(partial(stream.read, _BLOCK), b"")))


@contextmanager
def seekable(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    if stream.seekable():
        yield stream
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield copy


def decompressed(stream: IO[bytes]) -> tuple[bytes, IO[bytes]]:
    """As `peek`, for the content of a stream that may be compressed."""
    head, stream = peek(stream)
    if head.startswith(b"\x1f\x8b"):
        return peek(gzip.GzipFile(fileobj=stream))  # type: ignore[arg-type]
    if _ZSTD.match(head):
        return peek(_joined(_unzstd(stream)))
    if _BZIP2.match(head):
        return peek(_joined(_unpacked(stream, bz2.BZ2Decompressor)))
    if head.startswith(b"\xfd7zXZ\0"):
        return peek(_joined(_unpacked(stream, lzma.LZMADecompressor)))
    return head, stream


def _unpacked(stream: IO[bytes], new_frame: Callable[[], Any]) -> Iterator[bytes]:
    """`BZ2File` and `LZMAFile` take a damaged frame, unless it is the first, for the end."""
    frame = None
    while data := stream.read(_BLOCK):
        while data := data if frame else data.lstrip(b"\0"):
            frame = frame or new_frame()
            yield frame.decompress(data, _BLOCK)
            while not (frame.eof or frame.needs_input):
                yield frame.decompress(b"", _BLOCK)
            data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame is not None:
        raise EOFError("it ends in the middle of a frame")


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


def lines(text: TextIO, file: str, first: int = 1) -> Iterator[str]:
    for number, line in enumerate(iter(partial(text.readline, LONGEST_RECORD + 1), ""), first):
        if len(line) > LONGEST_RECORD:
            raise too_long(file, number)
        yield line
