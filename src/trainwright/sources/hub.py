"""A Hugging Face dataset, streamed: nothing but the rows in hand is kept."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainwright.findings import TrainwrightError
from trainwright.findings.errors import require_extra
from trainwright.sources.records.model import Reading, Record
from trainwright.sources.resolve import TRAIN, Part, canonical

_ROWS = 256


class HubSource:
    def __init__(self, name: str, subset: str | None) -> None:
        require_extra("prepare", "a hub dataset", "datasets")
        import datasets

        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It calls home even for a folder.
        self._name = name
        with _explained(self._name), _without_torch():
            self._splits = datasets.load_dataset(self._name, subset, streaming=True)

    def splits(self) -> Sequence[str]:
        return list(map(str, self._splits))

    def parts(self, split: str | None) -> Sequence[Part]:
        names = [name for name in self.splits() if canonical(name) == (split or TRAIN)]
        if split is None and len(self._splits) == 1:
            names = list(self.splits())
        return [
            _Shard(f"{self._name}/{name}/part-{number}", self._splits[name], number)
            for name in names[:1]
            for number in range(self._splits[name].num_shards)
        ]


@dataclass
class _Shard:
    name: str
    split: Any
    number: int
    size: int = 0

    def __post_init__(self) -> None:
        self.stamp = f"{self.name} of {self.split.num_shards}"

    def read(self, reading: Reading, scratch: Path) -> Iterator[Record]:
        with _explained(self.name):
            with _without_torch():
                shard = self.split.shard(self.split.num_shards, self.number)
                if set(reading.columns) <= set(shard.column_names or ()):
                    shard = shard.select_columns(list(reading.columns))
            for number, row in enumerate(_rows(shard.iter(_ROWS)), 1):
                yield Record(row, self.name, number)

    def bytes_read(self) -> int:
        return 0


def _rows(batches: Iterator[dict[str, list[Any]]]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))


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
def _explained(name: str) -> Iterator[None]:
    """`datasets` passes on the errors of HTTP clients, file systems and parsers alike."""
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error).split())[:400] or type(error).__name__
        if "BuilderConfig" in reason or "Config name is missing" in reason:
            cause, fix = "wrong-usage", "choose one of the dataset's subsets with --subset"
        elif isinstance(error, ValueError | EOFError) or os.path.isdir(name):
            cause, fix = "input-invalid", "download its files and name those, to see the line"
        else:
            cause = "hub-access"
            fix = "check the name (no local path has it) and the network; "
            fix += "`hf auth login` opens a gated dataset"
        message = f"cannot read the dataset {name}: {reason}"
        raise TrainwrightError(message, cause=cause, fix=fix) from error
