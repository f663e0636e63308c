"""Where a finished dataset goes: a folder or a bucket."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainwright.data.formats.index import INDEX
from trainwright.findings import TrainwrightError
from trainwright.sources.stored import MDS_SIDE_FILE
from trainwright.storage.location import is_url
from trainwright.storage.remote import Remote

_SHARD = re.compile(r"shard\.\d+\.mds(\.\w+)?")


@dataclass(frozen=True)
class Destination:
    """A folder of MDS shards, or with `stem` the Megatron pair of that name in the folder."""

    folder: str
    stem: str | None = None

    def __str__(self) -> str:
        return os.path.join(self.folder, self.stem) if self.stem else self.folder

    def has_shards(self) -> bool:
        return any(map(_SHARD.fullmatch, self._names()))

    def require_free(self) -> None:
        names = self._names()
        if any(map(self._is_of_dataset, names)):
            problem = "already holds a dataset"
        elif not self.stem and any(map(_is_visible, names)):
            problem = "is not empty"
        else:
            return
        raise TrainwrightError(
            f"{self} {problem}",
            cause="output-exists",
            fix="choose another --out, or add --overwrite, which replaces a dataset's files only",
        )

    def publish(self, staged: Path, names: Sequence[str]) -> None:
        """The last name is the index: the old one goes first, and the new one comes last."""
        index = names[-1]
        if not (staged / index).exists():
            return
        outdated = set(filter(self._is_of_dataset, self._names())) - set(names[:-1])
        for name in sorted(outdated, key=lambda name: name != index):
            (Remote(self.folder) / name).delete()
        for name in names:
            if (staged / name).exists():
                self._take(staged / name)

    def _take(self, file: Path) -> None:
        if is_url(self.folder):
            (Remote(self.folder) / file.name).upload(file)
            file.unlink()
        else:
            os.makedirs(self.folder, exist_ok=True)
            shutil.move(file, os.path.join(self.folder, file.name))

    def _names(self) -> list[str]:
        if is_url(self.folder):
            return Remote(self.folder).below()
        return os.listdir(self.folder) if os.path.lexists(self.folder) else []

    def _is_of_dataset(self, name: str) -> bool:
        if self.stem:
            return name in (f"{self.stem}.bin", f"{self.stem}.idx", f"{self.stem}.meta")
        return name in (INDEX, MDS_SIDE_FILE) or _SHARD.fullmatch(name) is not None


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "lost+found"
