"""The one place where a finished model is compiled, recomputed and spread over the ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from trainwright.config import Config
from trainwright.models.architecture import DTYPES
from trainwright.models.build import Built
from trainwright.models.lora import rows_added
from trainwright.train.mesh import Mesh

if TYPE_CHECKING:
    from transformers import PreTrainedModel

T = TypeVar("T")
Work = Callable[["PreTrainedModel"], T]


def parallelize(
    built: Built,
    mesh: Mesh,
    config: Config,
    like: Tensor,
    *,
    devices: DeviceMesh | None,
    sample_loss: Work[Tensor],
    shapes_vary: bool,
) -> Parallel:
    """`like` has the run's device and dtype, and `devices` is given where the mesh shards.

    The weights come to the device here, a block at a time, so no rank holds more than its share.
    """
    gather = config.precision.gather
    policy = MixedPrecisionPolicy(
        param_dtype=DTYPES[gather] if gather else like.dtype,
        reduce_dtype=DTYPES[config.precision.reduce],
        cast_forward_inputs=False,
    )
    shard = partial(fully_shard, mesh=devices, mp_policy=policy)
    for block in built.materialize():
        # Compiled inside the recomputation: the other way round, torch gives up and says nothing.
        if config.compile:
            # Left to find out that shapes vary, torch would use other kernels just after a resume.
            block.forward = torch.compile(block.forward, dynamic=shapes_vary)
        if config.parallel.activation_checkpointing:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if mesh.shard > 1:
            shard(block, reshard_after_forward=config.parallel.reshard_after_forward)
    root = _Root(built.model, like)
    if mesh.shard > 1:
        # Backward starts with the head, so freeing it after forward would gain nothing.
        shard(root, reshard_after_forward=False)
        return _Sharded(root)
    return _Replicated(root, sample_loss) if mesh.replicate > 1 else Parallel(root)


class _Root(nn.Module):
    """Does any work on the model within one forward pass, which is what DDP and FSDP watch."""

    def __init__(self, model: PreTrainedModel, like: Tensor) -> None:
        super().__init__()
        self.model = model
        self._autocast = like.device.type, like.dtype, like.dtype != torch.float32

    def forward(self, work: Work[T]) -> T:
        # Each weight is used once, and the cache would keep the copies that recomputation frees.
        with torch.autocast(*self._autocast, cache_enabled=False), rows_added(self.model):
            return work(self.model)


class Parallel:
    """Runs the model, in one process. The two subclasses differ only in how gradients meet."""

    frees_gradients = True

    def __init__(self, root: _Root) -> None:
        self._root = root
        self._trained: Any = root

    def backward(self, loss_of: Work[Tensor], weight: float, *, is_last: bool) -> Tensor:
        """Add the gradients of `weight` times the loss. After the last, ranks hold their mean."""
        with self._accumulating(is_last):
            loss: Tensor = self._trained(loss_of)
            (loss * weight).backward()  # type: ignore[no-untyped-call]
        return loss.detach()

    @contextmanager
    def inference(self) -> Iterator[Callable[[Work[Any]], Any]]:
        """Gives a function that does work on the model with no dropout and no gradients."""
        self._root.eval()
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                yield self._root
        finally:
            self._root.train()
        for module in self._root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # Which otherwise only a backward pass does.

    def _accumulating(self, is_last: bool) -> AbstractContextManager[object]:
        return nullcontext()


class _Replicated(Parallel):
    """DDP: every rank holds the whole model."""

    frees_gradients = False  # They are views of DDP's buckets.

    def __init__(self, root: _Root, sample_loss: Work[Tensor]) -> None:
        super().__init__(root)
        with torch.compiler.set_stance("force_eager"):
            root(sample_loss).backward()
            has_unused = any(p.requires_grad and p.grad is None for p in root.parameters())
            root.zero_grad()
            self._trained = self._ddp = DistributedDataParallel(
                root, gradient_as_bucket_view=True, find_unused_parameters=has_unused
            )
            self._ddp.broadcast_buffers = False  # It would make every forward pass a collective.
            # DDP lays its buckets out anew after its first backward pass, and with them the order
            # of its sums. Done now, the first step after a resume rounds as in the unbroken run.
            for _ in range(2):
                self.backward(sample_loss, 0.0, is_last=True)

    def _accumulating(self, is_last: bool) -> AbstractContextManager[object]:
        return nullcontext() if is_last else self._ddp.no_sync()


class _Sharded(Parallel):
    """FSDP2, over all ranks or within groups of them."""

    def _accumulating(self, is_last: bool) -> AbstractContextManager[object]:
        self._trained.set_requires_all_reduce(is_last)  # Across the groups, once a step is enough.
        return nullcontext()
