"""Examples and preference pairs: corpora cut to length, less what then teaches nothing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from trainwright.findings import TrainwrightError
from trainwright.findings.text import counted, format_list
from trainwright.sources.left_out import Account, LeftOut
from trainwright.storage.errors import invalid
from trainwright.tokens.corpus import Corpus, count_trained
from trainwright.tokens.encode import unmarked
from trainwright.tokens.example import Example, Ids, Tokens
from trainwright.train.batches.reader import Reader, Selection, held_at_random

_MOST_LOST = 0.01  # Of the trained tokens, or of the examples.
_USUAL_LIMIT, _STEP = 4096, 64


class Examples(Reader):
    is_uneven = True

    def __init__(self, corpus: Corpus, seq_len: int, overlong: str = "auto") -> None:
        self.corpus, self._seq_len, self._keep_tail = corpus, seq_len, overlong == "keep_tail"
        drops = overlong == "drop"
        self.layout, self.identity = format_list(corpus.layouts), corpus.digest
        self._lengths = np.minimum(corpus.lengths, seq_len)
        self.longest = int(self._lengths.max(initial=1))
        self._loss_tokens = corpus.loss_tokens.copy()
        is_long = corpus.lengths > seq_len
        for sequence in np.flatnonzero(is_long).tolist():
            self._loss_tokens[sequence] = 0 if drops else count_trained(self._cut(sequence))
        self.usable: Ids = np.flatnonzero(self._loss_tokens)
        self.cut_records: Ids = np.unique(corpus.records[is_long & (self._loss_tokens > 0)])
        self.truncated = len(self.cut_records)
        """Records that lost tokens and are still trained on."""
        self.fully_masked = corpus.num_records - len(np.unique(corpus.records[self.usable]))
        """Records with no token to train on, which are left out."""
        self.is_corrected = corpus.is_corrected
        self._lost = corpus.loss_tokens - self._loss_tokens
        cut = np.where(is_long, corpus.lengths - np.where(self._loss_tokens, seq_len, 0), 0)
        self._emptied = (self._lost > 0) & (self._loss_tokens == 0)
        why = "data.overlong drops long ones" if drops else "their prompt alone fills data.seq_len"
        self.left_out = [
            *corpus.left_out,
            *self._entry("tokens of answers", self._lost, "they do not fit in data.seq_len"),
            *self._entry("tokens of prompts", cut - self._lost, "their answers are cut off"),
            *self._entry("examples", self._emptied, why),
        ]

    @property
    def is_whole(self) -> bool:
        """Whether cutting loses no more than a small share of the answers."""
        answers = self.corpus.loss_tokens
        keeps_tokens = self._lost.sum() <= _MOST_LOST * answers.sum()
        return bool(keeps_tokens and self._emptied.sum() <= _MOST_LOST * len(answers))

    def require_whole(self, name: str) -> None:
        if self.is_whole:
            return
        corpus, emptied = self.corpus, int(self._emptied.sum())
        share = self._lost.sum() / corpus.loss_tokens.sum()
        longest = int(np.argmax(np.where(self._lost, corpus.lengths, 0)))
        whole = f", and the whole answer of {counted(emptied, 'example')}" if emptied else ""
        raise TrainwrightError(
            f"cutting {name} to {self._seq_len:,} tokens loses {share:.1%} of the tokens to train "
            f"on{whole}; the longest example is at {corpus.name(longest)}",
            cause="input-invalid",
            fix=f"set data.seq_len={corpus.lengths[longest]} if the model takes that many, shorten "
            "the long records, or accept the loss with data.overlong=cut",
        )

    def read(self, ids: Ids) -> list[Example]:
        return [self._example(sequence) for sequence in ids.tolist()]

    def hold_out(self, count: int) -> tuple[Ids, Ids]:
        is_held = held_at_random(self.corpus.records[self.usable], count)
        return self.usable[~is_held], self.usable[is_held]

    def mean_tokens(self, ids: Selection) -> tuple[float, float]:
        return float(self._lengths[ids].mean()), float(self._loss_tokens[ids].mean())

    def by_record(self) -> list[Any]:
        """The input tokens and the trained tokens of each."""
        corpus, usable = self.corpus, self.usable
        counts = (self._lengths[usable], self._loss_tokens[usable])
        return [np.bincount(corpus.records[usable], each, corpus.num_records) for each in counts]

    def _entry(self, what: str, counts: Any, why: str) -> list[LeftOut]:
        """`counts` has one for each sequence."""
        places = dict.fromkeys(map(self.corpus.name, np.flatnonzero(counts)[:3].tolist()))
        return [LeftOut(what, int(counts.sum()), why, ", ".join(places))] if places else []

    def _example(self, sequence: int) -> Example:
        marked = self._cut(sequence)
        return Example.of(self.corpus.name(sequence), unmarked(marked), marked >= 0)

    def _cut(self, sequence: int) -> Tokens:
        marked = self.corpus.marked(sequence)
        if self._keep_tail and len(marked) > self._seq_len:
            prompt = int(np.argmax(marked >= 0))
            if prompt < self._seq_len:
                return np.concatenate([marked[:prompt], marked[prompt - self._seq_len :]])
        return marked[: self._seq_len]


def fitting_length(corpus: Corpus, *, may_cut: bool) -> int:
    """That of the longest example, unless only a few are far longer and would fill the memory."""
    longest, limit = -(-int(corpus.lengths.max(initial=1)) // _STEP) * _STEP, _USUAL_LIMIT
    while limit < longest and not (may_cut or Examples(corpus, limit).is_whole):
        limit *= 2
    return min(longest, limit)


class Pairs(Reader):
    """A sample is a record. An answer of several turns may take several sequences."""

    is_uneven = True

    def __init__(self, chosen: Examples, rejected: Examples) -> None:
        self.sides = self.chosen, self.rejected = chosen, rejected
        count, other = (side.corpus.num_records for side in self.sides)
        if count != other:
            raise invalid(
                f"{chosen.corpus.rows.name} has {count:,} chosen sequences and "
                f"{rejected.corpus.rows.name} has {other:,} rejected ones",
                "name files that were made from the same records, in the same order",
            )
        self.layout = chosen.layout if "chosen" in chosen.layout else f"pairs, {chosen.layout}"
        self.identity = f"{chosen.identity} {rejected.identity}"
        self._records = [side.corpus.records[side.usable] for side in self.sides]
        self.usable: Ids = np.intersect1d(*self._records)
        self._tokens, self._trained = np.sum([side.by_record() for side in self.sides], axis=0)
        alike = np.array([n for n in self._cut_short() if self._is_alike(n)], np.int64)
        self.usable = np.setdiff1d(self.usable, alike)
        self.longest = int(self._tokens[self.usable].max(initial=1))
        self.truncated = len(np.intersect1d(self._cut_short(), self.usable))
        self.fully_masked = count - len(self.usable)
        self.left_out = list(Account(self._left_out(alike)))

    def read(self, ids: Ids) -> list[Example]:
        return [example for record in ids.tolist() for example in self._pair(record)]

    def hold_out(self, count: int) -> tuple[Ids, Ids]:
        is_held = held_at_random(self.usable, count)
        return self.usable[~is_held], self.usable[is_held]

    def mean_tokens(self, ids: Selection) -> tuple[float, float]:
        return float(self._tokens[ids].mean()), float(self._trained[ids].mean())

    def _pair(self, record: int) -> Iterator[Example]:
        pair = object()  # Not the record, which a batch may hold twice.
        for side, records in zip(self.sides, self._records, strict=True):
            start, stop = np.searchsorted(records, [record, record + 1])
            for example in side.read(side.usable[start:stop]):
                yield replace(example, pair=pair, is_rejected=side is self.rejected)

    def _cut_short(self) -> list[int]:
        cut = np.union1d(self.chosen.cut_records, self.rejected.cut_records)
        return list(np.intersect1d(cut, self.usable).tolist())

    def _is_alike(self, record: int) -> bool:
        first, second, *more = (example.inputs for example in self._pair(record))
        return not more and np.array_equal(first, second)

    def _left_out(self, alike: Ids) -> Iterator[LeftOut]:
        """What the records lose before they are tokenized counts once."""
        yield from self.chosen.left_out
        counted = list(self.rejected.corpus.rows.left_out)
        yield from (e for e in self.rejected.left_out if e not in counted and e.what != "records")
        chosen, rejected = self._records
        for records, why in (
            (np.setdiff1d(chosen, rejected), "they have no rejected answer to train on"),
            (alike, "their answers are the same as far as data.seq_len reaches"),
        ):
            places = map(self.chosen.corpus.place, records[:3].tolist())
            yield LeftOut("records", len(records), why, ", ".join(places))
