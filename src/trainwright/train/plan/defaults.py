"""Settings for `--model ID --data PATH`, by the size of the model, the data and the machine."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product

from trainwright.config import Config
from trainwright.config.keys import notice
from trainwright.config.read import Reading
from trainwright.config.trees import Tree
from trainwright.train.plan.folder import began, runs_beside
from trainwright.train.plan.machine import Machine
from trainwright.train.plan.memory import may_quantize
from trainwright.train.plan.survey import Survey
from trainwright.train.plan.types import Request, Shape

# The share of a device that a run may take. The rest of the host's is for all but tensors.
_OF_A_GPU, _OF_THE_HOST = 0.95, 0.8
_SAVE_EVERY = 250
_QLORA: Tree = {"model": {"lora": 16, "quantize": "nf4"}}


def choose_settings(
    read: Callable[[Tree], Reading], request: Request, survey: Survey, machine: Machine
) -> Reading | None:
    """`read` lays the user's overrides over settings. None if too little is known to choose."""
    shape, data = survey.shape, survey.data
    if shape is None:
        return None
    task = data.task if data else "finetune"
    runs = runs_beside(request, given := read({}).config)
    # Chosen anew for more data, the duration could be one that the run has passed.
    named = next(iter(runs.values()), None) if given.out else None
    kept: Tree = {"duration": str(named.config.duration)} if named else {}
    has_qlora = survey.has_own_base and may_quantize(read(_QLORA).config)

    def options_for(samples: int, ranks: int, task: str = task) -> list[Reading]:
        options = []
        for saving in _savings(machine, has_qlora=has_qlora):
            is_adapter = read(saving).config.model.lora is not None
            settings = _settings(shape, samples, ranks, task, is_adapter)
            options.append(read(saving | settings | kept))
        return options

    def has_begun(option: Reading) -> bool:
        config = option.config
        if config.out:  # Its run may go on with changes, which are judged later.
            return any(_kept(config) == _kept(run.config) for run in runs.values())
        return any(began(config, *run) for run in runs.items())

    # A run that has begun keeps its settings, on whatever cards it goes on and however its samples
    # are now counted. It shuffled data that is at hand as one block, of all that it counted.
    counts = [data.samples] if data else []
    counts += [run.data["block_size"] for run in runs.values()]
    firsts = (run.data.get("pace", {}).get("first") for run in runs.values())  # Before a new mix.
    counts += [round(it["steps_per_epoch"] * it["samples_per_step"]) for it in firsts if it]
    tasks = [task, "finetune"] if task == "preference" else [task]  # It began on `messages`.
    tasks += [] if data else ["pretrain"]
    bases = dict.fromkeys(product(counts, (machine.ranks, 1), tasks) if runs else ())
    begun = (list(filter(has_begun, options_for(*basis))) for basis in bases)
    options = next(filter(None, begun), data and options_for(data.samples, machine.ranks))
    if not options:
        return None
    sizer, share = survey.sizer(options[0].config), _OF_A_GPU if machine.gpu else _OF_THE_HOST
    if sizer is None:  # The data is refused by itself, and only its run's settings allow it.
        return options[0]
    fitting = (option for option in options[:-1] if sizer.fits(option.config, machine, share))
    chosen = next(fitting, options[-1])
    if chosen.config.model.quantize and not options[0].config.model.quantize:
        summary = (
            "nothing else fits in memory, so this run is QLoRA: it trains an adapter on weights "
            "that are rounded to 4 bits, and merges it into the original ones"
        )
        note = notice(summary, "to keep the weights whole, use more memory or more GPUs", "note")
        return replace(chosen, findings=(*chosen.findings, note))
    return chosen


def _kept(config: Config) -> object:
    return config.model.lora, config.model.quantize, config.batch.size


def _settings(shape: Shape, samples: int, ranks: int, task: str, is_adapter: bool) -> Tree:
    """Default folders are named after these, so a change has to keep finding users' runs."""
    lr = min(_learning_rate(shape.parameters) * (4 if is_adapter else 1), 5e-4)
    is_finetuning = task != "pretrain"
    batch, epochs = max(_batch_size(samples), ranks), _epochs(samples) if is_finetuning else 1
    if task == "preference":  # The customary 1e-6 at 7 billion parameters. DPO soon overfits.
        lr = min(_learning_rate(shape.parameters) / (2 if is_adapter else 20), 1e-4)
        epochs = max(1, epochs - 1)
    steps = epochs * math.ceil(samples / batch)
    # Even a short run ends with two checkpoints, so that damage to one has a fallback.
    halfway = [steps // 2] if 1 < steps <= _SAVE_EVERY else []
    return {
        "data": {"drop_last": False},
        "batch": batch,
        "duration": f"{epochs} epochs",
        "optimizer": {"lr": float(f"{lr:.1g}"), "weight_decay": 0.01},
        "schedule": {"warmup": "5%"},
        "evaluation": {"every": "20%", "answers": 3 if is_finetuning else 0},
        "checkpoints": {"every": f"{_SAVE_EVERY} steps", "at": halfway},
    }


def _savings(machine: Machine, *, has_qlora: bool) -> Iterator[Tree]:
    """Ways to need less memory, each dearer than the last. LoRA comes only when it must."""
    sharded = {"strategy": "fsdp"} if machine.ranks > 1 else {}
    frugal = {"parallel": {**sharded, "activation_checkpointing": True}}
    yield {}
    yield from [{"parallel": sharded}] if sharded else []
    yield frugal
    yield {"model": {"lora": 16}}
    yield from [{"model": {"lora": 16}, "parallel": sharded}] if sharded else []
    yield {"model": {"lora": 16}, **frugal}
    if has_qlora:
        yield _QLORA | frugal


def _batch_size(samples: int) -> int:
    """A power of two near half the count's root, so that few examples still give many steps."""
    return int(min(64, max(4, 2 ** round(math.log2(math.sqrt(samples) / 2)))))


def _epochs(samples: int) -> int:
    return 3 if samples < 10_000 else 2 if samples < 100_000 else 1


def _learning_rate(parameters: int) -> float:
    """The customary 2e-5 at 7 billion parameters, and higher for narrower models."""
    return max(1e-5, 2e-5 * math.sqrt(7e9 / parameters))
