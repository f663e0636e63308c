"""The command lines of llm-foundry's and GPT-NeoX's conversion scripts, as a recipe."""

from __future__ import annotations

import dataclasses
import os
import re
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from trainwright.config.schema import NEOX_TYPES
from trainwright.findings import TrainwrightError
from trainwright.findings.errors import wrong_usage
from trainwright.findings.text import format_list
from trainwright.prepare.recipe import FOR_TOKENS, Recipe, flag
from trainwright.sources.files import HUB_PREFIX, format_of
from trainwright.sources.left_out import LeftOut
from trainwright.sources.splits import ALL
from trainwright.storage.location import is_url, local_path
from trainwright.tokens.tokenizer import load_tokenizer

_FOUNDRY_SPLITS = ("train", "train_small", "val", "val_small", "val_xsmall")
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
    if args.dataset:
        fields |= _convert_dataset_hf(args, fields["sources"])
    # Those scripts read every file that they are given, and `train` is only the output's name.
    if (args.path or args.input) and args.split in (None, "train") and not args.splits:
        fields["split"] = ALL
    if args.output_prefix or args.data_dir:
        fields |= _megatron_pair(args)
    if args.vocab_file or args.merge_file:
        fields |= _tokenizer_files(args)
    if not fields.get("out"):
        raise wrong_usage("there is no place to write to", "add --out DIR")
    if args.jsonl_keys and args.text_key != Recipe.text_key:
        raise wrong_usage("--text-key and --jsonl-keys are both given", "keep one")
    left_out = []
    if args.dataset_impl not in (None, "mmap"):
        left_out.append(LeftOut("flags", 1, "the layout is always mmap's", "--dataset-impl"))
    is_megatron = fields.get("format") == "megatron"
    if args.append_eod and not is_megatron:
        raise wrong_usage("--append-eod is for Megatron pairs", "give --eos-text, or leave it out")
    if (args.dataset or args.path) and not is_megatron:
        fields |= {"keep_empty": True, "literal_markers": True}
        if not args.concat_tokens:
            unused = [flag(name) for name in FOR_TOKENS if fields.pop(name, None)]
            why = "without --concat-tokens the samples are text"
            left_out += [LeftOut("flags", len(unused), why, ", ".join(unused))] if unused else []
    return Recipe(**fields), left_out


def _convert_dataset_hf(args: Namespace, others: list[str]) -> dict[str, Any]:
    is_local = os.path.exists(os.path.expanduser(args.dataset)) or re.match(
        r"[./~]|\w+://", args.dataset
    )
    hub_name = "allenai/c4" if args.dataset == "c4" else args.dataset  # It has moved.
    sources = [*others, args.dataset if is_local else HUB_PREFIX + hub_name]
    has_choice = args.splits or args.split or args.holdout
    return {"sources": sources, "splits": args.splits if has_choice else _FOUNDRY_SPLITS}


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
