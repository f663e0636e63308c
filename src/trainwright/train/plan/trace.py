"""The trainer's own step on fake tensors, which have shapes and no values, to see what it holds.

It runs on the CPU as one rank of a group whose other ranks do not exist. Of each run of like blocks
only five are kept, and the middle one stands for the rest, so depth costs nothing.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import groupby
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as _for_real
from torch.utils._pytree import tree_leaves

from trainwright.checkpoints.load import held
from trainwright.config import Config
from trainwright.config.schema import Dtype
from trainwright.models.architecture import block_stack, blocks, head_of, outline
from trainwright.models.build import Built, stored_dtype
from trainwright.models.kernels.attention import Attention
from trainwright.models.kernels.functions import OWN
from trainwright.models.kernels.layers import Fused, fuse_layers
from trainwright.models.kernels.varlen import FLASH, Kernel, Layout, ungrouped
from trainwright.models.kernels.vocabulary import GPU_CHUNK
from trainwright.models.quantize import quantizable, quantize
from trainwright.train.batches.batch import Batch, collate
from trainwright.train.mesh import Links, World
from trainwright.train.objective import Forward
from trainwright.train.parallelize import Parallel
from trainwright.train.plan.machine import Machine
from trainwright.train.plan.types import Load, Memory
from trainwright.train.selftest import Paths, logits_through, sample_batch, sample_examples
from trainwright.train.trainer import Trainer

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


_NEIGHBOURS = 2  # FSDP gathers for the next block, and still reduces for the last.


def trace_memory(
    config: Config,
    tokenizer: PreTrainedTokenizerBase | None,
    load: Load,
    machine: Machine,
    stage: int = 0,
) -> Memory:
    """The tensors of one rank, at the peak of a steady step."""
    meter, stages = Meter(), config.parallel.pipeline
    ranks = _ranks(machine, rank=stage * machine.ranks // stages)
    if config.model.quantize or config.optimizer.name == "adamw8bit":
        import_module("trainwright.train.adamw8bit")  # Its tables have to be real.
    with (
        ranks as world,
        _placing_for_real(),
        FakeTensorMode(allow_non_fake_inputs=True),
        meter.counting(),
    ):
        trainer = FakeTrainer(config, tokenizer, world, machine, wants_packing=load.is_uneven)
        tokens = load.tokens_a_pass(config, trainer.microbatch_tokens if not machine.gpu else 0)
        trainer.microbatch_tokens = tokens
        model = trainer.built.model
        trainer.step(sample_batch(model, rows=1, length=2), 1, 1.0)  # Makes the optimizer's state.
        state, kept = _state(trainer, trainer.repeats), _state(trainer, {})
        unseen = state.state - kept.state
        if trainer.parallel.frees_gradients:
            unseen -= state.gradients - kept.gradients
        _mark_blocks(model, trainer.repeats, meter)
        meter.restart(unseen=unseen)
        # One pass more than are in flight at once, since that one meets the gradients.
        batch = _batch(model, load, tokens, stages - stage + 1, packed=trainer.paths.packs)
        trainer.step(batch, 2, 1.0)
        meter.mark()
    return replace(state, activations=max(0, meter.peak - state.state), tokens=tokens)


class FakeTrainer(Trainer):
    """Where the trainer would try a fast path on real numbers, this expects it to pass."""

    def __init__(
        self,
        config: Config,
        tokenizer: PreTrainedTokenizerBase | None,
        world: World,
        machine: Machine,
        *,
        wants_packing: bool,
    ) -> None:
        self._machine = machine
        self.repeats: dict[nn.Module, int] = {}  # How many more blocks each stands for.
        dtype: Dtype = machine.dtype(config.precision)
        config = replace(config, precision=replace(config.precision, dtype=dtype), compile=False)
        config = replace(config, batch=replace(config.batch, micro=1))  # Its passes are given.
        super().__init__(config, tokenizer, world, wants_packing=wants_packing)
        if machine.gpu:
            self._chunk = GPU_CHUNK

    def _own_blocks(self) -> range:
        own, stack = super()._own_blocks(), block_stack(self.built.model)
        del stack[own.stop :], stack[: own.start]
        self.repeats = _thin_out(stack)
        _make_fake(self.built.model, self._frozen, self._world.device)
        if self._config.model.quantize:
            quantize(quantizable(stack), self._world.device)
        return range(len(stack))

    def _reference(self, build: object) -> None:
        return None

    def _test_split(self) -> None:
        pass

    def _parallelize(self, *, shapes_vary: bool, with_ddp: bool = False) -> Parallel:
        parallel, mesh = super()._parallelize(shapes_vary=shapes_vary, with_ddp=False), self.mesh
        parallel.frees_gradients = self.is_spread or mesh.replicate == 1  # All that DDP adds.
        if parallel.stage:
            parallel.stage.transfer = lambda *_: []  # type: ignore[method-assign]
        return parallel

    def _connect(self) -> Links:
        with _for_real():  # A mesh holds its ranks in a tensor.
            return super()._connect()

    def _build(self, tokenizer: PreTrainedTokenizerBase | None, frozen: torch.dtype) -> Built:
        with _for_real():
            model = outline(self._config, tokenizer)
        self._frozen = frozen if self._config.model.lora else torch.float32
        return Built(model.train(), None, None, materialize=lambda _: iter(blocks(model)))

    def _fuse(self) -> Fused:
        with _for_real():
            return fuse_layers(self.built.model, [OWN], torch.empty(0))

    def _examine(self) -> float:
        return 0.0  # A balance loss holds next to nothing.

    def _choose_paths(self, *, wants_packing: bool) -> Paths:
        model = self.built.model
        batch = sample_batch(model, rows=1, length=2).to(self._world.device)
        attention: Attention | None = Attention.of(model)
        assert attention
        if self._machine.gpu and attention.own != "eager":
            has_flash = self.dtype != "fp32" and not self._machine.gpu_without_bf16
            # For whole rows too: the CPU's SDPA keeps more than a GPU's when there is dropout.
            kernel = Kernel("", FLASH.attend if has_flash else _as_efficient, is_flash=False)
            attention = replace(attention, kernel=kernel)
        with self.parallel.inference() as run:
            if run(lambda model: logits_through(attention, model, batch)) is None:  # type: ignore[arg-type]
                attention = None
            else:
                attention.install(model)
            chunks_loss = run(lambda model: _has_plain_head(model, batch, attention))
        attention = attention and replace(attention, context=self._links.context)
        packs = wants_packing and attention is not None
        return Paths(chunks_loss=chunks_loss, attention=attention, packs=packs)

    def _read(self, values: Tensor) -> list[float]:
        return [1.0] * len(values)


@dataclass(frozen=True)
class _Alike(World):
    """Every rank would say what this one says."""

    def share(self, *numbers: float) -> list[list[float]]:
        return [[number] * self.size for number in numbers]


@contextmanager
def _ranks(machine: Machine, rank: int) -> Iterator[World]:
    if machine.ranks > 1:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=machine.ranks)
    try:
        yield _Alike(rank=rank, size=machine.ranks, node_size=machine.local_ranks)
    finally:
        if machine.ranks > 1:
            dist.destroy_process_group()


@contextmanager
def _placing_for_real() -> Iterator[None]:
    """DTensor works out where shards lie with tensors of its own, which are no part of a step."""
    with ExitStack() as stack:
        for owner, name in (
            (ShardingPropagator, "_propagate_tensor_meta_non_cached"),
            (_StridedShard, "local_shard_size_and_offset"),
            (DeviceMesh, "_concatenate"),
        ):
            if found := vars(owner).get(name):
                real = _for_real_within(getattr(owner, name))
                real = staticmethod(real) if isinstance(found, staticmethod) else real
                stack.enter_context(patch.object(owner, name, real))
        yield


def _for_real_within(function: Callable[..., Any]) -> Any:
    def real(*arguments: Any, **named: Any) -> Any:
        with _for_real():
            return function(*arguments, **named)

    return real


def _as_efficient(query: Tensor, key: Tensor, value: Tensor, layout: Layout) -> Tensor:
    """Keeps what the memory-efficient kernel keeps, whose backward pass takes no fake tensors."""
    return FLASH.attend(*ungrouped(query, key, value), layout)


def _make_fake(model: nn.Module, frozen: torch.dtype, device: torch.device) -> None:
    fakes: dict[Tensor, Tensor] = {}  # Tied weights stay tied.
    for module in model.modules():
        owned: Any
        for owned in (module._parameters, module._buffers):
            for name, tensor in owned.items():
                if tensor is not None:
                    if tensor not in fakes:
                        fakes[tensor] = _fake(tensor, frozen, device)
                    owned[name] = fakes[tensor]


def _fake(tensor: Tensor, frozen: torch.dtype, device: torch.device) -> Tensor:
    fake = torch.empty(tensor.shape, dtype=stored_dtype(tensor, frozen), device=device)
    return nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake


def _thin_out(stack: nn.ModuleList) -> dict[nn.Module, int]:
    def kind(block: nn.Module) -> object:
        return [(name, p.shape, p.requires_grad) for name, p in block.named_parameters()]

    repeats = {}
    runs = [list(run) for _, run in groupby(stack, kind)]
    del stack[:]
    for run in runs:
        if dropped := run[_NEIGHBOURS + 1 : -_NEIGHBOURS]:
            repeats[run[_NEIGHBOURS]] = len(dropped)
        stack.extend(block for block in run if block not in dropped)
    return repeats


def _mark_blocks(model: nn.Module, repeats: dict[nn.Module, int], meter: Meter) -> None:
    """A stretch lasts from one block's start to the next's, forward and backward."""

    def starts(block: nn.Module, _: object) -> None:
        meter.mark(repeats.get(block, 0))

    def has_ended(block: nn.Module, _: object, output: object) -> None:
        if (states := tree_leaves(output)[0]).requires_grad:
            states.register_hook(lambda _: starts(block, None))

    for block in blocks(model):
        block.register_forward_pre_hook(starts, prepend=True)
        block.register_forward_hook(has_ended, prepend=True)


def _has_plain_head(model: PreTrainedModel, batch: Batch, attention: Attention | None) -> bool:
    if type(head := head_of(model)) is not nn.Linear:
        return False
    planted = torch.empty(1, 2, head.out_features, device=batch.input_ids.device)
    with head.register_forward_hook(lambda *_: planted):
        return Forward(model, attention)(batch).logits is planted


def _batch(model: PreTrainedModel, load: Load, tokens: int, passes: int, *, packed: bool) -> Batch:
    """So many full passes, if the step has them."""
    rows, rest = divmod(tokens, load.length)
    lengths = [load.length] * rows + [rest] * bool(rest and packed)
    lengths *= min(passes, -(-load.samples * load.length // tokens))
    return collate(sample_examples(model, lengths), packed=packed)


def _state(trainer: Trainer, repeats: dict[nn.Module, int]) -> Memory:
    copies = {id(p): 1 + count for block, count in repeats.items() for p in block.parameters()}
    weights = gradients = optimizer = 0
    for tensor in held(trainer.weights).values():
        times = copies.get(id(tensor), 1)
        weights += times * local(tensor).nbytes
        if tensor.requires_grad:
            gradients += times * local(tensor).nbytes
            optimizer += times * trainer.optimizer.bytes_for(tensor)
    return Memory(weights=weights, gradients=gradients, optimizer=optimizer)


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
        if func is torch.ops.prim.device.default and isinstance(args[0], FakeTensor):
            return args[0].device  # Two calls in three, which need not go further down.
        if func is torch.ops.aten._local_scalar_dense.default:
            return False  # A fake tensor has no value, and a model may still ask for one.
        if func is torch.ops.aten.logsumexp.default:  # It holds a copy of its input for a moment.
            self._highest = max(self._highest, self._alive + args[0].nbytes)
        if func.__name__.startswith("_grouped_mm."):  # On fake tensors, it takes only bf16.
            first, second = (tensor.bfloat16() for tensor in args[:2])
            result = func(first, second, *args[2:], **(kwargs or {})).to(args[0].dtype)
        else:
            result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor) and not leaf.is_meta:  # Such as another stage's weights.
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
