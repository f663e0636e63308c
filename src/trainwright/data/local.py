"""LocalDataset: a folder of shards for torch's samplers."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

from trainwright.data.samples import Indexed, Samples
from trainwright.data.stream import Stream, open_stream
from trainwright.storage.location import Location

if TYPE_CHECKING or find_spec("torch"):
    from torch.utils.data import Dataset
else:
    Dataset = object


class LocalDataset(Indexed, Dataset):  # type: ignore[type-arg]
    """A map-style dataset. It knows no ranks and no epochs."""

    def __init__(
        self, local: Location, split: str | None = None, *, allow_unsafe_types: bool = False
    ) -> None:
        self.local, self.split = local, split or ""
        stream = Stream(local=local, split=split)
        super().__init__(Samples([open_stream(stream, stream, allow_unsafe_types)]))

    def __len__(self) -> int:
        return self.num_samples
