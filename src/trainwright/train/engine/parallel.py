"""Spread a model over the ranks. The three classes differ only in how gradients meet."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from trainwright.findings import TrainwrightError
from trainwright.train.config import Config
from trainwright.train.config.schema import Dtype
from trainwright.train.engine.precision import DTYPES
from trainwright.train.model.architecture import blocks
from trainwright.train.model.new_tokens import rows_added
from trainwright.train.world import TIMEOUT, World

if TYPE_CHECKING:
    from transformers import PreTrainedModel

T = TypeVar("T")
Work = Callable[["PreTrainedModel"], T]


class _Root(nn.Module):
    """Does any work on the model within one forward pass, which is what DDP and FSDP watch."""

    def __init__(self, model: PreTrainedModel, autocast: Callable[[], torch.autocast]) -> None:
        super().__init__()
        self.model = model
        self._autocast = autocast

    def forward(self, work: Work[T]) -> T:
        with self._autocast(), rows_added(self.model):
            return work(self.model)


class Single:
    """One process."""

    name = "one process"
    in_step = False
    """Whether every pass through the model is a collective."""
    frees_gradients = True

    def __init__(self, config: Config, world: World, dtype: Dtype) -> None:
        self._config = config
        self._world = world
        self.replicas = world.size  # The ranks that hold each gradient.
        # Each weight is used once, and the cache would keep the copies that recomputation frees.
        self._autocast = partial(
            torch.autocast, world.device.type, DTYPES[dtype], dtype != "fp32", cache_enabled=False
        )

    def take_block(self, block: nn.Module) -> None:
        """Called as each block gets its weights."""

    def take_model(self, model: PreTrainedModel, sample_loss: Work[Tensor]) -> None:
        self._root = _Root(model, self._autocast)
        self._trained: nn.Module = self._root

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

    def _accumulating(self, is_last: bool) -> AbstractContextManager[object]:
        return nullcontext()


class Replicated(Single):
    """DDP: every rank holds the whole model."""

    name = "DDP"
    frees_gradients = False  # They are views of DDP's buckets.

    def take_model(self, model: PreTrainedModel, sample_loss: Work[Tensor]) -> None:
        super().take_model(model, sample_loss)
        self._root(sample_loss).backward()
        has_unused = any(p.requires_grad and p.grad is None for p in model.parameters())
        model.zero_grad()
        self._trained = self._ddp = DistributedDataParallel(
            self._root, gradient_as_bucket_view=True, find_unused_parameters=has_unused
        )
        self._ddp.broadcast_buffers = False  # It would make every forward pass a collective.
        # DDP lays its buckets out anew after its first backward pass, and with them the order of
        # its sums. Done now, the first step after a resume rounds as it did in the unbroken run.
        for _ in range(2):
            self.backward(sample_loss, 0.0, is_last=True)

    def _accumulating(self, is_last: bool) -> AbstractContextManager[object]:
        return nullcontext() if is_last else self._ddp.no_sync()


class Sharded(Single):
    """FSDP2, over all ranks or within groups of them."""

    in_step = True

    def __init__(self, config: Config, world: World, dtype: Dtype) -> None:
        super().__init__(config, world, dtype)
        mesh = _mesh(config, world)
        self.name = "FSDP2" if mesh.ndim == 1 else "FSDP2, {} groups of {}".format(*mesh.shape)
        self.replicas = world.size // mesh.shape[-1]
        policy = MixedPrecisionPolicy(
            param_dtype=DTYPES[config.precision.gather or dtype],
            reduce_dtype=DTYPES[config.precision.reduce],
            cast_forward_inputs=False,
        )
        self._shard = partial(fully_shard, mesh=mesh, mp_policy=policy)

    def take_block(self, block: nn.Module) -> None:
        self._shard(block, reshard_after_forward=self._config.parallel.reshard_after_forward)

    def take_model(self, model: PreTrainedModel, sample_loss: Work[Tensor]) -> None:
        super().take_model(model, sample_loss)
        # Backward starts with the head, so freeing it after forward would gain nothing.
        self._fsdp = self._shard(self._root, reshard_after_forward=False)

    @contextmanager
    def inference(self) -> Iterator[Callable[[Work[Any]], Any]]:
        with super().inference() as run:
            yield run
        for module in self._root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # Which otherwise only a backward pass does.

    def _accumulating(self, is_last: bool) -> AbstractContextManager[object]:
        self._fsdp.set_requires_all_reduce(is_last)  # Across the groups, once a step is enough.
        return nullcontext()


def choose_parallelism(config: Config, world: World, dtype: Dtype) -> Single:
    if world.size == 1:
        return Single(config, world, dtype)
    kind = Replicated if config.parallel.strategy == "ddp" else Sharded
    return kind(config, world, dtype)


def wrap_blocks(model: nn.Module, config: Config, *, shapes_vary: bool) -> None:
    """Compile inside the recomputation: the other way round, torch gives up and says nothing."""
    for block in blocks(model):
        if config.compile:
            # Left to find out that shapes vary, torch would use other kernels just after a resume.
            block.forward = torch.compile(block.forward, dynamic=shapes_vary)
        if config.parallel.activation_checkpointing:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def _mesh(config: Config, world: World) -> DeviceMesh:
    group = world.size
    if config.parallel.strategy == "hybrid":
        group = min(config.parallel.shard_size or world.node_size, world.size)
    if world.size % group:
        raise TrainwrightError(
            f"{world.size} ranks cannot be split into groups of {group}",
            cause="config-invalid",
            fix=f"set parallel.shard_size to a divisor of {world.size}",
        )
    if group == world.size:
        return init_device_mesh(world.device.type, (group,))
    # The groups that torch would make for the mesh time out after its default of 10 minutes.
    ranks = np.arange(world.size).reshape(-1, group)
    groups = [
        dist.new_subgroups_by_enumeration(axis.tolist(), timeout=TIMEOUT)[0]  # type: ignore[no-untyped-call]
        for axis in (ranks.T, ranks)
    ]
    names = ("replicate", "shard")
    return DeviceMesh.from_group(groups, world.device.type, ranks.tolist(), mesh_dim_names=names)
