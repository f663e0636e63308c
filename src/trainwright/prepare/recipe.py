"""What to prepare, and how."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from trainwright.findings.errors import wrong_usage
from trainwright.findings.text import format_list
from trainwright.sources.records.model import SampleBy

FOR_TOKENS = ("tokenizer", "tokenizer_kwargs", "bos_text", "eos_text", "no_wrap")

FOR_MASKS = ("train_on_responses", "train_on_prompts", "prompt_style")
_FOR_EXAMPLES = (*FOR_MASKS, "preprocess", "leave_out")
_FOR_DOCUMENTS = (
    *("concat_tokens", "no_wrap", "bos_text", "eos_text", "literal_markers"),
    *("sample_by", "ftfy", "keep_empty"),
)
_FOR_SHARDS = ("concat_tokens", "no_wrap", "compression", "shard_size")
_SHARD_SIZE = "64mb"
_UNSET: tuple[object, ...] = (None, False, "", {}, [], (), _SHARD_SIZE)
_SPLIT_NAME = re.compile(r"\w[\w.-]*")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Recipe:
    """Each field is the flag of the same name in docs/prepare.md."""

    sources: Sequence[str | os.PathLike[str]]
    out: str | os.PathLike[str]

    subset: str | None = None
    #: The one split to write straight into `out`.
    split: str | None = None
    #: The splits to write, each into its folder under `out`.
    splits: Sequence[str] = ()
    #: A file for each of `splits`, in place of the sources' own division.
    data_files: Sequence[str] = ()
    holdout: float | None = None
    max_samples: int | None = None

    text_key: str = "text"
    sample_by: SampleBy = "document"
    encoding: str | None = None
    ftfy: bool = False
    skip_bad: bool = False
    keep_empty: bool = False

    tokenizer: str | None = None
    tokenizer_kwargs: Mapping[str, Any] = field(default_factory=dict)
    concat_tokens: int | None = None
    bos_text: str | None = None
    #: None: the tokenizer's own end of text, unless something else separates the documents.
    eos_text: str | None = None
    literal_markers: bool = False
    no_wrap: bool = False

    task: Literal["pretrain", "finetune"] = "pretrain"
    preprocess: str | Mapping[str, str] | None = None
    train_on_responses: Literal["all", "last"] = "all"
    train_on_prompts: bool = False
    prompt_style: Literal["auto", "chat", "plain"] = "auto"
    leave_out: Sequence[Any] = ()

    format: Literal["mds", "megatron"] = "mds"
    compression: str | None = None
    shard_size: int | str = _SHARD_SIZE
    #: A Megatron pair is NAME_KEY_document. None: after the first source.
    name: str | None = None
    overwrite: bool = False
    workers: int | None = None

    def __post_init__(self) -> None:
        if not self.sources or isinstance(self.sources, str | os.PathLike):
            raise wrong_usage("there is no source", "list files, folders, globs or a hub dataset")
        for name in ("concat_tokens", "max_samples", "workers"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise wrong_usage(f"{name} cannot be {count}", "give 1 or more, or leave it out")
        if self.is_tokenized and not self.tokenizer:
            needs = "--format megatron" if self.format == "megatron" else "--concat-tokens"
            raise wrong_usage(
                f"{needs} needs a tokenizer",
                "add --tokenizer NAME; `--tokenizer bytes` is built in",
            )
        self._require_applicable()
        if self.holdout is not None and not 0 < self.holdout < 1:
            raise wrong_usage(
                f"--holdout {self.holdout:g} is not between 0 and 1",
                "give the share of documents to hold out, such as 0.01",
            )
        if self.split and self.splits:
            raise wrong_usage("--split and --splits are both given", "keep one")
        for name in self.splits:
            if not _SPLIT_NAME.fullmatch(name):
                raise wrong_usage(
                    f"{name!r} is not a split's name",
                    "separate names with spaces, and put the sources before --splits",
                )
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise wrong_usage(
                f"the encoding {self.encoding} is unknown",
                "use one of Python's, such as cp1252, latin-1 or shift_jis",
            ) from None

    def _require_applicable(self) -> None:
        is_examples = self.task == "finetune"
        if self.data_files and (len(self.data_files) != len(self.splits) or self.holdout):
            raise wrong_usage("--data-files needs one file for each of --splits, and no --holdout")
        if is_examples:
            self._refuse(_FOR_DOCUMENTS, "a finetuning record is one sample", "--task pretrain")
        else:
            self._refuse(_FOR_EXAMPLES, "the records are documents", "--task finetune")
        if self.format == "megatron":
            why = "a Megatron pair holds whole documents, uncompressed"
            self._refuse(_FOR_SHARDS, why, "--format mds")
        elif is_examples and not self.tokenizer:
            self._refuse((*FOR_MASKS, *FOR_TOKENS), "the records stay text", "--tokenizer NAME")
        elif not (is_examples or self.concat_tokens):
            why = "without --concat-tokens the samples are text"
            self._refuse(FOR_TOKENS, why, "--concat-tokens N or --format megatron")

    def _refuse(self, names: Sequence[str], why: str, fix: str) -> None:
        given = (n for n in names if getattr(self, n) not in (*_UNSET, getattr(Recipe, n, None)))
        if flags := format_list(map(flag, given)):
            raise wrong_usage(f"{why}, so {flags} cannot apply", f"leave out {flags}, or use {fix}")

    @property
    def is_tokenized(self) -> bool:
        is_examples = self.task == "finetune" and self.tokenizer is not None
        return self.format == "megatron" or self.concat_tokens is not None or is_examples
