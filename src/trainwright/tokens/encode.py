"""Turn recognised records into tokens, each marked as trained or not."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain, islice, pairwise
from operator import itemgetter
from typing import TYPE_CHECKING, Protocol

import numpy as np
import xxhash

from trainwright.findings import TrainwrightError
from trainwright.sources.records.text import passages
from trainwright.tokens.chat import ChatTemplate
from trainwright.tokens.example import Tokens
from trainwright.tokens.layouts import Chat, Document, Pair, Row, Tokenized

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Script = list[str]
"""Pieces of one text, which is tokenized whole and then cut where they meet."""
Pieces = list[list[int]]
"""The tokens of prompts and responses in turn."""

_SCRIPTS_AT_ONCE = 256


class Choices(Protocol):
    """The keys of a config's `data` that decide the tokens."""

    @property
    def prompt_style(self) -> str: ...
    @property
    def train_on_responses(self) -> str: ...
    @property
    def train_on_prompts(self) -> int: ...


class Encoder:
    """Gives marked tokens: a trained token is its id, and any other is `~id`, so negative."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, data: Choices) -> None:
        self.tokenizer, self._data = tokenizer, data
        has_template = bool(tokenizer.chat_template)
        self._wraps_pairs = {"auto": has_template, "chat": True, "plain": False}[data.prompt_style]
        first = tokenizer("a")["input_ids"][:1]
        self._bos: list[int] = first if first == [tokenizer.bos_token_id] else []
        self.eos: list[int] = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @cached_property
    def fingerprint(self) -> str:
        """All that decides the tokens, besides the records."""
        tokenizer, data = self.tokenizer, self._data
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
        text = (tokenizer.chat_template, tokenizer.special_tokens_map, self._bos, rules)
        choices = (self._wraps_pairs, data.train_on_responses, data.train_on_prompts)
        return xxhash.xxh3_128_hexdigest(repr((text, choices)).encode())

    def styled(self, row: Row) -> Row:
        """A pair becomes a chat where the chat template is to be used."""
        return row.as_chat() if isinstance(row, Pair) and self._wraps_pairs else row

    def scripts(self, row: Row) -> list[Script]:
        match row:
            case Chat():
                return self.template.scripts(row)
            case Pair() if row.prompt.strip() and row.response.strip():
                return [[row.plain_prompt], [row.response]]
            case Document() if row.text.strip():
                return [[passage.text] for passage in passages([row.text])]
        return []

    def encode(self, rows: Sequence[tuple[Row, list[Script]]]) -> Iterator[list[Tokens]]:
        """The sequences of each row with its scripts. Many are tokenized at once, on all cores."""
        waiting = (script for _, scripts in rows for script in scripts)
        groups = iter(lambda: list(islice(waiting, _SCRIPTS_AT_ONCE)), [])
        tokenized = chain.from_iterable(map(self._tokenize, groups))
        for row, scripts in rows:
            sequences = self._assemble(row, list(islice(tokenized, len(scripts))))
            if self._data.train_on_responses == "last":
                sequences = sequences[-1:]
            yield [self._mark(pieces) for pieces in sequences]

    def plain(self, text: str) -> list[int]:
        """The tokens of a text that starts a sequence and uses no template."""
        return self._started(self.tokens(text))

    def tokens(self, text: str) -> list[int]:
        return self._tokenize([[text]])[0][0]

    def _assemble(self, row: Row, tokenized: list[Pieces]) -> list[Pieces]:
        match row, tokenized:
            case Tokenized(pieces), _:
                return [pieces] if pieces and pieces[0] and pieces[-1] else []
            case Pair(), [[prompt], [response]]:
                return [[self._started(prompt), self._ended(response)]]
            case Document(), [_, *_]:
                text = [token for (passage,) in tokenized for token in passage]
                return [[[], self._ended(self._started(text))]]
        return tokenized

    def _started(self, tokens: list[int]) -> list[int]:
        return tokens if tokens[:1] == self._bos else self._bos + tokens

    def _ended(self, tokens: list[int]) -> list[int]:
        return tokens if tokens[-1:] == self.eos else tokens + self.eos

    def _mark(self, pieces: Pieces) -> Tokens:
        arrays = [np.array(piece, np.int32) for piece in pieces]
        least = self._data.train_on_prompts
        for index, array in enumerate(arrays):
            if index % 2:
                is_trained = self._data.train_on_responses == "all" or index == len(arrays) - 1
            else:
                is_trained = least if isinstance(least, bool) else len(array) >= least
            if not is_trained:
                np.invert(array, out=array)
        return np.concatenate(arrays)

    def _tokenize(self, scripts: list[Script]) -> list[Pieces]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        if not self.tokenizer.is_fast:  # It gives no offsets.
            return [self.tokenizer(script, **options)["input_ids"] for script in scripts]
        texts = ["".join(script) for script in scripts]
        encodings = self.tokenizer(texts, **options).encodings
        return [
            _cut(encoding.ids, encoding.offsets, script) if script[1:] else [encoding.ids]
            for encoding, script in zip(encodings, scripts, strict=True)
        ]


def require_encoder(encoder: Encoder | None, name: str) -> Encoder:
    if encoder is None:
        raise TrainwrightError(
            f"training on {name} needs a tokenizer, and none is named",
            cause="config-invalid",
            fix="set `tokenizer` to a name on the hub, a folder or `bytes`",
        )
    return encoder


def _cut(tokens: list[int], offsets: list[tuple[int, int]], script: Script) -> Pieces:
    """A token that lies across the start or the end of a response belongs to the response."""
    cuts = [0]
    for index, seam in enumerate(accumulate(map(len, script[:-1]))):
        if index % 2:
            cuts.append(bisect_left(offsets, seam, cuts[-1], key=itemgetter(0)))
        else:
            cuts.append(bisect_right(offsets, seam, cuts[-1], key=itemgetter(1)))
    return [tokens[start:stop] for start, stop in pairwise([*cuts, len(tokens)])]


def unmarked(marked: Tokens) -> Tokens:
    return np.where(marked < 0, ~marked, marked)
