"""What `eval` and `generate` are asked for, and the other projects' files that can ask for it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from trainwright.config import foundry, neox
from trainwright.config.documents import COMMAND_LINE, Document
from trainwright.config.foundry.icl import Gauntlet, Task, read_gauntlet, read_tasks
from trainwright.config.foundry.loaders import read_loader, take_subset
from trainwright.config.foundry.model import read_model, read_tokenizer
from trainwright.config.foundry.run import PRECISIONS, take_benchmarks
from trainwright.config.keys import Keys, Ledger
from trainwright.config.schema import (
    Count,
    Data,
    Dtype,
    Fraction,
    Model,
    NonNegative,
    Tokenizer,
    Whole,
)
from trainwright.storage.errors import invalid

_SUFFIXES = (".yaml", ".yml")
_OF_FOUNDRY = {"model", "models", "parameters", "icl_tasks", "eval_gauntlet", "eval_loader"}


@dataclass(frozen=True, kw_only=True)
class Named:
    """A model, as the user named it."""

    name: str
    label: str = ""
    revision: str | None = None
    adapter: str | None = None
    tokenizer: Tokenizer = field(default_factory=Tokenizer)
    config: tuple[Path, ...] = ()  # For a checkpoint that does not hold its architecture.
    neox_files: tuple[Path, ...] = ()  # The same, but only if GPT-NeoX itself wrote it.
    trust_remote_code: bool = False
    dtype: Dtype | None = None
    max_seq_len: int | None = None


@dataclass(frozen=True, kw_only=True)
class Exam:
    """All that `eval` does."""

    models: tuple[Named, ...] = ()
    data: Mapping[str, Data] = field(default_factory=dict)  # By the name of its result.
    data_samples: int | None = None
    tasks: tuple[Task, ...] = ()
    gauntlet: Gauntlet | None = None
    harness: tuple[str, ...] = ()  # lm-eval's tasks.
    harness_options: Mapping[str, Any] = field(default_factory=dict)
    limit: int | None = None  # Examples of each task.
    batch_size: int | None = None
    ignored: Mapping[str, str] = field(default_factory=dict)  # Keys, and why.


@dataclass(frozen=True, kw_only=True)
class TextGeneration:
    """GPT-NeoX's `generate.py`."""

    kind: Literal["unconditional", "input-file", "interactive"]
    samples: int
    prompt_end: str
    input_file: str | None
    output_file: str
    settings: Mapping[str, Any]  # Those of transformers' `generate`.


def is_config(word: str) -> bool:
    return word.lower().endswith(_SUFFIXES) and not os.path.isdir(word)


def read_exam(
    documents: Sequence[Document], overrides: Sequence[Document], models: Sequence[str]
) -> Exam:
    """`models` take the place of those that the files name."""
    if not any(document.tree.keys() & _OF_FOUNDRY for document in documents):
        keys, named = _neox_model(documents, overrides, models)
        tasks = keys.take("eval_tasks", tuple[str, ...], ())
        return Exam(models=named, harness=tasks, ignored=_neox_rest(keys))
    ledger = Ledger([*documents, *overrides])
    keys = Keys(ledger, foundry.combine(documents, overrides, ledger))
    shared: dict[str, Any] = {
        "dtype": keys.choose("precision", PRECISIONS, "", "precision")
        if "precision" in keys
        else None,
        "max_seq_len": keys.take("max_seq_len", Count),
    }
    if models:
        keys.ignore("models model model_name tokenizer load_path", "the command names the model")
        named = tuple(Named(name=name) for name in models)
    else:
        named = tuple(map(_foundry_model, keys.sections("models") or [keys]))
    batch = keys.take("device_eval_batch_size", Count)
    loaders = [*keys.sections("eval_loader"), *keys.sections("eval_loaders")]
    data = {
        "/".join(filter(None, ("data", loader.take("label", str)))): _held_out(loader, shared)
        for loader in loaders
    }
    if len(data) < len(loaders):
        keys.refuse("eval_loaders", "two loaders have the same label", "give each its own")
    tasks, gauntlet = take_benchmarks(keys)
    exam = Exam(
        models=tuple(replace(model, **shared) for model in named),
        data=data,
        data_samples=take_subset(keys, "eval", batch or 1),
        limit=take_subset(keys, "icl", batch or 1),
        batch_size=batch,
    )
    keys.ignore("fsdp_config dist_timeout", "each rank holds the whole model")
    keys.ignore("seed precision", "sampling always starts from one seed")
    keys.ignore(
        "loggers callbacks run_name metadata python_log_level console_log_interval log_config",
        "the results are printed; --json gives them to a program",
    )
    keys.unsupported("code_paths", "plug-in code")
    return replace(
        exam,
        ignored=_settled(keys),
        tasks=read_tasks(tasks, documents[0].name),
        gauntlet=read_gauntlet(gauntlet, documents[0].name),
    )


def read_text_generation(
    documents: Sequence[Document], overrides: Sequence[Document], models: Sequence[str]
) -> tuple[Named, TextGeneration]:
    """The defaults are GPT-NeoX's."""
    keys, named = _neox_model(documents, overrides, models)
    kind = keys.take(
        "text_gen_type", Literal["unconditional", "input-file", "interactive"], "unconditional"
    )
    temperature = keys.take("temperature", NonNegative, 0.0)
    top_k, top_p = keys.take("top_k", Whole, 0), keys.take("top_p", Fraction, 0.0)
    settings = {
        "max_new_tokens": keys.take("maximum_tokens", Count, 64),
        "use_cache": not keys.take("recompute", bool, False),
        "do_sample": bool(temperature or top_k or top_p),
    }
    if settings["do_sample"]:
        settings |= {"temperature": temperature or 1.0, "top_k": top_k, "top_p": top_p or 1.0}
    generation = TextGeneration(
        kind=kind,
        samples=keys.take("num_samples", Count, 1),
        prompt_end=keys.take("prompt_end", str, "\n"),
        input_file=keys.need("sample_input_file", str, "") if kind == "input-file" else None,
        output_file=keys.take("sample_output_file", str, "samples.txt"),
        settings=settings,
    )
    keys.unsupported("return_logits", "the logits of each token")
    _neox_rest(keys)
    return named[0], generation


def _foundry_model(keys: Keys) -> Named:
    label, weights = keys.take("model_name", str, ""), keys.take("load_path", str)
    if weights:
        keys.ignore("model", "the checkpoint holds the architecture")
        model = Model(name=weights)
    elif keys.section("model").tree.get("name") == "mpt_causal_lm":
        keys.refuse("load_path", "is needed, or the weights would be random", "name a checkpoint")
        keys.section("model").abandon("it has no weights")
        model = Model()
    else:
        model = read_model(keys)
        adapter = model.lora and model.lora.adapter
        if model.settings or not model.pretrained or (model.lora and not adapter):
            reason = "asks for fresh weights or other settings, and only stored models are scored"
            keys.refuse("model", reason, "remove config_overrides, peft_config and `pretrained`")
    return Named(
        name=model.name or "",
        label=label,
        adapter=model.lora.adapter if model.lora else None,
        tokenizer=read_tokenizer(keys) if "tokenizer" in keys else Tokenizer(),
        trust_remote_code=model.trust_remote_code,
    )


def _held_out(loader: Keys, shared: Mapping[str, Any]) -> Data:
    data = read_loader(loader, shared["max_seq_len"] or 2048)
    return replace(data, train=(), eval=data.train)


def _neox_model(
    documents: Sequence[Document], overrides: Sequence[Document], models: Sequence[str]
) -> tuple[Keys, tuple[Named, ...]]:
    ledger = Ledger([*documents, *overrides])
    keys = Keys(ledger, neox.combine(documents, overrides, ledger))
    if not models:
        models = [keys.need("load" if "load" in keys or "save" not in keys else "save", str, "")]
        if "iteration" in keys:
            keys.refuse("iteration", "is not looked for", "name that step's folder as MODEL")
    files = tuple(Path(document.name) for document in documents if "num_layers" in keys)
    return keys, tuple(Named(name=name, neox_files=files) for name in models)


def _neox_rest(keys: Keys) -> dict[str, str]:
    """The files are mostly a training run's, so only an override has to be of use."""
    typed = {path[0] for path, place in keys.ledger.places.items() if place == COMMAND_LINE}
    keys.ignore(" ".join(keys.tree.keys() - typed), "they describe the model and its training")
    return _settled(keys)


def _settled(keys: Keys) -> dict[str, str]:
    """The keys that are ignored. Raises for the first that is refused."""
    report = keys.ledger.close(keys.tree)
    for finding in keys.ledger.findings("add it, or name the model first: COMMAND MODEL CONFIG"):
        if finding.severity == "error":
            raise invalid(finding.summary, finding.fixes[0].text)
    return report.ignored
