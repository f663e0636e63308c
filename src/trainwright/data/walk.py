"""One worker's way through an epoch.

Where the cache cannot hold all that a rank's workers read ahead, they are kept together. Otherwise
a fast one evicts shards that a slow one has yet to read, and they are fetched twice.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import TypeVar

import numpy as np

from trainwright.data.samples import Prefetcher, Samples
from trainwright.data.sampling.batching import BatchedOrder
from trainwright.data.sampling.order import EpochOrder, Ints
from trainwright.data.sampling.state import Worker
from trainwright.findings import TrainwrightError

_CHUNK = 4096  # Samples whose numbers are worked out at once.
_FIRST_CHUNK = 128  # Fewer, since the first batch waits for them.

T = TypeVar("T")

_POLL_SECONDS = 0.005
_PATIENCE_SECONDS = 10


@dataclass(frozen=True)
class Walk:
    """Workers take turns at the rank's `positions`, batch by batch, as a DataLoader asks them."""

    order: EpochOrder | BatchedOrder
    positions: range
    batch_size: int
    worker: Worker

    def chunks(self) -> Iterator[Ints]:
        """The samples' numbers, some batches at a time."""
        first, count = 0, max(_FIRST_CHUNK // self.batch_size, 1)
        while first < len(self._batches):
            yield self._samples(first, count)
            first, count = first + count, max(_CHUNK // self.batch_size, 1)

    def prefetched_chunks(self, stored: Samples, lookahead: int) -> Iterator[Ints]:
        """The same, while the shards needed now and `lookahead` samples later are fetched.

        Only samples still to come are looked at, so a resume fetches no finished shard.
        """
        ahead = lookahead // (self.worker.size * self.batch_size)
        count = max(min(_CHUNK // self.batch_size, ahead // 2), 1)
        prefetcher = Prefetcher()
        try:
            for first in range(0, len(self._batches), count):
                now, soon = self._samples(first, count), self._samples(first + ahead, count)
                prefetcher.want(stored.shards_to_fetch(np.concatenate([now, soon])))
                yield now
        finally:
            prefetcher.want([])

    @property
    def _batches(self) -> range:
        """Where among the rank's positions each of this worker's batches begins."""
        starts = range(0, len(self.positions), self.batch_size)
        return starts[self.worker.number :: self.worker.size]

    def _samples(self, first_batch: int, count: int) -> Ints:
        batches, positions = self._batches[first_batch : first_batch + count], self.positions
        starts = np.arange(batches.start, batches.stop, batches.step)
        steps = np.add.outer(starts, np.arange(self.batch_size))
        chosen = positions.start + positions.step * steps[steps < len(positions)]
        # Padding repeats the rank's last sample, whose shard is still at hand.
        return self.order.samples(chosen - positions.step * (chosen >= self.order.size))


def paced(
    batches: Iterator[Iterable[T]], worker: Worker, lead: int, reach: Callable[[float], float]
) -> Iterator[T]:
    """A worker's samples, each batch begun at most `lead` batches after the slowest worker's.

    `reach` tells the others which batch this worker reads next, and returns the slowest one's.
    """
    is_patient = True
    try:
        for number in count(worker.number, worker.size):
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while is_patient and reach(number) < number - lead:
                time.sleep(_POLL_SECONDS)
                # A subclass that drops samples may be ahead of workers that have no work yet.
                is_patient = time.monotonic() < deadline
            if (batch := next(batches, None)) is None:
                return
            samples = list(batch)
            reach(number + worker.size)
            yield from samples
    finally:
        with suppress(TrainwrightError):
            reach(math.inf)
