"""A source is read as a list of parts: files here, files at a URL, or a hub dataset's shards."""

from __future__ import annotations

import os
import re
import uuid
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, Protocol

from trainwright.findings import TrainwrightError
from trainwright.findings.text import mask_secrets
from trainwright.sources.left_out import LeftOut
from trainwright.sources.records.model import BadRecord, Passage, Reading, Record
from trainwright.sources.records.reader import Item, reported, scan
from trainwright.storage.files import scratch_folder
from trainwright.storage.hashing import fingerprint
from trainwright.storage.location import is_web
from trainwright.storage.remote import Remote

_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html)\b", re.I)


class Part(Protocol):
    """The unit that a resumed `prepare` skips without reading it."""

    @property
    def name(self) -> str: ...

    @property
    def place(self) -> str:
        """The same however the user spelt it."""

    @property
    def stamp(self) -> str:
        """Changes when the content does."""

    @property
    def size(self) -> int:
        """In bytes, or 0 when unknown."""

    def read(self, reading: Reading, scratch: Path | None = None) -> Iterator[Item]:
        """A download lies in `scratch` while it is read. With none, it is kept for other reads."""

    def bytes_read(self) -> int: ...


class File:
    def __init__(self, path: str) -> None:
        with reported(path):
            status = os.stat(path)
        self.name, self.place, self.size = path, os.path.realpath(path), status.st_size
        # A copy can keep its original's modification time, and nothing can keep the other.
        self.stamp = f"{self.place} {self.size} {status.st_mtime_ns} {status.st_ctime_ns}"
        self._stream: BinaryIO | None = None

    def read(self, reading: Reading, scratch: Path | None = None) -> Iterator[Item]:
        try:
            with reported(self.name), open(self.name, "rb") as self._stream:
                yield from scan(self._stream, self.name, reading)
        finally:
            self._stream = None

    def bytes_read(self) -> int:
        return self._stream.tell() if self._stream and self.size else self.size


class Download:
    size = 0

    def __init__(self, remote: Remote) -> None:
        self._remote, self.place = remote, remote.url
        self.name = mask_secrets(without_query(remote.url))
        self._is_fetched = False

    @cached_property
    def stamp(self) -> str:
        """Where the store cannot tell whether a file has changed, it counts as changed."""
        return f"{self.name} {self._version or uuid.uuid4()}"

    @cached_property
    def _version(self) -> str | None:
        return self._remote.stamp()

    def read(self, reading: Reading, scratch: Path | None = None) -> Iterator[Item]:
        copy = self._copy((scratch or scratch_folder("downloads")) / fingerprint(self.place))
        with reported(self.name), copy.open("rb") as stream:
            if _WEB_PAGE.match(stream.peek(100)):
                raise TrainwrightError(
                    f"{self.name} is a web page, not a data file",
                    cause="input-invalid",
                    fix="give the address of the file itself, as its download button has it",
                )
            yield from scan(stream, self.name, reading)
        if scratch:
            copy.unlink()

    def bytes_read(self) -> int:
        return 0

    def _copy(self, prefix: Path) -> Path:
        copy = prefix.with_suffix(f".{fingerprint(self._version)}")
        if not (copy.exists() and (self._version or self._is_fetched)):
            for older in copy.parent.glob(f"{prefix.name}.*"):
                if not older.name.startswith(copy.name):
                    older.unlink(missing_ok=True)
            self._remote.download(copy)
            self._is_fetched = True
        return copy


def without_query(url: str) -> str:
    """In a bucket, a `?` is a part of the name."""
    return re.split("[?#]", url)[0] if is_web(url) else url


def first_bytes(remote: Remote) -> bytes | None:
    """None if there is no such file. A signed link is refused for any path but its own."""
    try:
        return remote.read(lambda pieces: next(pieces, b""))
    except TrainwrightError as error:
        if error.finding.cause in ("file-not-found", "permission-denied"):
            return None
        raise


def records_of(
    parts: Iterable[Part], reading: Reading, skips_bad: bool = False
) -> Iterator[Record | LeftOut]:
    """A bad record raises. A text file is one record, under the first of `reading.columns`."""
    for part in parts:
        passages = []
        for item in part.read(reading):
            if isinstance(item, BadRecord):
                if not skips_bad:
                    raise item.error()
                item = LeftOut("records", 1, "they cannot be read", f"{item.file}:{item.line}")
            if not isinstance(item, Passage):
                yield item
                continue
            passages.append(item.text)
            if item.last:
                yield Record({reading.columns[0]: "".join(passages)}, part.name, 1)
                passages.clear()
