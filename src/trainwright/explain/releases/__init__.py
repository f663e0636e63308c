"""In which releases of a library a name exists, from the tables that `make releases` writes.

A line of `PROJECT.txt` is about one holder of names: a module, a class, a function with
`()`, or a registry. Tabs part its groups. A group is releases, as in `-0.3,0.9-1.2,2.0-`, and the
names that are in just those. `NAME!` is a required parameter, `NAME>MODULE` has moved there, and a
group that begins with `^` lists the holder's bases. Names that never came or went are left out.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Fact:
    project: str
    holder: str
    name: str
    spans: tuple[tuple[str, str], ...]  # First and last releases; "" where there is no bound.
    moved_to: str = ""

    @property
    def package(self) -> str:
        return self.project.replace("-", "_")

    @property
    def is_new(self) -> bool:
        """Whether it came, and is still there."""
        return not self.spans[-1][1]

    @property
    def label(self) -> str:
        if self.holder.endswith("()"):
            return f"the argument `{self.name}` of `{self.holder[:-2].removesuffix('.__init__')}`"
        is_registry = self.holder in ("model_type", "model class", "architecture")
        return f"the model `{self.name}`" if is_registry else f"`{self.holder}.{self.name}`"

    def holds_in(self, version: str) -> bool:
        def numbers(text: str, like: str) -> list[int]:
            return [*map(int, re.findall(r"\d+", text)), 0][: like.count(".") + 1]

        return any(
            (not first or numbers(first, first) <= numbers(version, first))
            and (not last or numbers(version, last) <= numbers(last, last))
            for first, last in self.spans
        )


@cache
def _tables() -> dict[str, str]:
    return {path.stem: path.read_text("utf-8") for path in sorted(FOLDER.glob("*.txt"))}


def _lines(holder: str) -> Iterator[tuple[str, str, list[str]]]:
    for project, table in _tables().items():
        for line in re.findall(rf"\n(?:{holder})\t.*", table):
            found, *groups = line[1:].split("\t")
            yield project, found, groups


def facts(holder: str, name: str) -> list[Fact]:
    """What is known of the names and holders that these patterns match."""
    found: dict[tuple[str, ...], Fact] = {}
    for project, matched, groups in _lines(holder):
        for group in (group for group in groups if group[0] != "^"):
            bounds = (span.partition("-") for span in group.partition(" ")[0].split(","))
            spans = tuple((first, last) for first, _, last in bounds)
            for listed, mark, moved in re.findall(rf" ({name})(!?)(>\S*)?(?!\S)", group):
                home = moved and f"{matched.partition('.')[0]}.{moved[1:]}".rstrip(".")
                if not (mark and (project, matched, listed) in found):  # Both, if they differ.
                    fact = Fact(project, matched, listed.rstrip("!"), spans, home)
                    found[project, matched, listed] = fact
    return list(found.values())


def bases(holder: str) -> list[str]:
    groups = (group for _, _, groups in _lines(re.escape(holder)) for group in groups)
    return [base for group in groups if group[0] == "^" for base in group.split()[1:]]
