"""What one release has: its modules' names, classes' attributes and functions' parameters."""

import re
from collections import defaultdict
from functools import cache

from read import Release

Names = dict[str, set[str]]  # By what holds them.


def lasting(name: str) -> str:
    """One name for a class that was made public or respelt, so its members have one history."""
    return re.sub(r"^_(?=[A-Z])", "", name).replace("PretrainedConfig", "PreTrainedConfig")


def of_modules(release: Release) -> tuple[Names, Names]:
    """The names that can be imported from each module, and those of them that belong there."""
    outlines = release.outlines
    has: Names = {}
    own: Names = defaultdict(set)

    def names(module: str) -> set[str]:
        if module not in has:
            found = has[module] = set()
            for outline in outlines.get(module, ()):
                found.update(outline.defined, outline.imported)
                if outline.stars:  # Perhaps from a binary. Elsewhere, `__all__` may be stale.
                    found.update(outline.exported)
                for source in outline.stars:
                    listed = {name for o in outlines.get(source, ()) for name in o.exported}
                    found.update(listed or {name for name in names(source) if name[0] != "_"})
        return has[module]

    for module, parts in outlines.items():
        names(module)
        own[module].update(name for outline in parts for name in outline.defined)
    for module in release.modules:
        package, _, name = module.rpartition(".")
        if package:
            names(package).add(name)
            own[package].add(name)
    return has, own


def of_classes(release: Release) -> tuple[Names, Names]:
    """The same for attributes, and for parameters, whose holders end in `()`. A base has a `^`."""
    own: Names = defaultdict(set)
    bases: Names = defaultdict(set)
    fields: Names = defaultdict(set)
    for _, outline in release.each_outline():
        for found, into in (
            (outline.attributes, own),
            (outline.bases, bases),
            (outline.fields, fields),
        ):
            for name, items in found.items():
                into[lasting(name)].update(map(lasting, items) if into is bases else items)
        for name, parameters in outline.parameters.items():
            own[f"{lasting(name)}()"].update(parameters)

    @cache
    def lineage(name: str) -> set[str]:
        found = {name}
        while more := {base for known in found for base in bases.get(known, ())} - found:
            found |= more
        return found

    has = dict(own)
    for name in bases:
        has[name] = {item for base in lineage(name) for item in own.get(base, ())}
    for name in fields:
        if (init := f"{name}.__init__()") not in own:
            has[init] = {item for base in lineage(name) for item in fields.get(base, ())}
            own[init] = fields[name]
    return has, own
