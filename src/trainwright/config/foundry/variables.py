"""Merge the overrides, then fill in `${...}`, in that order as llm-foundry does."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import reduce
from typing import Any

from trainwright.config.documents import MOST_BYTES, Document, too_large
from trainwright.config.keys import Ledger
from trainwright.config.trees import KeyPath, Tree, indexed, leaves, merge, nest, plain
from trainwright.findings.text import did_you_mean

_REFERENCE = re.compile(r"\$\{\s*([\w.-]+)(?=[\s\[}])")


def combine(documents: Sequence[Document], overrides: Sequence[Document], ledger: Ledger) -> Tree:
    trees = [_unwrapped(document, ledger) for document in documents]
    tree: Tree = reduce(merge, [*trees, *(override.tree for override in overrides)])
    variables = tree["variables"] if isinstance(tree.get("variables"), dict) else {}
    for override in overrides:
        _reach_variables(override.tree, trees, tree, variables)
    references = set(_REFERENCE.findall(str(tree)))
    borrowed = {name: variables[name] for name in variables if name in references - set(tree)}
    for name in borrowed:
        ledger.say("note", f"${{{name}}} is not defined, so variables.{name} stands in for it")
    _account_for_variables(tree, references | {f"variables.{name}" for name in borrowed}, ledger)
    if _expansion(tree | borrowed) > MOST_BYTES:
        raise too_large(documents[0].name)
    resolved = _resolved(tree | borrowed, ledger)
    return {name: resolved[name] for name in tree}


def _unwrapped(document: Document, ledger: Ledger) -> Tree:
    """A job file of the MosaicML platform holds the config under `parameters`."""
    inner = document.tree.get("parameters")
    if not isinstance(inner, dict):
        return document.tree
    ledger.say("note", f"{document.name} is a platform job: only its `parameters` are read")
    ledger.places.update({path[1:]: at for path, at in document.places.items() if path[1:]})
    outer = [name for name in document.tree if name not in (*inner, "parameters")]
    ledger.verdicts.update({(name,): ("ignored", "it is for the platform") for name in outer})
    return dict.fromkeys(outer) | inner


def _reach_variables(override: Tree, files: list[Tree], tree: Tree, variables: Tree) -> None:
    """`data_local=...`, as the 2023 guides have it, means a later file's variable."""
    for name in override.keys() & variables.keys():
        if not any(name in file for file in files):
            variables[name] = tree.pop(name, variables[name])


def _account_for_variables(tree: Tree, references: set[str], ledger: Ledger) -> None:
    """The 2023 format makes a variable of any top-level key that something refers to."""
    for reference in references:
        path = tuple(reference.split("."))
        if path[0] == "variables" or not isinstance(tree.get(path[0]), dict):
            ledger.verdicts.setdefault(path, ("used", ""))
    ledger.verdicts["variables",] = ("ignored", "nothing refers to this variable")


def _expansion(tree: Tree) -> float:
    """The characters that filling in adds. OmegaConf sets no limit, and each level can double."""
    sizes: dict[str, int] = {}

    def added(text: str) -> int:
        return sum(map(size, _REFERENCE.findall(text)))

    def size(reference: str) -> int:
        if reference not in sizes:
            sizes[reference] = 0  # OmegaConf reports a cycle.
            value: Any = tree
            for name in reference.split("."):
                value = value.get(name) if isinstance(value, dict) else value
            sizes[reference] = len(str(value)) + added(str(value))
        return sizes[reference]

    try:
        return added(str(tree))
    except RecursionError:
        return math.inf


def _resolved(tree: Tree, ledger: Ledger) -> Tree:
    """A value that cannot be filled in is refused, and becomes null."""
    from omegaconf import OmegaConf, errors

    for path, text in _strings(tree):
        try:
            OmegaConf.create({"text": text})
        except errors.GrammarParseError:
            ledger.refuse(path, f"has a malformed reference: {text}")
            tree = merge(tree, nest(path, None))
    root = OmegaConf.create(plain(tree))
    for path, text in _strings(tree):
        try:
            value = OmegaConf.select(root, ".".join(path), throw_on_missing=True)
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True)
        except (errors.OmegaConfBaseException, RecursionError) as error:
            names = [".".join(name) for name, _ in leaves(tree) if name != path]
            wrong = [name for name in _REFERENCE.findall(text) if name not in names]
            hint = did_you_mean(wrong[0], names) if wrong else ""
            ledger.refuse(path, f"{text} cannot be filled in: {str(error).splitlines()[0]}{hint}")
            value = None
        tree = merge(tree, nest(path, value))
    return tree


def _strings(tree: Any, path: KeyPath = ()) -> list[tuple[KeyPath, str]]:
    """The values that OmegaConf would act on: references, and its mark for a missing value."""
    if isinstance(tree, dict | list):
        items = (tree if isinstance(tree, dict) else indexed(tree)).items()
        return [found for name, item in items for found in _strings(item, (*path, name))]
    return [(path, tree)] if isinstance(tree, str) and ("${" in tree or tree == "???") else []
