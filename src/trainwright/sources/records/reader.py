"""Tell a file's format, open it, and hand it to that format's reader."""

from __future__ import annotations

import lzma
import os
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, TextIO

from trainwright.findings import TrainwrightError
from trainwright.findings.errors import from_os_error
from trainwright.findings.notices import note
from trainwright.sources.files import find_files, format_of, is_clutter
from trainwright.sources.records import columnar, streams
from trainwright.sources.records.csv import read_csv
from trainwright.sources.records.json import read_json
from trainwright.sources.records.model import BadRecord, Passage, Reading, Record
from trainwright.sources.records.text import read_text

Item = Record | Passage | BadRecord

_DEEPEST_ARCHIVE = 2
_OFFICE_FILE = re.compile(rb"\[Content_Types\]\.xml|xl/|word/|mimetypeapplication/")
_CONTROL = re.compile(r"[\0-\x08\x0e-\x19]")
_READERS: dict[str, Callable[[TextIO, str, Reading], Iterator[Item]]] = {
    "json": read_json,
    "csv": read_csv,
    "text": read_text,
}
_BEGINS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')


def read_records(path: str | os.PathLike[str], reading: Reading | None = None) -> Iterator[Record]:
    """Every `(fields, file, line)` of a file, a folder or a glob. A bad record raises.

    A text file is one record, under the first of `reading.columns`.
    """
    reading = reading or Reading()
    for file in find_files(path):
        parts = []
        with reported(file), open(file, "rb") as stream:
            for item in scan(stream, file, reading):
                if isinstance(item, BadRecord):
                    raise item.error()
                if isinstance(item, Record):
                    yield item
                    continue
                parts.append(item.text)
                if item.last:
                    yield Record({reading.columns[0]: "".join(parts)}, file, 1)
                    parts.clear()


def scan(stream: IO[bytes], file: str, reading: Reading, depth: int = 0) -> Iterator[Item]:
    """What one file holds, bad records included."""
    head, stream = streams.decompressed(stream)
    claimed = format_of(file)
    if head.startswith(b"version https://git-lfs"):
        raise _unreadable(file, "is a Git LFS pointer, not the data", "run `git lfs pull`")
    if (is_zip := head.startswith(b"PK\3\4")) or head[257:262] == b"ustar":
        if _OFFICE_FILE.match(head, 30):
            raise _unreadable(file, "is an office document", "save it as CSV or as plain text")
        if depth == _DEEPEST_ARCHIVE:
            raise _unreadable(file, "is an archive in an archive in an archive", "unpack it first")
        for name, member in _unzipped(stream, file) if is_zip else _untarred(stream):
            if format_of(name) in ("zip", "tar") or reading.wants(f"{file}/{name}"):
                yield from scan(member, f"{file}/{name}", reading, depth + 1)
    elif claimed == "parquet" or head.startswith(b"PAR1\x15"):
        with _seekable(stream) as table:
            yield from columnar.read_parquet(table, file, reading)
    elif claimed == "arrow":
        with _seekable(stream) as table:
            yield from columnar.read_arrow(table, file, reading, head)
    elif claimed in ("zip", "tar"):
        raise _unreadable(
            file, f"is not the {claimed} archive that its name says", "fetch it again"
        )
    else:
        yield from _scan_characters(head, stream, file, reading)


def _scan_characters(head: bytes, stream: IO[bytes], file: str, reading: Reading) -> Iterator[Item]:
    encoding, stray_bytes = streams.find_encoding(head, reading.encoding), streams.MARKED
    beginning = head[:4096].decode(encoding, "replace")
    kind = format_of(file) or ("json" if _BEGINS_AS_JSON.match(beginning) else "text")
    if beginning.startswith("%PDF-") or len(_CONTROL.findall(beginning)) > 4 + len(beginning) / 50:
        raise _unreadable(file, "is not text", "convert it to text, JSONL, CSV or Parquet")
    may_guess = kind != "json" and encoding == "utf-8" and not reading.encoding
    if may_guess and streams.is_windows_western(head):
        note(f"{file} is not UTF-8, and is read as Windows-1252")
        stray_bytes = streams.WESTERN
    with streams.decoded(stream, encoding, stray_bytes) as text:
        yield from _READERS[kind](text, file, reading)


def _is_data(member: str) -> bool:
    return not is_clutter(member) and bool(format_of(member) or not os.path.splitext(member)[1])


def _unzipped(stream: IO[bytes], file: str) -> Iterator[tuple[str, IO[bytes]]]:
    with _seekable(stream) as whole, zipfile.ZipFile(whole) as archive:
        files = (name for name in archive.namelist() if not name.endswith("/"))
        for name in sorted(filter(_is_data, files)):
            try:
                member = archive.open(name)
            except RuntimeError as error:  # Windows packs large files as Deflate64.
                is_locked = not isinstance(error, NotImplementedError)
                problem = "needs a password" if is_locked else "is packed by an unknown method"
                raise _unreadable(f"{file}/{name}", problem, "unpack the archive first") from error
            with member:
                yield name, member


def _untarred(stream: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    with tarfile.open(fileobj=stream, mode="r|") as tape:
        while entry := tape.next():
            if entry.isfile() and _is_data(entry.name) and (content := tape.extractfile(entry)):
                yield entry.name, streams.forward_only(content)
            tape.members.clear()  # type: ignore[attr-defined]  # It would remember millions.


@contextmanager
def _seekable(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    if stream.seekable():
        yield stream
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield copy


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
            raise _unreadable(file, problem, "copy or download it again") from error
        raise


def _unreadable(file: str, problem: str, fix: str) -> TrainwrightError:
    return TrainwrightError(f"{file} {problem}", cause="input-invalid", fix=fix)
