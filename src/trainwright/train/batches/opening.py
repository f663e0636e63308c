"""Choose the task, the sequence length and each source's reader."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from trainwright.data.formats.megatron import MegatronDataset
from trainwright.findings.text import format_bytes
from trainwright.sources.records import Record
from trainwright.storage.errors import invalid
from trainwright.tokens.encode import Encoder, require_encoder
from trainwright.tokens.layouts import is_for_pretraining
from trainwright.train.batches.corpus import Corpus
from trainwright.train.batches.finetuning import Examples, fitting_length
from trainwright.train.batches.reader import Part, Reader, source_name
from trainwright.train.batches.rows import Rows
from trainwright.train.batches.shards import ShardRows, Shards, joined_tokens, pad_of, stored_length
from trainwright.train.batches.sources import source_records
from trainwright.train.batches.windows import Windows
from trainwright.train.config.schema import Config, Data, Source

Stored = Corpus | MegatronDataset | Shards

_WINDOW = 1024  # For documents, which have no length of their own.
_MOST_BYTES_TO_JOIN = 16 << 30


def open_parts(
    train: Sequence[Source], held_out: Sequence[Source], config: Config, encoder: Encoder | None
) -> tuple[list[Part], int]:
    """A part for each source, in order, and the sequence length."""
    sources, data = [*train, *held_out], config.data
    is_finetuning = _is_finetuning(train[0]) if data.task == "auto" else data.task == "finetune"
    stores = [_open(source, config, encoder, is_finetuning, len(sources)) for source in sources]
    seq_len = data.seq_len or max(_natural_length(store, data, is_finetuning) for store in stores)
    readers = [
        Examples(store, seq_len, data.overlong == "keep_tail")
        if is_finetuning and isinstance(store, Corpus)
        else _pretraining_reader(source, store, seq_len, config, encoder)
        for source, store in zip(sources, stores, strict=True)
    ]
    pairs = zip(sources, readers, strict=True)
    parts = [Part(source, reader, reader.usable) for source, reader in pairs]
    for part in parts:
        _require_applied(part)
    return parts, seq_len


def _require_applied(part: Part) -> None:
    """A key that chooses or changes the data must not be passed over."""
    source, name = part.source, source_name(part.source)
    if source.part != Source.part and (source.format == "mds" or isinstance(part.reader, Examples)):
        fix = "hold samples out with data.holdout, or take some with `choose`"
        raise invalid(f"`part` is for documents to pretrain on, which {name} does not hold", fix)
    is_prepared = source.format in ("mds", "megatron") and not isinstance(part.reader, Examples)
    if source.preprocess is not None and is_prepared:
        fix = "leave it out, and prepare the data again as it should be"
        raise invalid(f"`preprocess` cannot change the prepared rows of {name}", fix)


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
        return fitting_length(store, may_cut=data.overlong != "auto")
    return _WINDOW


def _pretraining_reader(
    source: Source, store: Stored, seq_len: int, config: Config, encoder: Encoder | None
) -> Reader:
    if isinstance(store, Shards):
        return _whole_rows(source, store, seq_len, config, encoder)
    dataset = store.dataset if isinstance(store, Corpus) else store
    windows = _windows(source, dataset, seq_len, config.data, encoder)
    if isinstance(store, Corpus):
        windows.left_out = [*store.left_out, *windows.left_out]
        windows.is_corrected |= store.is_corrected
    return windows


def _whole_rows(
    source: Source, shards: Shards, seq_len: int, config: Config, encoder: Encoder | None
) -> Reader:
    """Unless the config cuts them, long rows go on in further samples."""
    data = config.data
    if data.overlong != "auto" or not len(shards):
        return ShardRows(shards, seq_len, data, encoder)
    if not shards.holds_text and (length := shards.even_length(data)) is not None:
        pieces = -(-(length - 1) // seq_len) if length > seq_len else 0
        return ShardRows(shards, seq_len, data, encoder, pieces)
    if shards.size > _MOST_BYTES_TO_JOIN:
        raise invalid(
            f"the rows of {shards.name} differ in length, and its {format_bytes(shards.size)} are "
            "too much to join into windows before the run",
            "make rows of one length with `trainwright prepare --concat-tokens`, or let each row "
            "be cut to data.seq_len with data.overlong=cut",
        )
    if shards.holds_text:
        rows = Rows(source, config, as_text=True)
        dataset = Corpus(rows, require_encoder(encoder, shards.name)).dataset
    else:
        dataset = joined_tokens(shards, data)
    if dataset.lengths(0, len(dataset)).max(initial=0) <= seq_len:
        return ShardRows(shards, seq_len, data, encoder)
    windows = _windows(source, dataset, seq_len, data, encoder)
    read = "text" if shards.holds_text else "tokens"
    windows.left_out = [*shards.unread_columns(read), *windows.left_out]
    windows.identity, windows.is_corrected = f"{len(shards)} samples", True
    return windows


def _windows(
    source: Source, dataset: MegatronDataset, seq_len: int, data: Data, encoder: Encoder | None
) -> Windows:
    name = source_name(source)
    start, stop = (round(share * len(dataset)) for share in source.part)
    return Windows(
        dataset,
        range(start, max(start, stop)),
        name=name,
        seq_len=seq_len,
        shuffle=data.shuffle,
        masked_after=require_encoder(encoder, name).eos if data.mask_eos_loss else (),
        pad=pad_of(data, encoder),
    )
