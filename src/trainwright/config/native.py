"""Our own format: the fields of `Config` as YAML."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from trainwright.config.codec import (
    Invalid,
    decode,
    dotted_keys,
    encode,
    field_kinds,
    longhand,
)
from trainwright.config.documents import Document, to_yaml
from trainwright.config.keys import Keys, Ledger
from trainwright.config.schema import Config, Data, Duration, Model
from trainwright.config.stored import VERSION, check_version
from trainwright.config.trees import Tree, leaves, merge, nest
from trainwright.storage.errors import occupied

_STAND_INS = {"model": Model(), "data": Data(train=())}
# What other trainers call our keys.
_USUAL_NAMES = {
    "model": "base_model model_name model_name_or_path",
    "model.lora": "lora",
    "model.lora.rank": "r lora_r",
    "data": "dataset datasets dataset_name",
    "data.seq_len": "max_length max_seq_length max_seq_len sequence_len",
    "batch.size": "batch_size per_device_train_batch_size gradient_accumulation_steps",
    "duration, as in 3epochs": "epochs num_epochs num_train_epochs",
    "duration, as in 300steps": "steps max_steps",
    "objective": "rl loss_type",
    "objective.beta": "dpo_beta rl_beta",
    "optimizer.lr": "learning_rate",
    "optimizer.clip": "max_grad_norm",
    "schedule.warmup": "warmup_steps warmup_ratio",
    "precision": "bf16 fp16",
    "parallel.activation_checkpointing": "gradient_checkpointing",
    "out": "output_dir",
}


def combine(documents: Sequence[Document]) -> Tree:
    """Later documents win. Shorthands are spelt out first, so that `batch=8` keeps `micro`."""
    entries = (entry for document in documents for entry in document.tree.items())
    trees = (longhand(Config, nest(tuple(key.split(".")), value)) for key, value in entries)
    return reduce(merge, trees, {})


def translate(keys: Keys) -> Config:
    check_version(keys.take("version", int, VERSION))
    last_words = {key.rpartition(".")[2]: key for key in reversed(list(dotted_keys(Config)))}
    usual = {name: key for key, names in _USUAL_NAMES.items() for name in names.split()}
    keys.ledger.elsewhere = last_words | usual
    fields: dict[str, Any] = dict(_STAND_INS)
    for name, kind in field_kinds(Config).items():
        with keys.ledger.deciding(name):
            if name in _STAND_INS:
                fields[name] = keys.need(name, kind, _STAND_INS[name])
            elif (value := keys.take(name, kind)) is not None:
                fields[name] = value
            elif name in keys.tree and name not in keys:
                with suppress(Invalid):  # An empty section stands for its defaults.
                    fields[name] = decode(kind, None)
    config = Config(**fields)
    _refuse_contradictions(config, fields.keys() - keys.ledger.unsound, keys.ledger)
    return config


def amend(config: Config, changes: Tree, ledger: Ledger) -> Config:
    """An imported config, with overrides that are in our format."""
    for name, change in changes.items():
        with ledger.deciding(name):
            ledger.verdicts.update({path: ("used", "") for path, _ in leaves(change, (name,))})
            try:
                value = merge(encode(getattr(config, name)), change)
                config = replace(config, **{name: decode(field_kinds(Config)[name], value, name)})
            except Invalid as error:
                ledger.reject(error)
    _refuse_contradictions(config, changes.keys() - ledger.unsound, ledger)
    try:  # Values that are each in range can still give one that is not.
        if not ledger.unsound:
            decode(Config, encode(config))
    except Invalid as error:
        ledger.reject(error)
    return config


def write(config: Config, path: Path) -> None:
    """The shortest file that reads back as `config`."""
    if path.is_file():
        raise occupied(f"{path} is there already", "name a new file, or remove it")
    path.write_text(to_yaml({"version": VERSION, **encode(config, brief=True)}), encoding="utf-8")


def _refuse_contradictions(config: Config, fields: set[str], ledger: Ledger) -> None:
    for key, problem in _contradictions(config):
        path = tuple(key.split("."))
        if path[0] in fields:
            ledger.refuse(path, problem)
            ledger.unsound.add(path[0])


def _contradictions(config: Config) -> Iterator[tuple[str, str]]:
    model, data = config.model, config.data
    if bool(model.name) == bool(model.type):
        yield "model", "needs either `name`, a hub id or folder, or `type`, such as llama"
    if model.init and model.is_pretrained:
        yield "model.init", "is for fresh weights, and this model's are loaded"
    if not data.train:
        yield "data.train", "names no dataset"
    for name, sources in (("train", data.train), ("eval", data.eval)):
        if any(not source.path and not source.remote for source in sources):
            yield f"data.{name}", "needs a `path` or a `remote` for each dataset"
        if any(source.part[0] >= source.part[1] for source in sources):
            yield f"data.{name}", "has a `part` that ends before it begins"
    if (objective := config.objective).options and not objective.is_users:
        yield "objective.options", "are for a class of your own, named as module:Name"
    if not (objective.is_users or objective.name in ("auto", "dpo")):
        yield "objective.name", f"{objective.name} is not supported; use dpo, or your module:Name"
    if objective.name == "dpo" and data.task not in ("auto", "preference"):
        yield "objective.name", f"dpo learns from preference pairs, and data.task is {data.task}"
    if config.duration.unit == "fraction" or config.duration.amount <= 0:
        yield "duration", "must be a number above 0 of steps, epochs, samples or tokens"
    if config.schedule.until == Duration(1, "steps"):
        yield "schedule.until", "would end the decay after one step; the whole run is 100%"
    for name, every in (
        ("evaluation", config.evaluation.every),
        ("checkpoints", config.checkpoints.every),
    ):
        if every and every.amount <= 0:
            yield f"{name}.every", "must be above 0, or null for never"
