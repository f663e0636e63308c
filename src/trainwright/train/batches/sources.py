"""Take a config's sources through the resolver: what is trained on, evaluated and left out."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from trainwright.config.schema import Config, Data, Source
from trainwright.data.formats.megatron import labels_beside, megatron_prefix
from trainwright.findings import TrainwrightError
from trainwright.sources.documents import Documents, Files, of_other_split
from trainwright.sources.files import stem_of
from trainwright.sources.left_out import Account, LeftOut
from trainwright.sources.parts import File, Part, records_of
from trainwright.sources.records.model import Reading, Record
from trainwright.sources.resolve import (
    default_split,
    kind_of,
    load_documents,
    no_split,
    open_documents,
)
from trainwright.sources.splits import ALL, EVAL, TEST, TRAIN, VALIDATION, canonical, marked_split
from trainwright.sources.stored import fetch_side_file, stored_splits
from trainwright.storage.errors import invalid
from trainwright.storage.location import expanded, is_url, normalize
from trainwright.storage.remote import Remote
from trainwright.tokens.corpus import Rows, wanted_columns
from trainwright.tokens.labels import labelled_records, own_labels
from trainwright.tokens.provenance import Provenance, read_provenance
from trainwright.train.batches.reader import source_name
from trainwright.train.batches.shards import Shards

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_EVALUATED = (VALIDATION, EVAL)


@dataclass(frozen=True, kw_only=True)
class Resolved(Source):
    """Its format and split are known and, unless it is prepared, the parts with its records."""

    documents: Documents | None = None
    found_split: str = TRAIN
    parts: Sequence[Part] = ()
    cache_limit: str | int | None = None


@dataclass
class Sources:
    data: Data
    train: list[Resolved] = field(default_factory=list)
    eval: list[Resolved] = field(default_factory=list)
    left_out: Account = field(default_factory=Account)

    def __post_init__(self) -> None:
        data = self.data
        self._opened: dict[str, Documents] = {}
        self._prepared: dict[str, Mapping[str, str]] = {}
        evaluated = [self._resolve(source, is_evaluated=True) for source in data.eval]
        train = [self._resolve(source) for source in data.train]
        if not data.eval and data.holdout == "auto":
            evaluated = list(filter(None, map(self._validation_beside, data.train, train)))
        found = [*train, *evaluated]
        self.eval = [_with_parts(source, found) for source in evaluated]
        self.train = [self._without_evaluated(_with_parts(source, found)) for source in train]
        self._account()

    def _resolve(self, source: Source, *, is_evaluated: bool = False) -> Resolved:
        found = Resolved(**vars(source), cache_limit=self.data.cache_limit)
        path = expanded(source.path or "")
        kind = source.format
        if kind == "auto":
            kind = "mds" if source.remote else kind_of(path, source.split)
            kind = "datasets" if source.options and kind == "files" and not is_url(path) else kind
        found = replace(found, path=source.path and path, format=kind)
        if source.remote and kind != "mds":
            fix = "name the URL as `path`, and leave `remote` out"
            raise invalid(f"`remote` is for MDS shards, and {path} is read as {kind}", fix)
        for key in ("labels", "rejected", "rejected_labels"):
            if getattr(source, key) and kind != "megatron":
                raise invalid(f"`{key}` is for Megatron pairs, and {path} is none", "leave it out")
        if source.rejected_labels and not source.rejected:
            raise invalid(
                f"{path} has `rejected_labels` and no `rejected`", "name both, or neither"
            )
        if kind in ("mds", "megatron"):
            return self._prepared_split(found, is_evaluated)
        documents = self._documents(found)
        split = self._split(found, documents, is_evaluated)
        return replace(found, documents=documents, found_split=split)

    def _prepared_split(self, source: Resolved, is_evaluated: bool) -> Resolved:
        if source.remote:
            return source
        path, split = source.path or "", source.split
        splits = {} if split and is_url(path) else stored_splits(path)
        self._prepared[path] = splits
        if split is None and "" not in splits:
            wanted = (*_EVALUATED, TEST, TRAIN) if is_evaluated else (TRAIN,)
            split = _first_named(list(splits), wanted)
        return _in_folder(source, split, splits)

    def _documents(self, source: Resolved) -> Documents:
        path = source.path or ""
        key = repr((path, source.format, source.options, is_url(path) and source.split))
        if key not in self._opened:
            self._opened[key] = (
                load_documents(path, source.options)
                if source.format == "datasets"
                else open_documents([path], asked=[source.split or TRAIN])[0]
            )
        return self._opened[key]

    def _split(self, source: Resolved, documents: Documents, is_evaluated: bool) -> str:
        if not isinstance(documents, Files):
            unnamed = (*_EVALUATED, TEST) if is_evaluated else ()
            first = next(filter(documents.has, unnamed), None)
            return source.split or first or default_split([documents])
        if source.split:  # llm-foundry names a split even for one file.
            is_one_file = len(documents.files) == 1 and not os.path.isdir(source.path or "")
            split = canonical(source.split)
            return ALL if is_one_file and not documents.has(split) else split
        if not is_evaluated:
            return default_split([documents])
        is_shared = any(expanded(each.path or "") == source.path for each in self.data.train)
        if is_shared or TRAIN in map(marked_split, documents.files):
            return next(filter(documents.has, (*_EVALUATED, TEST)), ALL)
        return ALL

    def _without_evaluated(self, source: Resolved) -> Resolved:
        """A file that is given for evaluation may lie in the folder that is trained on."""
        held = {p.place for each in self.eval for p in each.parts if isinstance(p, File)}
        kept = [part for part in source.parts if part.place not in held]
        return replace(source, parts=kept or source.parts)

    def _validation_beside(self, given: Source, source: Resolved) -> Resolved | None:
        source = replace(source, repeat=None, choose=None, labels=None)
        if given.remote or canonical(given.split or TRAIN) != TRAIN:
            return None
        if source.documents is None:
            splits = self._prepared[path := expanded(given.path or "")]
            split = (
                None if "" in splits and not given.split else _first_named([*splits], _EVALUATED)
            )
            return (
                _in_folder(replace(source, path=path, remote=None), split, splits)
                if split
                else None
            )
        if not isinstance(files := source.documents, Files) or not files.has(TRAIN):
            return None
        split = next(filter(files.has, _EVALUATED), None)
        return replace(source, split=None, found_split=split) if split else None

    def _account(self) -> None:
        sources = [*self.train, *self.eval]
        used = {part.place for source in sources for part in source.parts}
        for documents in self._opened.values():
            for entry in documents.left_out(used):
                self.left_out.add(entry)
        places = (
            os.path.join(each.remote or each.path or "", each.split or "") for each in sources
        )
        used = set(map(os.path.realpath, places))
        for source in sources:
            prefix = source.format == "megatron" and megatron_prefix(source.path or "")
            if prefix and not source.labels and megatron_prefix(labels := labels_beside(prefix)):
                self.left_out.add(
                    LeftOut("label files", 1, "no source has them as `labels`", labels)
                )
        for splits in self._prepared.values():
            for split, place in splits.items():
                if split and os.path.realpath(place) not in used:
                    self.left_out.add(of_other_split("prepared datasets", split, place))


def _with_parts(source: Resolved, others: Sequence[Resolved]) -> Resolved:
    if (documents := source.documents) is None:
        return source
    in_use = {canonical(each.found_split) for each in others if _place(each) == _place(source)}
    parts = documents.parts(source.found_split, in_use - {ALL})
    if source.split and is_url(source.path or ""):  # As in llm-foundry, `SPLIT.jsonl` if any.
        parts = [p for p in parts if stem_of(os.path.basename(p.name)) == source.split] or parts
    if not parts:
        name = source_name(replace(source, split=None))
        fix = "choose one of those as `split`, or `split: all` for every file"
        raise no_split(name, source.found_split, [documents], fix)
    for part in parts:
        if isinstance(part, File) and not os.path.isfile(part.name):
            raise TrainwrightError(
                f"{part.name} is a pipe or a device, and training reads its data several times",
                cause="input-invalid",
                fix="save the data to a file, and name that",
            )
    return replace(source, parts=parts)


def _first_named(names: Sequence[str], wanted: Sequence[str]) -> str | None:
    return next((name for split in wanted for name in names if canonical(name) == split), None)


def _in_folder(source: Resolved, split: str | None, splits: Mapping[str, str]) -> Resolved:
    if source.format == "megatron":
        if split and "" in splits:
            fix = "leave it out; `part: [0, 0.99]` takes a range of its documents"
            raise invalid(f"the Megatron pair {source.path} has no split {split}", fix)
        folder = os.path.join(source.path or "", split) if split else source.path
        path = splits.get(split or "", folder)
        labels = expanded(source.labels) if source.labels else own_labels(path or "")
        return replace(source, path=path, split=None, labels=labels)
    if is_url(source.path or ""):
        source = replace(source, path=None, remote=source.path)
    return replace(source, split=split)


def source_records(source: Source) -> Iterator[Record | LeftOut]:
    if not isinstance(source, Resolved):
        (source,) = Sources(Data(train=(source,), holdout=0)).train
    if source.format == "mds":
        return Shards(source, source.cache_limit).records()
    if source.format == "megatron":
        return labelled_records(source.path or "", source.labels or "")
    return records_of(source.parts, Reading(columns=wanted_columns(source)))


def provenance_of(source: Source) -> Provenance | None:
    if source.format != "mds":
        is_pair = source.format == "megatron"
        return read_provenance(megatron_prefix(source.path or "") or "") if is_pair else None
    place = Remote(normalize(source.remote or source.path or ""))
    with TemporaryDirectory() as folder:
        fetch_side_file(place / source.split if source.split else place, Path(folder))
        return read_provenance(folder)


def rows_of(source: Source, config: Config, *, as_text: bool, side: int | None = None) -> Rows:
    read, name, paths = partial(source_records, source), source_name(source), config.import_paths
    return Rows(source, read, name, config.data, import_paths=paths, as_text=as_text, side=side)


def rows_of_pairs(source: Source, config: Config) -> list[Rows]:
    """The chosen answers and the rejected. Megatron files with no labels are trained on whole."""
    if source.format != "megatron":
        return [rows_of(source, config, as_text=False, side=side) for side in (0, 1)]
    if not source.rejected:
        fix = "name the pair with the rejected sequences as `rejected`"
        raise invalid(f"{source_name(source)} holds no preference pairs by itself", fix)
    rejected = expanded(source.rejected)
    labels = expanded(source.rejected_labels) if source.rejected_labels else own_labels(rejected)
    if bool(labels) != bool(source.labels):
        fix = "give both `labels` and `rejected_labels`, or neither"
        raise invalid(f"only one of {source.path} and {rejected} has labels", fix)
    return [
        rows_of(replace(source, path=path, labels=marks or path), config, as_text=False)
        for path, marks in ((source.path, source.labels), (rejected, labels))
    ]


def _place(source: Source) -> str:
    return os.path.realpath(source.path or "")


def require_same_tokenizer(source: Source, tokenizer: PreTrainedTokenizerBase) -> None:
    made = provenance_of(source)
    if made and not made.matches(tokenizer.get_vocab()):
        raise invalid(
            f"{source_name(source)} was tokenized with {made.tokenizer}, and its ids mean other "
            "text to this run's tokenizer",
            "prepare the data again with the model's tokenizer, or train with the data's; if the "
            "ids do fit the model, add data.accept_other_tokenizer=true",
        )
