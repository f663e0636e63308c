"""The stored samples of several streams, numbered through all of them."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from trainwright.data.formats.columns import Sample, encodings_of, get_columns
from trainwright.data.formats.megatron import MegatronDataset
from trainwright.data.sampling.order import Ints
from trainwright.data.storage.cache import CacheLimit
from trainwright.data.storage.shard import Home, Shard
from trainwright.storage.errors import invalid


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
