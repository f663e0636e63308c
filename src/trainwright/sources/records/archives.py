"""The members of a zip or tar archive, each opened only if it is asked for."""

from __future__ import annotations

import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, NamedTuple

from trainwright.sources.records.model import unreadable
from trainwright.sources.records.streams import forward_only, seekable

_MOST_PADDING = 1 << 17  # tar pads to 10 KiB. Far more is a download that never filled its file.


class Member(NamedTuple):
    """`open` is None for a link or a device."""

    name: str
    open: Callable[[], IO[bytes]] | None


def unzipped(stream: IO[bytes], file: str) -> Iterator[Member]:
    def content(entry: zipfile.ZipInfo) -> IO[bytes]:
        try:
            return archive.open(entry)
        except RuntimeError as error:  # Windows packs large files as Deflate64.
            is_locked = not isinstance(error, NotImplementedError)
            problem = "needs a password" if is_locked else "is packed by an unknown method"
            name = f"{file}/{entry.filename}"
            raise unreadable(name, problem, "unpack the archive first") from error

    with seekable(stream) as whole, zipfile.ZipFile(whole) as archive:
        for entry in sorted(archive.infolist(), key=lambda entry: entry.filename):
            if not entry.filename.endswith("/"):
                is_link = stat.S_ISLNK(entry.external_attr >> 16)
                yield Member(entry.filename, None if is_link else partial(content, entry))


def untarred(stream: IO[bytes]) -> Iterator[Member]:
    def content(entry: tarfile.TarInfo) -> IO[bytes]:
        return forward_only(tape.extractfile(entry))  # type: ignore[arg-type]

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
