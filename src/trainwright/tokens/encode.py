"""Turn recognised records into tokens, each marked as trained or not."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from importlib.metadata import version
from itertools import accumulate, chain, islice, pairwise
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash

from trainwright.config.schema import Data
from trainwright.findings import TrainwrightError
from trainwright.sources.records.text import passages
from trainwright.tokens.chat import ChatTemplate, Rendering, Script
from trainwright.tokens.example import Tokens
from trainwright.tokens.layouts import BadRecord, Chat, Document, Pair, Row, Templated, Tokenized

if TYPE_CHECKING:
    from tokenizers import Encoding
    from transformers import PreTrainedTokenizerBase


Pieces = list[list[int]]
"""The tokens of prompts and responses in turn."""

_SCRIPTS_AT_ONCE = 256
_MOST_MESSAGES = 2000  # Finding each answer renders all that comes before it.
_MOST_CHARACTERS = 10_000_000  # A tokenizer takes some 350 bytes of memory a token.


class Encoded(NamedTuple):
    sequences: list[Tokens]
    rendering: Rendering
    unknown: int
    """The characters for which the tokenizer has no token."""


class Encoder:
    """Gives marked tokens: a trained token is its id, and any other is `~id`, so negative."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, data: Data) -> None:
        self.tokenizer, self._data = tokenizer, data
        has_template = bool(tokenizer.chat_template)
        self._wraps_pairs = {"auto": has_template, "chat": True, "plain": False}[data.prompt_style]
        first = tokenizer("a")["input_ids"][:1]
        self._bos: list[int] = first if first == [tokenizer.bos_token_id] else []
        self.eos: list[int] = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.leave_out = data.leave_out
        self._unknown = UnknownText(tokenizer)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.leave_out)

    @cached_property
    def choices(self) -> str:
        """All that decides the tokens, besides the records and the tokenizer's rules."""
        data = self._data
        masks = (data.train_on_responses, data.train_on_prompts, sorted(data.leave_out))
        return repr((self.tokenizer.chat_template, self._wraps_pairs, masks))

    @cached_property
    def fingerprint(self) -> str:
        """All that decides the tokens, besides the records."""
        tokenizer = self.tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
        # Such as `split_special_tokens`, which the rules do not hold.
        switches = sorted(item for item in tokenizer.init_kwargs.items() if type(item[1]) is bool)
        code = (type(tokenizer).__name__, version("transformers"), version("tokenizers"))
        text = (self.choices, tokenizer.special_tokens_map, self._bos, rules, switches, code)
        return xxhash.xxh3_128_hexdigest(repr(text).encode())

    def keep_template(self, extended: bool) -> None:
        """Give the tokenizer the template that is trained with, for the export to carry it."""
        self.tokenizer.chat_template = self.template.source(extended=extended)

    def styled(self, row: Row) -> Row:
        """A pair becomes a chat where the chat template is to be used, and has not been."""
        if not (isinstance(row, Pair) and self._wraps_pairs):
            return row
        if self.template.has_written(row.prompt + row.response):
            answer = self.template.without_end(row.response.rstrip())
            return Templated(row.layout, row.prompt, answer, row.system, row.prompt, row.options)
        return row.as_chat() if type(row) is Pair else row

    def render(self, row: Row) -> Rendering:
        match row:
            case Chat(_, messages):
                _require_at_most(_MOST_MESSAGES, len(messages), "messages")
                characters = sum(len(message["content"]) for message in messages)
                _require_at_most(_MOST_CHARACTERS, characters, "characters")
                rendering = self.template.render(row)
                rendering.is_corrected |= bool(rendering.unwanted and self._data.train_on_prompts)
                return rendering
            case Pair() if row.prompt.strip() and row.response.strip():
                has_end = self.eos and row.response.rstrip().endswith(self.tokenizer.eos_token)
                answer = row.response.rstrip() if has_end else row.response
                rendering = Rendering([[row.plain_prompt], [answer]])
                rendering.is_corrected = answer != row.response
                if isinstance(row, Templated):
                    script = [row.prompt, row.response + self.template.end_of_turn]
                    rendering = Rendering([script], is_corrected=True)
                    why = "their prompt has the chat template already"
                    rendering.leave("system messages", why, row.system not in row.prompt)
                _require_at_most(_MOST_CHARACTERS, rendering.characters, "characters")
                why = "no chat template is used"
                rendering.leave("values in `chat_template_kwargs`", why, len(row.options))
                return rendering
            case Document() if row.text.strip():
                return Rendering([[passage.text] for passage in passages([row.text])])
        return Rendering()

    def encode(self, rows: Sequence[tuple[Row, Rendering]]) -> Iterator[Encoded]:
        """The sequences of each row. Many are tokenized at once, on all cores."""
        waiting = (script for _, rendering in rows for script in rendering.scripts)
        groups = iter(lambda: list(islice(waiting, _SCRIPTS_AT_ONCE)), [])
        tokenized = chain.from_iterable(map(self._tokenize, groups))
        for row, rendering in rows:
            scripts = list(islice(tokenized, len(rendering.scripts)))
            sequences = [
                self._mark(pieces, {piece for script, piece in rendering.unwanted if script == n})
                for n, pieces in enumerate(self._assemble(row, [pieces for pieces, _ in scripts]))
            ]
            if self._data.train_on_responses == "last" and sequences[1:]:
                why = "data.train_on_responses is last, and the chat template rewrites them"
                rendering.leave("earlier answers as they were given", why, len(sequences) - 1)
                sequences = sequences[-1:]
            yield Encoded(sequences, rendering, sum(unknown for _, unknown in scripts))

    def plain(self, text: str) -> list[int]:
        """The tokens of a text that starts a sequence and uses no template."""
        return self._started(self.tokens(text))

    def tokens(self, text: str) -> list[int]:
        (((tokens,), _),) = self._tokenize([[text]])
        return tokens

    def _assemble(self, row: Row, tokenized: list[Pieces]) -> list[Pieces]:
        match row, tokenized:
            case Tokenized(pieces), _:
                return [pieces] if pieces and pieces[0] and pieces[-1] else []
            case Templated(), [[prompt, response]]:
                return [[self._started(prompt), response]]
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

    def _mark(self, pieces: Pieces, unwanted: Collection[int]) -> Tokens:
        arrays = [np.array(piece, np.int32) for piece in pieces]
        least = self._data.train_on_prompts
        for index, array in enumerate(arrays):
            if index % 2:
                is_trained = self._data.train_on_responses == "all" or index == len(arrays) - 1
            else:
                is_trained = least if isinstance(least, bool) else len(array) >= least
            if not is_trained or index in unwanted:
                np.invert(array, out=array)
        return np.concatenate(arrays)

    def _tokenize(self, scripts: list[Script]) -> list[tuple[Pieces, int]]:
        """Each script's tokens, and how many of its characters have none."""
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        texts = ["".join(script) for script in scripts]
        if self.tokenizer.is_fast:
            encodings = self.tokenizer(texts, **options).encodings
            tokenized = [
                _cut(encoding.ids, encoding.offsets, script) if script[1:] else [encoding.ids]
                for encoding, script in zip(encodings, scripts, strict=True)
            ]
        else:  # It gives no offsets.
            encodings = [None] * len(scripts)
            tokenized = [self.tokenizer(script, **options)["input_ids"] for script in scripts]
        unknown = map(self._unknown.count, texts, tokenized, encodings)
        return list(zip(tokenized, unknown, strict=True))


class NoTokenizerError(TrainwrightError):
    """The data needs one, and there is none."""


def require_encoder(encoder: Encoder | None, name: str) -> Encoder:
    if encoder is None:
        raise NoTokenizerError(
            f"training on {name} needs a tokenizer, and none is named",
            cause="config-invalid",
            fix="set `tokenizer` to a name on the hub, a folder or `bytes`",
        )
    return encoder


def _require_at_most(most: int, count: int, what: str) -> None:
    if count > most:
        raise BadRecord(f"has more than {most:,} {what}", fix="split it into shorter records")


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


class UnknownText:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        model = tokenizer.backend_tokenizer.model if tokenizer.is_fast else None
        self._name: str | None = getattr(model, "unk_token", None) or tokenizer.unk_token
        self._id: Any = tokenizer.convert_tokens_to_ids(self._name) if self._name else None
        self._tried: set[str] = set()
        self._dropped: set[str] = set()

    def count(self, text: str, pieces: list[list[int]], encoding: Encoding | None) -> int:
        """The characters of `text` that its tokens, `pieces`, do not hold."""
        characters = set(text)
        self._dropped.update(filter(self._is_dropped, characters - self._tried))
        self._tried |= characters
        count = sum(map(text.count, characters & self._dropped))
        if not self._name:
            return count
        # A text may well hold the unknown token itself, which is often the EOS too.
        unknown = sum(piece.count(self._id) for piece in pieces) - text.count(self._name)
        if unknown <= 0 or encoding is None:
            return count + max(unknown, 0)
        tokens = zip(encoding.ids, encoding.offsets, strict=True)
        spans = (text[slice(*span)].strip() for token, span in tokens if token == self._id)
        return count + sum(len(span) for span in spans if span != self._name)

    def _is_dropped(self, character: str) -> bool:
        """BPE with no unknown token skips what is not in its vocabulary."""
        tokens = self._tokenizer.encode(character, add_special_tokens=False)
        return not character.isspace() and not str(self._tokenizer.decode(tokens)).strip()
