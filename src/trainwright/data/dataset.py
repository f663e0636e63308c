"""StreamingDataset: shards, an order, and this rank's and worker's part of it."""

from __future__ import annotations

import itertools
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from trainwright.data.samples import Indexed, Prefetcher, Samples
from trainwright.data.sampling.order import (
    DEFAULT_SEED,
    METHODS,
    BatchedOrder,
    BatchRule,
    EpochOrder,
    Ints,
    Shuffle,
    default_block_size,
)
from trainwright.data.sampling.ranks import Ranks, is_sharded_by_accelerate
from trainwright.data.sampling.state import Cursor, Epochs, Worker, dump_state, load_state
from trainwright.data.stream import Stream, count_draws, open_stream
from trainwright.findings import TrainwrightError
from trainwright.findings.notices import note
from trainwright.storage.errors import invalid, require_choice, shown
from trainwright.storage.hashing import fingerprint
from trainwright.storage.location import Location
from trainwright.storage.sizes import parse_bytes, whole_number

_SHUFFLE_ALGOS = ("py1e", "py1br", "py1b", "py1s", "py2s", "naive")

_CHUNK = 4096  # Samples whose numbers are worked out at once.
_FIRST_CHUNK = 128  # Fewer, since the first batch waits for them.

T = TypeVar("T")

_POLL_SECONDS = 0.005
_PATIENCE_SECONDS = 10


class _IterableOnceTorchIsThere:
    """Counts as torch's IterableDataset once anyone could ask. Importing torch takes seconds."""

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:  # `isinstance` looks here.
        if base := getattr(sys.modules.get("torch.utils.data"), "IterableDataset", None):
            base.register(_IterableOnceTorchIsThere)
        return type(self)


if TYPE_CHECKING or "torch" not in sys.modules:
    IterableDataset = _IterableOnceTorchIsThere
else:
    from torch.utils.data import IterableDataset


def current_worker() -> Worker:
    data = sys.modules.get("torch.utils.data")
    if data and (info := data.get_worker_info()):
        return Worker(info.id, info.num_workers, team=info.seed - info.id)
    return Worker()


class StreamingDataset(Indexed, IterableDataset):
    """MDS shards or Megatron token files, local or remote, as an iterable that knows its rank.

    Each `iter()` is the next epoch, and `dataset[i]` is stored sample `i`. The arguments are
    mosaicml-streaming's, and three more: `rank` and `world_size` for data-parallel groups that
    are not the whole job, and `pad=False` for evaluation, which then sees no sample twice.
    """

    def __init__(
        self,
        *,
        streams: Sequence[Stream] | None = None,
        remote: Location | None = None,
        local: Location | None = None,
        split: str | None = None,
        download_retry: int = 2,
        download_timeout: float = 60.0,
        validate_hash: str | None = None,
        keep_zip: bool = False,
        epoch_size: int | str | None = None,
        predownload: int | None = None,
        cache_limit: int | str | None = None,
        sampling_method: str = "balanced",
        sampling_granularity: int = 1,
        partition_algo: str = "relaxed",
        num_canonical_nodes: int | None = None,
        batch_size: int | None = None,
        shuffle: bool = False,
        shuffle_algo: str = "py1e",
        shuffle_seed: int = DEFAULT_SEED,
        shuffle_block_size: int | None = None,
        batching_method: str = "random",
        allow_unsafe_types: bool = False,
        replication: int | None = None,
        stream_name: str = "stream",
        stream_config: Mapping[str, Any] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        pad: bool = True,
    ) -> None:
        require_choice("sampling_method", sampling_method, ("balanced", "fixed"))
        require_choice("partition_algo", partition_algo, ("relaxed", "orig"))
        require_choice("shuffle_algo", shuffle_algo, _SHUFFLE_ALGOS)
        require_choice("batching_method", batching_method, METHODS)
        if stream_name != "stream" or stream_config:
            raise invalid("stream_name and stream_config are not supported", "pass `streams`")
        if (rank is None) != (world_size is None):
            raise invalid("only one of `rank` and `world_size` is given", "give both, or neither")
        if sampling_granularity != 1:
            message = "sampling_granularity is not used: a subset draws evenly on all shards"
            warnings.warn(message, stacklevel=2)

        defaults = Stream(
            remote=remote,
            local=local,
            split=split,
            download_retry=download_retry,
            download_timeout=download_timeout,
            validate_hash=validate_hash,
            keep_zip=keep_zip,
        )
        self.streams = _streams(streams, defaults)
        self.batch_size = _optional("batch_size", batch_size)
        self.predownload = _optional("predownload", predownload or None)
        self.cache_limit = parse_bytes("cache_limit", cache_limit) if cache_limit else None
        self.sampling_method = sampling_method
        self.num_canonical_nodes = num_canonical_nodes
        self.shuffle = bool(shuffle)
        self.shuffle_algo = shuffle_algo
        self.shuffle_seed = whole_number("shuffle_seed", shuffle_seed, least=0)
        self.shuffle_block_size = _optional("shuffle_block_size", shuffle_block_size)
        self.replication = _optional("replication", replication)
        self.batching_method = batching_method
        self._pads_ranks = pad

        given = [stream.as_given() for stream in self.streams]
        opened = [open_stream(stream, defaults, allow_unsafe_types) for stream in given]
        super().__init__(Samples(opened, self.cache_limit))
        self.samples_per_shard = list(itertools.chain.from_iterable(self.stored.sizes))
        self.num_shards = len(self.samples_per_shard)
        self.samples_per_stream = [sum(sizes) for sizes in self.stored.sizes]
        for stream, count in zip(self.streams, self.samples_per_stream, strict=True):
            if not count:
                place = shown(stream.remote or stream.local)
                raise invalid(f"{place} has no samples", "write some first")
        self._draws = count_draws(given, self.samples_per_stream, epoch_size)
        self.epoch_size = sum(self._draws)
        if not self.epoch_size:
            raise invalid("the weights leave no sample in an epoch", "raise one of them")
        for stream, draws, count in zip(
            self.streams, self._draws, self.samples_per_stream, strict=True
        ):
            stream.fill_in(draws / self.epoch_size, draws / count, draws)

        self._is_placed_by_user = rank is not None
        self._is_under_accelerate = False
        if rank is None or world_size is None:
            self._place = Ranks.as_launched(self.replication or 1)
        else:
            self._place = Ranks.of(rank, world_size, self.replication or 1)
        self._epochs = Epochs()

    def __len__(self) -> int:
        """How many samples this rank gets in a whole epoch."""
        return len(self._positions(0, self._epoch_length(self._shuffle())))

    def __iter__(self) -> Iterator[Any]:
        worker = current_worker()
        cursor = self._epochs.begin(self._launched.rank, worker)
        shuffle = cursor.shuffle or self._shuffle()
        order = self._order(cursor.epoch, shuffle)
        positions = self._positions(cursor.position, order.size)
        walk = Walk(order, positions, self.batch_size or 1, worker)
        if not self.stored.needs_fetching:
            return itertools.chain.from_iterable(map(self._read_each, walk.chunks()))
        lookahead = self._lookahead(shuffle)
        chunks = map(self._read_each, walk.prefetched_chunks(self.stored, lookahead))
        is_tight = lookahead < worker.size * walk.batch_size  # Then each chunk is one batch.
        if is_tight and worker.size > 1 and self._block_that_fits(shuffle.lanes):
            reach = partial(self._epochs.reach, self._launched.rank, worker, cursor.epoch)
            return paced(chunks, worker, 2 * lookahead // walk.batch_size, reach)
        return itertools.chain.from_iterable(chunks)

    @property
    def num_canonical_nodes(self) -> int:
        """A loaded state's, or else as given, or else the default."""
        return (self._epochs.look(self._launched.rank).upcoming.shuffle or self._shuffle()).lanes

    @num_canonical_nodes.setter
    def num_canonical_nodes(self, count: int | None) -> None:
        self._lanes = _optional("num_canonical_nodes", count)

    @property
    def next_epoch(self) -> int:
        return self._epochs.look(self._launched.rank).upcoming.epoch

    @next_epoch.setter
    def next_epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Make this the next epoch. A loaded state's position holds if it lies in that epoch."""
        self._notice_accelerate()
        upcoming = self._epochs.look(self._launched.rank).upcoming
        if whole_number("epoch", epoch, least=0) != upcoming.epoch:
            upcoming = replace(upcoming, epoch=int(epoch), position=0)
        self._epochs.move_to(self._launched.rank, upcoming)

    def state_dict(self, num_samples: int, from_beginning: bool = False) -> dict[str, Any]:
        """The state after all ranks together have taken `num_samples` of the epoch under way.

        They count from the epoch's beginning, or else from where it was resumed.
        """
        record = self._epochs.look(self._launched.rank)
        cursor = record.current or record.upcoming
        start = 0 if from_beginning else cursor.position
        position = start + whole_number("num_samples", num_samples, least=0)
        is_midway = (
            cursor.position < position < self._epoch_length(cursor.shuffle or self._shuffle())
        )
        if is_midway and record.current and record.workers > 1 and self.batch_size is None:
            raise invalid(
                f"the dataset has no batch_size, so it cannot tell which samples its"
                f" {record.workers} workers have delivered, and a state would resume onto others",
                "give the dataset the DataLoader's batch_size, or use StreamingDataLoader",
            )
        return self._state_at(replace(cursor, position=position))

    def load_state_dict(self, obj: Mapping[str, Any]) -> None:
        """Have the next `iter()` go on from that state, in the order that it was saved in."""
        cursor = load_state(obj, self._fingerprint())
        shuffle = cursor.shuffle or self._shuffle()
        rule = self._batch_rule(shuffle.lanes)
        has_moved = obj["version"] == 1 and rule and not rule.is_as_in_version_1(shuffle)
        if has_moved and self._launched.rank == 0:
            note(
                "this data state is from trainwright 0.1.0, whose stratified order has been"
                f" corrected: going on from sample {cursor.position} of epoch {cursor.epoch} in"
                " the new order, so some samples of this epoch may come twice or not at all"
            )
        position = min(cursor.position, self._epoch_length(shuffle))
        self._epochs.move_to(self._launched.rank, replace(cursor, position=position))

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no torch.distributed to ask.
        return {**vars(self), "_place": self._place or Ranks.as_launched(self.replication or 1)}

    def _read_each(self, sample_ids: Ints) -> Iterator[Any]:
        """Through a subclass's `__getitem__` or `get_item` if it has one, and else directly."""
        getters = type(self).__getitem__, getattr(self.get_item, "__func__", None)
        if getters == (Indexed.__getitem__, Indexed.get_item):
            return self.stored.read_each(sample_ids)
        return (self[sample_id] for sample_id in sample_ids.tolist())

    def _state_after(self, batches: int | None) -> dict[str, Any]:
        """A loader's state after so many batches on each rank, or with None after the last."""
        record = self._epochs.look(self._launched.rank)
        if record.current and batches is not None:
            return self.state_dict(batches * (self.batch_size or 1) * self._ranks.size)
        return self._state_at(record.upcoming)

    def _state_at(self, cursor: Cursor) -> dict[str, Any]:
        shuffle = cursor.shuffle or self._shuffle()
        position = min(cursor.position, self._epoch_length(shuffle))
        return dump_state(cursor.epoch, position, shuffle, self._fingerprint())

    @property
    def _launched(self) -> Ranks:
        return self._place or Ranks.as_launched(self.replication or 1) or Ranks.alone()

    @property
    def _ranks(self) -> Ranks:
        return Ranks() if self._notice_accelerate() else self._launched

    def _notice_accelerate(self) -> bool:
        """Under Accelerate, which splits an iterable over ranks itself, every rank is given all."""
        if not self._is_under_accelerate and is_sharded_by_accelerate():
            if self._is_placed_by_user and self._launched.size > 1:
                raise invalid(
                    "Accelerate would split over its ranks what `rank` has split already",
                    "leave out `rank` and `world_size`, or do not `prepare` this loader",
                )
            self._is_under_accelerate = True
        return self._is_under_accelerate

    def _batch_rule(self, lanes: int = 1) -> BatchRule | None:
        if self.batching_method == "random" or len(self.streams) == 1:
            return None
        if self.batch_size is None or not self._pads_ranks:
            message = f"batching_method {self.batching_method} makes whole batches"
            raise invalid(message, "give the dataset its batch_size, and leave `pad` on")
        return BatchRule(self.batching_method, self.batch_size, self._ranks.size, lanes)

    def _epoch_length(self, shuffle: Shuffle) -> int:
        rule = self._batch_rule(shuffle.lanes)
        return sum(rule.whole_batches(self._draws)) if rule else self.epoch_size

    def _fingerprint(self) -> str:
        rule = self._batch_rule()
        return fingerprint(self.stored.sizes, self._draws, rule and rule.identity)

    def _positions(self, start: int, length: int) -> range:
        ranks = self._ranks
        padding = (start - length) % ranks.size if self._pads_ranks else 0
        return ranks.positions(start, length + padding)

    def _order(self, epoch: int, shuffle: Shuffle) -> EpochOrder | BatchedOrder:
        if rule := self._batch_rule(shuffle.lanes):
            return BatchedOrder(self.stored.sizes, epoch, shuffle, self._draws, rule)
        return EpochOrder(self.stored.sizes, epoch, shuffle, self._draws)

    def _shuffle(self) -> Shuffle:
        lanes = self._lanes or (self._ranks.nodes if self.stored.has_remote else 1)
        is_naive = self.shuffle_algo == "naive"
        usual = self.epoch_size if is_naive else default_block_size(lanes, self.epoch_size)
        block_size = self.shuffle_block_size or min(usual, self._block_that_fits(lanes) or usual)
        same_subset = self.sampling_method == "fixed"
        return Shuffle(self.shuffle, self.shuffle_seed, lanes, block_size, same_subset)

    def _block_that_fits(self, lanes: int) -> int | None:
        """The largest shuffle block under which `cache_limit` makes no shard be fetched twice."""
        if self.stored.limit is None:
            return None
        lanes_here = lanes // math.gcd(lanes, self._ranks.nodes)
        share = self.stored.limit.share_for_a_block(lanes_here, len(self.streams))
        return math.ceil(share * self.epoch_size) if share < 1 else None

    def _lookahead(self, shuffle: Shuffle) -> int:
        """How many of this rank's samples ahead shards are fetched: half a block, or two shards."""
        ranks, fits = self._ranks.size, self._block_that_fits(shuffle.lanes)
        block_size = min(shuffle.block_size, self.epoch_size // shuffle.lanes)
        if shuffle.enabled and fits and block_size > 3 * fits:
            warnings.warn(
                f"a shuffle_block_size of {shuffle.block_size} does not fit in cache_limit, so"
                f" shards will be fetched again and again; {fits} would fit",
                stacklevel=3,
            )
        steps = block_size // 2 if shuffle.enabled else 2 * max(self.samples_per_shard)
        steps = max(steps, (self.predownload or 0) * ranks // shuffle.lanes)
        return min(steps, fits // 2 if fits else steps) * shuffle.lanes // ranks


def _streams(given: Sequence[Stream] | None, own: Stream) -> list[Stream]:
    """`own` is what the dataset's other arguments describe."""
    if not given:
        return [own]
    if own.remote or own.local:
        raise invalid("both `streams` and `remote` or `local` are given", "give one of them")
    if not (isinstance(given, Sequence) and all(isinstance(one, Stream) for one in given)):
        raise invalid("`streams` is not a list of Stream", "pass [Stream(local=...), ...]")
    return list(given)


def _optional(name: str, value: int | None) -> int | None:
    return None if value is None else whole_number(name, value)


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

    Otherwise a fast worker evicts shards that a slow one has yet to read, and they come twice.
    `reach` tells the others which batch this worker reads next, and returns the slowest one's.
    """
    is_patient = True
    try:
        for number in itertools.count(worker.number, worker.size):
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
