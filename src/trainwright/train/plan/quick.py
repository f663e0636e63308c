"""Settings for `--model ID --data PATH`, by the size of the model, the data and the machine."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from trainwright.train.config.locations import saved_config
from trainwright.train.config.read import Reading
from trainwright.train.config.trees import Tree
from trainwright.train.plan.folder import default_out
from trainwright.train.plan.machine import Machine
from trainwright.train.plan.model import DataFigures, Request, Shape
from trainwright.train.plan.survey import Survey

# The share of a device that a run may take. The rest of the host's is for all but tensors.
_OF_A_GPU, _OF_THE_HOST = 0.95, 0.8


def choose_settings(
    read: Callable[[Tree], Reading], request: Request, survey: Survey, machine: Machine
) -> Reading | None:
    """`read` lays the user's overrides over settings. None if too little is known to choose."""
    shape, data = survey.shape, survey.data
    if shape is None or data is None:
        return None
    options = []
    for saving in _savings(machine):
        is_adapter = read(saving).config.model.lora is not None
        options.append(read(saving | _settings(shape, data, machine, is_adapter=is_adapter)))
    # A run that has begun stays an adapter's or not, on whatever card it goes on.
    options = [option for option in options if _has_begun(option, request)] or options
    sizer, share = survey.sizer(options[0].config), _OF_A_GPU if machine.gpu else _OF_THE_HOST
    assert sizer
    fitting = (option for option in options[:-1] if sizer.fits(option.config, machine, share))
    return next(fitting, options[-1])


def _has_begun(option: Reading, request: Request) -> bool:
    config = option.config
    saved = saved_config(config.out or default_out(request, config))
    return saved is not None and saved.model.lora == config.model.lora


def _settings(shape: Shape, data: DataFigures, machine: Machine, *, is_adapter: bool) -> Tree:
    is_finetuning = data.task == "finetune"
    lr = min(_learning_rate(shape.parameters) * (4 if is_adapter else 1), 5e-4)
    return {
        "data": {"drop_last": False},
        "batch": max(_batch_size(data.samples), machine.ranks),
        "duration": f"{_epochs(data.samples) if is_finetuning else 1} epochs",
        "optimizer": {"lr": float(f"{lr:.1g}"), "weight_decay": 0.01},
        "schedule": {"warmup": "5%"},
        "evaluation": {"every": "20%", "answers": 3 if is_finetuning else 0},
        "checkpoints": {"every": "250 steps", "keep": 1},
    }


def _savings(machine: Machine) -> Iterator[Tree]:
    """Ways to need less memory, each dearer than the last. LoRA comes only when it must."""
    sharded = {"strategy": "fsdp"} if machine.ranks > 1 else {}
    frugal = {"parallel": {**sharded, "activation_checkpointing": True}}
    yield {}
    yield from [{"parallel": sharded}] if sharded else []
    yield frugal
    yield {"model": {"lora": 16}}
    yield from [{"model": {"lora": 16}, "parallel": sharded}] if sharded else []
    yield {"model": {"lora": 16}, **frugal}


def _batch_size(samples: int) -> int:
    """A power of two near half the count's root, so that few examples still give many steps."""
    return int(min(64, max(4, 2 ** round(math.log2(math.sqrt(samples) / 2)))))


def _epochs(samples: int) -> int:
    return 3 if samples < 10_000 else 2 if samples < 100_000 else 1


def _learning_rate(parameters: int) -> float:
    """The customary 2e-5 at 7 billion parameters, and higher for narrower models."""
    return max(1e-5, 2e-5 * math.sqrt(7e9 / parameters))
