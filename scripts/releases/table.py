"""From what each release has to a table, in the form that explain/releases.py describes."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

import names
from libraries import Library
from read import Release

_TRIVIAL = re.compile(r"__\w+__$|_?.{0,2}!?$|\*\*|logger$|TF_?[A-Z]|FLAX_|Flax|.*(_tf_|_flax_)")
_PLAIN = re.compile(
    r"(object|ABC|\w*Enum|Generic|Protocol|Module|NamedTuple|TypedDict|Function|\w*Error)\b|[a-z]"
)


class History:
    """The releases, as bits, in which each holder and each of its names exist."""

    def __init__(self) -> None:
        self.holders: dict[str, int] = defaultdict(int)
        self.names: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        self.unsure: dict[tuple[str, str], int] = defaultdict(int)
        self.own: names.Names = defaultdict(set)

    def add(self, bit: int, has: names.Names, own: names.Names) -> None:
        for holder, found in has.items():
            self.holders[holder] |= bit
            for name in found:
                self.names[holder][name] |= bit
            self.own[holder] |= own.get(holder, set())

    def drifted(self, holder: str) -> dict[str, int]:
        found, exists = self.names[holder], self.holders[holder]
        drifted = {}
        for name in self.own[holder] & found.keys():
            bits = found[name] | self.unsure.get((holder, name), 0)
            # A `__getattr__` that names it to the end may do so only to say that it is gone.
            is_unclear = found[name].bit_length() < bits.bit_length() == exists.bit_length()
            accepted = bits if name.endswith("!") else bits | found.get("**", 0)
            if accepted != exists and not (is_unclear or _TRIVIAL.match(name)):
                drifted[name] = bits
        return drifted


class Table:
    def __init__(self, library: Library, releases: list[Release]) -> None:
        self._library, self._last = library, releases[-1]
        self._versions = [release.version for release in releases]
        self._modules = {module for release in releases for module in release.modules}
        self._packages = {module.rpartition(".")[0] for module in self._modules}
        self._homes = _homes(self._last)
        self._history = History()
        self._offered: set[str] = set()  # By any package.
        self._imported: set[str] = set()  # By one module from another.
        self._listed: set[tuple[str, str]] = set()  # Left to a registry.
        self._bases: names.Names = defaultdict(set)
        for place, release in enumerate(releases):
            self._add(release, 1 << place)

    def __str__(self) -> str:
        first, *_, last = self._versions
        heading = f"# {self._library.project} {first} to {last}. Written by `make releases`."
        lines = ([holder, *self._groups(holder)] for holder in sorted(self._history.holders))
        return "\n".join((heading, *("\t".join(line) for line in lines if line[1:]))) + "\n"

    def _add(self, release: Release, bit: int) -> None:
        has, own = names.of_modules(release)
        for module, outline in release.each_outline():
            inner = {n: source for n, source in outline.imported.items() if source in self._modules}
            self._imported.update(inner)
            if module in self._packages:
                own[module] |= has[module] - (outline.imported.keys() - inner.keys())
                self._offered |= own[module]
                listed = (
                    n for n, source in inner.items() if re.search(self._library.listed, source)
                )
                self._listed.update((module, name) for name in listed)
            elif re.fullmatch(self._library.whole, module):
                own[module].update(inner)
            for name in outline.perhaps:
                self._history.unsure[module, name] |= bit
            for written, bases in outline.bases.items():
                name, lasting = names.lasting(written), [*map(names.lasting, bases)]
                self._bases[name].update(lasting)
                if written in outline.fields:
                    self._bases[f"{name}.__init__()"].update(f"{b}.__init__()" for b in lasting)
        self._history.add(bit, has, own)
        self._history.add(bit, *names.of_classes(release))
        self._history.add(bit, release.registries, release.registries)

    def _groups(self, holder: str) -> Iterator[str]:
        groups = defaultdict(list)
        drifted = self._history.drifted(holder)
        for name, bits in sorted(drifted.items()):
            if self._keeps(holder, name) and drifted.get(f"{name}!") != bits:
                spans = ",".join(_spans(bits, self._history.holders[holder], self._versions))
                has_gone = holder in self._modules and bits.bit_length() < len(self._versions)
                groups[spans].append(name + self._new_home(name) if has_gone else name)
        yield from (" ".join((spans, *found)) for spans, found in sorted(groups.items()))
        bases = sorted(base for base in self._bases[holder] - {holder} if not _PLAIN.match(base))
        if bases and self._keeps(holder, "any"):
            yield " ".join(("^", *bases))

    def _new_home(self, name: str) -> str:
        homes = self._homes.get(name, [])
        is_compound = re.search(r"[a-zA-Z\d][A-Z_]", name)  # A plain word recurs by chance.
        is_clear = is_compound and len(homes) == 1 and "._" not in homes[0]
        return f">{homes[0].partition('.')[2]}" if is_clear else ""

    def _keeps(self, holder: str, name: str) -> bool:
        library = self._library
        if holder in self._modules:
            if not re.fullmatch(library.modules, holder) or (holder, name) in self._listed:
                return False
            if f"{holder}.{name}" in self._modules or re.fullmatch(library.whole, holder):
                return True
            return name[0] != "_" if holder in self._packages else name in self._imported
        head, _, method = holder.removesuffix("()").partition(".")
        if holder in self._last.registries or re.fullmatch(library.central, head):
            return True
        is_public = not (name.startswith("_") or method.startswith("_")) or method == "__init__"
        return library.has_members and head in self._offered and is_public


def _homes(release: Release) -> dict[str, list[str]]:
    """The modules that define each name, or that hold a module of that name."""
    homes = defaultdict(list)
    for module, own in names.of_modules(release)[1].items():
        for name in own:
            homes[name].append(module)
    return homes


def _spans(bits: int, holder: int, versions: list[str]) -> Iterator[str]:
    """A span has no start if the holder came with it, and no end if the last release has it."""
    places = [place for place in range(len(versions)) if holder >> place & 1]
    for has, run in groupby(places, lambda place: bits >> place & 1):
        if has:
            first, *_, last = [*run] * 2
            start = "" if first == places[0] else re.sub(r"(\.\d+)\.0$", r"\1", versions[first])
            yield f"{start}-{'' if last == len(versions) - 1 else versions[last]}"
