"""Outline every release of a library."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from archives import releases, sources
from libraries import Library
from outline import Outline, outline


@dataclass
class Release:
    version: str
    modules: set[str] = field(default_factory=set)
    outlines: dict[str, list[Outline]] = field(default_factory=dict)  # Of the source and its stub.
    registries: dict[str, set[str]] = field(default_factory=dict)

    def each_outline(self) -> Iterator[tuple[str, Outline]]:
        return ((module, part) for module, parts in self.outlines.items() for part in parts)


def read(library: Library) -> Iterator[Release]:
    known: dict[str, tuple[object, Outline, dict[str, list[str]]]] = {}  # By path.
    for version, address in releases(library.project, library.since).items():
        release = Release(version)
        for path, stamp, content in sources(address, library.package or library.project):
            if re.search(r"/tests?/|-|\.libs", re.sub(r"\..*\.so", "", path)):
                continue
            parts = path.split(".")[0].removesuffix("/__init__").split("/")
            release.modules.update(".".join(parts[: n + 1]) for n in range(len(parts)))
            if path.endswith(".so") or re.match(library.unread, path.partition("/")[2]):
                continue
            if path not in known or known[path][0] != stamp:
                text = content().decode("utf-8-sig", "replace")
                registries = (entry for entry in library.registries if re.search(entry[1], path))
                listed = {title: re.findall(names, text) for title, _, names in registries}
                try:
                    known[path] = stamp, outline(text, ".".join(path.split("/")[:-1])), listed
                except SyntaxError as error:  # It is for another Python: the last reading stands.
                    print(f"{library.project} {version}: {path}: {error}", file=sys.stderr)
            if path in known:
                release.outlines.setdefault(".".join(parts), []).append(known[path][1])
                for title, names in known[path][2].items():
                    release.registries.setdefault(title, set()).update(names)
        if release.outlines:
            yield release
