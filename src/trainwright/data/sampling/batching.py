"""The batching methods that say which streams a batch draws on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from trainwright.data.sampling.order import EpochOrder, Ints, Shuffle, apportion, deal, shuffled

METHODS = ("random", "stratified", "per_stream", "device_per_stream")
_BATCHES_MIXED = 64  # Streams take turns at random within this many batches.


@dataclass(frozen=True)
class BatchRule:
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
        slots = shuffled(slots, size // columns, self._shuffle.seed % 2**63, self._epoch, batches)
        group_of, firsts = np.minimum(batches // columns, groups), np.cumsum(filled) - filled
        places = np.empty_like(positions)
        for group in set(group_of.tolist()):
            if group < groups:
                bounds, taken = deal(np.cumsum([0, *rows]), groups, group)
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
