"""The two layers that are as large as the vocabulary: the embedding, and the head with its loss.

Autograd would make a whole new gradient for each in every pass, and then add it to the last. Where
the weights are not sharded, these add to the gradient in place.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Logits computed at a time. Each chunk reads and writes the head's whole gradient, so with few
# rows that traffic would outweigh the products.
CPU_CHUNK, GPU_CHUNK = 1 << 23, 1 << 28
_FEWEST_ROWS = 512
_ALIGNMENT = 8  # Tensor cores are several times slower on rows of another length, like GPT-2's.
_SAFE_IN_FP16 = 1 << 15
_SUMS_IN_FP32 = torch.__version__ >= "2.10"  # CUDA adds a 16-bit product straight to fp32.


def embed_in_place(embedding: nn.Module) -> None:
    if type(embedding) is nn.Embedding and embedding.weight.requires_grad:
        embedding.forward = lambda ids: _Embed.apply(embedding.weight, ids, embedding.padding_idx)  # type: ignore[method-assign, assignment, no-untyped-call]


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int | None) -> Tensor:
        ctx.weight, ctx.ids, ctx.padding = weight, ids.flatten(), padding
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[None, ...]:
        d_rows = d_output.flatten(0, -2)
        if ctx.padding is not None:
            d_rows = d_rows.masked_fill((ctx.ids == ctx.padding)[:, None], 0)
        _gradient(ctx.weight).index_add_(0, ctx.ids, d_rows)
        return None, None, None


def head_cross_entropy(
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    chunk: int = CPU_CHUNK,
    factor: float | None = None,
) -> Tensor:
    """`cross_entropy(linear(states, weight, bias), targets, reduction="sum")`.

    A caller who knows the `factor` that the loss will be multiplied by gets the weight's gradient
    at once and in place, and not from the backward pass.
    """
    if not torch.is_grad_enabled():
        states, weight, bias = states.detach(), weight.detach(), None if bias is None else bias.data
    loss: Tensor = _HeadCrossEntropy.apply(states, weight, bias, targets, chunk, factor)  # type: ignore[no-untyped-call]
    return loss


class _HeadCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so nothing is recomputed."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any
    ) -> Tensor:
        targets, chunk, factor = rest
        kind, known = states.device.type, len(weight)
        wanted = [*ctx.needs_input_grad[:3]]
        wanted[1] &= factor is None
        ctx.gradients = d_states, d_weight, d_bias = [
            torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and needed else None
            for tensor, needed in zip((states, weight, bias), wanted, strict=True)
        ]
        if factor is not None and ctx.needs_input_grad[1]:
            d_weight = _gradient(weight)
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
        states, weight = states.to(dtype), weight.to(dtype)
        if dtype != torch.float32 and (extra := -known % _ALIGNMENT):
            weight = F.pad(weight, (0, 0, 0, extra))
            bias = None if bias is None else F.pad(bias, (0, extra))
        loss = states.new_zeros((), dtype=torch.float32)
        rows = max(_FEWEST_ROWS, chunk // known // _FEWEST_ROWS * _FEWEST_ROWS)
        for start in range(0, len(states), rows):
            part = slice(start, start + rows)
            logits = F.linear(states[part], weight, bias)
            logits[:, known:] = -torch.inf
            loss += _loss_leaving_gradient(logits, targets[part])
            if d_states is not None:
                d_states[part] = logits @ weight
            if d_weight is not None:
                _add_product(d_weight, logits.T[:known], states[part], factor)
            if d_bias is not None:
                d_bias += logits[:, :known].sum(0, dtype=torch.float32)
            del logits  # Before the next chunk's are made.
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return (*(None if part is None else part.mul_(d_loss) for part in gradients), *[None] * 3)


def _gradient(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


def _loss_leaving_gradient(logits: Tensor, targets: Tensor) -> Tensor:
    """The summed loss. `logits` is overwritten with the loss's gradient by them."""
    places = targets[:, None]
    if logits.dtype == torch.float32:
        # The likeliest token's probability never underflows, and gives the normaliser.
        behind = logits.amax(-1, keepdim=True) - logits.gather(1, places)
        losses = behind - torch.softmax(logits, -1, out=logits).amax(-1, keepdim=True).log()
    else:
        logs = logits.float()
        losses = -torch.log_softmax(logs, -1, out=logs).gather(1, places)
        torch.exp(logs, out=logits)
    logits.scatter_(1, places, torch.expm1(-losses).to(logits.dtype))
    return losses.sum()


def _add_product(total: Tensor, slopes: Tensor, states: Tensor, factor: float | None) -> None:
    """`total += factor * slopes @ states`, where `total` is in fp32 and no slope is above 1."""
    alpha = 1.0 if factor is None else factor
    if states.dtype == torch.float32:
        total.addmm_(slopes, states, alpha=alpha)
    elif states.is_cuda and _SUMS_IN_FP32:
        torch.addmm(total, slopes, states, out_dtype=torch.float32, alpha=alpha, out=total)
    elif states.dtype == torch.bfloat16:
        total.add_(slopes @ states, alpha=alpha)
    else:  # The loss scale comes in later, so lowering it would never mend an overflow here.
        bound = states.abs().sum(0, dtype=torch.float32).max()
        shrink = (bound / _SAFE_IN_FP16).clamp(min=1)
        total.addcmul_(slopes @ (states / shrink), shrink, value=alpha)
