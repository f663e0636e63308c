"""Which sample stands at each position of an epoch: a pure function of seed, epoch and position.

Each stream's shards are shuffled and laid end to end. That line is cut into lanes, which take
turns position by position, so a node that reads every n-th position needs only its own lanes'
shards. A lane is cut into blocks, each with its share of every stream, and each block is
shuffled. Nothing is stored per sample, and no library's random numbers are used, since those
may change with its version and a saved position must keep its meaning.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]

DEFAULT_SEED = 9176
_ROUNDS = 6
_SHARDS, _BLOCKS, _SAMPLES, _SUBSET = range(4)  # What a key is for.

METHODS = ("random", "stratified", "per_stream", "device_per_stream")
_BATCHES_MIXED = 64  # Streams take turns at random within this many batches.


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
        bounds, starts = _deal(self._stream_starts, self._shuffle.lanes, lane)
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
            block_bounds, block_starts = _deal(bounds, count, block)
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


def _starts(sizes: ArrayLike) -> Ints:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def _deal(bounds: Ints, hands: int, hand: int) -> tuple[Ints, Ints]:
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


@dataclass(frozen=True)
class BatchRule:
    """A batching method, which says what streams a batch draws on."""

    method: str
    batch_size: int
    ranks: int
    lanes: int

    @property
    def global_size(self) -> int:
        return self.batch_size * self.ranks

    @property
    def turn_size(self) -> int:
        """A stream's turn is a whole batch, or for `stratified` one sample."""
        return 1 if self.method == "stratified" else self.global_size

    @property
    def columns(self) -> int:
        """Positions this far apart must keep to the same lanes, which longer turns do anyway."""
        return math.gcd(self.global_size, self.lanes) if self.method == "stratified" else 1

    @property
    def schedules(self) -> int:
        """How many ranks choose their streams for themselves."""
        return self.ranks if self.method == "device_per_stream" else 1

    @property
    def identity(self) -> tuple[str, int, int]:
        """What must stay the same for a position to keep its meaning."""
        return self.method, self.global_size, self.schedules

    def is_as_in_version_1(self, shuffle: Shuffle) -> bool:
        """Whether a state of that version stands in the order that it was saved in."""
        return self.method != "stratified" or (shuffle.enabled and self.columns == 1)

    def whole_batches(self, draws: Sequence[int]) -> list[int]:
        """`draws`, raised by as little as fills each stream's last turn and the last batch."""
        size = self.turn_size
        turns = [-(-count // size) for count in draws]
        extra = apportion(-sum(turns) % (self.global_size // size), turns)
        return [(count + more) * size for count, more in zip(turns, extra, strict=True)]


class BatchedOrder:
    """Each stream keeps an order of its own, and a schedule says whose turn it is.

    A position and its place in its stream are in the same lane, so nodes keep to their own shards.
    """

    def __init__(
        self,
        streams: Sequence[Sequence[int]],
        epoch: int,
        shuffle: Shuffle,
        draws: Sequence[int],
        rule: BatchRule,
    ) -> None:
        filled = rule.whole_batches(draws)
        self.size = sum(filled)
        self._orders = []
        for number, count in enumerate(draws):
            alone = [count if other == number else 0 for other in range(len(draws))]
            share = replace(shuffle, block_size=math.ceil(shuffle.block_size * count / self.size))
            self._orders.append(EpochOrder(streams, epoch, share, alone))
        self._rule, self._filled, self._shuffle = rule, filled, shuffle
        self._epoch = epoch if shuffle.enabled else 0

    def samples(self, positions: ArrayLike) -> Ints:
        wanted = np.asarray(positions, np.int64) % self.size
        places = self._by_columns(wanted) if self._rule.columns > 1 else self._by_turns(wanted)
        samples, first = np.empty_like(wanted), 0
        for order, count in zip(self._orders, self._filled, strict=True):
            if (own := (first <= places) & (places < first + count)).any():
                samples[own] = order.samples(places[own] - first)
            first += count
        return samples

    def _by_turns(self, positions: Ints) -> Ints:
        """Each position's place among the streams, laid end to end."""
        rule, seed = self._rule, self._shuffle.seed
        if rule.method == "stratified":
            mix = Shuffle(True, seed, block_size=rule.global_size)
        else:
            mix = Shuffle(self._shuffle.enabled, seed, block_size=_BATCHES_MIXED)
        counts = [count // rule.turn_size for count in self._filled]
        turns, offsets = np.divmod(positions, rule.turn_size)
        for number in set((positions % rule.schedules).tolist()):
            own = replace(mix, seed=seed + number)
            schedule = EpochOrder([[1]] * len(counts), self._epoch, own, counts)
            follows = positions % rule.schedules == number
            turns[follows] = schedule.places(turns[follows])
        places: Ints = turns * rule.turn_size + offsets
        return places

    def _by_columns(self, positions: Ints) -> Ints:
        """The same, where one batch has too few positions in a column to hold the shares there.

        A group of `columns` batches takes whole rows, of a sample for each column, from each
        stream, and every row is spread over all its batches. The last group takes what is left.
        """
        size, columns, filled = self._rule.global_size, self._rule.columns, np.array(self._filled)
        groups = max(self.size // (size * columns) - 1 - len(filled) // size, 0)
        rows = np.array(apportion(groups * size, self._filled))
        if (rows * columns > filled).any():  # A stream of very few samples was rounded up.
            rows = np.array(apportion(groups * size, (filled // columns).tolist()))
        batches, slots = np.divmod(positions, size)
        slots, column = np.divmod(slots, columns)
        keys = _key(self._shuffle.seed % 2**63, self._epoch, batches)
        slots = _permute(slots, size // columns, keys)
        group_of, firsts = np.minimum(batches // columns, groups), np.cumsum(filled) - filled
        places = np.empty_like(positions)
        for group in set(group_of.tolist()):
            if group < groups:
                bounds, taken = _deal(np.cumsum([0, *rows]), groups, group)
                bounds = bounds * columns
            else:
                bounds, taken = np.cumsum([0, *(filled - rows * columns)]), rows
            own, count = group_of == group, int(bounds[-1]) // size
            cards = _card(batches[own] - group * columns, count, column[own], columns, slots[own])
            stream = np.searchsorted(bounds, cards, side="right") - 1
            row = taken[stream] + (cards - bounds[stream]) // columns
            places[own] = firsts[stream] + row * columns + (cards - firsts[stream]) % columns
        return places


def _card(batch: Ints, batches: int, column: Ints, columns: int, slot: Ints) -> Ints:
    """Which card is the `slot`-th that lands in that batch and that column.

    Card `n` goes to column `n % columns` and batch `(n + n // period) % batches`. So any run of
    cards is spread evenly over both, and each pair of the two gets equally many.
    """
    shared, period = math.gcd(batches, columns), math.lcm(batches, columns)
    periods = slot * shared + (batch - column) % shared
    inverse = pow(columns // shared, -1, batches // shared)
    row = (batch - column - periods) // shared * inverse % (batches // shared)
    card: Ints = periods * period + row * columns + column
    return card
