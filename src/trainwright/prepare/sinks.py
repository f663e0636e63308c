"""Where encoded passages become one output's samples and files.

A sink's `state()` is all that a later sink needs to go on and write the same bytes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from trainwright.data.formats.index import INDEX, stored_file, write_index
from trainwright.data.formats.mds import ShardFormat, ShardSeries
from trainwright.data.formats.megatron import MegatronWriter, token_dtype
from trainwright.findings import TrainwrightError
from trainwright.prepare.encoder import TOKEN
from trainwright.prepare.recipe import Recipe
from trainwright.prepare.workspace import FILES_LOST, CannotResumeError
from trainwright.sources.left_out import LeftOut
from trainwright.sources.records.model import LONGEST_RECORD
from trainwright.sources.stored import MDS_SIDE_FILE
from trainwright.storage.files import sync
from trainwright.tokens.provenance import Provenance, file_hash

FULL = "their split has reached its limit on samples"

_SHARDS_IN_FLIGHT = 2


@dataclass
class Counts:
    documents: int = 0
    samples: int = 0
    tokens: int = 0


class Sink(ABC):
    def __init__(self, limit: int | None, saved: Mapping[str, Any]) -> None:
        self.limit = limit
        self.counts = Counts(**saved.get("counts", {}))

    def left_out(self, name: str) -> list[LeftOut]:
        """What it was given and did not write, once it has been given all."""
        return []

    @property
    def is_full(self) -> bool:
        return self.counts.samples == self.limit

    @abstractmethod
    def add(self, data: bytes, last: bool) -> None:
        """Take a passage; `last` ends its document."""

    @abstractmethod
    def state(self) -> dict[str, Any]: ...

    @abstractmethod
    def finish(self) -> list[str]:
        """The names of the files, ending with the one that makes them a dataset."""

    def close(self) -> None:  # noqa: B027
        """Release open files."""


def shard_format(recipe: Recipe, columns: Mapping[str, str] | None = None) -> ShardFormat:
    """The usual columns are llm-foundry's. The hash lets `verify` see any altered byte."""
    usual = {"tokens": "ndarray:int32"} if recipe.concat_tokens else {"text": "str"}
    return ShardFormat(columns or usual, recipe.compression, ["xxh64"], recipe.shard_size)


class MdsSink(Sink):
    """Samples of exactly `concat_tokens` tokens, or else of one document's text."""

    def __init__(
        self,
        recipe: Recipe,
        folder: Path,
        provenance: Provenance | None,
        pool: Executor,
        limit: int | None,
        saved: Mapping[str, Any],
    ) -> None:
        super().__init__(limit, saved)
        self._recipe, self._provenance = recipe, provenance
        self._shards = _resumed_shards(shard_format(recipe), folder, pool, saved.get("shards", {}))
        self._unused = bytearray(saved.get("unused", b""))
        self._is_dropping_document = saved.get("is_dropping_document", False)
        self._dropped_bytes: int = saved.get("dropped_bytes", 0)

    def left_out(self, name: str) -> list[LeftOut]:
        rest = FULL if self.is_full else "they do not fill a last sample"
        sizes = {"--no-wrap drops them": self._dropped_bytes, rest: len(self._unused)}
        return [LeftOut("tokens", size // TOKEN.itemsize, why, name) for why, size in sizes.items()]

    def add(self, data: bytes, last: bool) -> None:
        if self._is_dropping_document:
            self._dropped_bytes += len(data)
        else:
            self._unused += data
        if length := self._recipe.concat_tokens:
            self._cut(length)
        elif len(self._unused) > LONGEST_RECORD:
            raise TrainwrightError(
                f"a document of more than {LONGEST_RECORD:,} bytes is too long for one sample",
                cause="input-invalid",
                fix="add --concat-tokens N, or --sample-by paragraph",
            )
        elif last:
            self._emit({"text": bytes(self._unused)})
            self._unused.clear()
        self._is_dropping_document &= not last
        self.counts.documents += last or self.is_full

    def _cut(self, length: int) -> None:
        size = length * TOKEN.itemsize
        while len(self._unused) >= size and not self.is_full:
            self._emit({"tokens": np.frombuffer(self._unused[:size], TOKEN)})
            self.counts.tokens += length
            del self._unused[:size]
            if self._recipe.no_wrap:
                self._is_dropping_document = True
                self._dropped_bytes += len(self._unused)
                self._unused.clear()

    def _emit(self, sample: dict[str, Any]) -> None:
        self._shards.add(sample)
        self.counts.samples += 1

    def state(self) -> dict[str, Any]:
        self._shards.wait()
        entries, samples = self._shards.entries, self._shards.samples
        sizes = list(map(len, samples))
        return {
            "counts": asdict(self.counts),
            "shards": {"entries": entries, "sizes": sizes, "samples": b"".join(samples)},
            "unused": bytes(self._unused),
            "is_dropping_document": self._is_dropping_document,
            "dropped_bytes": self._dropped_bytes,
        }

    def finish(self) -> list[str]:
        return finish_shards(self._shards, self._provenance)


def finish_shards(shards: ShardSeries, provenance: Provenance | None) -> list[str]:
    write_index(shards.folder, entries := shards.finish())
    names = [stored_file(entry).name for entry in entries]
    if provenance:
        (shards.folder / MDS_SIDE_FILE).write_text(provenance.to_json())
        names.append(MDS_SIDE_FILE)
    return [*names, INDEX]


def _resumed_shards(
    layout: ShardFormat, folder: Path, pool: Executor, saved: Mapping[str, Any]
) -> ShardSeries:
    entries = saved.get("entries", [])
    for file in map(stored_file, entries):
        if not (path := folder / file.name).exists() or path.stat().st_size != file.size:
            raise CannotResumeError(FILES_LOST)
    ends = accumulate(saved.get("sizes", []), initial=0)
    samples = [saved["samples"][start:end] for start, end in pairwise(ends)]
    return ShardSeries(layout, folder, pool, _SHARDS_IN_FLIGHT, sync_shard, entries, samples)


def sync_shard(path: Path) -> None:
    with path.open("rb") as shard:
        sync(shard)


class MegatronSink(Sink):
    """One sequence a document."""

    def __init__(
        self, prefix: Path, provenance: Provenance, limit: int | None, saved: Mapping[str, Any]
    ) -> None:
        super().__init__(limit, saved)
        self._provenance = provenance
        written = self.counts.samples, self.counts.tokens
        try:
            self._writer = MegatronWriter(prefix, token_dtype(provenance.vocab_size), written)
        except (FileNotFoundError, TrainwrightError):
            raise CannotResumeError(FILES_LOST) from None

    def add(self, data: bytes, last: bool) -> None:
        self._writer.write(np.frombuffer(data, TOKEN), last)
        self.counts.tokens += len(data) // TOKEN.itemsize
        self.counts.documents += last
        self.counts.samples += last

    def state(self) -> dict[str, Any]:
        self._writer.checkpoint()
        return {"counts": asdict(self.counts)}

    def finish(self) -> list[str]:
        return finish_pair(self._writer, self._provenance)

    def close(self) -> None:
        self._writer.close()


def finish_pair(writer: MegatronWriter, provenance: Provenance) -> list[str]:
    writer.write_index()
    hashes = {suffix: file_hash(writer.prefix + suffix) for suffix in (".bin", ".idx")}
    Path(f"{writer.prefix}.meta").write_text(replace(provenance, xxh64=hashes).to_json())
    return [Path(writer.prefix).name + suffix for suffix in (".bin", ".meta", ".idx")]
