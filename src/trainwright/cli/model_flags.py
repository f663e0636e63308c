"""How `generate`, `chat` and `eval` are told of a model."""

from __future__ import annotations

import argparse
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from trainwright.cli.flags import SWITCH, positive_int
from trainwright.findings.errors import wrong_usage

if TYPE_CHECKING:
    from trainwright.config.documents import Document
    from trainwright.config.inference import Named


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="MODEL | CONFIG | key=value",
        help="a hub id, a model's folder, a run's folder or a checkpoint",
    )
    add = parser.add_argument_group("the model").add_argument
    add("--model", "--name-or-path", dest="model", help=argparse.SUPPRESS)
    add("-d", "--conf-dir", metavar="DIR", help="the folder that holds the CONFIG files")
    add("--config", type=Path, nargs="+", default=[], help="a checkpoint's architecture, if needed")
    add("--revision", help="of a model on the hub")
    add("--tokenizer", metavar="NAME", help="in place of the model's own")
    add(
        "--dtype",
        "--model-dtype",
        "--autocast-dtype",
        choices=("fp32", "bf16", "fp16"),
        metavar="TYPE",
        help="fp32, bf16 or fp16; by default the model's own on a GPU, and fp32 on a CPU",
    )
    add("--max-seq-len", type=positive_int, metavar="N", help="the most tokens in a sequence")
    add("--trust-remote-code", **SWITCH, help="run the model's own code, if it has any")


def sort_words(args: argparse.Namespace) -> tuple[list[str], list[Document], list[Document]]:
    """The models, the config files, and the changes to those."""
    from trainwright.config.documents import is_override, read_document, read_override
    from trainwright.config.inference import is_config

    overrides = [word for word in args.words if is_override(word) and not os.path.exists(word)]
    words = [word for word in args.words if word not in overrides]
    if words and words[0].endswith(".py"):  # The old command's script.
        del words[0]
    in_folder = (f"{args.conf_dir}/{word}.yml" for word in words)  # GPT-NeoX needs no suffix.
    files = [
        word
        for word, path in zip(words, in_folder, strict=True)
        if is_config(word) or (args.conf_dir and os.path.isfile(path))
    ]
    models = [word for word in (*words, args.model) if word and word not in files]
    if not models and not files:
        raise wrong_usage("name a model, before the flags")
    documents = [read_document(file, args.conf_dir) for file in files]
    return models, documents, list(map(read_override, overrides))


def with_flags(named: Named, args: argparse.Namespace) -> Named:
    from trainwright.config.schema import Tokenizer

    return replace(
        named,
        revision=args.revision,
        config=tuple(args.config),
        tokenizer=Tokenizer(name=args.tokenizer) if args.tokenizer else named.tokenizer,
        dtype=args.dtype or named.dtype,
        max_seq_len=args.max_seq_len or named.max_seq_len,
        trust_remote_code=bool(args.trust_remote_code) or named.trust_remote_code,
    )
