"""Turn documents, or finetuning records, into tokenized shards.

A SOURCE is a file, a folder, a glob, a URL or a Hugging Face dataset (OWNER/NAME). Files are
text, JSONL, JSON, CSV, TSV, Parquet or Arrow, plain or compressed.

  trainwright prepare corpus/ --out data --tokenizer gpt2 --concat-tokens 2048
  trainwright prepare allenai/c4 --subset en --out c4 --splits train_small
  trainwright prepare '*.jsonl.zst' --out data -t gpt2 --format megatron
  trainwright prepare chats.jsonl --out chats --tokenizer Qwen/Qwen3-0.6B

If it is interrupted, the same command goes on where it stopped.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from dataclasses import replace
from typing import Any, get_args

from trainwright.cli.flags import SWITCH, positive_int
from trainwright.cli.main import program
from trainwright.config.schema import Droppable
from trainwright.findings.notices import note, say
from trainwright.findings.report import show
from trainwright.prepare import prepare
from trainwright.prepare.dialects import recipe_from, write_gpt2_files
from trainwright.tokens.tokenizer import hide_torch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="*", metavar="SOURCE")
    add("--out", "--out-root", "--output-folder", metavar="DIR", help="where to write")
    add("--overwrite", "-f", "--force-redownload", action="store_true", help="replace a dataset")
    add(
        "--workers",
        "--num-workers",
        "--processes",
        type=_workers,
        metavar="N",
        help="default: every core",
    )
    add("--json", action="store_true", help="print the result as a JSON report")

    add = parser.add_argument_group("reading").add_argument
    add("--text-key", default="text", metavar="K", help="the field or column with the text")
    add(
        "--sample-by",
        choices=("document", "paragraph", "line"),
        default="document",
        help="what one document is in a text file (default: the file)",
    )
    add("--encoding", metavar="E", help="of files that are not Unicode (default: detected)")
    add("--skip-bad", action="store_true", help="leave out bad records, and count them")
    add("--keep-empty", action="store_true", help="write documents that have no text too")
    add("--ftfy", action="store_true", help="mend mojibake with ftfy")
    add("--subset", "--data-subset", metavar="NAME", help="a dataset's subset, such as en")

    add = parser.add_argument_group("splits").add_argument
    add("--splits", nargs="+", default=(), metavar="NAME", help="write each to DIR/NAME")
    add("--split", metavar="NAME", help="write this one, or `all` files, straight to DIR")
    add("--holdout", type=float, metavar="SHARE", help="write this share of documents to DIR/val")
    add("--max-samples", type=positive_int, metavar="N", help="stop each split at N samples")

    add = parser.add_argument_group("tokens").add_argument
    add(
        "--tokenizer",
        "-t",
        "--tokenizer-type",
        metavar="T",
        help="a hub name, a folder, a tokenizer.json, a GPT-NeoX type, or `bytes` (built in)",
    )
    add("--tokenizer-kwargs", type=_json_object, default={}, metavar="JSON", help="its arguments")
    add("--concat-tokens", type=positive_int, metavar="N", help="cut samples of N tokens, not text")
    add("--bos-text", metavar="S", help="put before each document")
    add("--eos-text", metavar="S", help="put after each document (default: the tokenizer's own)")
    add("--literal-markers", action="store_true", help="let those two be several tokens, or double")
    add("--no-wrap", action="store_true", help="drop what overflows a sample")

    add = parser.add_argument_group("finetuning records, as for `train`").add_argument
    add("--task", choices=("pretrain", "finetune"), help="default: by a local file's first record")
    add(
        "--preprocess",
        "--preprocessor",
        type=_preprocess,
        metavar="HOW",
        help="MODULE:FUNCTION, or '{prompt: COLUMN, response: COLUMN}'",
    )
    add("--prompt-style", choices=("auto", "chat", "plain"), help="default: chat, with a template")
    add("--train-on-prompts", "--no-mask", action="store_true", help="put the loss on all tokens")
    add("--train-on-responses", choices=("all", "last"), help="default: all")
    add("--leave-out", nargs="+", choices=get_args(Droppable), metavar="WHAT", help="may be lost")

    add = parser.add_argument_group("files").add_argument
    add("--format", choices=("mds", "megatron"), help="default: mds")
    add("--compression", metavar="C", help="zstd, gz, bz2, br or snappy; with a level, zstd:7")
    add("--shard-size", default="64mb", metavar="SIZE", help="default: 64mb")

    add = parser.add_argument_group("llm-foundry's spellings").add_argument
    add("--dataset", metavar="NAME", help="a hub dataset or a copy of one, in five splits")
    add("--path", metavar="PATH", help="a source")
    add("--data-files", nargs="+", default=(), metavar="FILE", help="one for each of --splits")
    add(
        "--skip-preprocessing",
        action="store_true",
        help="the records are for finetuning as they are",
    )
    add("--input-folder", metavar="DIR", help="its .txt files, into zstd shards")
    add("--use-tokenizer-eos", action="store_true", help="end each document with it")
    add("--trust-remote-code", **SWITCH, help="let the tokenizer run its own code")
    add("--reprocess", **SWITCH, dest="overwrite", help="as --overwrite")
    for name in ("max-seq-len", "target-prompts", "target-responses", "local", "logging-level"):
        add(f"--{name}", help=argparse.SUPPRESS)
    add("--encoder-decoder", action="store_true", help=argparse.SUPPRESS)

    add = parser.add_argument_group(
        "GPT-NeoX's spellings, which mean --format megatron"
    ).add_argument
    add("--input", metavar="A,B", help="sources")
    add("--output-prefix", metavar="PREFIX", help="write PREFIX_KEY_document.bin and .idx")
    add("--append-eod", action="store_true", help="with --output-prefix: end each document")
    add("--jsonl-keys", nargs="+", metavar="K", help="one pair of files for each field")
    add("--data-dir", "-d", metavar="DIR", help="write the corpus SOURCE to DIR/SOURCE")
    add("--vocab-file", "-v", metavar="FILE", help="the vocabulary of a GPT-NeoX tokenizer type")
    add("--merge-file", "-m", metavar="FILE", help="the merges of GPT2BPETokenizer")
    add("--dataset-impl", choices=("mmap", "lazy", "cached"), help="the files are always mmap's")
    add("--num-docs", "--log-interval", type=int, metavar="N", help="accepted, and not needed")
    add("--tokenizer-path", metavar="T", help="the records are chats; write their labels too")
    last: dict[str, Any] = {"action": "store_const", "const": "last", "dest": "train_on_responses"}
    add("--only-last", **last, help="train on the last answer alone")
    add("--generation-role", choices=("assistant",), help=argparse.SUPPRESS)
    add("--reward-key", help=argparse.SUPPRESS)
    for name in ("for-rm", "binary-reward"):
        add(f"--{name}", action="store_true", help=argparse.SUPPRESS)


def main(args: argparse.Namespace) -> int:
    is_alone = is_whole_process("prepare")
    if is_alone and not (
        args.preprocess or args.trust_remote_code or args.tokenizer_kwargs.get("trust_remote_code")
    ):
        hide_torch()
    recipe, unused_flags = recipe_from(args)
    if args.data_dir:
        write_gpt2_files(recipe, args.data_dir)
    summary = prepare(recipe, keys=args.jsonl_keys or ())
    summary = replace(summary, left_out=(*unused_flags, *summary.left_out))
    if args.json:
        say(summary.report().to_json())
    else:
        say(str(summary))
        for entry in summary.left_out:
            note(f"left out {entry}")
        if summary.skipped:
            show(summary.report())
    if is_alone:
        # Unloading the libraries takes a while, and a kill in that time would report a failure
        # for a dataset that is whole, which the job's retry then refuses to overwrite.
        os._exit(0)
    return 0


def is_whole_process(command: str) -> bool:
    """False when another program calls the command line as a function."""
    is_entry_point = getattr(sys.modules["__main__"], "program", None) is program
    return is_entry_point and sys.argv[1:2] == [command]


def _preprocess(text: str) -> str | dict[str, str]:
    if not text.startswith("{"):
        return text
    pairs = [
        [word.strip(" '\"") for word in pair.split(":", 1)] for pair in text.strip("{} ").split(",")
    ]
    if any(len(pair) != 2 for pair in pairs):
        raise argparse.ArgumentTypeError("expected the like of {prompt: COLUMN, response: COLUMN}")
    return dict(pairs)


def _workers(text: str) -> int:
    """To llm-foundry, 0 means no process beside the main one."""
    return 1 if text == "0" else positive_int(text)


def _json_object(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text).items())
    except (ValueError, AttributeError):
        raise argparse.ArgumentTypeError(f"expected a JSON object, not {text!r}") from None
