"""The command lines of llm-foundry's and GPT-NeoX's conversion scripts, as a recipe."""

from __future__ import annotations

import dataclasses
import glob
import os
import re
import tempfile
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainwright.config.schema import NEOX_TYPES
from trainwright.findings import TrainwrightError
from trainwright.findings.errors import require_extra, wrong_usage
from trainwright.findings.text import format_list
from trainwright.prepare.recipe import FOR_TOKENS, Recipe, flag
from trainwright.sources.files import HUB_PREFIX, format_of
from trainwright.sources.left_out import LeftOut
from trainwright.sources.splits import ALL
from trainwright.storage.location import is_url, local_path
from trainwright.tokens.tokenizer import load_tokenizer

_FOUNDRY_SPLITS = {
    "pretrain": ("train", "train_small", "val", "val_small", "val_xsmall"),
    "finetune": ("train", "validation"),
}
_NOT_CAUSAL = ("encoder_decoder", "for_rm", "reward_key", "binary_reward")
_UNUSED = {
    **dict.fromkeys(
        ("max_seq_len", "target_prompts", "target_responses"),
        "every example is kept whole, and `train` says which do not fit",
    ),
    "local": "no second copy is kept",
}
_NEOX_TOKENIZER = "GPT2BPETokenizer"
_NEOX_CORPORA: dict[str, dict[str, Any]] = {
    "enwik8": {"sources": ["https://data.deepai.org/enwik8.zip"]},
    "c4": {"sources": [f"{HUB_PREFIX}allenai/c4"], "subset": "en"},
    "c4_openwebtext": {"sources": [f"{HUB_PREFIX}allenai/c4"], "subset": "realnewslike"},
}


def recipe_from(args: Namespace) -> tuple[Recipe, list[LeftOut]]:
    """And the account of the flags that are taken only because those scripts take them."""
    names = [field.name for field in dataclasses.fields(Recipe)]
    fields = {name: value for name in names if (value := getattr(args, name, None)) is not None}
    fields["sources"] = [*args.sources, *filter(None, [args.path, *(args.input or "").split(",")])]
    fields["task"] = "finetune" if _is_finetuning(args, fields["sources"]) else "pretrain"
    left_out = _without_effect(args)
    if args.dataset:
        fields["sources"].append(_hub_or_local(args.dataset))
        if not (args.splits or args.split or args.holdout):
            fields["splits"] = _FOUNDRY_SPLITS[fields["task"]]
    if args.data_files:
        fields["sources"] = args.data_files
    if args.dataset and fields["task"] == "finetune":
        fields |= _convert_finetuning_dataset(args)
    if args.tokenizer_path:
        fields |= _preprocess_data_with_chat_template(args)
    if args.trust_remote_code:
        fields["tokenizer_kwargs"] = {**args.tokenizer_kwargs, "trust_remote_code": True}
    if args.input_folder:
        fields |= _convert_text_to_mds(args, fields["sources"])
    if args.use_tokenizer_eos:
        fields["eos_text"] = _own_eos(args, fields["tokenizer_kwargs"])
    # Those scripts read every file that they are given, and `train` is only the output's name.
    if (args.path or args.input) and args.split in (None, "train") and not args.splits:
        fields["split"] = ALL
    if args.output_prefix or args.data_dir:
        fields |= _megatron_pair(args)
        fields["tokenizer"] = args.tokenizer_path or fields["tokenizer"]
    if args.vocab_file or args.merge_file:
        fields |= _tokenizer_files(args)
    if not fields.get("out"):
        raise wrong_usage("there is no place to write to", "add --out DIR")
    if args.jsonl_keys and args.text_key != Recipe.text_key:
        raise wrong_usage("--text-key and --jsonl-keys are both given", "keep one")
    if args.dataset_impl not in (None, "mmap"):
        left_out.append(LeftOut("flags", 1, "the layout is always mmap's", "--dataset-impl"))
    is_megatron = fields.get("format") == "megatron"
    if args.append_eod and not is_megatron:
        raise wrong_usage("--append-eod is for Megatron pairs", "give --eos-text, or leave it out")
    if (args.dataset or args.path) and not is_megatron and fields["task"] == "pretrain":
        fields |= {"keep_empty": True, "literal_markers": True}
        if not args.concat_tokens:
            unused = [flag(name) for name in FOR_TOKENS if fields.pop(name, None)]
            why = "without --concat-tokens the samples are text"
            left_out += [LeftOut("flags", len(unused), why, ", ".join(unused))] if unused else []
    return Recipe(**fields), left_out


def _is_finetuning(args: Namespace, sources: list[str]) -> bool:
    """As asked, or as another flag implies, or by the first record of a local file or folder."""
    if args.task:
        return bool(args.task == "finetune")
    if args.preprocess or args.skip_preprocessing or args.tokenizer_path:
        return True
    if args.concat_tokens or args.jsonl_keys or args.text_key != Recipe.text_key or args.data_dir:
        return False
    if _has_preprocessor(args.dataset):
        return True
    first = os.path.expanduser([*args.data_files, *sources, args.dataset or ""][0])
    # Documents cannot be tokenized into MDS without --concat-tokens.
    is_implied = args.tokenizer and not (args.format == "megatron" or args.output_prefix)
    is_implied = bool(is_implied and not (args.dataset or args.path))
    if is_url(first):
        return is_implied
    if os.path.isfile(first) or os.path.isdir(first) or glob.has_magic(first):
        with suppress(TrainwrightError, ImportError):  # It is reported when the records are read.
            from trainwright.sources.resolve import default_split, open_documents
            from trainwright.tokens.layouts import holds_examples

            (documents,) = open_documents([first])
            return holds_examples(
                documents.parts(default_split([documents])), despite_text=is_implied
            )
    return False


def _has_preprocessor(dataset: str | None) -> bool:
    require_extra("prepare", "`prepare`", "numpy")
    from trainwright.tokens.preprocess import BUILT_IN

    return dataset in BUILT_IN


def _without_effect(args: Namespace) -> list[LeftOut]:
    if refused := [flag(name) for name in _NOT_CAUSAL if getattr(args, name)]:
        raise wrong_usage(
            f"{format_list(refused)} cannot apply: only a causal language model's data is made",
            "leave it out, or keep the other project's script for this data",
        )
    reasons = {name: why for name, why in _UNUSED.items() if getattr(args, name) is not None}
    return [LeftOut("flags", 1, why, flag(name)) for name, why in reasons.items()]


def _convert_finetuning_dataset(args: Namespace) -> dict[str, Any]:
    """It joins a prompt and a response with no template."""
    is_built_in = _has_preprocessor(args.dataset) and not args.skip_preprocessing
    return {
        "preprocess": args.preprocess or (args.dataset if is_built_in else None),
        "prompt_style": args.prompt_style or ("plain" if args.tokenizer else "auto"),
    }


def _preprocess_data_with_chat_template(args: Namespace) -> dict[str, Any]:
    key, *more = args.jsonl_keys or ["conversation"]
    if more:
        raise wrong_usage("chats are read from one of --jsonl-keys", "run once for each")
    return {"tokenizer": args.tokenizer_path, "text_key": key, "preprocess": {"messages": key}}


def _convert_text_to_mds(args: Namespace, others: list[str]) -> dict[str, Any]:
    folder = args.input_folder
    is_local = os.path.isdir(os.path.expanduser(folder))
    texts = os.path.join(glob.escape(folder), "**", "*.txt") if is_local else folder
    return {
        "sources": [*others, texts],
        "split": args.split or (None if args.splits else ALL),
        "compression": args.compression or "zstd",
        "literal_markers": not args.use_tokenizer_eos,
    }


def _own_eos(args: Namespace, options: dict[str, Any]) -> str | None:
    if args.eos_text is not None or not args.tokenizer:
        raise wrong_usage("--use-tokenizer-eos needs --tokenizer, and no --eos-text")
    text: str | None = load_tokenizer(args.tokenizer, **options).eos_token
    return text


def _hub_or_local(dataset: str) -> str:
    if os.path.exists(os.path.expanduser(dataset)) or re.match(r"[./~]|\w+://", dataset):
        return dataset
    return HUB_PREFIX + ("allenai/c4" if dataset == "c4" else dataset)  # It has moved.


def _megatron_pair(args: Namespace) -> dict[str, Any]:
    if args.out or args.format == "mds" or (args.output_prefix and args.data_dir):
        raise wrong_usage(
            "--output-prefix and --data-dir each name a Megatron pair, and the place for it",
            "use one of them, or else --out",
        )
    place = _preprocess_data(args) if args.output_prefix else _prepare_data(args)
    return {"format": "megatron", "tokenizer": args.tokenizer or _NEOX_TOKENIZER, **place}


def _preprocess_data(args: Namespace) -> dict[str, Any]:
    folder, name = os.path.split(args.output_prefix)
    if is_url(args.output_prefix) and not is_url(folder):
        raise wrong_usage(f"{args.output_prefix} names no file", "add /NAME to --output-prefix")
    is_unmarked = args.eos_text is None and not args.append_eod
    return {
        "out": folder or os.curdir,
        "name": name,
        "eos_text": "" if is_unmarked else args.eos_text,
    }


def _prepare_data(args: Namespace) -> dict[str, Any]:
    """Files that GPT-NeoX has already downloaded into the corpus's folder are used."""
    name, *more = args.sources or ["enwik8"]
    folder = local_path(args.data_dir, "--data-dir") / name
    if not more and name.isidentifier():
        if downloaded := sorted(str(file) for file in folder.glob("*") if format_of(file.name)):
            return {"out": folder, "name": name, "sources": downloaded, "split": ALL}
        if name in _NEOX_CORPORA:
            return {"out": folder, "name": name, **_NEOX_CORPORA[name]}
    raise TrainwrightError(
        f"{folder} holds no data, and only {format_list(_NEOX_CORPORA)} are fetched by name",
        cause="file-not-found",
        fix="put the corpus's files there, or name their path or URL with --input and "
        "--output-prefix in place of --data-dir",
    )


def _tokenizer_files(args: Namespace) -> dict[str, Any]:
    if (kind := args.tokenizer or _NEOX_TOKENIZER) not in NEOX_TYPES:
        raise wrong_usage(
            f"--vocab-file and --merge-file do not apply to the tokenizer {kind}",
            f"leave them out, or choose {format_list(NEOX_TYPES, 'or')}",
        )
    files = {"vocab_file": args.vocab_file, "merge_file": args.merge_file}
    return {"tokenizer": kind, "tokenizer_kwargs": args.tokenizer_kwargs | files}


def write_gpt2_files(recipe: Recipe, data_dir: str) -> None:
    """prepare_data.py leaves GPT-2's vocabulary in the data folder, where configs name it."""
    if recipe.tokenizer != _NEOX_TOKENIZER or recipe.tokenizer_kwargs:
        return
    model = load_tokenizer(_NEOX_TOKENIZER).backend_tokenizer.model
    folder = local_path(data_dir, "--data-dir")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
        for file in map(Path, model.save(scratch, "gpt2")):
            if not (folder / file.name).exists():
                file.replace(folder / file.name)
