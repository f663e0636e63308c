"""The stored samples of all streams by their number, and their shards fetched ahead of need."""

from __future__ import annotations

import operator
import os
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate
from queue import SimpleQueue
from typing import Any

import numpy as np

from trainwright.data.formats.encodings import Sample, encodings_of, get_columns
from trainwright.data.formats.megatron import MegatronDataset
from trainwright.data.sampling.order import Ints
from trainwright.data.shard import CacheLimit, Home, Shard
from trainwright.storage.errors import invalid

_THREADS = 4


class TokenFile:
    """A Megatron pair as one shard, whose samples are its sequences."""

    columns = get_columns(("tokens",), ("ndarray",))

    def __init__(self, prefix: str) -> None:
        self._sequences = MegatronDataset(prefix)
        self.samples = len(self._sequences)

    def read(self, number: int) -> Sample:
        return {"tokens": self._sequences[number]}


class Samples:
    def __init__(
        self, streams: Sequence[Sequence[Shard | TokenFile]], cache_limit: int | None = None
    ) -> None:
        #: Each stream's shards' sample counts.
        self.sizes = [[shard.samples for shard in stream] for stream in streams]
        self._shards = [shard for stream in streams for shard in stream]
        self._starts = list(accumulate((shard.samples for shard in self._shards), initial=0))
        self._start_array = np.array(self._starts)
        self.count = self._starts[-1]
        cached = _cached(self._shards)
        self.needs_fetching = bool(cached)
        self.has_remote = any(shard.home.remote for shard in cached)
        _require_separate_caches({shard.home for shard in cached})
        self.limit = CacheLimit(cache_limit, cached) if cache_limit else None
        for shard in cached:
            shard.home.limit = self.limit

    @property
    def encodings(self) -> dict[str, str]:
        """Every column that some shard has, with its encoding."""
        return dict(encodings_of(shard.columns for shard in self._shards))

    def read(self, number: int) -> Sample:
        shard = bisect_right(self._starts, number) - 1
        return self._shards[shard].read(number - self._starts[shard])

    def read_each(self, numbers: Ints) -> Iterator[Sample]:
        places = self._places(numbers)
        within = numbers - self._start_array[places]
        for place, number in zip(places.tolist(), within.tolist(), strict=True):
            yield self._shards[place].read(number)

    def shards_to_fetch(self, numbers: Ints) -> list[Shard]:
        """The shards that hold these samples and may not be at hand, in the order of their use."""
        return _cached(self._shards[at] for at in dict.fromkeys(self._places(numbers).tolist()))

    def _places(self, numbers: Ints) -> Ints:
        return np.searchsorted(self._start_array, numbers, side="right") - 1


def _cached(shards: Iterable[Shard | TokenFile]) -> list[Shard]:
    return [shard for shard in shards if isinstance(shard, Shard) and shard.cached_files]


def _require_separate_caches(homes: Iterable[Home]) -> None:
    sources: dict[object, object] = {}
    for home in homes:
        if home.remote and sources.setdefault(home.cache, home.remote.url) != home.remote.url:
            raise invalid(f"two remotes share the cache {home.cache}", "give each its own `local`")


class Prefetcher:
    """One reader's wishes. A fetch that fails here is tried again, and reported, by the reader."""

    def __init__(self) -> None:
        self._wanted: dict[Shard, None] = {}
        self._queued: set[Shard] = set()

    def want(self, shards: Iterable[Shard]) -> None:
        """These shards, most urgent first, in place of those wanted before."""
        before, self._wanted = self._wanted, dict.fromkeys(shards)
        for shard in before.keys() - self._wanted.keys():
            if shard.home.limit:
                shard.close()  # An evicted file takes up its space for as long as it is open.
        for shard in self._wanted:
            if shard.home.limit:
                shard.mark_as_used()
            if shard not in self._queued and not shard.is_at_hand:
                self._queued.add(shard)
                _work_queue(os.getpid()).put((self, shard))

    def fetch(self, shard: Shard) -> None:
        if shard in self._wanted and not shard.is_at_hand:
            with suppress(Exception):
                shard.fetch(unless_evicting=self._wanted)
        self._queued.discard(shard)


@cache
def _work_queue(_process: int) -> SimpleQueue[tuple[Prefetcher, Shard]]:
    """Daemon threads, because an executor would finish its whole queue before Python exits."""

    def work() -> None:
        while True:
            Prefetcher.fetch(*queue.get())

    queue: SimpleQueue[tuple[Prefetcher, Shard]] = SimpleQueue()
    for _ in range(_THREADS):
        threading.Thread(target=work, name="trainwright-prefetch", daemon=True).start()
    return queue


class Indexed:
    """What every dataset offers for a stored sample by its number."""

    def __init__(self, stored: Samples) -> None:
        self.stored = stored
        self.num_samples = stored.count

    @property
    def size(self) -> int:
        """How many samples are stored."""
        return self.num_samples

    def get_item(self, sample_id: int) -> Any:
        if not 0 <= sample_id < self.num_samples:
            raise IndexError(f"there is no sample {sample_id} among {self.num_samples}")
        return self.stored.read(sample_id)

    def __getitem__(self, at: Any) -> Any:
        """A stored sample; or for a slice, list or array, a list of them."""
        if type(at) is not int:
            if isinstance(at, slice):
                at = range(self.num_samples)[at]
            if isinstance(at, range | list | tuple) or np.ndim(at):
                return [Indexed.__getitem__(self, one) for one in at]
            at = operator.index(at)
        return self.get_item(at + self.num_samples if -self.num_samples <= at < 0 else at)
