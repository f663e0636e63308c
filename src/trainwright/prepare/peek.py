"""What a name means, as lines of text: its splits, columns, counts and first batches."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from trainwright.config.schema import Data, Source
from trainwright.data.formats.encodings import Sample, encodings_of
from trainwright.data.formats.index import INDEX, ShardInfo, read_index
from trainwright.data.formats.mds import require_decoders
from trainwright.data.formats.megatron import MegatronDataset, labels_beside, megatron_prefix
from trainwright.data.shard import Home, Shard
from trainwright.findings import TrainwrightError
from trainwright.findings.errors import require_extra
from trainwright.findings.notices import note
from trainwright.findings.text import counted, format_bytes, format_list, mask_secrets
from trainwright.prepare.examples import rows_of
from trainwright.sources.left_out import LeftOut
from trainwright.sources.parts import Part, without_query
from trainwright.sources.records.model import BadRecord, Passage, Reading, Record
from trainwright.sources.resolve import kind_of, no_split, open_documents
from trainwright.sources.splits import canonical
from trainwright.sources.stored import described, find_datasets
from trainwright.tokens.corpus import Rows
from trainwright.tokens.encode import Encoder, unmarked
from trainwright.tokens.example import Example, require_known_tokens
from trainwright.tokens.labels import labelled_records
from trainwright.tokens.layouts import holds_examples, is_example
from trainwright.tokens.provenance import Provenance, read_provenance
from trainwright.tokens.tokenizer import load_tokenizer

_TOKEN_COLUMNS = ("tokens", "input_ids", "labels")
_SHOWN_CHARACTERS = 200
_SHOWN_NUMBERS = 8
_SHOWN_FILES = 5
_DEFAULTS = Data(train=())


@dataclass(frozen=True)
class View:
    """`tokenizer` overrides the one that the dataset names."""

    tokenizer: str | None
    batches: int
    batch_size: int
    examples: int


@dataclass(frozen=True)
class _Contents:
    facts: dict[str, str]
    samples: list[Sample]
    provenance: Provenance | None
    #: Gives the finetuning examples, if that is what the samples are.
    examples: Callable[[Encoder], Iterator[Example]] | None = None


def peek(location: str, split: str | None, view: View) -> Iterator[str]:
    wanted = max(view.batches * view.batch_size, view.examples)
    if location.endswith(INDEX) or kind_of(location, split) in ("mds", "megatron"):
        for dataset in find_datasets(location, split):
            read = _mds if dataset.format == "mds" else _megatron
            yield from _lines(dataset.path, read(dataset.path, wanted), view)
        return
    require_extra("prepare", "`peek` at documents", "chardet", "pyarrow")
    name, asked = without_query(location), [canonical(split)] if split else []
    (documents,) = open_documents([location], asked=asked)
    splits = {each: documents.parts(each) for each in asked or documents.splits()}
    if not any(splits.values()):
        raise no_split(name, split or "train", [documents], "choose one of those with --split")
    for each, parts in splits.items():
        yield from _lines(f"{name}, split {each}", _documents(parts, wanted), view)
    for entry in documents.left_out({part.place for parts in splits.values() for part in parts}):
        yield f"left out: {entry}"


def _lines(title: str, contents: _Contents, view: View) -> Iterator[str]:
    facts = contents.facts
    if made := contents.provenance:
        facts["tokenizer"] = f"{made.tokenizer} ({made.vocab_size:,} ids)"
    yield mask_secrets(title)
    yield from (f"  {name + ':':11}{fact}" for name, fact in facts.items())
    tokenizer = _tokenizer(view.tokenizer, contents.provenance)
    if tokenizer and contents.examples:
        yield "  the loss is on the tokens within [[ ]]"
        for example in islice(contents.examples(Encoder(tokenizer, _DEFAULTS)), view.examples):
            yield from _marked(example, tokenizer)
        return
    shown = contents.samples[: view.batches * view.batch_size]
    samples = [_with_tokens(sample, tokenizer) for sample in shown]
    for number, start in enumerate(range(0, len(samples), view.batch_size)):
        yield f"  batch {number}"
        yield from _batch(samples[start : start + view.batch_size], tokenizer)
    if not tokenizer and samples and set(samples[0]) & set(_TOKEN_COLUMNS):
        yield "  add --tokenizer NAME to see the tokens as text"
    elif contents.examples:
        yield "  add --tokenizer NAME to see which tokens would be trained"


def _marked(example: Example, tokenizer: Any) -> Iterator[str]:
    name, trained = mask_secrets(example.name), example.loss_tokens
    yield f"  {name}: {counted(len(example), 'token')}, {trained:,} trained"
    require_known_tokens([example], len(tokenizer))
    spans = (f"[[{text}]]" if is_trained else text for text, is_trained in example.spans(tokenizer))
    yield from (f"    | {line}".rstrip() for line in mask_secrets("".join(spans)).split("\n"))


def _examples(rows: Rows, encoder: Encoder) -> Iterator[Example]:
    for row, file, line in rows:
        with rows.checking(file, line, rows.left_out.add):
            rendered = [(styled := encoder.styled(row), encoder.render(styled))]
        for marked in next(encoder.encode(rendered)).sequences:
            yield Example.of(f"{file}:{line}", unmarked(marked), marked >= 0)


def _stored_examples(name: str, read: Callable[[], Iterator[Record]]) -> Any:
    return partial(_examples, Rows(Source(path=name), read, name, _DEFAULTS))


def _batch(samples: list[Sample], tokenizer: Any) -> Iterator[str]:
    for column in dict.fromkeys(name for sample in samples for name in sample):
        values = [sample.get(column) for sample in samples]
        yield f"    {column}: {_shape(values)}"
        decoder = tokenizer if column in _TOKEN_COLUMNS else None
        yield from (f"      {_shown(value, decoder)}" for value in values)


def _documents(parts: Sequence[Part], wanted: int) -> _Contents:
    names = [part.name for part in parts[:_SHOWN_FILES]] + ["..."] * (len(parts) > _SHOWN_FILES)
    size = sum(part.size for part in parts)
    with tempfile.TemporaryDirectory() as scratch:
        items = (item for part in parts for item in part.read(Reading(), Path(scratch)))
        samples = list(islice(_records(items), wanted))
    facts = {
        "format": counted(len(parts), "file") + (f", {format_bytes(size)}" if size else ""),
        "files": ", ".join(names),
        "columns": ", ".join(dict.fromkeys(name for each in samples for name in each)) or "none",
    }
    if samples and holds_examples(parts):
        return _Contents(facts, samples, None, partial(_examples, rows_of(parts, None, _DEFAULTS)))
    return _Contents(facts, samples, None)


def _records(items: Iterable[Record | Passage | BadRecord | LeftOut]) -> Iterator[Sample]:
    """Of a long document, only the beginning."""
    for item in items:
        if isinstance(item, BadRecord):
            raise item.error()
        if isinstance(item, Record):
            yield item.fields
        elif isinstance(item, Passage) and item.first:
            yield {"text": item.text}


def _mds(path: str, wanted: int) -> _Contents:
    # Shards are fetched and unpacked into a folder of our own, so that looking changes nothing.
    with described(path) as (folder, remote), tempfile.TemporaryDirectory() as cache:
        shards, home = read_index(folder), Home(folder, Path(cache), remote, False, None)
        require_decoders(shards)
        if any("pkl" in shard.columns.encodings for shard in shards):
            note("no sample is shown: reading a pkl column would run the code in it")
            wanted = 0
        opened = (Shard(shard, home) for shard in shards)
        samples = (shard.read(number) for shard in opened for number in range(shard.samples))
        first = list(islice(samples, wanted))
        records = (Record(sample, path, number) for number, sample in enumerate(first))
        examples = (
            _stored_examples(path, lambda: records) if first and is_example(first[0]) else None
        )
        return _Contents(_facts(shards), first, read_provenance(folder), examples)


def _facts(shards: Sequence[ShardInfo]) -> dict[str, str]:
    columns = encodings_of(shard.columns for shard in shards)
    size = format_bytes(sum(shard.raw.size for shard in shards))
    if compressions := sorted({shard.compression for shard in shards if shard.compression}):
        packed = sum(shard.stored.size for shard in shards)
        size += f" ({format_bytes(packed)} with {format_list(compressions)})"
    return {
        "format": f"MDS, {counted(len(shards), 'shard')}, {size}",
        "samples": f"{sum(shard.samples for shard in shards):,}",
        "columns": ", ".join(f"{name} ({encoding})" for name, encoding in columns) or "none",
    }


def _megatron(prefix: str, wanted: int) -> _Contents:
    dataset = MegatronDataset(prefix)
    facts = {
        "format": f"Megatron, {format_bytes(dataset.num_tokens * dataset.dtype.itemsize)}",
        "samples": f"{counted(len(dataset), 'sequence')}, {counted(dataset.num_tokens, 'token')}",
        "columns": f"tokens ({dataset.dtype})",
    }
    samples = [{"tokens": dataset[number]} for number in range(min(wanted, len(dataset)))]
    labels = megatron_prefix(labels_beside(prefix))
    examples = (
        _stored_examples(prefix, partial(labelled_records, prefix, labels)) if labels else None
    )
    return _Contents(facts, samples, read_provenance(prefix), examples)


def _tokenizer(asked: str | None, made: Provenance | None) -> Any:
    if asked:
        tokenizer = load_tokenizer(asked)
        if made and not made.matches(tokenizer.get_vocab()):
            note(f"the dataset was made with {made.tokenizer}, whose vocabulary is not {asked}'s")
        return tokenizer
    if made is None:
        return None
    try:
        # A dataset must not be able to make its reader run code.
        return load_tokenizer(
            made.tokenizer, **{**made.tokenizer_kwargs, "trust_remote_code": False}
        )
    except TrainwrightError as error:
        note(f"the tokens are not decoded: {error.finding.summary}")
        return None


def _with_tokens(sample: Sample, tokenizer: Any) -> Sample:
    """As a trainer would see it: llm-foundry's bytes are int64, and text is tokenized."""
    sample = {
        name: np.frombuffer(value, "<i8") if _is_packed_tokens(name, value) else value
        for name, value in sample.items()
    }
    if tokenizer and isinstance(sample.get("text"), str) and "tokens" not in sample:
        sample["tokens"] = np.array(tokenizer(sample["text"], verbose=False)["input_ids"], "<i8")
    return sample


def _is_packed_tokens(column: str, value: Any) -> bool:
    return column in _TOKEN_COLUMNS and isinstance(value, bytes) and len(value) % 8 == 0


def _shape(values: list[Any]) -> str:
    first = values[0]
    if not all(isinstance(value, np.ndarray) for value in values):
        return f"{len(values)} x {type(first).__name__}"
    if all(value.shape == first.shape for value in values):
        return f"{first.dtype}, shape {(len(values), *first.shape)}"
    return f"{first.dtype}, shapes {format_list(str(value.shape) for value in values)}"


def _shown(value: Any, tokenizer: Any) -> str:
    if isinstance(value, np.ndarray):
        numbers = value.ravel()
        if tokenizer and value.dtype.kind in "iu":
            return _decoded(numbers, tokenizer)
        more = " ..." * (len(numbers) > _SHOWN_NUMBERS)
        return " ".join(map(str, numbers[:_SHOWN_NUMBERS])) + more
    if isinstance(value, list) and value and hasattr(value[0], "getpixel"):
        return _cut(", ".join(_shown(image, None) for image in value))
    if hasattr(value, "getpixel"):
        return f"{value.mode} image, {value.width} x {value.height}"
    return _cut(str(value) if isinstance(value, np.generic) else repr(value))


def _decoded(ids: Any, tokenizer: Any) -> str:
    if len(ids) and ids.max() >= len(tokenizer):
        return f"not of this tokenizer: it has {len(tokenizer):,} ids, and here is id {ids.max():,}"
    known = ids[ids >= 0]  # Labels mark what is not learned with -100.
    return _cut(repr(tokenizer.decode(known[:_SHOWN_CHARACTERS].tolist())))


def _cut(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + " ..."
