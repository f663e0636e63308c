"""Which positions of an epoch are this rank's."""

from __future__ import annotations

import math
import os
import sys
from dataclasses import dataclass

from trainwright.findings import TrainwrightError
from trainwright.storage.errors import invalid
from trainwright.storage.sizes import whole_number


@dataclass(frozen=True)
class Ranks:
    """This rank among the `size` that read different samples, spread evenly over `nodes`."""

    rank: int = 0
    size: int = 1
    nodes: int = 1

    def positions(self, start: int, stop: int) -> range:
        """Every `size`-th position, such that a node has every `nodes`-th, and so its own lanes."""
        node, local_rank = divmod(self.rank, self.size // self.nodes)
        first = start + (local_rank * self.nodes + node - start) % self.size
        return range(first, stop, self.size)

    @classmethod
    def of(cls, rank: int, world_size: int, replication: int = 1) -> Ranks:
        """Runs of `replication` ranks read the same samples, and count as one."""
        size = whole_number("world_size", world_size)
        if whole_number("rank", rank, least=0) >= size:
            raise invalid(f"rank {rank} is outside a world of {size}", "count ranks from 0")
        if size % whole_number("replication", replication):
            message = f"replication {replication} does not divide the {size} ranks"
            raise invalid(message, "give the number of ranks that share one copy of the model")
        size //= replication
        return cls(rank // replication, size, math.gcd(size, _count_nodes() or size))

    @classmethod
    def as_launched(cls, replication: int = 1) -> Ranks | None:
        """None until a launcher or torch.distributed has said."""
        if "RANK" in os.environ and (size := _from_environment("WORLD_SIZE")):
            return cls.of(whole_number("RANK", os.environ["RANK"], least=0), size, replication)
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            return cls.of(distributed.get_rank(), distributed.get_world_size(), replication)
        return None

    @classmethod
    def alone(cls) -> Ranks:
        if (size := _from_environment("WORLD_SIZE") or 1) > 1:
            raise TrainwrightError(
                f"WORLD_SIZE is {size} and RANK is not set: all ranks would read the same samples",
                cause="launch-env-missing",
                fix="set RANK, start torch.distributed first, or pass `rank` and `world_size`",
            )
        return cls()


def is_sharded_by_accelerate() -> bool:
    """Whether the caller is one of Accelerate's wrappers, which split an iterable over ranks."""
    if (module := sys.modules.get("accelerate.data_loader")) is None:
        return False
    wrappers = (module.DataLoaderDispatcher, module.IterableDatasetShard)
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        if frame.f_globals is vars(module) and isinstance(frame.f_locals.get("self"), wrappers):
            return True
    return False


def _count_nodes() -> int | None:
    ranks, local_ranks = _from_environment("WORLD_SIZE"), _from_environment("LOCAL_WORLD_SIZE")
    return ranks // local_ranks if ranks and local_ranks else None


def _from_environment(name: str) -> int | None:
    return whole_number(name, os.environ[name]) if os.environ.get(name) else None
