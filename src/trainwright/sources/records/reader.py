"""Unpack a file, tell its format, and hand it or its archive's members to that format's reader.

Compression is told by content, not by name.
"""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import os
import re
import shutil
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import IO, Any, NamedTuple, TextIO

from trainwright.findings.errors import from_os_error
from trainwright.sources.files import format_of, is_clutter, is_litter
from trainwright.sources.left_out import LeftOut
from trainwright.sources.records import columnar
from trainwright.sources.records.csv import read_csv
from trainwright.sources.records.json import read_json
from trainwright.sources.records.model import BadRecord, Passage, Reading, Record, unreadable
from trainwright.sources.records.text import read_text
from trainwright.storage.decoding import MARKED, as_utf8

Item = Record | Passage | BadRecord | LeftOut

_DEEPEST_ARCHIVE = 2
_OFFICE_FILE = re.compile(rb"\[Content_Types\]\.xml|xl/|word/|mimetypeapplication/")
_CONTROL = re.compile(r"[\0-\x08\x0e-\x19]")
_READERS: dict[str, Callable[[TextIO, str, Reading], Iterator[Item]]] = {
    "json": read_json,
    "csv": read_csv,
    "text": read_text,
}
_BEGINS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')

_MOST_PADDING = 1 << 17  # tar pads to 10 KiB. Far more is a download that never filled its file.

_BLOCK = 1 << 16
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")


def scan(stream: IO[bytes], file: str, reading: Reading, depth: int = 0) -> Iterator[Item]:
    """What one file holds, bad records included, and the account of what is passed over."""
    head, stream = _decompressed(stream)
    claimed = format_of(file)
    if head.startswith(b"version https://git-lfs"):
        raise unreadable(file, "is a Git LFS pointer, not the data", "run `git lfs pull`")
    if (is_zip := head.startswith(b"PK\3\4")) or head[257:262] == b"ustar":
        if _OFFICE_FILE.match(head, 30):
            raise unreadable(file, "is an office document", "save it as CSV or as plain text")
        if depth == _DEEPEST_ARCHIVE:
            raise unreadable(file, "is an archive in an archive in an archive", "unpack it first")
        members = _unzipped(stream, file) if is_zip else _untarred(stream)
        for member in members:
            yield from _scan_member(member, file, reading, depth + 1)
    elif claimed == "parquet" or head.startswith(b"PAR1\x15"):
        with _seekable(stream) as table:
            yield from columnar.read_parquet(table, file, reading)
    elif claimed == "arrow":
        with _seekable(stream) as table:
            yield from columnar.read_arrow(table, file, reading, head)
    elif claimed in ("zip", "tar"):
        raise unreadable(file, f"is not the {claimed} archive that its name says", "fetch it again")
    else:
        yield from _scan_characters(stream, file, reading)


def _scan_member(member: Member, archive: str, reading: Reading, depth: int) -> Iterator[Item]:
    file, kind = f"{archive}/{member.name.removeprefix('./')}", format_of(member.name)
    if is_litter(member.name):
        return
    count = int(reading.counts_members)
    if is_clutter(member.name):
        yield LeftOut("files", count, "they are hidden, or describe the data", file)
    elif not member.open:
        yield LeftOut("files", count, "they are links or devices in an archive", file)
    elif not kind and os.path.splitext(member.name)[1]:
        why = "their names have no known format; unpack them, and name them with a pattern"
        yield LeftOut("files", count, why, file)
    elif kind in ("zip", "tar") or reading.wants(file):
        with member.open() as content:
            yield from scan(content, file, reading, depth)


def _scan_characters(stream: IO[bytes], file: str, reading: Reading) -> Iterator[Item]:
    kind = format_of(file)
    # JSON is Unicode by its standard, so a stray byte there is damage.
    blocks = as_utf8(stream, file, reading.encoding, may_guess=kind != "json")
    head = next(blocks, b"")
    beginning = head[:4096].decode("utf-8-sig", "replace")
    kind = kind or ("json" if _BEGINS_AS_JSON.match(beginning) else "text")
    if beginning.startswith("%PDF-") or len(_CONTROL.findall(beginning)) > 4 + len(beginning) / 50:
        raise unreadable(file, "is not text", "convert it to text, JSONL, CSV or Parquet")
    with io.TextIOWrapper(_joined(chain([head], blocks)), "utf-8-sig", MARKED) as text:
        items = _READERS[kind](text, file, reading)
        yield next(items, LeftOut("files", 1, "they hold no text", file))
        yield from items


@contextmanager
def reported(file: str) -> Iterator[None]:
    """Turn what a decompressor or parser raises for a damaged file into an error that names it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            error.filename = error.filename or file
            raise from_os_error(error, "read") from error
        damage = OSError | EOFError | zlib.error | lzma.LZMAError | tarfile.TarError
        is_native = type(error).__module__.startswith(("pyarrow", "zstd", "zstandard"))
        if is_native or isinstance(error, damage | zipfile.BadZipFile | UnicodeError):
            problem = f"is damaged or cut short: {error}"
            raise unreadable(file, problem, "copy or download it again") from error
        raise


class Member(NamedTuple):
    """`open` is None for a link or a device."""

    name: str
    open: Callable[[], IO[bytes]] | None


def _unzipped(stream: IO[bytes], file: str) -> Iterator[Member]:
    def content(entry: zipfile.ZipInfo) -> IO[bytes]:
        try:
            return archive.open(entry)
        except RuntimeError as error:  # Windows packs large files as Deflate64.
            is_locked = not isinstance(error, NotImplementedError)
            problem = "needs a password" if is_locked else "is packed by an unknown method"
            name = f"{file}/{entry.filename}"
            raise unreadable(name, problem, "unpack the archive first") from error

    with _seekable(stream) as whole, zipfile.ZipFile(whole) as archive:
        for entry in sorted(archive.infolist(), key=lambda entry: entry.filename):
            if not entry.filename.endswith("/"):
                is_link = stat.S_ISLNK(entry.external_attr >> 16)
                yield Member(entry.filename, None if is_link else partial(content, entry))


def _untarred(stream: IO[bytes]) -> Iterator[Member]:
    def content(entry: tarfile.TarInfo) -> IO[bytes]:
        return _forward_only(tape.extractfile(entry))  # type: ignore[arg-type]

    with tarfile.open(fileobj=stream, mode="r:" if stream.seekable() else "r|") as tape:
        while entry := tape.next():
            if not entry.isdir():
                yield Member(entry.name, partial(content, entry) if entry.isfile() else None)
            tape.members.clear()  # type: ignore[attr-defined]  # It would remember millions.
        # tarfile takes a bad or missing header for the end, which is two blocks of zeros. Reading
        # on to the file's own end also makes a decompressor check its sum.
        rest = tape.fileobj.read(_MOST_PADDING + 1)
        if any(rest) or not tarfile.BLOCKSIZE <= len(rest) <= _MOST_PADDING:
            raise tarfile.ReadError(f"neither a member nor the end is at byte {tape.offset:,}")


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


def _peek(stream: IO[bytes]) -> tuple[bytes, IO[bytes]]:
    """The first bytes, and a stream that still begins with them. Pipes cannot rewind."""
    head = stream.read(_BLOCK)
    if isinstance(stream, io.BufferedReader) and stream.seekable():
        stream.seek(0)
        return head, stream
    return head, _forward_only(stream, head)


def _forward_only(stream: IO[bytes], head: bytes = b"") -> IO[bytes]:
    """`head`, then the rest of `stream`, as a file that does not claim that it can seek."""
    return _joined(chain([head], iter(partial(stream.read, _BLOCK), b"")))


@contextmanager
def _seekable(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    if stream.seekable():
        yield stream
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield copy


def _decompressed(stream: IO[bytes]) -> tuple[bytes, IO[bytes]]:
    """As `_peek`, for the content of a stream that may be compressed."""
    head, stream = _peek(stream)
    if head.startswith(b"\x1f\x8b"):
        return _peek(gzip.GzipFile(fileobj=stream))  # type: ignore[arg-type]
    if _ZSTD.match(head):
        return _peek(_joined(_unzstd(stream)))
    if _BZIP2.match(head):
        return _peek(_joined(_unpacked(stream, bz2.BZ2Decompressor)))
    if head.startswith(b"\xfd7zXZ\0"):
        return _peek(_joined(_unpacked(stream, lzma.LZMADecompressor)))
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
