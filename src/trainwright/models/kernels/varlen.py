"""A GPU's kernels for causal attention within documents that lie end to end.

Each takes queries, keys and values as `[tokens, heads, width]`, and the documents' cumulative
lengths. PyTorch's are called by their operators: `varlen_attn`, which wraps the first, has no
dropout, and takes grouped heads only from torch 2.12 on.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainwright.models.kernels.functions import agrees, noise


@dataclass(frozen=True)
class Layout:
    """What a kernel needs besides the three tensors."""

    bounds: Tensor  # int32, from 0 to the number of tokens.
    longest: int
    window: int | None = None  # The tokens that each can see, itself included.
    scale: float | None = None
    dropout: float = 0.0


@dataclass(frozen=True)
class Kernel:
    name: str
    attend: Callable[[Tensor, Tensor, Tensor, Layout], Tensor]
    is_flash: bool = True  # So SDPA, too, has a fused kernel for grouped heads here.


def _flash_attn(query: Tensor, key: Tensor, value: Tensor, layout: Layout) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    output: Tensor = flash_attn_varlen_func(
        *(query, key, value, layout.bounds, layout.bounds, layout.longest, layout.longest),
        dropout_p=layout.dropout,
        softmax_scale=layout.scale,
        causal=True,
        window_size=(layout.window - 1, 0) if layout.window else (-1, -1),
    )
    return output


def _flash(query: Tensor, key: Tensor, value: Tensor, layout: Layout) -> Tensor:
    outputs: list[Tensor] = torch.ops.aten._flash_attention_forward(
        *(query, key, value, layout.bounds, layout.bounds, layout.longest, layout.longest),
        dropout_p=layout.dropout,
        is_causal=True,
        return_debug_mask=False,
        scale=layout.scale,
        window_size_left=layout.window - 1 if layout.window else None,
        window_size_right=0 if layout.window else None,
    )
    return outputs[0]


def _efficient(query: Tensor, key: Tensor, value: Tensor, layout: Layout) -> Tensor:
    """For fp32 and for cards before Ampere. It knows no grouped heads."""
    query, key, value = ungrouped(query, key, value)
    outputs: list[Tensor] = torch.ops.aten._efficient_attention_forward(
        *(query[None], key[None], value[None], None),
        *(layout.bounds, layout.bounds, layout.longest, layout.longest),
        dropout_p=layout.dropout,
        custom_mask_type=1,  # Causal.
        compute_log_sumexp=True,
        scale=layout.scale,
        window_size=layout.window,
    )
    return outputs[0][0]


def ungrouped(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if (group := query.shape[1] // key.shape[1]) == 1:
        return query, key, value
    return query, key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)


FLASH_ATTN = Kernel("flash-attn", _flash_attn)
FLASH = Kernel("PyTorch's flash kernel", _flash)
EFFICIENT = Kernel("PyTorch's memory-efficient kernel", _efficient, is_flash=False)


def kernels_for(device: torch.device, dtype: torch.dtype) -> Iterator[Kernel]:
    """Those that ought to work, the fastest first."""
    if device.type != "cuda":
        return
    if dtype != torch.float32 and torch.cuda.get_device_capability(device) >= (8, 0):
        yield from [FLASH_ATTN] if find_spec("flash_attn") else []
        yield FLASH
    yield EFFICIENT


def suits(kernel: Kernel, config: Any, like: Tensor) -> bool:
    """Whether it is right, forward and backward, for the heads of the model that `config` is of."""
    heads = config.num_attention_heads
    shared = getattr(config, "num_key_value_heads", None) or heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    lengths = torch.tensor([150, 1, 41], device=like.device)  # More than one tile of a kernel.
    bounds = F.pad(lengths.cumsum(0), (1, 0)).int()
    inputs = torch.split(
        noise(192, heads + 2 * shared, width, like=like), [heads, shared, shared], 1
    )

    def is_right(window: int | None) -> bool:
        layout = Layout(bounds, 150, window, scale=0.8 / width**0.5)
        return agrees(
            lambda *tensors: kernel.attend(*tensors, layout),  # type: ignore[call-arg]
            lambda *tensors: _masked(*tensors, layout),  # type: ignore[call-arg]
            inputs,
        )

    def drops_alike(query: Tensor, key: Tensor, value: Tensor) -> bool:
        """The output is linear in the values, if both passes drop the same weights."""
        with torch.enable_grad():
            value = value.clone().requires_grad_()
            output = kernel.attend(query, key, value, Layout(bounds, 150, dropout=0.5))
            (slope,) = torch.autograd.grad(output, value, output.detach())
        return bool(abs((slope.float() * value).sum() / output.float().square().sum() - 1) < 0.05)

    windows = [None, 20] if getattr(config, "sliding_window", None) else [None]
    drops = any(getattr(config, name, 0) for name in ("attention_dropout", "attn_pdrop"))
    try:
        return all(map(is_right, windows)) and (not drops or drops_alike(*inputs))
    except RuntimeError:
        return False


def _masked(query: Tensor, key: Tensor, value: Tensor, layout: Layout) -> Tensor:
    places = torch.arange(len(query), device=query.device)
    document = torch.bucketize(places, layout.bounds.long(), right=True)
    distance = places[:, None] - places
    mask = (document[:, None] == document) & (distance >= 0)
    mask &= distance < (layout.window or len(query))
    query, key, value = (tensor.transpose(0, 1) for tensor in ungrouped(query, key, value))
    output = F.scaled_dot_product_attention(query, key, value, mask, scale=layout.scale)
    return output.transpose(0, 1)
