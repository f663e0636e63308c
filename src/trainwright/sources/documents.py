"""Documents by split, and the account of those that no split in use holds."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

from trainwright.sources.files import format_of
from trainwright.sources.left_out import Account, LeftOut
from trainwright.sources.parts import Download, Part
from trainwright.sources.records.model import Reading
from trainwright.sources.records.reader import Item
from trainwright.sources.splits import SPLITS, TRAIN, marked_split, split_of


class Documents(Protocol):
    """Splits go by their canonical names."""

    def splits(self) -> Sequence[str]: ...

    def has(self, split: str) -> bool: ...

    def parts(self, split: str, beside: Collection[str] = ()) -> Sequence[Part]:
        """Those of `split`, if any. The splits `beside` it are in use too."""

    def left_out(self, used: Collection[str]) -> Iterator[LeftOut]:
        """All but the parts whose `place` is among `used`."""


def of_other_split(what: str, split: str, example: str, count: int = 1) -> LeftOut:
    return LeftOut(what, count, f"they are of the split {split}, which is not in use", example)


class Files:
    """`files` are by their paths below the folder that was named. An archive is such a folder."""

    def __init__(self, files: Mapping[str, Part], unread: Iterable[LeftOut] = ()) -> None:
        self.files, self._unread = files, Account(unread)
        self._archives = {
            path for path in files if format_of(path) in ("zip", "tar") and not marked_split(path)
        }
        self._held: dict[tuple[str, str], bool] = {}

    def splits(self) -> Sequence[str]:
        return list(filter(self.has, SPLITS))

    def has(self, split: str) -> bool:
        return any(self._holds(path, split, [split]) for path in self.files)

    def parts(self, split: str, beside: Collection[str] = ()) -> Sequence[Part]:
        asked, parts = sorted({split, *beside}, key=lambda name: (name != TRAIN, name)), []
        for path, part in self.files.items():
            if not self._is_read(path, split, asked):
                continue
            first = next(name for name in asked if self._is_read(path, name, asked))
            is_archive = path in self._archives
            parts.append(_Members(part, path, split, asked, first == split) if is_archive else part)
        return parts

    def left_out(self, used: Collection[str]) -> Iterator[LeftOut]:
        yield from self._unread
        for path, part in self.files.items():
            if part.place not in used:
                yield of_other_split("files", split_of(path), part.name)

    def _is_read(self, path: str, split: str, asked: Collection[str]) -> bool:
        """Training data is most of any archive, so there none is searched for it beforehand."""
        return (split == TRAIN and path in self._archives) or self._holds(path, split, asked)

    def _holds(self, path: str, split: str, asked: Collection[str]) -> bool:
        part = self.files[path]
        is_remote = isinstance(part, Download)
        # A pipe can be read only once, and a download is dear.
        can_look = split != TRAIN if is_remote else os.path.isfile(part.name)
        if path not in self._archives or not can_look:
            return split_of(path, asked) == split
        if (path, split) not in self._held:
            self._held[path, split] = _Members(part, path, split, asked).are_any()
        return self._held[path, split]


class _Found(Exception):
    pass


@dataclass
class _Members:
    """The files of one split in an archive."""

    archive: Part
    path: str
    split: str
    asked: Collection[str]
    keeps_account: bool = False
    """Of the readings of one archive, the first does."""

    def __post_init__(self) -> None:
        self.name, self.place, self.size = self.archive.name, self.archive.place, self.archive.size

    @property
    def stamp(self) -> str:
        return self.archive.stamp

    def bytes_read(self) -> int:
        return self.archive.bytes_read()

    def are_any(self) -> bool:
        def look(member: str) -> bool:
            if self._split_of(member) == self.split:
                raise _Found
            return False

        with suppress(_Found), TemporaryDirectory() as scratch:
            for _ in self.archive.read(Reading(wants=look), Path(scratch)):
                pass
            return False
        return True

    def read(self, reading: Reading, scratch: Path | None = None) -> Iterator[Item]:
        account = Account()

        def wants(member: str) -> bool:
            if (split := self._split_of(member)) not in self.asked:
                account.add(of_other_split("files", split, member))
            return split == self.split

        reading = replace(reading, wants=wants, counts_members=self.keeps_account)
        yield from self.archive.read(reading, scratch)
        yield from account if self.keeps_account else ()

    def _split_of(self, member: str) -> str:
        return split_of(self.path + member.removeprefix(self.name), self.asked)
