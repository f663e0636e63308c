"""A whole GPT-NeoX config, with its saving, loading and logging."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from trainwright.config.keys import Keys
from trainwright.config.locations import Site
from trainwright.config.neox import optimization
from trainwright.config.neox.data import read_data, with_tokenizer
from trainwright.config.neox.files import INERT
from trainwright.config.neox.model import read_model
from trainwright.config.schema import (
    Checkpoints,
    Config,
    Count,
    Duration,
    Evaluation,
    Log,
    Positive,
    Whole,
)
from trainwright.findings.text import format_list

_CHANGED_DEFAULTS = {
    "hidden_dropout": "0 (0.1 until December 2023)",
    "attention_dropout": "0 (0.1 until December 2023)",
    "weight_decay": "0.1 (0.01 until December 2023)",
    "gradient_clipping": "1 (off until March 2023)",
}
_DEEPSPEED_FEATURES = (
    *("curriculum_learning", "data_efficiency", "compression_training", "autotuning"),
    *("scheduler", "amp", "sparse_attention"),
)
_MOST_STEPS = 1e9  # Bounds the list of a logarithmic scale's saves.


def translate(keys: Keys, site: Site) -> Config:
    deciding, out = keys.ledger.deciding, site.out
    with deciding("model"):
        model = read_model(keys)
    _refuse_other_training(keys)
    with deciding("data"):
        data = read_data(keys)
    save = keys.take("save", str)
    resumed = site.batch_of_run(folder) if (folder := out or save) else None
    with deciding("model", "tokenizer"):
        model, tokenizer = with_tokenizer(keys, model, data, site)
    with deciding("batch"):
        batch = optimization.read_batch(keys, site.ranks, resumed)
    with deciding("duration", "schedule"):
        duration = optimization.read_duration(keys)
    with deciding("optimizer"):
        optimizer = optimization.read_optimizer(keys)
    with deciding("schedule"):
        schedule = optimization.read_schedule(keys, duration, optimizer.lr)
    evaluated = keys.take("eval_iters", Whole, 100) * batch.size
    every = keys.take("eval_interval", Whole, 1000)
    config = Config(
        model=replace(model, weights=_read_load(keys, save, site)),
        tokenizer=tokenizer,
        data=data if evaluated else replace(data, eval=()),
        batch=batch,
        duration=duration,
        stop_every=keys.take("exit_interval", Count),
        optimizer=optimizer,
        schedule=schedule,
        precision=optimization.read_precision(keys),
        parallel=optimization.read_parallel(keys, model),
        evaluation=Evaluation(
            every=Duration(every, "steps") if every else None,
            first=False,
            samples=evaluated or None,
        ),
        checkpoints=_read_checkpoints(keys),
        log=_read_trackers(keys),
        seed=keys.take("seed", Whole, 1234),
        out=save,
    )
    if out:
        keys.ignore("save", "--out names the folder", even_if_used=True)
    for reason, names in INERT.items():
        keys.ignore(names, reason)
    if applied := [f"{key} {now}" for key, now in _CHANGED_DEFAULTS.items() if key not in keys]:
        keys.ledger.say("note", f"GPT-NeoX's latest defaults apply: {format_list(applied)}")
    return config


def _refuse_other_training(keys: Keys) -> None:
    keys.unsupported("train_impl", "training on preferences or rewards", "normal")
    keys.unsupported("precompute_model_name", "a run that only computes reference logits")
    keys.unsupported("use_bnb_optimizer", "bitsandbytes' 8-bit optimizer")
    keys.unsupported("s3_path", "uploads of the checkpoints")
    keys.unsupported("no_load_optim", "GPT-NeoX's optimizer with a rate of 0")
    keys.unsupported("iteration", "a resume from another step than the latest", 0)
    extra = keys.section("deepspeed_extra_args")
    extra.ignore("comms_logger flops_profiler csv_monitor tensorboard wandb", "it only logs")
    extra.unsupported("*", "DeepSpeed's own behaviour")
    for name in _DEEPSPEED_FEATURES:
        value = keys.tree.get(name)
        switched_off = [value] if isinstance(value, dict) and value.get("enabled") is False else []
        keys.unsupported(name, f"DeepSpeed's {name}", *switched_off)


def _read_load(keys: Keys, save: str | None, site: Site) -> str | None:
    """The weights to start from. A `load` that is also `save` only asks for a resume."""
    folder, is_finetune = keys.take("load", str), keys.take("finetune", bool, False)
    checkpoint = site.checkpoint(folder) if folder else None
    own_folder = site.out or save
    if folder and site.has(folder, "global_step*"):
        keys.refuse(
            "load",
            f"{folder} holds a DeepSpeed checkpoint, which cannot be read",
            "convert it with GPT-NeoX's convert_neox_to_hf.py and name the result as the `model` "
            "of a config from --write-config, or add load=null to start afresh",
        )
    elif is_finetune and checkpoint is None:
        where = f"{folder} holds no checkpoint" if folder else "no `load` names any weights"
        fix = "name a checkpoint with load=PATH, or add finetune=false to start afresh"
        keys.refuse("finetune", f"{where}, so it would train from random weights", fix)
    elif folder and own_folder and site.is_same(folder, own_folder):
        return None
    elif checkpoint is None or (folder == save and not is_finetune):
        keys.ignore("load", "a run resumes from its own folder", even_if_used=True)
    elif is_finetune:
        return checkpoint
    else:
        fix = f"resume it with --out {folder}, or add finetune=true to take its weights alone"
        keys.refuse("load", f"{folder} is another run's folder", fix)
    return None


def _read_checkpoints(keys: Keys) -> Checkpoints:
    factor = keys.take("checkpoint_factor", Positive, keys.take("save_interval", Count))
    steps = set(keys.take("extra_save_iters", tuple[Whole, ...], ()))
    scale = keys.choose("checkpoint_scale", ("linear", "log"), "linear", "scale")
    if factor and scale == "log":
        if factor < 1.01:
            keys.refuse("checkpoint_factor", "must be at least 1.01 on a log scale", "")
        else:
            steps |= {int(factor**power) for power in range(int(math.log(_MOST_STEPS, factor)) + 1)}
        factor = None
    return Checkpoints(
        every=Duration(factor, "steps") if factor else None,
        at=tuple(sorted(steps)),
        keep=keys.take("keep_last_n_checkpoints", Count),
        weights_only=keys.take("no_save_optim", bool, False),
    )


def _read_trackers(keys: Keys) -> Log:
    trackers: dict[Any, dict[str, Any]] = {}
    if folder := keys.take("tensorboard_dir", str):
        trackers["tensorboard"] = {"log_dir": folder}
    if keys.take("use_wandb", bool, False):
        host = keys.take("wandb_host", str)
        options = {
            "project": keys.take("wandb_project", str, "neox"),
            "group": keys.take("wandb_group", str),
            "name": keys.take("wandb_run_name", str),
            "entity": keys.take("wandb_team", str),
            "settings": host and {"base_url": host},
        }
        trackers["wandb"] = {name: value for name, value in options.items() if value}
    return Log(trackers=trackers)
