"""Which sample stands at each position of an epoch: a pure function of seed, epoch and position.

Each stream's shards are shuffled and laid end to end. That line is cut into lanes, which take
turns position by position, so a node that reads every n-th position needs only its own lanes'
shards. A lane is cut into blocks, each with its share of every stream, and each block is
shuffled. Nothing is stored per sample, and no library's random numbers are used, since those
may change with its version and a saved position must keep its meaning.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]

DEFAULT_SEED = 9176
_ROUNDS = 6
_SHARDS, _BLOCKS, _SAMPLES, _SUBSET = range(4)  # What a key is for.


def default_block_size(lanes: int, samples: int = 0) -> int:
    """mosaicml-streaming's, stretched so that equal blocks of `samples` are no smaller."""
    least, lane = max(4_000_000 // lanes, 1 << 18), -(-samples // lanes)
    return least if lane <= least else -(-lane // (lane // least))


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers in proportion to `weights` that add up to `total`."""
    bounds = np.rint(np.cumsum(weights) / np.sum(weights) * total).astype(np.int64)
    bounds[-1] = total
    return list(np.diff(bounds, prepend=0).tolist())


@dataclass(frozen=True)
class Shuffle:
    """All that decides the order, besides the data and the epoch."""

    enabled: bool = True
    seed: int = DEFAULT_SEED
    lanes: int = 1
    block_size: int = default_block_size(1)
    same_subset: bool = False  # Whether a stream that is read in part gives the same part again.


class EpochOrder:
    """One epoch over streams of shards, whose samples are numbered through all of them.

    `streams` holds each stream's shard sizes; any indexable source is a stream of one shard.
    `draws` is how many samples each stream gives: all of them, once, by default.
    """

    def __init__(
        self,
        streams: Sequence[Sequence[int]],
        epoch: int,
        shuffle: Shuffle,
        draws: Sequence[int] | None = None,
    ) -> None:
        self._shuffle = shuffle
        self._key = _key(shuffle.seed % (1 << 63), epoch)
        self._subset_key = _key(shuffle.seed % (1 << 63), 0) if shuffle.same_subset else self._key
        self._sizes = np.concatenate([np.asarray(sizes, np.int64) for sizes in streams])
        self._first_ids = _starts(self._sizes)
        draws = [sum(sizes) for sizes in streams] if draws is None else draws
        self._stream_starts = _starts(draws)
        self.size = int(self._stream_starts[-1])
        self._draws = np.concatenate(
            [self._draws_by_shard(*stream) for stream in zip(streams, draws, strict=True)]
        )
        numbers = np.arange(len(self._sizes))
        stream_of_shard = np.repeat(np.arange(len(streams)), [len(sizes) for sizes in streams])
        ranks = _key(self._key, _SHARDS, numbers) if shuffle.enabled else numbers
        self._line = np.lexsort((ranks, stream_of_shard))
        self._line_starts = _starts(self._draws[self._line])

    def samples(self, positions: ArrayLike) -> Ints:
        """The sample at each position. Positions outside the epoch wrap round."""
        places = self.places(positions)
        slots = np.searchsorted(self._line_starts, places, side="right") - 1
        shards = self._line[slots]
        return self._first_ids[shards] + self._in_shard(shards, places - self._line_starts[slots])

    def places(self, positions: ArrayLike) -> Ints:
        """Where on the line of shards each position falls."""
        steps, lanes = np.divmod(np.asarray(positions, np.int64) % self.size, self._shuffle.lanes)
        places = np.empty_like(steps)
        for lane in set(lanes.tolist()):
            in_lane = lanes == lane
            places[in_lane] = self._places_in_lane(lane, steps[in_lane])
        return places

    def _draws_by_shard(self, sizes: Sequence[int], draws: int) -> Ints:
        """Whole repeats of a stream, and what is left spread over its shards by their sizes."""
        if not (total := sum(sizes)):
            return np.zeros(len(sizes), np.int64)
        repeats, rest = divmod(draws, total)
        phase = int(_key(self._subset_key, _SUBSET)[0]) % total
        bounds = [(start * rest + phase) // total for start in _starts(sizes).tolist()]
        return np.asarray(sizes, np.int64) * repeats + np.diff(bounds)

    def _places_in_lane(self, lane: int, steps: Ints) -> Ints:
        bounds, starts = deal(self._stream_starts, self._shuffle.lanes, lane)
        starts += self._stream_starts[:-1]
        if not self._shuffle.enabled:
            return _locate(steps, bounds, starts)
        length = int(bounds[-1])
        count = -(-length // self._shuffle.block_size)
        small, large_blocks = divmod(length, count)
        blocks = np.maximum(steps // (small + 1), (steps - large_blocks) // small)
        places = np.empty_like(steps)
        for block in set(blocks.tolist()):
            in_block = blocks == block
            block_bounds, block_starts = deal(bounds, count, block)
            offsets = steps[in_block] - block_starts.sum()
            offsets = _permute(offsets, block_bounds[-1], _key(self._key, _BLOCKS, lane, block))
            places[in_block] = _locate(offsets, block_bounds, starts + block_starts)
        return places

    def _in_shard(self, shards: Ints, draws: Ints) -> Ints:
        """Which of its samples a shard gives as its n-th draw."""
        sizes = self._sizes[shards]
        repeats, offsets = np.divmod(draws, sizes)
        in_subset = repeats == self._draws[shards] // sizes
        if not self._shuffle.enabled and not in_subset.any():
            return offsets
        keys = _key(np.where(in_subset, self._subset_key, self._key), _SAMPLES, shards, repeats)
        return np.where(in_subset | self._shuffle.enabled, _permute(offsets, sizes, keys), offsets)


def shuffled(values: Ints, size: int, *key: ArrayLike) -> Ints:
    """Each value's image under the permutation of `range(size)` that `key` selects."""
    return _permute(values, size, _key(*key))


def _starts(sizes: ArrayLike) -> Ints:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def deal(bounds: Ints, hands: int, hand: int) -> tuple[Ints, Ints]:
    """Deal runs of cards, `bounds` apart, round and round, so that every hand has a fair share.

    Returns the runs' bounds within one hand, and how many of each run the hands before it got.
    """
    rounds, rest = np.divmod(bounds, hands)
    return rounds + (rest > hand), np.diff(rounds * hand + np.minimum(rest, hand))


def _locate(offsets: Ints, bounds: Ints, starts: Ints) -> Ints:
    """Map offsets into runs that lie `bounds` apart to the same runs at `starts`."""
    runs = np.searchsorted(bounds, offsets, side="right") - 1
    return starts[runs] + offsets - bounds[runs]


def _key(*parts: ArrayLike) -> NDArray[np.uint64]:
    key = np.zeros(1, np.uint64)
    for part in parts:
        key = _mix(key + np.asarray(part).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15))
    return key


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finalizer, in place."""
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values


def _permute(values: Ints, sizes: Any, keys: NDArray[np.uint64]) -> Ints:
    """Each value's image under the permutation of `range(size)` that its key selects.

    A Feistel network permutes a grid that is just large enough; an image that falls outside the
    range goes round again.
    """
    values, sizes, keys = np.broadcast_arrays(values, sizes, keys)
    width = np.sqrt(sizes).astype(np.int64) + 2
    height = sizes // width + 2
    row, column = np.divmod(values, width)
    for turn in range(_ROUNDS):
        noise = _mix(keys + (column + (turn << 32)).view(np.uint64)) >> np.uint64(33)
        row += noise.view(np.int64) * height >> 31
        row -= height * (row >= height)
        row, column, width, height = column, row, height, width
    images: Ints = row * width + column
    if (outside := np.flatnonzero(images >= sizes)).size:
        images[outside] = _permute(images[outside], sizes[outside], keys[outside])
    return images
