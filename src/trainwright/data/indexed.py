"""Stored samples by their number, and LocalDataset, which is no more than that."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from trainwright.data.samples import Samples
from trainwright.data.stream import Stream, open_stream
from trainwright.storage.location import Location


class Indexed:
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


class LocalDataset(Indexed):
    """A folder of shards as a map-style dataset, for samplers. It knows no ranks and no epochs."""

    def __init__(
        self, local: Location, split: str | None = None, *, allow_unsafe_types: bool = False
    ) -> None:
        self.local, self.split = local, split or ""
        stream = Stream(local=local, split=split)
        super().__init__(Samples([open_stream(stream, stream, allow_unsafe_types)]))

    def __len__(self) -> int:
        return self.num_samples
