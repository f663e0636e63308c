"""The top level of a GPT-NeoX config: batch, optimizer, schedule, ZeRO, saving and logging."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from trainwright.config.keys import Keys
from trainwright.config.locations import Site, only_weights
from trainwright.config.neox.data import read_data, with_tokenizer
from trainwright.config.neox.files import INERT
from trainwright.config.neox.model import read_model
from trainwright.config.schema import (
    Batch,
    Beta,
    Checkpoints,
    Config,
    Count,
    Duration,
    Evaluation,
    Fraction,
    Log,
    Model,
    NonNegative,
    Objective,
    Optimizer,
    Parallel,
    Positive,
    Precision,
    Schedule,
    Whole,
)
from trainwright.findings.text import format_list
from trainwright.storage.location import is_url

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
_NO_WEIGHTS = "/path/to/checkpoint"  # The run stops at this, and does not train random weights.
_MOST_STEPS = 1e9  # Bounds the list of a logarithmic scale's saves.

# DeepSpeed's "Adam" decays weights as AdamW does.
_ADAM = Optimizer(name="adamw", betas=(0.9, 0.999))
_OPTIMIZERS = {"adam": _ADAM, "cpu_adam": _ADAM, "lion": Optimizer(name="lion", betas=(0.9, 0.99))}
_STYLES = ("linear", "cosine", "exponential", "constant")
_DTYPES = {"fp32": "fp32", "fp16": "fp16", "bfloat16": "bf16", "bf16": "bf16"}
_LARGEST_UNSHARDED = 1e9  # Parameters. Their training state is 16 GB.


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
        batch = _read_batch(keys, site.ranks, resumed)
    with deciding("duration", "schedule"):
        duration = _read_duration(keys)
    with deciding("optimizer"):
        optimizer = _read_optimizer(keys)
    if optimizer.name == "adamw8bit" and model.type == "gpt2":
        reason = "it also puts a norm on learned positions, which no stock class has"
        keys.refuse("use_bnb_optimizer", reason, "remove it, and add optimizer.name=adamw8bit")
    with deciding("schedule"):
        schedule = _read_schedule(keys, duration, optimizer.lr)
    evaluated = keys.take("eval_iters", Whole, 100) * batch.size
    every = keys.take("eval_interval", Whole, 1000)
    config = Config(
        model=replace(model, weights=_read_load(keys, save, site)),
        tokenizer=tokenizer,
        data=data if evaluated else replace(data, eval=()),
        objective=_read_dpo(keys) if data.task == "preference" else Objective(),
        batch=batch,
        duration=duration,
        stop_every=keys.take("exit_interval", Count),
        optimizer=optimizer,
        schedule=schedule,
        precision=_read_precision(keys),
        parallel=_read_parallel(keys, model),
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


def _read_dpo(keys: Keys) -> Objective:
    """GPT-NeoX keeps the dropout that the config has."""
    keys.unsupported("dpo_reference_free", "DPO with no reference")
    keys.ignore("dpo_fp32", "log-probabilities are always in fp32")
    has_dropout = any(keys.tree.get(key) for key in ("hidden_dropout", "attention_dropout"))
    return Objective(name="dpo", beta=keys.take("dpo_beta", Positive, 0.1), dropout=has_dropout)


def _refuse_other_training(keys: Keys) -> None:
    keys.choose("train_impl", ("normal", "dpo"), "normal", "training method")
    keys.unsupported("precompute_model_name", "a run that only computes reference logits")
    if "s3_path" in keys:
        fix = f"remove it, and add --out {keys.tree['s3_path']}"
        keys.refuse("s3_path", "a run saves to a folder or to a bucket, and not to both", fix)
    keys.ignore("s3_path", "it names no bucket")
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
    if folder and (site.has(folder, "global_step*") or site.has(folder, "*model_states.pt")):
        if not is_finetune:
            keys.ledger.say("warning", only_weights(folder), "finetune=true says the same")
        return str(folder)
    if is_finetune and checkpoint is None:
        if not folder:
            summary = "finetune is set, and no `load` names the weights to start from"
            keys.ledger.say("warning", summary, "add load=PATH, or finetune=false to start afresh")
        return folder or _NO_WEIGHTS
    if folder and is_url(folder) and folder not in (save, own_folder):
        keys.ledger.say("warning", only_weights(folder), "finetune=true says the same")
        return str(folder)
    if folder and own_folder and site.is_same(folder, own_folder):
        return None
    if checkpoint is None or (folder == save and not is_finetune):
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


def _read_batch(keys: Keys, ranks: int, resumed: Batch | None) -> Batch:
    """Most files fix only one GPU's share, so the batch depends on how many there were."""
    total = keys.take("train_batch_size", Count)
    read = keys.take if total else keys.need
    micro = read("train_micro_batch_size_per_gpu", Count, total or 1)
    accumulation = keys.take("gradient_accumulation_steps", Count, 1)
    share, per_replica = micro * accumulation, _split(keys).ways
    gpus = keys.take("global_num_gpus", Count)
    if gpus and gpus % per_replica:
        reason = f"must be a multiple of {per_replica}, pipe_parallel_size x model_parallel_size"
        keys.refuse("global_num_gpus", reason, "")
    size = share * max(1, (gpus or ranks) // per_replica)

    def product(size: int) -> str:
        parallel = f"{size // share} data-parallel"
        return f"{micro} a GPU x {accumulation} accumulated x {parallel} = {size} sequences"

    say = keys.ledger.say
    if total:
        if gpus and size != total and "gradient_accumulation_steps" in keys:
            reason = f"is {total}, but the other keys make it {product(size)}"
            keys.refuse("train_batch_size", reason, "")
        size = total
    elif gpus:
        say("note", f"a step takes {product(size)}, with {gpus} GPUs")
    elif resumed and resumed.size != size and resumed.size % share == 0:
        summary = f"the run resumes with the batch that it began with: {product(resumed.size)}"
        say("warning", summary, f"for a new run with a batch of {size}, choose another --out")
        size = resumed.size
    else:
        summary = f"a step takes {product(size)}, with this run's {ranks} as global_num_gpus"
        say("note", summary, "to keep a batch that was meant for N GPUs, add global_num_gpus=N")
    return Batch(size=size, micro=micro)


def _split(keys: Keys) -> Parallel:
    stages = max(1, keys.take("pipe_parallel_size", Whole, 0))
    return Parallel(pipeline=stages, tensor=keys.take("model_parallel_size", Count, 1))


def _read_duration(keys: Keys) -> Duration:
    if "train_epochs" not in keys:
        return Duration(keys.need("train_iters", Count, 1), "steps")
    keys.unsupported("train_iters", "a second length beside train_epochs")
    return Duration(keys.take("train_epochs", Positive, 1), "epochs")


def _read_optimizer(root: Keys) -> Optimizer:
    keys = root.section("optimizer")
    defaults: Optimizer = keys.choose("type", _OPTIMIZERS, "adam", "optimizer")
    params = keys.section("params")
    if "lr" in root and "lr" not in params:
        lr = root.take("lr", Positive, 1.0)
    else:
        lr = params.need("lr", Positive, 1.0)
    optimizer = replace(
        defaults,
        lr=lr,
        betas=params.take("betas", tuple[Beta, Beta], defaults.betas),
        eps=params.take("eps", NonNegative, defaults.eps),
        weight_decay=root.take("weight_decay", NonNegative, 0.1),
        clip=root.take("gradient_clipping", NonNegative, 1.0) or None,
    )
    if optimizer.name != "adamw":
        root.ignore("use_bnb_optimizer", "GPT-NeoX applies it to Adam alone")
    elif root.take("use_bnb_optimizer", bool, False):
        optimizer = replace(optimizer, name="adamw8bit")
    if keys.is_refused("type"):
        params.abandon("belongs to an optimizer that is not supported")
    return optimizer


def _read_schedule(keys: Keys, duration: Duration, lr: float) -> Schedule:
    until = replace(duration, amount=duration.amount * keys.take("lr_decay_fraction", Positive, 1))
    if until.unit == "steps":
        until = Duration(math.floor(round(until.amount, 6)), "steps")
    if steps := keys.take("lr_decay_iters", Count):
        until = Duration(steps, "steps")
    warmup = round(keys.take("warmup", Fraction, 0.01) * until.amount, 9)
    style = keys.choose("lr_decay_style", _STYLES, "linear", "decay")
    least = float(f"{keys.take('min_lr', NonNegative, 0.0) / lr:.12g}")
    return Schedule(
        name=style,
        warmup=Duration(warmup, until.unit),
        until=until,
        final=least if style == "cosine" else 0.0,
        floor=least,
    )


def _read_precision(keys: Keys) -> Precision:
    fp16, bf16 = keys.section("fp16"), keys.section("bf16")
    dtype = "bf16" if bf16.take("enabled", bool, False) else "fp32"
    half = fp16.choose("type", _DTYPES, "fp16", "type")
    if fp16.take("enabled", bool, False):
        dtype = half
    stated = keys.choose("precision", _DTYPES, dtype, "precision")
    if dtype not in ("fp32", stated):
        keys.ledger.say(
            "warning", f"precision asks for {stated}, and wins over the {dtype} section"
        )
    fixed_scale = fp16.take("loss_scale", NonNegative, 0.0)
    power = fp16.take("initial_scale_power", Whole, 16)
    window = fp16.take("loss_scale_window", Count, 1000)
    fp16.ignore("*", "it only tunes DeepSpeed's loss scaler")
    bf16.ignore("*", "bf16 needs no loss scaling")
    if stated != "fp16":
        return Precision(dtype=stated)
    return Precision(
        dtype="fp16",
        loss_scale=fixed_scale or 2.0 ** min(power, 64),
        loss_scale_window=None if fixed_scale else window,
    )


def _read_parallel(keys: Keys, model: Model) -> Parallel:
    """ZeRO's stages concern memory alone, and FSDP stands in for them."""
    zero = keys.section("zero_optimization")
    stage = zero.take("stage", Whole, keys.take("zero_stage", Whole, 0))
    zero.ignore("*", "it only tunes ZeRO's memory and speed")
    layers, width = (model.settings.get(name, 0) for name in ("num_hidden_layers", "hidden_size"))
    is_large = 12 * layers * width**2 > _LARGEST_UNSHARDED
    recomputes = keys.take("checkpoint_activations", bool, False)
    parallel = replace(_split(keys), activation_checkpointing=recomputes)
    if stage >= 3:
        return replace(parallel, strategy="fsdp")
    if stage == 2 or (stage == 1 and is_large):
        return replace(parallel, strategy="fsdp", reshard_after_forward=False)
    return parallel
