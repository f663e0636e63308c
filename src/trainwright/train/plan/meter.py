"""Count the bytes of the tensors that are alive, as operators make them."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Meter(TorchDispatchMode):
    """A stretch of the run can stand for several like it, which then need not be run."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sizes: dict[int, int] = {}
        self._alive = 0
        self.restart(unseen=0)

    def restart(self, *, unseen: int) -> None:
        """`unseen` bytes are alive besides those that were counted."""
        self.peak = 0
        self._unseen, self._repeats = unseen, 0
        self._began = self._highest = self._alive

    def mark(self, repeats: int = 0) -> None:
        """End a stretch. The one that begins happens `repeats` more times."""
        growth = (self._alive - self._began) * self._repeats
        self.peak = max(self.peak, self._highest + self._unseen + max(0, growth))
        self._unseen += growth
        self._began = self._highest = self._alive
        self._repeats = repeats

    @contextmanager
    def counting(self) -> Iterator[None]:
        """FSDP frees and refills gathered weights by resizing them, which is no operator."""
        resize = UntypedStorage.resize_

        def counted(storage: UntypedStorage, size: int) -> None:
            resize(storage, size)
            self._count(storage)

        with self, patch.object(UntypedStorage, "resize_", counted):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default:
            return False  # A fake tensor has no value, and a model may still ask for one.
        if func.__name__.startswith("_grouped_mm."):  # On fake tensors, it takes only bf16.
            first, second = (tensor.bfloat16() for tensor in args[:2])
            result = func(first, second, *args[2:], **(kwargs or {})).to(args[0].dtype)
        else:
            result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                self._count(local(leaf).untyped_storage())
        return result

    def _count(self, storage: UntypedStorage) -> None:
        if (key := id(storage)) not in self._sizes:
            weakref.finalize(storage, self._release, key).atexit = False
        self._alive += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self._highest = max(self._highest, self._alive)

    def _release(self, key: int) -> None:
        self._alive -= self._sizes.pop(key)


def local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor
