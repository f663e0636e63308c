"""RMSNorm, SwiGLU and rotary positions, in fewer passes and with less kept for backward.

There are two sets with the same signatures, which keep the same tensors: ours in plain PyTorch, and
Liger's in Triton.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_HAS_FUSED_NORM = torch.__version__ >= "2.9"  # For CUDA alone.


@dataclass(frozen=True)
class Functions:
    name: str
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]  # Of the states, the weight and epsilon.
    swiglu: Callable[[Tensor, Tensor], Tensor]  # Of the gate, and what it gates.
    rotate: Callable[[Tensor, Tensor, Tensor, Tensor], Any]  # Queries and keys, by cos and sin.


def autocast(tensor: Tensor) -> Tensor:
    """In the dtype that the run computes in, for operators that autocast passes over."""
    kind = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else tensor


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, eps: float) -> Tensor:
        norm = torch.linalg.vector_norm(states, dim=-1, keepdim=True, dtype=torch.float32)
        scale = norm.square_().div_(states.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(states, weight, scale)
        output: Tensor = (states * scale).mul_(weight).to(states.dtype)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor, None]:
        states, weight, scale = ctx.saved_tensors
        d_scaled = d_output * scale
        product = d_scaled * states
        d_weight = product.flatten(0, -2).sum(0)
        along = (product @ weight.float())[..., None] * scale.square() / states.shape[-1]
        return d_scaled.mul_(weight).addcmul_(states, along, value=-1), d_weight, None


def _rms_norm(states: Tensor, weight: Tensor, eps: float) -> Tensor:
    if states.is_cuda and states.dtype == weight.dtype and _HAS_FUSED_NORM:
        return F.rms_norm(states, weight.shape, weight, eps)
    output: Tensor = _RmsNorm.apply(states, weight, eps)  # type: ignore[no-untyped-call]
    return output


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, gated: Tensor) -> Tensor:
        ctx.save_for_backward(gate, gated)
        return F.silu(gate).mul_(gated)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor]:
        gate, gated = ctx.saved_tensors
        d_gate = d_output * gated
        torch.ops.aten.silu_backward.grad_input(d_gate, gate, grad_input=d_gate)
        return d_gate, F.silu(gate).mul_(d_output)


class _Rotate(torch.autograd.Function):
    """Turns each pair of an element in the first half and its fellow in the second."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(states, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turned(d_output, cos, sin, -1), None, None


def _turned(states: Tensor, cos: Tensor, sin: Tensor, way: int) -> Tensor:
    half = states.shape[-1] // 2
    output, sin = states * cos[:, None].to(states.dtype), sin[:, None, :, :half].to(states.dtype)
    output[..., :half].addcmul_(states[..., half:], sin, value=-way)
    output[..., half:].addcmul_(states[..., :half], sin, value=way)
    return output


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _Rotate.apply(query, cos, sin), _Rotate.apply(key, cos, sin)  # type: ignore[no-untyped-call]


def _liger(name: str, *last: object) -> Callable[..., Any]:
    """Imported at the first call, which is the self-test's, since that may fail too."""

    def call(*arguments: object) -> Any:
        from liger_kernel import ops

        return getattr(ops, name).apply(*arguments, *last)

    return call


OWN = Functions("PyTorch", _rms_norm, _SwiGlu.apply, _rotate)
LIGER = Functions(
    "Liger",
    _liger("LigerRMSNormFunction", 0.0, "gemma", False),  # All in fp32, and not in place.
    _liger("LigerSiLUMulFunction"),
    _liger("LigerRopeFunction"),
)


def functions_for(device: torch.device) -> Iterator[Functions]:
    """The fastest first."""
    if device.type == "cuda" and find_spec("liger_kernel"):
        yield LIGER
    yield OWN


def noise(*shape: int, like: Tensor) -> Tensor:
    """The same on every device and in every run, and it draws on no generator of the run's."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(like)


def agrees(fast: Callable[..., Any], plain: Callable[..., Any], inputs: Sequence[Tensor]) -> bool:
    """`plain` gets the inputs in fp32. Whatever either raises counts as a no."""
    tolerance = 1e-4 if inputs[0].dtype == torch.float32 else 0.03
    try:
        with torch.enable_grad(), torch.autocast(inputs[0].device.type, enabled=False):
            values = _with_gradients(fast, inputs)
            expected = _with_gradients(plain, [tensor.float() for tensor in inputs])
        pairs = zip(values, expected, strict=True)
        return all(a.shape == b.shape and (a - b).norm() <= tolerance * b.norm() for a, b in pairs)
    except Exception:  # From a compiler, a driver or a model's own code, and so of any type.
        return False


def _with_gradients(function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    result = function(*(leaf.clone() for leaf in leaves))  # Some kernels overwrite their inputs.
    outputs = [result] if isinstance(result, Tensor) else list(result)
    values = [output.detach().float().clone() for output in outputs]
    slopes = [noise(*output.shape, like=output) for output in outputs]
    return [*values, *(each.float() for each in torch.autograd.grad(outputs, leaves, slopes))]
