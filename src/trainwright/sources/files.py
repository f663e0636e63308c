"""From a file, a folder or a glob to the data files that it means."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from trainwright.findings import TrainwrightError
from trainwright.findings.errors import missing_file
from trainwright.findings.text import format_list
from trainwright.sources.left_out import LeftOut
from trainwright.storage.files import explained

#: Before a source, it rules out that a path is meant.
HUB_PREFIX = "hf:"

_FORMATS = {
    "text": (".txt", ".text", ".md", ".rst"),
    "json": (".jsonl", ".json", ".ndjson"),
    "csv": (".csv", ".tsv"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow",),
    "zip": (".zip",),
    "tar": (".tar", ".tgz"),
}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$", re.I)
_FIRST_SHARD = "shard.00000.mds"
_OF_SHARDS = re.compile(r"index\.json|trainwright\.meta|shard\.\d+\.mds")
MDS_INDEX = re.compile(rb'\{\s*("version":\s*\d+,\s*)?"shards":')
# What systems and tools leave in a folder, and no user has put there.
_LITTER = re.compile(
    r"\.ds_store|\._.*|\.git.*|\.trainwright-.*|~\$.*|__macosx|__pycache__|thumbs\.db", re.I
)
_NOT_DATA = re.compile(
    r"\..*|(readme|licen[cs]e)(\.(md|txt|rst))?|(dataset_infos?|dataset_dict|state)\.json", re.I
)
_HOW = "a pattern such as 'FOLDER/*.log' reads any file"


def format_of(name: str) -> str | None:
    """The format that a file's name claims, whatever it is compressed with."""
    suffix = os.path.splitext(_COMPRESSED.sub("", name.lower()))[1]
    return next((kind for kind, suffixes in _FORMATS.items() if suffix in suffixes), None)


def stem_of(name: str) -> str:
    return os.path.splitext(_COMPRESSED.sub("", name))[0]


def is_litter(relative_path: str) -> bool:
    return any(map(_LITTER.fullmatch, relative_path.split("/")))


def is_clutter(relative_path: str) -> bool:
    parts = os.path.normpath(relative_path).split("/")
    return any(_LITTER.fullmatch(part) or _NOT_DATA.fullmatch(part) for part in parts)


def sifted(names: Iterable[str], folder: str) -> Iterator[str | LeftOut]:
    """The files of a folder that hold data, and the account of the others."""
    for name in names:
        shown = os.path.join(folder, name)
        if is_litter(name):
            continue
        if is_clutter(name):
            yield LeftOut("files", 1, "they are hidden, or describe the data", shown)
        elif not format_of(name):
            yield LeftOut("files", 1, f"their names have no known format; {_HOW}", shown)
        else:
            yield shown


def find_files(path: str) -> list[str | LeftOut]:
    """In the order of their names. A folder gives the files of known formats, at any depth."""
    with explained("read", path):
        found = list(_in_folder(path) if os.path.isdir(path) else _matching(path))
    if not (files := sorted(file for file in found if isinstance(file, str))):
        raise _no_files(path)
    return [*files, *(entry for entry in found if isinstance(entry, LeftOut))]


def _matching(path: str) -> Iterator[str | LeftOut]:
    if os.path.exists(path):
        yield path
    elif not glob.has_magic(path):
        raise missing_file(path, "the data")
    else:
        for match in glob.glob(path, recursive=True):
            if not os.path.isdir(match):
                yield match
            elif "**" not in path:
                yield from _in_folder(match)


def _no_files(path: str) -> TrainwrightError:
    if not os.path.isdir(path):
        message = f"no file matches {path}"
        return TrainwrightError(message, cause="file-not-found", fix="check the pattern")
    if any(Path(path).rglob(f"{_FIRST_SHARD}*")):
        return TrainwrightError(
            f"the folder {path} holds MDS shards, and no documents",
            cause="input-invalid",
            fix="name the documents; `train` and `peek` take the shards as they are",
        )
    suffixes = format_list((suffixes[0] for suffixes in _FORMATS.values()), "or")
    message = f"the folder {path} holds no {suffixes} file"
    return TrainwrightError(message, cause="file-not-found", fix=f"check the path; {_HOW}")


def has_shards(folder: str) -> bool:
    """Its own, or those of parts that its index joins."""
    has_own = any(Path(folder).glob(f"{_FIRST_SHARD}*"))
    if has_own or not os.path.isfile(index := os.path.join(folder, "index.json")):
        return has_own
    with open(index, "rb") as file:
        return MDS_INDEX.match(file.read(100)) is not None


def _in_folder(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str | LeftOut]:
    """Links are followed, but not in a circle. Shards written earlier are not a source."""
    if (real := os.path.realpath(folder)) in above:
        return
    is_prepared = has_shards(folder)
    for name in sorted(os.listdir(folder)):
        if os.path.isdir(path := os.path.join(folder, name)) and not is_clutter(name):
            yield from _in_folder(path, above | {real})
        elif is_prepared and _OF_SHARDS.match(name):
            yield LeftOut("files", 1, "they belong to a prepared dataset", path)
        else:
            yield from sifted([name], folder)
