"""Find the text that a tokenizer turns into its unknown token, or into nothing at all."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenizers import Encoding
    from transformers import PreTrainedTokenizerBase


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
