"""Choose the task, the sequence length and each source's reader."""

from __future__ import annotations

from itertools import islice

from trainwright.data.formats.megatron import MegatronDataset
from trainwright.sources.records import Record
from trainwright.tokens.encode import Encoder, require_encoder
from trainwright.tokens.layouts import is_for_pretraining
from trainwright.train.batches.corpus import Corpus
from trainwright.train.batches.finetuning import Examples
from trainwright.train.batches.reader import Part, Reader, source_name
from trainwright.train.batches.rows import Rows
from trainwright.train.batches.shards import ShardRows, Shards, stored_length
from trainwright.train.batches.sources import source_records
from trainwright.train.batches.windows import Windows
from trainwright.train.config.schema import Config, Data, Source

Stored = Corpus | MegatronDataset | Shards

_WINDOW = 1024  # For documents, which have no length of their own.
_LONGEST_EXAMPLE, _STEP = 4096, 64


def open_parts(
    train: list[Source], held_out: list[Source], config: Config, encoder: Encoder | None
) -> tuple[list[Part], int]:
    """A part for each source, in order, and the sequence length."""
    sources, data = [*train, *held_out], config.data
    is_finetuning = _is_finetuning(train[0]) if data.task == "auto" else data.task == "finetune"
    stores = [_open(source, config, encoder, is_finetuning, len(sources)) for source in sources]
    seq_len = data.seq_len or max(_natural_length(store, data, is_finetuning) for store in stores)
    readers = [
        Examples(store, seq_len, data.overlong == "keep_tail")
        if is_finetuning and isinstance(store, Corpus)
        else _pretraining_reader(source, store, seq_len, data, encoder)
        for source, store in zip(sources, stores, strict=True)
    ]
    pairs = zip(sources, readers, strict=True)
    return [Part(source, reader, reader.usable) for source, reader in pairs], seq_len


def _is_finetuning(source: Source) -> bool:
    if source.format == "megatron" or source.preprocess is not None:
        return source.format != "megatron"
    records = (item for item in source_records(source) if isinstance(item, Record))
    return not any(is_for_pretraining(first.fields) for first in islice(records, 1))


def _open(
    source: Source, config: Config, encoder: Encoder | None, is_finetuning: bool, among: int
) -> Stored:
    if source.format == "megatron":
        return MegatronDataset(source.path or "")
    if source.format == "mds" and not is_finetuning:
        return Shards(source, config.data.cache_limit, among)
    rows = Rows(source, config, as_text=not is_finetuning)
    return Corpus(rows, require_encoder(encoder, source_name(source)))


def _natural_length(store: Stored, data: Data, is_finetuning: bool) -> int:
    if isinstance(store, Shards):
        return stored_length(store, data) or _WINDOW
    if isinstance(store, Corpus) and is_finetuning:
        return min(-(-int(store.lengths.max(initial=1)) // _STEP) * _STEP, _LONGEST_EXAMPLE)
    return _WINDOW


def _pretraining_reader(
    source: Source, store: Stored, seq_len: int, data: Data, encoder: Encoder | None
) -> Reader:
    name = source_name(source)
    if isinstance(store, Shards):
        return ShardRows(store, seq_len, data, encoder)
    dataset = store.dataset if isinstance(store, Corpus) else store
    start, stop = (round(share * len(dataset)) for share in source.part)
    return Windows(
        dataset,
        range(start, max(start, stop)),
        name=name,
        seq_len=seq_len,
        shuffle=data.shuffle,
        masked_after=require_encoder(encoder, name).eos if data.mask_eos_loss else (),
    )
