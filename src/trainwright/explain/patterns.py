"""Search a line for hundreds of patterns at the cost of splitting it into words.

A pattern is tried only on a line that holds all of its literal words, and is compiled the first
time that happens.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from itertools import count, repeat
from string import ascii_letters
from typing import Any, AnyStr, Generic, TypeVar, cast

T = TypeVar("T")
V = TypeVar("V")
Words = frozenset[bytes]
AND = "(?#and)"  # Between parts that each look at a line from its start.

_LETTERS = bytes(ord(chr(c).lower()) if chr(c) in ascii_letters else 32 for c in range(256))

# `~` stands for a part of a pattern that may hold letters, or may be absent.
_SEPARATOR = re.compile(r"\\[dbsW]|\\[^A-Za-z]")
_WILDCARD = re.compile(r"(?:\\[A-Za-z]|\[[^]]*\]|\.)(?:\+|\{[\d,]*\})?")
_INNER_GROUP = re.compile(
    r"\((?:\?P<\w+>|\?:|(?P<lookaround>\?<?[=!]))?(?P<body>[^()]*)\)(?P<repeat>[?*+]?)"
)
_PLAIN_GROUP = re.compile(r"\([^()]*\)")
_OPTIONAL_LETTER = re.compile(r"([A-Za-z])\?")
_OPTIONAL = re.compile(r".(?:[?*]|\{0)")
_WHOLE_WORD = re.compile(rb"(?<![a-z~])[a-z]+(?![a-z~])")
_LONG_WORD = re.compile(rb"(?<![a-z~])[a-z]{6,}(?![a-z~])")


def words_of(line: bytes) -> Words:
    return frozenset(line.translate(_LETTERS).split())


def lack(words: Words, lines: Iterable[bytes]) -> Iterator[bool]:
    """Whether each line holds none of `words`, with no Python code run for a line."""
    return map(words.isdisjoint, map(bytes.split, map(bytes.translate, lines, repeat(_LETTERS))))


@lru_cache(maxsize=1)  # Several sets of patterns look at each line in turn.
def _words_of_text(text: str) -> Words:
    return words_of(text.encode(errors="replace"))


@cache
def literal_words(pattern: str) -> set[Words]:
    """For each way through the groups of `pattern`, the whole words that a match holds."""
    skeleton = _WILDCARD.sub("~", _SEPARATOR.sub(" ", pattern))
    skeleton = _OPTIONAL_LETTER.sub(r"(\1)?", skeleton)
    wordings = {
        frozenset(_WHOLE_WORD.findall(_OPTIONAL.sub("~", wording).lower().encode()))
        for wording in _wordings(skeleton)
    }
    if not all(wordings):
        raise ValueError(f"every way through {pattern!r} needs a whole word")
    return wordings


def _wordings(skeleton: str) -> set[str]:
    if not (group := _INNER_GROUP.search(skeleton)):
        return set(skeleton.split("|"))
    if group["lookaround"]:
        choices = [""]
    elif group["repeat"] in ("", "?"):
        choices = group["body"].split("|") + [""] * len(group["repeat"])
    else:
        choices = ["~"]
    before, after = skeleton[: group.start()], skeleton[group.end() :]
    return {wording for choice in choices for wording in _wordings(before + choice + after)}


@cache
def compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


def search_parts(pattern: str, text: str) -> re.Match[str] | None:
    """`search`, which compiles what follows an `AND` only if all before it has matched."""
    for part in pattern.split(AND):
        if not (match := compiled(part).search(text)):
            break
    return match


class _Lazy:
    def __init__(self, pattern: Any, flags: int) -> None:
        self._source = pattern, flags

    def __getattr__(self, name: str) -> object:
        return vars(self).setdefault(name, getattr(re.compile(*self._source), name))


def lazy(pattern: AnyStr, flags: int = 0) -> re.Pattern[AnyStr]:
    """`re.compile`, put off until the first use: most logs need few of the patterns."""
    return cast("re.Pattern[AnyStr]", _Lazy(pattern, flags))


def _outside_groups(patterns: list[str]) -> list[bytes]:
    """The text that every match of each holds. It is found for all at once, which is faster."""
    outside, groups = _WILDCARD.sub("~", _SEPARATOR.sub(" ", "\n".join(patterns))), 1
    while groups:
        outside, groups = _PLAIN_GROUP.subn("~", outside)
    lines = _OPTIONAL.sub("~", outside).lower().encode().split(b"\n")
    return [b"" if b"|" in line else line for line in lines]


def _keys_of(patterns: list[str]) -> Iterator[Iterable[bytes]]:
    """For each pattern, words of which every match holds one. A long word is probably rare."""
    for pattern, outside in zip(patterns, _outside_groups(patterns), strict=True):
        if long_words := _LONG_WORD.findall(outside):
            yield [max(long_words, key=len)]
        else:
            yield {max(sorted(words), key=len) for words in literal_words(pattern)}


class WordIndex(Generic[T]):
    """Values, each of which is found by a line that holds all the words of its pattern."""

    def __init__(self, entries: Iterable[tuple[Iterable[bytes], str, T]]) -> None:
        """Each entry is a pattern's keys, the pattern and its value."""
        self._by_key: dict[bytes, list[tuple[str, T]]] = {}
        for keys, pattern, value in entries:
            for key in keys:
                self._by_key.setdefault(key, []).append((pattern, value))
        self._keys = frozenset(self._by_key)
        self._under = cache(self._entries_under)

    def keys(self, wanted: Callable[[T], bool]) -> Words:
        """A line that holds none of these words finds no value that is `wanted`."""
        by_key = self._by_key.items()
        return frozenset(key for key, found in by_key if any(wanted(v) for _, v in found))

    def find(self, words: Words) -> list[T]:
        return [
            value
            for key in words & self._keys
            for shared, pattern, value in self._under(key)
            if shared <= words and any(needed <= words for needed in literal_words(pattern))
        ]

    def _entries_under(self, key: bytes) -> list[tuple[Words, str, T]]:
        """With words that every match holds, which spare most patterns a closer look."""
        entries = self._by_key[key]
        outside = _outside_groups([pattern for pattern, _ in entries])
        shared = (frozenset(_WHOLE_WORD.findall(text)) for text in outside)
        return [(words, *entry) for words, entry in zip(shared, entries, strict=True)]


class Patterns(Generic[T]):
    """Patterns, each with what it means."""

    def __init__(self, entries: Iterable[tuple[str, T]]) -> None:
        self._entries = list(entries)
        patterns = [pattern for pattern, _ in self._entries]
        self._keys = list(_keys_of(patterns))
        self._index = WordIndex(zip(self._keys, patterns, count()))

    @staticmethod
    def of(*patterns: str) -> Patterns[None]:
        return Patterns((pattern, None) for pattern in patterns)

    def entries(self, value: Callable[[T], V]) -> Iterator[tuple[Iterable[bytes], str, V]]:
        """For an index of several sets, with the value that each meaning has there."""
        for keys, (pattern, meaning) in zip(self._keys, self._entries, strict=True):
            yield keys, pattern, value(meaning)

    def matches(self, text: str) -> Iterator[tuple[T, re.Match[str]]]:
        """Every match, in the order of the entries."""
        for position in sorted(set(self._index.find(_words_of_text(text)))):
            pattern, meaning = self._entries[position]
            if match := compiled(pattern).search(text):
                yield meaning, match

    def first(self, text: str) -> re.Match[str] | None:
        return next((match for _, match in self.matches(text)), None)
