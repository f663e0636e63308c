"""StreamingDataLoader: torch's DataLoader with a state, and without /dev/shm."""

from __future__ import annotations

import multiprocessing
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert
from torch.utils.data._utils.pin_memory import pin_memory

from trainwright.data.dataset import StreamingDataset
from trainwright.data.formats.encodings import is_image
from trainwright.data.workers import Batching, Team, on_a_thread
from trainwright.storage.errors import require_choice


class StreamingDataLoader(DataLoader[Any]):
    """Takes DataLoader's arguments, and `worker_type`.

    With `num_workers` above 0, batches are made ahead: on one thread if that only means copying
    bytes, and in that many processes if images or the user's own code are involved.
    """

    dataset: Any

    def __init__(
        self, *args: Any, worker_type: Literal["thread", "process"] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        if worker_type is not None:
            require_choice("worker_type", worker_type, ("thread", "process"))
        self.worker_type = worker_type
        self._batches_yielded = 0
        self._is_exhausted = False
        self._share_batch_size()

    def __iter__(self) -> Any:
        if not isinstance(self.dataset, IterableDataset):
            return super().__iter__()
        return self._iterate()

    def state_dict(self) -> dict[str, Any] | None:
        """The place after the last batch yielded. It is the same on all ranks."""
        if not isinstance(dataset := self.dataset, StreamingDataset):
            return None
        return dataset._state_after(None if self._is_exhausted else self._batches_yielded)

    def load_state_dict(self, obj: Mapping[str, Any]) -> None:
        if isinstance(dataset := self.dataset, StreamingDataset):
            dataset.load_state_dict(obj)

    def _share_batch_size(self) -> None:
        """The dataset deals samples to workers by its batch size, which must be this loader's."""
        if isinstance(self.dataset, StreamingDataset):
            self.dataset.batch_size = self.batch_size or 1

    def _iterate(self) -> Generator[Any, None, None]:
        self._batches_yielded, self._is_exhausted = 0, False
        self._share_batch_size()
        pins = self.pin_memory and torch.accelerator.is_available()
        with closing(self._batches()) as batches:
            for batch in batches:
                self._batches_yielded += 1
                yield pin_memory(batch) if pins else batch  # type: ignore[no-untyped-call]
        self._is_exhausted = True

    def _batches(self) -> Generator[Any, None, None]:
        collate = _collate if self.collate_fn is default_collate else self.collate_fn
        batching = Batching(self.dataset, self.batch_size, self.drop_last, collate)
        ahead = self.prefetch_factor or 1
        if not self.num_workers:
            return iter(batching)
        if self.worker_type == "thread" or (self.worker_type is None and self._only_copies()):
            return on_a_thread(iter(batching), ahead * self.num_workers)
        seed = int(torch.empty((), dtype=torch.int64).random_(generator=self.generator))
        team = Team(batching, self.num_workers, seed, ahead, self.worker_init_fn)
        return team.batches(self.multiprocessing_context or multiprocessing, self.timeout)

    def _only_copies(self) -> bool:
        dataset = self.dataset
        return (
            type(dataset) is StreamingDataset
            and self.collate_fn in (default_collate, default_convert)
            and not (self.worker_init_fn or self.multiprocessing_context or self.timeout)
            and not any(
                is_image(encoding) or encoding in ("json", "pkl")
                for encoding in dataset.stored.encodings.values()
            )
        )


def _collate(samples: list[Any]) -> Any:
    """What default_collate gives, without a tensor for each array of each sample on the way."""
    first = samples[0]
    if type(first) is dict:
        return {key: _collate([sample[key] for sample in samples]) for key in first}
    if type(first) is np.ndarray and first.dtype.kind in "iuf":
        layout = first.shape, first.dtype
        if all(type(each) is np.ndarray and (each.shape, each.dtype) == layout for each in samples):
            return torch.from_numpy(np.array(samples))
    return default_collate(samples)
