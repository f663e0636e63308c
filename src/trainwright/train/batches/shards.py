"""MDS datasets: as records to finetune on, or as pretraining rows of tokens or of text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trainwright.data.arguments import parse_bytes
from trainwright.data.storage.prefetch import Prefetcher
from trainwright.data.storage.samples import Samples
from trainwright.data.stream import Stream, open_stream
from trainwright.findings import TrainwrightError
from trainwright.sources.records import Record
from trainwright.tokens.encode import Encoder, require_encoder
from trainwright.tokens.example import Example, Ids, Tokens
from trainwright.tokens.layouts import columns_of
from trainwright.train.batches.reader import Reader, source_name
from trainwright.train.config.schema import Data, Source

_DEFAULTS = Stream(download_retry=4, download_timeout=60)
# Enough to mix well, and few enough that training starts before much is fetched or unpacked.
_SHARDS_AT_HAND = 16
_MEASURED = 16


class Shards:
    """One source's samples by number. It is one of `among` that share `cache_limit`."""

    def __init__(
        self, source: Source, cache_limit: str | int | None = None, among: int = 1
    ) -> None:
        self.name = source_name(source)
        limit = parse_bytes("data.cache_limit", cache_limit or 0) // among
        stream = Stream(local=source.path, remote=source.remote, split=source.split)
        self.stored = Samples([open_stream(stream, _DEFAULTS, allow_unsafe_types=False)], limit)

    def __len__(self) -> int:
        return self.stored.count

    def head(self) -> list[dict[str, Any]]:
        return [self.stored.read(number) for number in range(min(len(self), _MEASURED))]

    def records(self) -> Iterator[Record]:
        return (Record(self.stored.read(number), self.name, number) for number in range(len(self)))


class ShardRows(Reader):
    """A sample is a row, cut to `seq_len`. Its `text` is tokenized now, and wins over `tokens`."""

    def __init__(self, shards: Shards, seq_len: int, data: Data, encoder: Encoder | None) -> None:
        self._shards, self._seq_len, self._data, self._encoder = shards, seq_len, data, encoder
        self.usable, self.identity = range(len(shards)), f"{len(shards)} samples"
        self._pad = encoder.tokenizer.pad_token_id if encoder and data.mask_pad_loss else None
        self._prefetcher = Prefetcher()
        head = shards.head()
        self.layout = "text" if any("text" in sample for sample in head) else "tokens"
        self._lengths = [len(self._tokens(*numbered)) for numbered in enumerate(head)]
        self.is_uneven = self.layout == "text" or len(set(self._lengths)) > 1

    def read(self, ids: Ids) -> list[Example]:
        return [self._example(number, self._shards.stored.read(number)) for number in ids.tolist()]

    def expect(self, ids: Ids) -> None:
        if self._shards.stored.needs_fetching:
            self._prefetcher.want(self._shards.stored.shards_to_fetch(ids))

    def shard_sizes(self, count: int) -> Sequence[int]:
        return list(np.diff(np.cumsum([0, *self._shards.stored.sizes[0]]).clip(max=count)).tolist())

    def share_at_hand(self) -> float:
        stored = self._shards.stored
        if not stored.needs_fetching:
            return 1.0
        cached = stored.limit.share_for_a_block(lanes=1, streams=1) if stored.limit else 1.0
        return min(cached, _SHARDS_AT_HAND / len(stored.sizes[0]))

    def notes(self) -> list[str]:
        lost = sum(max(0, length - self._seq_len) for length in self._lengths)
        if not lost:
            return []
        share = lost / sum(self._lengths)
        return [f"rows are cut to {self._seq_len:,} tokens, which leaves out about {share:.0%}"]

    def _example(self, number: int, sample: Mapping[str, Any]) -> Example:
        tokens = self._tokens(number, sample)[: self._seq_len].astype(np.int64)
        if not len(tokens):  # An empty row keeps its place in the order.
            tokens = np.zeros(1, np.int64)
        trained = None if self._pad is None else tokens != self._pad
        example = Example.of(f"{self._shards.name} sample {number}", tokens, trained)
        if self._data.mask_eos_loss:
            return example.masked_after(require_encoder(self._encoder, self._shards.name).eos)
        return example

    def _tokens(self, number: int, sample: Mapping[str, Any]) -> Tokens:
        if "text" not in sample:
            return _stored_tokens(f"{self._shards.name} sample {number}", sample, self._data)
        text = sample["text"]
        text = text.decode(errors="replace") if isinstance(text, bytes) else str(text)
        tokenizer = require_encoder(self._encoder, self._shards.name).tokenizer
        return np.array(tokenizer(text, verbose=False)["input_ids"], np.int64)


def stored_length(shards: Shards, data: Data) -> int | None:
    """How many tokens the first rows hold at most; None if they hold text."""
    rows = (sample for sample in shards.head() if "text" not in sample)
    return max((len(_stored_tokens(shards.name, row, data)) for row in rows), default=None)


def _stored_tokens(name: str, sample: Mapping[str, Any], data: Data) -> Tokens:
    if "tokens" not in sample:
        raise TrainwrightError(
            f"{name} has neither `tokens` nor `text` to pretrain on: {columns_of(sample)}",
            cause="input-invalid",
            fix="make the dataset with `trainwright prepare`, or set data.task=finetune",
        )
    value = sample["tokens"]
    try:
        is_raw = isinstance(value, bytes)
        tokens = np.frombuffer(value, data.token_dtype or "int64") if is_raw else np.asarray(value)
        if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
            raise ValueError(f"it is {tokens.dtype} of shape {tokens.shape}")
    except (ValueError, TypeError) as error:
        raise TrainwrightError(
            f"{name} has no row of token ids in `tokens`: {error}",
            cause="input-invalid",
            fix="store a list of integers; for raw bytes, set data.token_dtype to their type",
        ) from None
    return tokens
