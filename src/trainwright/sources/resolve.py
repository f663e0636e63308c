"""The one resolver: from what a user names to prepared datasets, or to documents and their splits.

`prepare`, `train` and `peek` all come here, so they agree on what a name means.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from trainwright.findings import TrainwrightError
from trainwright.findings.errors import wrong_usage
from trainwright.findings.notices import note
from trainwright.findings.text import format_list
from trainwright.sources.documents import Documents, Files
from trainwright.sources.files import HUB_PREFIX, find_files, format_of, sifted
from trainwright.sources.hub import LoadedDataset, StreamedDataset
from trainwright.sources.left_out import LeftOut
from trainwright.sources.parts import Download, File, Part, first_bytes, without_query
from trainwright.sources.splits import SPLITS, TRAIN, canonical, training_splits
from trainwright.sources.stored import stored_format
from trainwright.storage.hub import is_hub_name
from trainwright.storage.location import Location, expanded, is_url, is_web
from trainwright.storage.remote import Remote

Kind = Literal["mds", "megatron", "files", "datasets"]

_SUFFIXES = ("jsonl", "json", "csv", "parquet")


def kind_of(location: Location, split: str | None = None) -> Kind:
    name = expanded(location)
    if _is_on_hub(name):
        return "datasets"
    is_a_file = is_url(name) and format_of(without_query(name))
    return "files" if is_a_file else stored_format(name, split) or "files"


def open_documents(
    locations: Sequence[Location], subset: str | None = None, asked: Sequence[str] = ()
) -> list[Documents]:
    """Files, or a hub dataset as a stream. A server that has no listing is `asked` for splits."""
    names = [expanded(location) for location in locations]
    names = [_subset_folder(name, subset) if subset else name for name in names]
    # The shell makes `data/train data/test` of `data/*`: there the folders' own names tell.
    are_apart = len(set(map(_root, names))) > 1
    return [_open(name, subset, asked or [TRAIN], are_apart) for name in names]


def load_documents(name: str, options: Mapping[str, Any]) -> Documents:
    """A dataset as `load_dataset` keeps it on the disk, to be read many times."""
    return LoadedDataset(name if is_url(name) else name.removeprefix(HUB_PREFIX), options)


def default_split(sources: Sequence[Documents]) -> str:
    """The training data; or, of sources that are all one other split, that one."""
    if any(source.has(TRAIN) for source in sources):
        return TRAIN
    splits = {split for source in sources for split in source.splits()}
    return splits.pop() if len(splits) == 1 else TRAIN


def require_one_training_split(name: str, parts: Sequence[Part], key: str) -> None:
    """Such splits often hold the same prompts, each for another kind of training."""
    if len(splits := training_splits(part.name for part in parts)) > 1:
        own = next(split for split in splits if split != TRAIN)
        raise TrainwrightError(
            f"{name} has several training splits: {format_list(splits)}",
            cause="input-invalid",
            fix=f"choose one, as with {key}{own}, or name its files by a pattern; "
            f"{key}all takes every file, held-out ones too",
        )


def no_split(name: str, split: str, sources: Sequence[Documents], fix: str) -> TrainwrightError:
    splits = format_list(dict.fromkeys(each for source in sources for each in source.splits()))
    return TrainwrightError(
        f"{name} has no split {split}; it has {splits or 'no data file'}",
        cause="file-not-found",
        fix=f"{fix}. A file belongs to the split in its name or in its folder's",
    )


def _open(name: str, subset: str | None, asked: Sequence[str], with_own_name: bool) -> Documents:
    if is_url(name):
        return _remote_files(Remote(name), asked)
    if _is_on_hub(name) or (subset and _declares_subsets(name, subset)):
        return StreamedDataset(name.removeprefix(HUB_PREFIX), subset)
    found = find_files(name)
    root = os.path.dirname(_root(name)) if with_own_name else _root(name)
    files: dict[str, Part] = {
        os.path.relpath(file, root) if os.path.isfile(file) else os.path.basename(file): File(file)
        for file in found
        if isinstance(file, str)
    }
    return Files(files, [entry for entry in found if isinstance(entry, LeftOut)])


def _root(name: str) -> str:
    """The folder below which names mark splits."""
    folder = name if os.path.isdir(name) else os.path.dirname(re.split(r"[*?[]", name)[0])
    return os.path.abspath(os.path.dirname(name) if os.path.isfile(name) else folder)


def _remote_files(remote: Remote, asked: Sequence[str]) -> Files:
    """A bucket can be listed. A web server can only be asked for `SPLIT.jsonl` and the like."""
    address = without_query(remote.url).rstrip("/")
    names: list[str] = []
    if not format_of(address):
        names = list(_guessed(remote, asked)) if is_web(address) else remote.below()
    if not names:
        return Files({os.path.basename(address): Download(remote)})
    found = list(sifted(names, address))
    kept = (name.removeprefix(f"{address}/") for name in found if isinstance(name, str))
    unread = [entry for entry in found if isinstance(entry, LeftOut)]
    return Files({name: Download(remote / name) for name in kept}, unread)


def _guessed(folder: Remote, splits: Sequence[str]) -> Iterator[str]:
    for split in splits:
        names = (f"{split}.{suffix}" for suffix in _SUFFIXES)
        yield from islice((name for name in names if first_bytes(folder / name)), 1)


def _is_on_hub(name: str) -> bool:
    if os.path.exists(name) or is_url(name):
        return False
    is_like_path = glob.has_magic(name) or format_of(name) or os.path.isdir(os.path.dirname(name))
    return name.startswith(HUB_PREFIX) or ("/" in name and is_hub_name(name) and not is_like_path)


def _declares_subsets(folder: str, subset: str) -> bool:
    """A copy of a hub dataset may map its subsets to files in the header of its README."""
    card = Path(folder, "README.md")
    has_header = card.is_file() and b"\nconfigs:" in card.read_bytes()
    return has_header and not Path(folder, subset).is_dir()


def _subset_folder(source: str, subset: str) -> str:
    if is_url(source):
        raise wrong_usage(f"{source} has no subsets", "add the subset's folder to the URL")
    if _is_on_hub(source) or _declares_subsets(source, subset):
        return source
    if os.path.isfile(source) or glob.has_magic(source):
        raise wrong_usage(f"{source} has no subsets", "leave out --subset")
    if os.path.isdir(folder := os.path.join(source, subset)):
        return folder
    folders = [path.name for path in Path(source).glob("[!.]*") if path.is_dir()]
    if others := sorted(name for name in folders if canonical(name) not in {*SPLITS, "data"}):
        raise TrainwrightError(
            f"{source} has no subset {subset}",
            cause="file-not-found",
            fix=f"choose {format_list(others[:10], 'or')}",
        )
    note(f"{source} has no subsets, so all of it counts as {subset}")
    return source
