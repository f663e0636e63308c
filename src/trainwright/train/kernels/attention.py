"""Attention that is told where documents end, and so needs no mask over a whole row.

It is registered with transformers as an attention implementation. In place of a mask, each layer
is handed a `Window`. A model that would read its mask itself raises on that, and keeps its own
attention.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from trainwright.train.batches.batch import Batch
from trainwright.train.kernels.varlen import Kernel, Layout

_NAME = "trainwright"
_QUERIES_AT_ONCE = 512  # Where a mask is needed after all.


@dataclass(frozen=True)
class Attention:
    """How one model attends."""

    own: str  # The model's own implementation, such as sdpa.
    kernel: Kernel | None = None  # None: one document at a time, through the model's own.
    calls: list[nn.Module] | None = None  # For the self-test: the layers that have called it.

    @classmethod
    def of(cls, model: PreTrainedModel) -> Attention:
        return cls(model.config.get_text_config()._attn_implementation)

    def install(self, model: PreTrainedModel) -> None:
        """For good, since recomputation calls the layers again in the backward pass."""
        model.config.get_text_config()._attn_implementation = _NAME

    def remove(self, model: PreTrainedModel) -> None:
        model.config.get_text_config()._attn_implementation = self.own

    @contextmanager
    def removed(self, model: PreTrainedModel) -> Iterator[None]:
        self.remove(model)
        try:
            yield
        finally:
            self.install(model)

    def arguments(self, batch: Batch) -> dict[str, Any]:
        """For the model. With no mask, transformers would read the positions back to the host."""
        ones = torch.ones_like(batch.input_ids, dtype=torch.bool)
        documents = Documents(self, batch.lengths, batch.bounds)
        return {"attention_mask": ones, "documents": documents}


@dataclass(frozen=True)
class Documents:
    attention: Attention
    lengths: tuple[int, ...]
    bounds: Tensor


@dataclass(frozen=True)
class Window:
    size: int | None


def _window(*, config: Any, local_size: int | None = None, **_: Any) -> Window:
    """Not every model tells its attention function of a sliding window, but all tell the mask."""
    if local_size not in (None, getattr(config, "sliding_window", None)):
        raise NotImplementedError("attention in chunks")
    return Window(local_size)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # The lengths differ in every batch.
def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Window,
    *,
    documents: Documents,
    **options: Any,
) -> tuple[Tensor, None]:
    """From `[rows, heads, tokens, width]` to `[rows, tokens, heads, width]`."""
    if options.get("position_bias") is not None or not getattr(module, "is_causal", True):
        raise NotImplementedError("attention that is not plainly causal")
    if documents.attention.calls is not None:
        documents.attention.calls.append(module)
    rows, _, tokens, _ = query.shape
    lengths, kernel, window = documents.lengths, documents.attention.kernel, attention_mask.size
    window = window if window and window < max(lengths) else None
    kind = query.device.type
    if torch.is_autocast_enabled(kind):  # Rotary positions may have left them in fp32.
        query, key, value = (t.to(torch.get_autocast_dtype(kind)) for t in (query, key, value))
    is_whole = len(lengths) == rows
    # Whole rows are left to SDPA, which on an H100 has cuDNN's faster kernel for them.
    if kernel and not (is_whole and kernel.is_flash and not window):
        scale, dropout = options.get("scaling"), options.get("dropout", 0.0)
        layout = Layout(documents.bounds, max(lengths), window, scale, dropout)
        query, key, value = (t.transpose(1, 2).flatten(0, 1) for t in (query, key, value))
        return torch.unflatten(kernel.attend(query, key, value, layout), 0, (rows, tokens)), None
    is_eager = documents.attention.own == "eager"
    within = partial(_within_one, module, window=window, is_eager=is_eager, options=options)
    if is_whole:
        return within(query, key, value), None
    each = (torch.split(tensor.transpose(1, 2), list(lengths), 1) for tensor in (query, key, value))
    outputs = [within(*(t.transpose(1, 2) for t in three)) for three in zip(*each, strict=True)]
    return torch.cat(outputs, 1), None


def _within_one(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    window: int | None,
    is_eager: bool,
    options: dict[str, Any],
) -> Tensor:
    """The model's own function, which knows of its soft caps and sinks, on a document a row."""
    own: Any = sdpa_attention_forward
    if is_eager:
        own = sys.modules[type(module).__module__].eager_attention_forward
    elif not window:
        return own(module, query, key, value, None, **options)[0]  # type: ignore[no-any-return]
    length, outputs = query.shape[2], []
    reach = window or length
    step = min(reach, _QUERIES_AT_ONCE)
    for start in range(0, length, step):
        first, stop = max(0, start + 1 - reach), min(length, start + step)
        places = torch.arange(first, stop, device=query.device)
        distance = places[start - first :, None] - places
        mask = query.new_zeros((1, 1, *distance.shape))
        mask.masked_fill_((distance < 0) | (distance >= reach), torch.finfo(mask.dtype).min)
        seen = key[:, :, first:stop], value[:, :, first:stop]
        outputs.append(own(module, query[:, :, start:stop], *seen, mask, **options)[0])
    return torch.cat(outputs, 1)


AttentionInterface.register(_NAME, attend)
AttentionMaskInterface.register(_NAME, _window)
