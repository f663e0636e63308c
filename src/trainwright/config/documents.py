"""Config files and `key=value` overrides, as trees that remember where each key stood."""

from __future__ import annotations

import io
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import yaml

from trainwright.config.trees import KeyPath, Tree, nest, spelt
from trainwright.findings import TrainwrightError
from trainwright.findings.errors import missing_file
from trainwright.findings.text import format_bytes
from trainwright.storage.decoding import MARKED, as_utf8
from trainwright.storage.errors import invalid
from trainwright.storage.files import explained

COMMAND_LINE = "command line"  # The place of an override.
MOST_BYTES = 1 << 20
MOST_VALUES = 100_000  # Aliases let a small file stand for far more.
DEEPEST = 32

_OVERRIDE = re.compile(r"(?P<key>[\w-]+(?:\.[\w-]+|\[\d+\])*)=(?P<value>.*)", re.DOTALL)
_MEANT_AS_YAML = re.compile(r"""\s*(?:[\[{"']|!!|(?:- .*|[|>][-+]?)\n)""")
_MARKDOWN_FENCE = re.compile(r"\A\s*```\w*|```\s*\Z")  # Around a config pasted from a page.
# The no-break spaces of a pasted page, where YAML would take them as part of a key or a value.
_PASTED_SPACE = re.compile(r"(?m)^[ \t\xa0]+|(?<=:)\xa0+|\xa0+(?=#|\r?$)")
# What to do about PyYAML's commonest complaints.
_SYNTAX_FIXES = {
    "expected ':'": "write `key: value`, with a space after the colon",
    "mapping values": "check its indent, and the space after the colon in the line above; "
    "put a value that holds `: ` in quotes",
    "expected <block end>": "indent it as far as the keys beside it, and quote a value whole",
    "escape": "use single quotes, within which a backslash is itself",
    "another document": "keep one config in a file, and name several files to merge them",
}


@dataclass(frozen=True)
class Document:
    name: str
    tree: Tree
    places: Mapping[KeyPath, str] = field(default_factory=dict)  # `file:line` of each key.
    repeated: tuple[KeyPath, ...] = ()  # Keys written twice in one map; the last is in `tree`.
    anchors: frozenset[str] = frozenset()  # Top-level keys whose value an alias repeats.


class _Loader(yaml.SafeLoader):
    """Reads scalars as YAML 1.2 does: `1e-4` is a number, `010` ten, and a date or a time text."""

    def construct_number(self, node: yaml.ScalarNode) -> object:
        text = node.value
        if ":" in text:
            return text
        if node.tag.endswith("float"):
            return spelt(self.construct_yaml_float(node), text)
        is_decimal = text.lstrip("+-").replace("_", "").isdecimal()
        return spelt(
            int(text.replace("_", "")) if is_decimal else self.construct_yaml_int(node), text
        )


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would read as a number."""


_EXPONENT = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, "-+.0123456789")
for _tag in ("int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_number)
for _tag in ("timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def read_document(name: str, folder: str | None = None) -> Document:
    """Read a YAML or JSON file. Its suffix may be left out, as GPT-NeoX allows."""
    path = _locate(os.path.expanduser(os.path.join(folder or "", name)))
    with explained("read", path), open(path, "rb") as file:
        raw = file.read(MOST_BYTES + 1)
    if len(raw) > MOST_BYTES:
        raise invalid(f"{path} is over {format_bytes(MOST_BYTES)}", "name a config, not data")
    document = _parse(path, _text(raw, path))
    if not isinstance(document.tree, dict) or not document.tree:
        raise invalid(f"{path} holds no settings", "write one `key: value` a line")
    return document


def to_yaml(tree: Tree) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


def is_override(word: str) -> bool:
    return _OVERRIDE.fullmatch(word) is not None and not os.path.isfile(word)


def read_override(word: str) -> Document:
    """`a.b=3` as the tree {a: {b: 3}}. The value is YAML, or text where it cannot be."""
    key, _, text = word.partition("=")
    path = tuple(re.findall(r"[\w-]+", key))
    value: Any = text
    try:
        parsed: Any = _parse(f"the override {key}", text).tree
    except TrainwrightError:
        if text.startswith("["):
            raise
    else:  # Bare words stay as typed, whatever YAML makes of a `: ` or a ` #` in them.
        is_word = not isinstance(parsed, str | list | dict) and "#" not in text
        if is_word or parsed == text.strip() or _MEANT_AS_YAML.match(text):
            value = parsed
    return Document(word, nest(path, value), {path: COMMAND_LINE})


def _locate(path: str) -> str:
    for candidate in (path, f"{path}.yml", f"{path}.yaml"):
        if os.path.exists(candidate) and not os.path.isdir(candidate):
            return candidate
    if os.path.isdir(path):
        return path  # Opening it gives the error that says so.
    raise missing_file(path, "the config")


def _text(raw: bytes, path: str) -> str:
    text = b"".join(as_utf8(io.BytesIO(raw), path, None, may_guess=True)).decode(
        "utf-8-sig", MARKED
    )
    text = _MARKDOWN_FENCE.sub("", text.rstrip("\x1a"))  # 1A is DOS's mark for a file's end.
    return _PASTED_SPACE.sub(lambda spaces: spaces[0].replace("\xa0", " "), text)


def _parse(name: str, text: str) -> Document:
    try:
        try:
            return _load(name, text)
        except yaml.scanner.ScannerError:  # Only now: a tab within a string is the user's text.
            return _load(name, _without_tabs(text))
    except TrainwrightError:
        raise
    except yaml.MarkedYAMLError as error:
        raise _bad_syntax(name, text, error) from None
    except (yaml.YAMLError, ValueError, LookupError) as error:
        raise invalid(f"{name} is not YAML: {error}", "name a YAML or JSON config") from None
    except RecursionError:
        raise too_large(name) from None


def _load(name: str, text: str) -> Document:
    loader = _Loader(text)
    node = loader.get_single_node()
    document = _survey(node, name)
    return replace(document, tree=_with_text_keys(node and loader.construct_document(node)))


def _without_tabs(text: str) -> str:
    """YAML forbids them between its tokens. One in an indent counts as a level."""
    level = min(map(len, re.findall(r"(?m)^ +(?=[^\s#])", text)), default=2)
    text = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(level), text)
    return re.sub(r"(?m)(?<=:)\t+|\t+(?=#|\r?$)", " ", text)


def _bad_syntax(name: str, text: str, error: yaml.MarkedYAMLError) -> TrainwrightError:
    problem = (error.problem or "").removeprefix("but ")
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    began = error.context_mark.line + 1 if error.context_mark else line
    if error.context == "while scanning a simple key":  # It is noticed only in the next line.
        line = began
    elif began != line and "block" not in problem:
        problem += f" (in what line {began} began)"
    fix = next((fix for sign, fix in _SYNTAX_FIXES.items() if sign in problem), "mend that line")
    if re.search(r"(?m)^ *\t", text) and re.search(r"(?m)^ +\S", text):
        fix = "indent with spaces alone: the file mixes them with tabs"
    return invalid(f"{name}:{line} is not valid YAML: {problem}", fix)


def _survey(root: yaml.Node | None, name: str) -> Document:
    """All but the values. It also holds the document to the limits."""
    places: dict[KeyPath, str] = {}
    repeated: list[KeyPath] = []
    pending: list[tuple[KeyPath, yaml.Node | None]] = [((), root)]
    for path, node in pending:
        if len(path) > DEEPEST or len(pending) > MOST_VALUES:
            raise too_large(name)
        if isinstance(node, yaml.SequenceNode):
            pending += [((*path, str(index)), item) for index, item in enumerate(node.value)]
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            inner = (*path, str(key.value) if isinstance(key, yaml.ScalarNode) else "?")
            if inner in places and key.value != "<<":
                repeated.append(inner)
            places[inner] = f"{name}:{key.start_mark.line + 1}"
            pending.append((inner, value))
    scalars = (node.value for _, node in pending if isinstance(node, yaml.ScalarNode))
    if sum(map(len, scalars)) > MOST_BYTES:
        raise too_large(name)
    uses = Counter(id(node) for _, node in pending)
    anchors = frozenset(path[0] for path, node in pending if len(path) == 1 and uses[id(node)] > 1)
    return Document(name, {}, places, tuple(repeated), anchors)


def _with_text_keys(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {str(name): _with_text_keys(value) for name, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [_with_text_keys(item) for item in tree]
    return tree if isinstance(tree, str | int | float | None) else str(tree)


def too_large(name: str) -> TrainwrightError:
    return invalid(
        f"{name} nests deeper than {DEEPEST} levels, or expands to over {MOST_VALUES:,} values "
        f"or {format_bytes(MOST_BYTES)}",
        "name a config, and let no alias or reference repeat others without end",
    )
