"""What this node offers each rank."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from trainwright.config.schema import Dtype, Precision
from trainwright.findings.text import format_bytes
from trainwright.host.gpus import Gpu, read_driver
from trainwright.host.install import read_install
from trainwright.host.limits import read_usable_memory


@dataclass(frozen=True, kw_only=True)
class Machine:
    ranks: int = 1  # Over all nodes.
    local_ranks: int = 1
    gpu: str | None = None  # The name of the smallest.
    gpu_without_bf16: str | None = None
    memory: int | None = None  # Bytes for each rank: its GPU's, or its share of the host's.
    is_elsewhere: bool = False  # It was described, so what is here says nothing of it.

    @classmethod
    def of(cls, gpus: Sequence[Gpu], ranks: int, local_ranks: int) -> Machine:
        """The ranks take the first of `gpus`, and with none they share the host's memory."""
        if not (taken := gpus[:local_ranks]):
            return cls(ranks=ranks, local_ranks=local_ranks, memory=_host_share(local_ranks))
        smallest = min(taken, key=lambda gpu: gpu.memory_total)
        return cls(
            ranks=ranks,
            local_ranks=local_ranks,
            gpu=smallest.name,
            gpu_without_bf16=next((gpu.name for gpu in taken if gpu.lacks_bf16), None),
            memory=smallest.memory_total or None,
        )

    @classmethod
    def described(cls, gpu_memory: int, ranks: int, local_ranks: int) -> Machine:
        name = f"{format_bytes(gpu_memory)} GPU{'s' * (ranks > 1)}"
        return cls(
            ranks=ranks, local_ranks=local_ranks, gpu=name, memory=gpu_memory, is_elsewhere=True
        )

    def dtype(self, precision: Precision) -> Dtype:
        """What the ranks will compute in."""
        if precision.dtype != "auto":
            return precision.dtype
        return "fp32" if not self.gpu else "fp16" if self.gpu_without_bf16 else "bf16"


def usable_gpus() -> Sequence[Gpu]:
    """A torch that is built without CUDA trains on the CPU, and the launcher warns of it."""
    driver = read_driver()
    torch = driver and read_install(sys.executable, os.environ, seconds=0).torch
    if not (driver and torch and torch.cuda) or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return ()
    gpus = driver.visible(os.environ)
    # NVML's silence is no reason to train on the CPU. Counting them then raises.
    return gpus or ([Gpu(index=0)] if driver.unfinished else ())


def _host_share(ranks: int) -> int | None:
    with suppress(OSError):
        return read_usable_memory().total // ranks
    return None
