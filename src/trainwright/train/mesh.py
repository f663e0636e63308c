"""The ranks of a run: what they tell each other, and how they are laid out along named axes."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from trainwright.config.schema import Parallel
from trainwright.findings import TrainwrightError
from trainwright.host.network import interface_towards
from trainwright.launch.layout import read_step

T = TypeVar("T")

#: Outermost first, so that the ranks that exchange the most are neighbours.
AXES = ("pipeline", "replicate", "shard", "tensor")

# The launcher names a hang within seconds, so the timeout only has to outlast slow downloads.
TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class World:
    """By default, one process on the CPU. Every method is a collective."""

    rank: int = 0
    size: int = 1
    node_size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    control: dist.ProcessGroup | None = None
    """On gloo. NCCL would make the host wait for the GPU, and take the GPU's memory for its first
    send, long after the microbatch has been sized to fill it."""

    @classmethod
    def join(cls, *, needs_gpu: bool = False) -> World:
        """Meet the other ranks that torchrun's environment describes: by NCCL, or else gloo."""
        rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        node_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
        device = _own_device(int(os.environ.get("LOCAL_RANK", rank)), node_size, needs_gpu)
        if size == 1:
            return cls(device=device)
        _choose_gloo_interface(is_one_node=size == node_size)
        if device.type == "cuda":
            dist.init_process_group("nccl", timeout=TIMEOUT, device_id=device)
        else:
            dist.init_process_group("gloo", timeout=TIMEOUT)
        return cls(rank, size, node_size, device, dist.new_group(backend="gloo", timeout=TIMEOUT))

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", self.rank)) % self.node_size

    def share(self, *numbers: float) -> list[list[float]]:
        """For each of `numbers`, its value on every rank. Cheap enough for every step."""
        if self.size == 1:
            return [[number] for number in numbers]
        table = torch.zeros(len(numbers), self.size, dtype=torch.float64)
        table[:, self.rank] = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(table, group=self.control)
        return table.tolist()

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def decide(self, value: T, decision: Callable[[list[T]], Sequence[T]]) -> T:
        """Rank 0 turns everyone's `value` into an answer for each."""
        if self.size == 1:
            return decision([value])[0]
        values = [value] * self.size
        dist.gather_object(value, values if self.leads else None, group=self.control)
        answer: list[Any] = [None]
        answers = list(decision(values)) if self.leads else None
        dist.scatter_object_list(answer, answers, group=self.control)
        own: T = answer[0]
        return own

    def among(self, groups: list[list[int]]) -> World:
        """The ranks of the one of `groups` that this rank is in."""
        if len(groups) == 1:
            return self
        own = next(group for group in groups if self.rank in group)
        control = _own_group(groups, "gloo") if len(own) > 1 else None
        return World(own.index(self.rank), len(own), 1, self.device, control)

    def leave(self) -> None:
        if self.size > 1:
            self.share(0)  # No rank may close its sockets while another still reads from them.
            dist.destroy_process_group()


@dataclass(frozen=True, kw_only=True)
class Mesh:
    """The ranks along each axis.

    Those that differ only in `replicate` and `shard` have the same part of the model, and average
    its gradient. Among them, each run of `context` neighbours takes the same samples.
    """

    rank: int = 0
    pipeline: int = 1
    replicate: int = 1
    shard: int = 1
    context: int = 1
    tensor: int = 1

    @classmethod
    def of(cls, parallel: Parallel, world: World) -> Mesh:
        if error := parallel.uneven_groups(world.size, world.node_size):
            raise error
        alike = world.size // (parallel.pipeline * parallel.tensor)
        shard = parallel.shards(world.size, world.node_size)
        ways = {way: getattr(parallel, way) for way in ("pipeline", "context", "tensor")}
        return cls(rank=world.rank, replicate=alike // shard, shard=shard, **ways)

    @property
    def ways(self) -> int:
        """The ranks that take the same samples."""
        return self.pipeline * self.context * self.tensor

    @property
    def data_size(self) -> int:
        return self.replicate * self.shard // self.context

    @property
    def data_rank(self) -> int:
        return self.rank // (self.context * self.tensor) % self.data_size

    @property
    def stage(self) -> int:
        return self.rank // (self.replicate * self.shard * self.tensor)

    @property
    def splits_weights(self) -> bool:
        return self.pipeline * self.tensor > 1

    def groups(self, axis: str) -> list[list[int]]:
        """Each has the ranks that differ along this axis alone, which may also be `data`."""
        axes = AXES if axis in AXES else ("pipeline", "data", "context", "tensor")
        shape = [self.data_size if name == "data" else getattr(self, name) for name in axes]
        ranks = np.moveaxis(np.arange(math.prod(shape)).reshape(shape), axes.index(axis), -1)
        groups: list[list[int]] = ranks.reshape(-1, ranks.shape[-1]).tolist()
        return groups

    def connect(self, device_type: str) -> Links:
        """A collective. DDP alone needs only the default group."""
        context = ends = devices = None
        if self.context > 1:
            context = DeviceMesh.from_group(_own_group(self.groups("context")), device_type)
        if self.pipeline > 1:
            ends = _own_group([[ranks[0], ranks[-1]] for ranks in self.groups("pipeline")])
        axes = tuple(axis for axis in AXES if getattr(self, axis) > 1)
        shape = tuple(getattr(self, axis) for axis in axes)
        if len(axes) > 1:
            groups = [_own_group(self.groups(axis)) for axis in axes]
            ranks = np.arange(math.prod(shape)).reshape(shape).tolist()
            devices = DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=axes)
        elif axes not in ((), ("replicate",)):
            devices = init_device_mesh(device_type, shape, mesh_dim_names=axes)

        def along(*wanted: str) -> Any:
            present = tuple(axis for axis in axes if axis in wanted)
            return devices[present] if devices and present else None

        return Links(
            shards=along("replicate", "shard") if self.shard > 1 else None,
            replicas=along("replicate") if self.shard == 1 else None,
            tensor=along("tensor"),
            pipeline=along("pipeline"),
            context=context,
            ends=ends,
        )


@dataclass(frozen=True, kw_only=True)
class Links:
    """PyTorch's meshes of this rank's partners. None where it has none."""

    shards: DeviceMesh | None = None
    replicas: DeviceMesh | None = None
    """Where neither DDP nor FSDP averages their gradients."""
    tensor: DeviceMesh | None = None
    pipeline: DeviceMesh | None = None
    context: DeviceMesh | None = None
    ends: dist.ProcessGroup | None = None
    """The first and the last stage."""


def _own_group(groups: list[list[int]], backend: str | None = None) -> Any:
    """The groups that torch would make time out after its default of 10 minutes."""
    return dist.new_subgroups_by_enumeration(groups, timeout=TIMEOUT, backend=backend)[0]  # type: ignore[no-untyped-call]


def _choose_gloo_interface(*, is_one_node: bool) -> None:
    """gloo goes by the host's name, which often resolves to loopback on nodes where NCCL works."""
    if "GLOO_SOCKET_IFNAME" not in os.environ:
        interface = "lo" if is_one_node else interface_towards(os.environ["MASTER_ADDR"])
        # The first node may call itself localhost, and still be reached by the others.
        if interface and (is_one_node or interface != "lo"):
            os.environ["GLOO_SOCKET_IFNAME"] = interface


def _own_device(local_rank: int, node_size: int, needs_gpu: bool) -> torch.device:
    if needs_gpu:
        _require_cuda()
    elif not torch.cuda.is_available():
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if (step := read_step()) and step.tasks > step.nodes and count == 1:
        local_rank = 0  # Under --gpus-per-task=1, each task sees only its own GPU.
    if local_rank >= count:
        raise TrainwrightError(
            f"this node runs {node_size} ranks, and only {count} of its GPUs are visible",
            cause="invalid-device-ordinal",
            fix=f"pass --nproc-per-node {count}, or set CUDA_VISIBLE_DEVICES= to train on the CPU",
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def _require_cuda() -> None:
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except (RuntimeError, AssertionError) as error:
        raise TrainwrightError(
            f"this run was planned for a GPU, and CUDA does not start: {error}".splitlines()[0],
            cause="gpu-not-visible",
            fix="see why with `trainwright check`, or set CUDA_VISIBLE_DEVICES= to use the CPU",
        ) from error
