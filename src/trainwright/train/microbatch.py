"""How many tokens go through the model at a time, and how the CPU's memory is reused."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import torch

from trainwright.findings import TrainwrightError
from trainwright.findings.text import format_bytes
from trainwright.train.mesh import World

_MOST_GPU_TOKENS = 65536
_USABLE_SHARE = 0.85  # The rest is for fragmentation, NCCL and uneven batches.

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """glibc returns each large tensor to the kernel, and the next faults it in page by page."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def cpu_microbatch_tokens(activations_per_token: int) -> int:
    """More than 1,024 only needs more memory, unless the model is so small that Python shows."""
    return min(4096, max(1024, (1 << 20) // max(1, activations_per_token)))


def fit_gpu_rows(
    try_rows: Callable[[int], object], world: World, *, reserve: int, most: int, length: int
) -> int:
    """The most rows that a pass can take beside the optimizer's `reserve` bytes, on every rank."""
    device = world.device

    def spare_after(rows: int) -> float:
        torch.cuda.reset_peak_memory_stats(device)
        if rows:
            try_rows(rows)
        free, _ = torch.cuda.mem_get_info(device)
        usable = (free + torch.cuda.memory_reserved(device)) * _USABLE_SHARE
        return min(world.share(usable - torch.cuda.max_memory_allocated(device))[0])

    try:
        ballast = torch.empty(reserve, dtype=torch.uint8, device=device)
        try_rows(1)  # From now on the gradients are there, as in all but a step's first pass.
        rows = grow_rows(spare_after, min(most, max(1, _MOST_GPU_TOKENS // length)))
    except torch.OutOfMemoryError as error:
        raise TrainwrightError(
            f"the GPU has no room for a sequence of {length:,} tokens beside the weights, their "
            f"gradients and {format_bytes(reserve)} of optimizer state",
            cause="gpu-oom",
            fix="see that no other process uses it; `--dry-run` names the cheapest change",
        ) from error
    del ballast
    torch.cuda.empty_cache()
    return rows


def grow_rows(spare_after: Callable[[int], float], most: int) -> int:
    """At most double the rows, for as long as the last two measurements say that it will fit.

    Trying until memory runs out will not do: under FSDP, the other ranks would wait for ever.
    """
    fitted, spare_before = 0, spare_after(0)
    rows = 1
    while (spare := spare_after(rows)) >= 0:
        row_bytes = max(1.0, (spare_before - spare) / (rows - fitted))
        fitted, spare_before = rows, spare
        rows = min(2 * rows, most, rows + int(spare / row_bytes))
        if rows <= fitted:
            break
    return max(1, fitted)
