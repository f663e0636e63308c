"""A place in a dataset's order: as users store it, and as a rank's processes share it.

A stock DataLoader starts its workers from a copy of the dataset and never hears of their
progress, so the count lives in a small locked file, one for each dataset object and rank.
"""

from __future__ import annotations

import os
import pickle
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from trainwright.data.sampling.order import Shuffle
from trainwright.storage.errors import InvalidValueError, require_known
from trainwright.storage.files import explained, locked, scratch_folder, scratch_path
from trainwright.storage.sizes import whole_number

_FORMAT, _VERSION = "trainwright.data", 2

_PASSES_KEPT = 256  # How far one worker may run ahead of another in a loop over a tiny dataset.


@dataclass(frozen=True)
class Cursor:
    """`position` counts samples over all ranks. A `shuffle` overrides the dataset's own."""

    epoch: int = 0
    position: int = 0
    shuffle: Shuffle | None = None


def dump_state(epoch: int, position: int, shuffle: Shuffle, dataset: str) -> dict[str, Any]:
    """`dataset` is the fingerprint of what is shuffled."""
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "dataset": dataset,
        "epoch": epoch,
        "sample_in_epoch": position,
        "shuffle": shuffle.enabled,
        "shuffle_seed": shuffle.seed,
        "num_canonical_nodes": shuffle.lanes,
        "shuffle_block_size": shuffle.block_size,
        "sampling_method": "fixed" if shuffle.same_subset else "balanced",
    }


def load_state(state: Mapping[str, Any], dataset: str) -> Cursor:
    try:
        epoch = whole_number("epoch", state["epoch"], least=0)
        position = whole_number("sample_in_epoch", state["sample_in_epoch"], least=0)
        next_epoch = f"go on from the next epoch instead: dataset.set_epoch({epoch + 1})"
        if state.get("format") != _FORMAT:
            raise _refusal(
                "was saved by mosaicml-streaming, whose order is another, so its position"
                f" (sample {position} of epoch {epoch}) means other samples here",
                next_epoch,
            )
        require_known("this data state", state["version"], _VERSION, "checkpoint-mismatch")
        if state["dataset"] != dataset:
            raise _refusal(
                "was saved for other shards, weights, epoch_size or batching",
                f"open the dataset as it was then, or {next_epoch}",
            )
        shuffle = Shuffle(
            enabled=bool(state["shuffle"]),
            seed=whole_number("shuffle_seed", state["shuffle_seed"], least=0),
            lanes=whole_number("num_canonical_nodes", state["num_canonical_nodes"]),
            block_size=whole_number("shuffle_block_size", state["shuffle_block_size"]),
            same_subset=state["sampling_method"] == "fixed",
        )
    except (KeyError, TypeError) as error:
        problem = f"has no {error}" if isinstance(error, KeyError) else "is not a dictionary"
        raise _refusal(problem, "pass what `state_dict` returned") from None
    return Cursor(epoch, position, shuffle)


def _refusal(problem: str, fix: str) -> InvalidValueError:
    return InvalidValueError(f"this data state {problem}", cause="checkpoint-mismatch", fix=fix)


class Worker(NamedTuple):
    """`team` is the same for the workers that a DataLoader started together."""

    number: int = 0
    size: int = 1
    team: int | None = None


@dataclass
class _Record:
    upcoming: Cursor = field(default_factory=Cursor)
    current: Cursor | None = None
    workers: int = 1
    passes: dict[tuple[int | None, int], tuple[Cursor, set[int]]] = field(default_factory=dict)
    reached: dict[int, tuple[int, float]] = field(default_factory=dict)


class Epochs:
    def __init__(self) -> None:
        self._name = os.urandom(12).hex()
        self._record = _Record()
        self._passes_begun = 0
        weakref.finalize(self, _remove, scratch_path("epochs"), self._name, os.getpid())

    def begin(self, rank: int, worker: Worker) -> Cursor:
        """Start the next pass, or join the one that another worker of the team has started."""
        self._passes_begun += 1
        key = worker.team, self._passes_begun
        with self._shared(rank) as record:
            if key not in record.passes or worker.number in record.passes[key][1]:
                record.current, record.workers = record.upcoming, worker.size
                record.upcoming = replace(
                    record.current, epoch=record.current.epoch + 1, position=0
                )
                record.passes.pop(key, None)
                record.passes[key] = record.current, set()
            cursor, joined = record.passes[key]
            joined.add(worker.number)
            if len(joined) == worker.size:
                del record.passes[key]
            record.passes = dict(list(record.passes.items())[-_PASSES_KEPT:])
            return cursor

    def move_to(self, rank: int, cursor: Cursor) -> None:
        with self._shared(rank) as record:
            record.upcoming, record.current, record.passes, record.reached = cursor, None, {}, {}

    def reach(self, rank: int, worker: Worker, epoch: int, batch: float) -> float:
        """Note the batch that a worker reads next, and return that of its team's slowest."""
        with self._shared(rank) as record:
            record.reached[worker.number] = epoch, batch
            slowest = min(record.reached.get(number, (epoch, 0)) for number in range(worker.size))
        return slowest[1] if slowest[0] == epoch else 0

    def look(self, rank: int) -> _Record:
        with self._shared(rank) as record:
            return record

    @contextmanager
    def _shared(self, rank: int) -> Iterator[_Record]:
        # The folder is this user's alone, so its pickles can be trusted.
        path = scratch_folder("epochs") / f"{self._name}.{rank}"
        with explained("write", path), locked(path) as file:
            if stored := file.read():
                self._record = pickle.loads(stored)
            yield self._record
            file.seek(0)
            file.write(pickle.dumps(self._record))


def _remove(folder: Path, name: str, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            for file in os.listdir(folder):
                if file.startswith(name):
                    (folder / file).unlink()
