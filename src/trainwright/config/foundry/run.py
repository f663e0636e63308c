"""The top level of an llm-foundry config: batch, optimizer, schedule, FSDP, saving and logging."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from trainwright.config.codec import field_kinds, quote
from trainwright.config.foundry.loaders import read_data, take_subset
from trainwright.config.foundry.model import read_model, read_tokenizer, uses_sequence_id
from trainwright.config.keys import KERNEL, Keys
from trainwright.config.locations import Site, only_weights
from trainwright.config.schema import (
    Batch,
    Beta,
    Checkpoints,
    Config,
    Count,
    Data,
    Duration,
    Evaluation,
    Export,
    Log,
    NonNegative,
    Optimizer,
    Parallel,
    ParameterGroup,
    Positive,
    Precision,
    Regex,
    Schedule,
    Unit,
    Whole,
)

_OUT_DECIDES = "--out names the folder"
PRECISIONS = {
    "fp32": "fp32",
    "amp_bf16": "bf16",
    "amp_fp16": "fp16",
    "bf16": "bf16",
    "fp16": "fp16",
}
_DTYPES = {
    **dict.fromkeys(("fp32", "float32", "torch.float32"), "fp32"),
    **dict.fromkeys(("bf16", "bfloat16", "torch.bfloat16", "amp_bf16"), "bf16"),
    **dict.fromkeys(("fp16", "float16", "torch.float16", "amp_fp16"), "fp16"),
}
_STRATEGIES = {
    "FULL_SHARD": Parallel(strategy="fsdp"),
    "SHARD_GRAD_OP": Parallel(strategy="fsdp", reshard_after_forward=False),
    "HYBRID_SHARD": Parallel(strategy="hybrid"),
    "_HYBRID_SHARD_ZERO2": Parallel(strategy="hybrid", reshard_after_forward=False),
    "NO_SHARD": Parallel(),
}

# With llm-foundry's defaults, and its own meaning of weight decay.
_OPTIMIZERS = {
    "decoupled_adamw": Optimizer(name="adamw", lr=1e-3, betas=(0.9, 0.95), weight_decay=1e-5),
    "decoupled_lionw": Optimizer(name="lion", lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0),
}
_OPTIMIZERS["adamw8bit"] = replace(_OPTIMIZERS["decoupled_adamw"], name="adamw8bit")  # Our own.
_SCHEDULES = {
    "cosine_with_warmup": "cosine",
    "linear_decay_with_warmup": "linear",
    "constant_with_warmup": "constant",
    "inv_sqrt_with_warmup": "inv_sqrt",
}

_UNITS: dict[str, Unit] = {
    "ba": "steps",
    "ep": "epochs",
    "sp": "samples",
    "tok": "tokens",
    "dur": "fraction",
    "": "epochs",
}
_TIME = re.compile(r"((?:\d[\d_]*)?\.?\d+(?:e\+?-?\d{1,2})?) ?(ba|ep|sp|tok|dur|)")


def translate(keys: Keys, file: str, site: Site) -> Config:
    """`file` is the config's path."""
    deciding, ranks, out = keys.ledger.deciding, site.ranks, site.out
    with deciding("model"):
        isolates = uses_sequence_id(keys)
        model = read_model(keys)
    with deciding("tokenizer"):
        tokenizer = read_tokenizer(keys)
    with deciding("data"):
        seq_len = keys.need("max_seq_len", Count, 2048)
        data = _in_its_dialect(keys, read_data(keys, seq_len, isolates=isolates))
    with deciding("batch"):
        batch = _read_batch(keys)
    with deciding("duration"):
        duration = _read_duration(keys)
    with deciding("optimizer"):
        optimizer = _read_optimizer(keys)
    with deciding("schedule"):
        schedule = _read_schedule(keys)
    name = keys.take("run_name", str) or site.run_name or Path(file).stem
    folder = _take_folder(keys, name, out)
    if out:
        keys.ignore("save_folder", _OUT_DECIDES, even_if_used=True)
    config = Config(
        model=replace(model, weights=_read_load_path(keys, site)),
        tokenizer=tokenizer,
        data=data,
        batch=batch,
        duration=duration,
        optimizer=optimizer,
        schedule=schedule,
        precision=_read_precision(keys),
        parallel=_with_tensor(
            keys.section("tp_config"), _read_parallel(keys.section("fsdp_config"))
        ),
        compile=keys.take("compile_config", Any) is not None,
        evaluation=_read_evaluation(keys, batch.eval * ranks if batch.eval else batch.size),
        checkpoints=_read_checkpoints(keys, is_wanted=bool(folder or out)),
        export=_read_callbacks(keys.section("callbacks"), name, out),
        log=_read_loggers(keys.section("loggers")),
        seed=keys.take("seed", Whole, 17),
        name=name,
        out=folder,
        import_paths=_script_folders(file, data),
    )
    if folder and not config.model.weights and site.has(folder, "ep*-ba*"):
        summary = f"{folder} holds Composer's checkpoints, and only their weights could carry over"
        keys.ledger.say("warning", summary, f"to start from them, add load_path={folder}")
    _read_the_rest(keys)
    return config


def _script_folders(file: str, data: Data) -> tuple[str, ...]:
    """llm-foundry imports from its script's folder, and its configs lie up to two below that."""
    imports = any(isinstance(source.preprocess, str) for source in (*data.train, *data.eval))
    return tuple(map(str, Path(file).absolute().parents))[:3] if imports else ()


def _in_its_dialect(keys: Keys, data: Data) -> Data:
    """Files of 2023 have no `variables`, and were finetuned a little differently."""
    if "variables" in keys or data.task != "finetune":
        return data
    keys.ledger.say(
        "note",
        "the loss is averaged over a step's tokens; until 2024, llm-foundry averaged microbatches",
    )
    return replace(data, overlong="keep_tail") if "global_seed" in keys else data


def _read_batch(keys: Keys) -> Batch:
    if not keys.take("accumulate_train_batch_on_tokens", bool, True):
        keys.refuse("accumulate_train_batch_on_tokens", "the loss is always weighted by tokens")
    keys.ignore(
        "device_train_batch_size device_train_grad_accum n_gpus global_num_gpus",
        "global_train_batch_size fixes the batch on any number of ranks",
    )
    evaluation = keys.take("device_eval_batch_size", Count | Literal["auto"], "auto")
    return Batch(
        size=keys.need("global_train_batch_size", Count, 1),
        micro=keys.take("device_train_microbatch_size", Count | Literal["auto"], "auto"),
        eval=None if evaluation == "auto" else evaluation,
    )


def _read_duration(keys: Keys) -> Duration:
    duration = _take_time(keys, "max_duration")
    if duration.unit == "fraction" or not duration.amount:
        keys.refuse("max_duration", "must be a number above 0 of ba, ep, sp or tok", "")
    return duration


def _read_precision(keys: Keys) -> Precision:
    dtype = keys.choose("precision", PRECISIONS, "amp_bf16", "precision")
    fsdp = keys.section("fsdp_config")
    if isinstance(fsdp.tree.get("mixed_precision"), dict):
        mixed = fsdp.section("mixed_precision")
        mixed.ignore("buffer_dtype", "buffers stay in fp32")
        gather = mixed.choose("param_dtype", _DTYPES, "fp32", "dtype")
        reduce = mixed.choose("reduce_dtype", _DTYPES, gather, "dtype")
    else:
        modes = {"FULL": ("fp32", "fp32"), "DEFAULT": (None, "fp32"), "PURE": (None, dtype)}
        gather, reduce = fsdp.choose("mixed_precision", modes, "DEFAULT", "mode")
    return Precision(dtype=dtype, gather=gather, reduce=reduce)


def _read_parallel(keys: Keys) -> Parallel:
    if not keys.tree:
        return Parallel()
    parallel: Parallel = keys.choose("sharding_strategy", _STRATEGIES, "FULL_SHARD", "strategy")
    shard_size = keys.take("data_parallel_shard_degree", int, -1)
    if shard_size > 0 and parallel.strategy != "ddp":
        parallel = replace(parallel, strategy="hybrid", shard_size=shard_size)
    checkpointing = keys.take("activation_checkpointing", bool, False)
    keys.ignore(
        "activation_checkpointing_reentrant activation_cpu_offload cpu_offload backward_prefetch"
        " backward_prefetch_limit forward_prefetch forward_prefetch_limit limit_all_gathers"
        " use_orig_params verbose sync_module_states keep_low_precision_grads ignored_modules"
        " min_params flatten_parameters auto_wrap device_mesh process_group te_checkpoint_wrapper"
        " te_shard_fp8_weight data_parallel_replicate_degree",
        "it only tunes FSDP's memory and speed",
    )
    keys.ignore(
        "state_dict_type sharded_ckpt_prefix_dir load_monolith_rank0_only load_planner"
        " save_planner",
        "checkpoints are always sharded, and load on any number of ranks",
    )
    return replace(parallel, activation_checkpointing=checkpointing)


def _with_tensor(keys: Keys, parallel: Parallel) -> Parallel:
    keys.ignore(
        "strategy layer_plan device_mesh", "attention is split too, by the model's own plan"
    )
    return replace(parallel, tensor=keys.take("tensor_parallel_degree", Count, 1))


def take_benchmarks(keys: Keys) -> tuple[Any, Any]:
    """The in-context tasks and the gauntlet. Each is written out, or the name of a file."""
    kinds = field_kinds(Evaluation)
    tasks = [keys.take(name, kinds["icl_tasks"]) for name in ("icl_tasks", "icl_tasks_str")]
    names = ("eval_gauntlet", "eval_gauntlet_str", "model_gauntlet")
    gauntlets = [keys.take(name, kinds["gauntlet"]) for name in names]
    return next(filter(None, tasks), ()), next(filter(None, gauntlets), None)


def _read_evaluation(keys: Keys, batch_size: int) -> Evaluation:
    tasks, gauntlet = take_benchmarks(keys)
    return Evaluation(
        every=_take_interval(keys, "eval_interval", "1ep"),
        first=keys.take("eval_first", bool, False),
        samples=take_subset(keys, "eval", batch_size),
        icl_tasks=tasks,
        gauntlet=gauntlet,
        icl_samples=take_subset(keys, "icl", batch_size),
        icl_seq_len=keys.take("icl_seq_len", Count),
    )


def _read_checkpoints(keys: Keys, *, is_wanted: bool) -> Checkpoints:
    keys.ignore(
        "save_filename save_latest_filename save_ignore_keys",
        "checkpoints are whole, in folders named step-N",
    )
    for name, as_we_do in (("autoresume", True), ("save_overwrite", False)):
        if keys.take(name, bool, as_we_do) != as_we_do:
            keys.ignore(name, "a run always resumes from its own folder", even_if_used=True)
    every = _take_interval(keys, "save_interval", "1000ba")
    keep = keys.take("save_num_checkpoints_to_keep", int, -1 if "save_folder" in keys else 2)
    return Checkpoints(
        every=every if is_wanted or "save_interval" in keys else None,
        keep=max(keep, 1) if keep >= 0 else None,
        weights_only=keys.take("save_weights_only", bool, False),
    )


def _take_folder(keys: Keys, run_name: str, out: str | None) -> str | None:
    if (folder := keys.take("save_folder", str)) is None:
        return None
    folder = folder.replace("{run_name}", run_name)
    if not re.search(r"\{\w+\}", folder):
        return str(folder)
    if out:
        keys.ignore("save_folder", _OUT_DECIDES, even_if_used=True)
    else:
        reason = f"{folder} is not one folder"
        keys.refuse("save_folder", reason, "name a folder or a bucket with --out")
    return None


def _read_load_path(keys: Keys, site: Site) -> str | None:
    keys.ignore("load_strict_model_weights", "all weights are loaded, or none")
    path, weights_only = keys.take("load_path", str), keys.take("load_weights_only", bool, False)
    if path is None:
        keys.ignore(
            "load_weights_only load_ignore_keys", "there is no load_path", even_if_used=True
        )
        return None
    keys.unsupported("load_ignore_keys", "only a part of the checkpoint")
    if (checkpoint := site.checkpoint(path)) is None:
        if not weights_only:
            keys.ledger.say("warning", only_weights(path), "load_weights_only=true says the same")
        return str(path)
    if not weights_only:
        fix = "add load_weights_only=true, or resume that run by naming its folder with --out"
        keys.refuse("load_path", "only the weights of another run can be loaded", fix)
    return checkpoint


def _read_callbacks(keys: Keys, run_name: str, out: str | None) -> Export:
    keys.forbid(
        "global_lr_scaling layer_freezing curriculum_learning dataset_swap load_checkpoint",
        "changes what is trained during the run",
    )
    keys.forbid("early_stopper kill_loss_spike run_timeout", "ends the run early")
    exporter = keys.section("hf_checkpointer")
    keys.ignore(
        "*_monitor runtime_estimator scheduled_gc generate_callback fdiff* mono_*_saver"
        " memory_snapshot oom_observer async_eval *_logging loss_perp_v_len mbmoe_tok_per_expert"
        " health_checker",
        "it only watches or reports; loss, rate and speed are in metrics.jsonl",
    )
    if not exporter.tree:
        return Export()
    folder = _take_folder(exporter, run_name, out)
    dtype = exporter.choose("precision", _DTYPES, "float32", "dtype")
    exporter.ignore("*", "the model is exported once, at the end; `export` converts any checkpoint")
    return Export(
        path=folder and os.path.join(folder, "huggingface"), dtype=dtype, merge_lora=False
    )


def _read_loggers(keys: Keys) -> Log:
    options: dict[Any, str] = {
        "tensorboard": "log_dir",
        "wandb": "project group name entity tags",
        "mlflow": "tracking_uri experiment_name run_name tags",
    }
    trackers = {}
    for tracker in options.keys() & keys.tree.keys():
        section = keys.section(tracker)
        wanted = {name: section.take(name, Any) for name in options[tracker].split()}
        trackers[tracker] = {name: value for name, value in wanted.items() if value is not None}
        section.ignore("*", "only metrics are sent to a tracker")
    keys.ignore("*", "this tracker is not supported; the metrics are in metrics.jsonl")
    return Log(trackers=dict(sorted(trackers.items())))


def _read_the_rest(keys: Keys) -> None:
    keys.ignore(
        "progress_bar log_to_console log_config log_traces console_log_interval python_log_level"
        " metadata flatten_metadata profiler",
        "progress is always shown, and every step is in metrics.jsonl",
    )
    keys.ignore("dist_timeout", "the launcher watches for hangs; see --stall-kill")
    keys.ignore("spin_dataloaders", "a resume always continues at the same sample")
    keys.ignore(
        "expandable_segments max_split_size_mb cuda_load_lazy", "it only tunes CUDA's memory"
    )
    keys.unsupported("code_paths", "plug-in code")
    keys.unsupported("only_hf_checkpoint only_composer_checkpoint", "a run that does not train")
    # The 2023 files define these whether or not they refer to them.
    keys.ignore(
        "data_local data_remote global_seed tokenizer_name model_name",
        "nothing refers to this variable",
    )


def _read_optimizer(root: Keys) -> Optimizer:
    keys = root.section("optimizer")
    keys.need("name", str, "")
    defaults: Optimizer = keys.choose("name", _OPTIMIZERS, "decoupled_adamw", "optimizer")
    lr = keys.take("lr", Positive, defaults.lr)
    decay = keys.take("weight_decay", NonNegative, defaults.weight_decay)
    keys.unsupported("amsgrad", "AMSGrad")
    optimizer = replace(
        defaults,
        lr=lr,
        betas=keys.take("betas", tuple[Beta, Beta], defaults.betas),
        eps=keys.take("eps", NonNegative, defaults.eps),
        weight_decay=_as_torch_counts(decay, lr),
        decay="all",
        clip=_read_clipping(root),
        groups=tuple(_read_group(group, lr, decay) for group in keys.sections("param_groups")),
    )
    if keys.is_refused("name"):
        keys.abandon("belongs to an optimizer that is not supported")
    return optimizer


def _read_schedule(root: Keys) -> Schedule:
    keys = root.section("scheduler")
    keys.need("name", str, "")
    name = keys.choose("name", _SCHEDULES, "cosine_with_warmup", "scheduler")
    keys.ignore("scale_warmup", "it only acts with a schedule ratio, which llm-foundry never sets")
    schedule = Schedule(
        name=name,
        warmup=_take_time(keys, "t_warmup"),
        warmup_from=0,
        until=_take_time(keys, "t_max", "1dur"),
    )
    if keys.is_refused("name"):
        keys.abandon("belongs to a scheduler that is not supported")
    if name == "constant":
        return replace(schedule, start=keys.take("alpha", NonNegative, 1.0))
    if name == "inv_sqrt":
        return replace(
            schedule,
            timescale=_take_time(keys, "t_scale"),
            cooldown=_take_time(keys, "t_cooldown"),
            limit=keys.take("alpha_f_decay", NonNegative, 0.0),
            final=keys.take("alpha_f_cooldown", NonNegative, 0.0),
        )
    start = keys.take("alpha_i", NonNegative, 1.0) if name == "linear" else 1.0
    return replace(schedule, start=start, final=keys.take("alpha_f", NonNegative, 0.0))


def _as_torch_counts(decay: float, lr: float) -> float:
    """Composer shrinks a weight by `decay` at the peak rate, and torch by `lr * decay`."""
    return float(f"{decay / lr:.12g}") if lr else 0.0


def _read_group(keys: Keys, lr: float, decay: float) -> ParameterGroup:
    lr = keys.take("lr", NonNegative, lr)
    return ParameterGroup(
        match=keys.need("param_str_match", Regex, ""),
        lr=lr,
        weight_decay=_as_torch_counts(keys.take("weight_decay", NonNegative, decay), lr),
    )


def _read_clipping(root: Keys) -> float | None:
    algorithms = root.section("algorithms")
    algorithms.ignore("fused_layernorm low_precision_layernorm", KERNEL)
    algorithms.forbid("alibi gated_linear_units", "rewrites the model")
    keys = algorithms.section("gradient_clipping")
    if not keys.tree:
        return None
    keys.choose("clipping_type", ["norm"], "norm", "clipping")
    threshold: float = keys.need("clipping_threshold", Positive, 1.0)
    return threshold


def _take_time(keys: Keys, name: str, default: str | None = None) -> Duration:
    """The key is needed unless it has a `default`."""
    stand_in = default or "1ba"
    text = keys.take(name, str, default) if default else keys.need(name, str, stand_in)
    if (time := _parse_time(text)) is None:
        keys.refuse(
            name,
            f"must be a whole number of ba, ep, sp or tok, or a share in dur, not {quote(text)}",
            "write it as in 100ba (steps), 2ep (epochs) or 0.02dur (of the run)",
        )
    return time or _parse_time(stand_in) or Duration(1, "steps")


def _take_interval(keys: Keys, name: str, default: str) -> Duration | None:
    """As `_take_time`, where 0 means never."""
    time = _take_time(keys, name, default)
    return time if time.amount else None


def _parse_time(text: str) -> Duration | None:
    if match := _TIME.fullmatch(text.strip()):
        amount, unit = float(match[1].replace("_", "")), _UNITS[match[2]]
        if unit == "fraction" or amount.is_integer():
            return Duration(amount, unit)
    return None
