"""From a file, a folder or a glob to the data files that it means."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from trainwright.findings import TrainwrightError
from trainwright.findings.errors import from_os_error, missing_file
from trainwright.findings.notices import note
from trainwright.findings.text import counted, format_list

_FORMATS = {
    "text": (".txt", ".text", ".md", ".rst"),
    "json": (".jsonl", ".json", ".ndjson"),
    "csv": (".csv", ".tsv"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow",),
    "zip": (".zip",),
    "tar": (".tar", ".tgz"),
}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_FIRST_SHARD = "shard.00000.mds"
_OF_SHARDS = re.compile(r"index\.json|trainwright\.meta|shard\.\d+\.mds")
_MDS_INDEX = re.compile(rb'\{\s*("version":\s*\d+,\s*)?"shards":')
# What lies beside a dataset without being part of it.
_NOT_DATA = re.compile(
    r"[.].*|~\$.*|__macosx|__pycache__|(readme|licen[cs]e)(\.(md|txt|rst))?"
    r"|(dataset_infos?|dataset_dict|state)\.json",
    re.IGNORECASE,
)


def format_of(name: str) -> str | None:
    """The format that a file's name claims, whatever it is compressed with."""
    suffix = os.path.splitext(_COMPRESSED.sub("", name.lower()))[1]
    return next((kind for kind, suffixes in _FORMATS.items() if suffix in suffixes), None)


def is_clutter(relative_path: str) -> bool:
    parts = os.path.normpath(relative_path).split("/")
    return any(_NOT_DATA.fullmatch(part) for part in parts)


def find_files(source: str | os.PathLike[str]) -> list[str]:
    """In the order of their names. A folder gives the files of known formats, at any depth."""
    path = os.path.expanduser(source)
    try:
        return _in_folder(path) if os.path.isdir(path) else _matching(path)
    except OSError as error:
        raise from_os_error(error, "read") from error


def _matching(path: str) -> list[str]:
    if os.path.exists(path):
        return [path]
    if not glob.has_magic(path):
        raise missing_file(path, "the source")
    matches = glob.glob(path, recursive=True)
    files = [match for match in matches if not os.path.isdir(match)]
    if "**" not in path:
        files += filter(format_of, chain(*map(_walk, filter(os.path.isdir, matches))))
    if not files:
        raise TrainwrightError(
            f"no file matches {path}", cause="file-not-found", fix="check the pattern"
        )
    return sorted(files)


def _in_folder(folder: str) -> list[str]:
    files = sorted(_walk(folder))
    how = "to read files with other names, give a pattern such as 'FOLDER/*.log'"
    if not any(map(format_of, files)):
        if any(Path(folder).rglob(f"{_FIRST_SHARD}*")):
            raise TrainwrightError(
                f"the folder {folder} holds MDS shards, and no documents",
                cause="input-invalid",
                fix="name the documents; `train` and `peek` take the shards as they are",
            )
        suffixes = format_list((suffixes[0] for suffixes in _FORMATS.values()), "or")
        message = f"the folder {folder} holds no {suffixes} file"
        raise TrainwrightError(message, cause="file-not-found", fix=f"check the path; {how}")
    if others := [os.path.relpath(file, folder) for file in files if not format_of(file)]:
        what = f"{counted(len(others), 'file')} of no known format, such as {others[0]}"
        note(f"left out of {folder}: {what}; {how}")
    return list(filter(format_of, files))


def _has_shards(folder: str, names: list[str]) -> bool:
    """Its own, or those of parts that its index joins."""
    has_own = any(name.startswith(_FIRST_SHARD) for name in names)
    if has_own or not os.path.isfile(index := os.path.join(folder, "index.json")):
        return has_own
    with open(index, "rb") as file:
        return _MDS_INDEX.match(file.read(100)) is not None


def _walk(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Links are followed, but not in a circle. Shards written earlier are not a source."""
    if (real := os.path.realpath(folder)) in above:
        return
    names = [name for name in os.listdir(folder) if not is_clutter(name)]
    if _has_shards(folder, names):
        names = [name for name in names if not _OF_SHARDS.match(name)]
    for name in names:
        path = os.path.join(folder, name)
        yield from _walk(path, above | {real}) if os.path.isdir(path) else [path]
