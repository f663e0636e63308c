"""Nested maps and lists, as a config file holds them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import Any

KeyPath = tuple[str, ...]
Tree = dict[str, Any]


class Spelt:
    """A number that remembers how it was typed, for a key that wants text: `1.10`, `2024_01`."""

    text: str

    def __str__(self) -> str:
        return self.text


class _SpeltInt(Spelt, int): ...


class _SpeltFloat(Spelt, float): ...


def spelt(number: float, text: str) -> Spelt:
    value = _SpeltInt(number) if isinstance(number, int) else _SpeltFloat(number)
    value.text = text
    return value


def plain(tree: Any) -> Any:
    """With Python's own numbers, for other libraries."""
    if isinstance(tree, dict):
        return {name: plain(value) for name, value in tree.items()}
    if isinstance(tree, list):
        return [plain(item) for item in tree]
    return tree.real if isinstance(tree, _SpeltInt | _SpeltFloat) else tree


def nest(path: KeyPath, value: Any) -> Any:
    return reduce(lambda inner, name: {name: inner}, reversed(path), value)


def indexed(items: list[Any]) -> Tree:
    return {str(index): item for index, item in enumerate(items)}


def merge(base: Any, change: Any) -> Any:
    """Maps merge, a map of indices changes a list's items, and all else is replaced."""
    if not isinstance(change, dict):
        return change
    if isinstance(base, dict):
        is_lone_item = base and not any(map(str.isdecimal, base))  # Written in place of its list.
        if is_lone_item and change.keys() in ({"0"}, {"1"}):
            return merge([base], change)
        return base | {name: merge(base.get(name), value) for name, value in change.items()}
    if isinstance(base, list) and change and change.keys() <= indexed([*base, None]).keys():
        items = indexed(base)
        items |= {name: merge(items.get(name), value) for name, value in change.items()}
        return list(items.values())
    return change


def leaves(tree: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Every value that is not a map with keys of its own."""
    if isinstance(tree, dict) and (tree or not path):
        for name, value in tree.items():
            yield from leaves(value, (*path, name))
    else:
        yield path, tree
