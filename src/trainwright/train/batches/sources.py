"""Tell what kind of data a source names, and read its records."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Literal

from trainwright.data.formats.index import INDEX
from trainwright.data.formats.megatron import megatron_prefix
from trainwright.findings import TrainwrightError
from trainwright.findings.errors import missing_file
from trainwright.findings.text import format_list
from trainwright.sources.files import format_of
from trainwright.sources.left_out import LeftOut
from trainwright.sources.records import Reading, Record, find_files, read_records
from trainwright.storage.errors import MissingDataError
from trainwright.storage.files import scratch_folder
from trainwright.storage.hashing import fingerprint
from trainwright.storage.remote import Remote
from trainwright.tokens.layouts import KNOWN_COLUMNS
from trainwright.train.batches.hub import dataset_records
from trainwright.train.batches.shards import Shards
from trainwright.train.config.schema import Source

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SUFFIXES = ("jsonl", "json", "csv", "parquet")
_VALIDATION_SPLITS = ("val", "validation", "valid", "dev", "eval")


def resolve(source: Source) -> Source:
    """With its format known, and `train` as the split of a folder that has one."""
    if source.path is not None:
        source = replace(source, path=os.path.expanduser(source.path))
    if _is_url(source) and source.format in ("auto", "mds") and not format_of(source.path or ""):
        source = replace(source, path=None, remote=source.path)
    if source.format == "auto":
        source = replace(source, format=_format(source))
    if source.split is None and not _has_index(source, "") and _has_split(source, "train"):
        source = replace(source, split="train")
    return source


def validation_beside(source: Source) -> Source | None:
    """The validation split in the folder whose `train` split this source is."""
    splits = (split for split in _VALIDATION_SPLITS if _has_split(source, split))
    split = next(splits, None) if source.split == "train" else None
    return None if split is None else replace(source, split=split, repeat=None, choose=None)


def source_records(source: Source) -> Iterator[Record | LeftOut]:
    reading = Reading(columns=_wanted_columns(source))
    if source.format == "mds":
        yield from Shards(source).records()
    elif _is_url(source):
        url, copy = _download(source.path or "", source.split or "train")
        for item in read_records(copy, reading):
            yield item._replace(file=url) if isinstance(item, Record) else item
    elif source.format == "datasets":
        yield from dataset_records(source)
    else:
        for file in _split_files(source, source.split) if source.split else _files(source):
            if not os.path.isfile(file):
                raise TrainwrightError(
                    f"{file} is a pipe or a device, and training reads its data several times",
                    cause="input-invalid",
                    fix="save the data to a file, and name that",
                )
            yield from read_records(file, reading)


@cache
def _download(url: str, split: str) -> tuple[str, Path]:
    """The file at `url`, or the split's in the folder there. Each process fetches it once."""
    place = Remote(url, retries=2, timeout=60)
    in_folder = [place / f"{split}.{suffix}" for suffix in _SUFFIXES]
    for remote in [place] if format_of(url) else in_folder:
        file = scratch_folder("downloads", fingerprint(remote.url)) / os.path.basename(remote.url)
        with suppress(MissingDataError):
            remote.download(file)
            return str(remote), file
    raise TrainwrightError(
        f"{place} is no data file, nor a folder with {split}.{format_list(_SUFFIXES, 'or')}",
        cause="file-not-found",
        fix="check the address",
    )


def _format(source: Source) -> Literal["mds", "megatron", "files", "datasets"]:
    path = source.path or ""
    if source.remote or _has_index(source, source.split or "") or _has_index(source, "train"):
        return "mds"
    if os.path.isdir(path) and any(Path(path).glob("*/shard.*.mds*")):
        return "mds"  # Its reader says which splits there are, or that the index is missing.
    if megatron_prefix(path):
        return "megatron"
    if os.path.exists(path) or _is_url(source) or glob.has_magic(path):
        return "datasets" if source.options else "files"
    is_hub_id = _HUB_ID.fullmatch(path) and not os.path.isdir(os.path.dirname(path))
    if source.options or (is_hub_id and not format_of(path)):
        return "datasets"
    raise missing_file(path, "the data")


def _is_url(source: Source) -> bool:
    return "://" in (source.path or "")


def _has_index(source: Source, split: str) -> bool:
    return source.path is not None and os.path.isfile(os.path.join(source.path, split, INDEX))


def _has_split(source: Source, split: str) -> bool:
    if source.format == "mds":
        return _has_index(source, split)
    is_folder = source.format == "files" and os.path.isdir(source.path or "")
    return is_folder and any(_is_in_split(source, file, split) for file in _files(source))


def _files(source: Source) -> list[str]:
    return find_files(source.path or "")


def _split_files(source: Source, split: str) -> list[str]:
    if not os.path.isdir(source.path or ""):
        return _files(source)
    if files := [file for file in _files(source) if _is_in_split(source, file, split)]:
        return files
    raise TrainwrightError(
        f"the folder {source.path} has no file or folder for the split {split}",
        cause="file-not-found",
        fix=f"name the file {split}.jsonl (or .json, .csv, .parquet), or choose another split",
    )


def _is_in_split(source: Source, file: str, split: str) -> bool:
    """`train.jsonl`, `chat_train.csv` and the hub's `data/train-00000-of-00002.parquet` are."""
    pattern = rf"(^|[/._-]){re.escape(split)}[/._\d-]"
    return re.search(pattern, os.path.relpath(file, source.path)) is not None


def _wanted_columns(source: Source) -> tuple[str, ...]:
    """They find a table's header, and take its spelling, which a user's function may rely on."""
    if isinstance(source.preprocess, Mapping):
        return tuple(source.preprocess.values())
    return KNOWN_COLUMNS if source.preprocess is None else ("text",)
