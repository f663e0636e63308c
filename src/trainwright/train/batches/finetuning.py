"""Finetuning examples: a corpus cut to the sequence length, less what then teaches nothing."""

from __future__ import annotations

import numpy as np

from trainwright.findings.text import format_list
from trainwright.tokens.encode import unmarked
from trainwright.tokens.example import Example, Ids, Tokens
from trainwright.train.batches.corpus import Corpus, count_trained
from trainwright.train.batches.reader import Reader, Selection


class Examples(Reader):
    is_uneven = True

    def __init__(self, corpus: Corpus, seq_len: int, keep_tail: bool) -> None:
        self.corpus, self._seq_len, self._keep_tail = corpus, seq_len, keep_tail
        self.layout, self.identity = format_list(corpus.layouts), corpus.digest
        self._lengths = np.minimum(corpus.lengths, seq_len)
        self.longest = int(self._lengths.max(initial=1))
        self._loss_tokens = corpus.loss_tokens.copy()
        is_long = corpus.lengths > seq_len
        for sequence in np.flatnonzero(is_long).tolist():
            self._loss_tokens[sequence] = count_trained(self._cut(sequence))
        self.usable: Ids = np.flatnonzero(self._loss_tokens)
        self.truncated = len(np.unique(corpus.records[is_long & (self._loss_tokens > 0)]))
        """Records that lost tokens and are still trained on."""
        self.fully_masked = corpus.num_records - len(np.unique(corpus.records[self.usable]))
        """Records with no token to train on, which are left out."""

    def read(self, ids: Ids) -> list[Example]:
        return [self._example(sequence) for sequence in ids.tolist()]

    def hold_out(self, count: int) -> tuple[Ids, Ids]:
        """Whole records at random, since files are often sorted. The run's seed plays no part."""
        records = self.corpus.records[self.usable]
        candidates = np.random.RandomState(0).permutation(np.unique(records))[1:]
        is_held = np.isin(records, candidates[:count])
        return self.usable[~is_held], self.usable[is_held]

    def mean_tokens(self, ids: Selection) -> tuple[float, float]:
        return float(self._lengths[ids].mean()), float(self._loss_tokens[ids].mean())

    def notes(self) -> list[str]:
        if self.corpus.calls_tools and self.corpus.encoder.template.drops_tool_calls:
            return [
                "the chat template leaves out its tool calls, so the model learns to skip them; "
                "one that writes them can be set as tokenizer.options.chat_template"
            ]
        return []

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
