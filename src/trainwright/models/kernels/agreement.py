"""Whether a fast function gives the values and gradients of a plain one, on the real device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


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
