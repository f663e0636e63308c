"""Datasets through Hugging Face's `datasets`: from the hub, a copy of one, or its builders."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainwright.findings import TrainwrightError
from trainwright.findings.errors import require_extra
from trainwright.sources.documents import of_other_split
from trainwright.sources.left_out import LeftOut
from trainwright.sources.parts import Part
from trainwright.sources.records.model import Reading, Record, unused_column
from trainwright.sources.splits import ALL, canonical
from trainwright.storage.hashing import fingerprint

_ROWS = 256
_BUILDERS = ("json", "csv", "parquet", "text", "arrow")


class _Dataset:
    """`_splits` has the dataset of each split, under the dataset's own name for that."""

    _name: str
    _splits: Mapping[str, Any]

    def splits(self) -> Sequence[str]:
        return [canonical(str(name)) for name in self._splits]

    def has(self, split: str) -> bool:
        return bool(self._names(split))

    def left_out(self, used: Collection[str]) -> Iterator[LeftOut]:
        for name in self._splits:
            if not any(place.startswith(self._place(name)) for place in used):
                yield of_other_split("parts of the dataset", name, f"{self._name}/{name}")

    def _names(self, split: str) -> list[str]:
        if split in self._splits:
            return [split]
        return [str(name) for name in self._splits if canonical(split) in (ALL, canonical(name))]

    def _place(self, split: str) -> str:
        return f"{id(self)}/{split}/"


class StreamedDataset(_Dataset):
    """Nothing but the rows in hand is kept."""

    def __init__(self, name: str, subset: str | None) -> None:
        self._name, library = name, _library(name)
        with _explained(name, "--subset"), _without_torch():
            builder = library.load_dataset_builder(name, subset)
            self._splits, self._files = builder.as_streaming_dataset(), builder.config.data_files

    def parts(self, split: str, beside: Collection[str] = ()) -> Sequence[Part]:
        parts: list[Part] = []
        for name in self._names(split):
            # The files' addresses hold the commit, and their origins a time or an ETag.
            files, rows = (self._files or {}).get(name), self._splits[name]
            stamp = fingerprint(files, getattr(files, "origin_metadata", None))
            parts += (
                _Rows(f"{self._name}/{name}/part-{n}", self._place(name), f"{stamp} {n}", rows, n)
                for n in range(rows.num_shards)
            )
        return parts


class LoadedDataset(_Dataset):
    """Kept on the disk. A split may also be one of the library's slices, such as `train[:10%]`."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self._name, self._options = name, options
        self._splits = self._load(None)

    def has(self, split: str) -> bool:
        return "[" in split or "+" in split or super().has(split)

    def parts(self, split: str, beside: Collection[str] = ()) -> Sequence[Part]:
        found = {name: self._splits[name] for name in self._names(split)}
        if not found and self.has(split):
            found = {split: self._load(split)}
        return [
            _Rows(f"{self._name}/{name}", self._place(name.partition("[")[0]), "", rows)
            for name, rows in found.items()
        ]

    def _load(self, split: str | None) -> Any:
        library = _library(self._name)
        library.disable_progress_bars()  # Every rank would draw its own.
        with _explained(self._name, "`options: {name: SUBSET}`"), _without_torch():
            return library.load_dataset(self._name, split=split, **self._options)


@dataclass
class _Rows:
    name: str
    place: str
    stamp: str
    rows: Any
    shard: int | None = None
    size: int = 0

    def read(self, reading: Reading, scratch: Path | None = None) -> Iterator[Record | LeftOut]:
        with _explained(self.name):
            rows, unread, number = self.rows, [], 0
            with _without_torch():
                if self.shard is not None:
                    rows = rows.shard(rows.num_shards, self.shard)
                names = rows.column_names or ()
                needed = reading.needed(names)
                if unread := [name for name in names if name not in needed]:
                    rows = rows.select_columns(needed)
            for batch in rows.iter(_ROWS):
                for values in zip(*batch.values(), strict=True):
                    number += 1
                    yield Record(dict(zip(batch, values, strict=True)), self.name, number)
        for name in unread:
            yield unused_column(name, number, self.name)

    def bytes_read(self) -> int:
        return 0


def _library(name: str) -> Any:
    require_extra("prepare", f"the dataset {name}", "datasets")
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It calls home even for a local file.
    return datasets


@contextmanager
def _without_torch() -> Iterator[None]:
    """With torch installed, each streamed dataset takes a file in /dev/shm and keeps it open."""
    from datasets import config

    before, config.TORCH_AVAILABLE = config.TORCH_AVAILABLE, False
    try:
        yield
    finally:
        config.TORCH_AVAILABLE = before


@contextmanager
def _explained(name: str, subset_key: str = "") -> Iterator[None]:
    """`datasets` passes on the errors of HTTP clients, file systems and parsers alike."""
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error.__cause__ or error).split())[:400] or type(error).__name__
        is_local = name in _BUILDERS or os.path.isdir(name)
        is_of_rows = "Generation" in type(error).__name__
        if "BuilderConfig" in reason or "Config name is missing" in reason:
            cause, fix = "wrong-usage", f"choose one of the dataset's subsets with {subset_key}"
        elif is_local and isinstance(error, FileNotFoundError):
            cause = "file-not-found"
            fix = "check the path; a relative one starts from the working directory"
        elif is_local or isinstance(error, ValueError | EOFError | TypeError) or is_of_rows:
            cause, fix = "input-invalid", "check its options; name its files to see a bad line"
        else:
            cause = "hub-access"
            fix = "check the name (no local path has it) and the network; "
            fix += "`hf auth login` opens a gated dataset"
        message = f"cannot read the dataset {name}: {reason}"
        raise TrainwrightError(message, cause=cause, fix=fix) from error
