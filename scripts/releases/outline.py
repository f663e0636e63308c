"""The names that one Python file defines and imports, read without running it."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_SETS = re.compile(r"\bself\.(\w+)(?:: [^=\n]+)? = ")
_QUOTED = re.compile(r"[\"'](\w+)[\"']")


@dataclass
class Outline:
    defined: set[str] = field(default_factory=set)
    imported: dict[str, str] = field(default_factory=dict)  # With the module that each is from.
    stars: list[str] = field(default_factory=list)
    exported: set[str] = field(default_factory=set)  # `__all__`, if it is all spelt out.
    perhaps: set[str] = field(default_factory=set)  # What a module's `__getattr__` may give.
    bases: dict[str, list[str]] = field(default_factory=dict)
    attributes: dict[str, set[str]] = field(default_factory=dict)  # By class.
    fields: dict[str, set[str]] = field(default_factory=dict)  # By dataclass.
    # By qualified name. A required one is there again with `!`, and `**` takes any.
    parameters: dict[str, set[str]] = field(default_factory=dict)


def outline(text: str, package: str) -> Outline:
    """`package` is the one that the file's relative imports start from."""
    found, lines = Outline(), text.split("\n")
    for node in _statements(ast.parse(text).body):
        found.defined.update(_bound(node))
        if isinstance(node, ast.Import):
            found.imported |= {a.asname or a.name.split(".")[0]: a.name for a in node.names}
        elif isinstance(node, ast.ImportFrom):
            start = package.rsplit(".", node.level - 1)[0] if node.level else ""
            source = ".".join(filter(None, (start, node.module)))
            found.imported |= {a.asname or a.name: source for a in node.names if a.name != "*"}
            found.stars += [source for alias in node.names if alias.name == "*"]
        elif isinstance(node, _Function):
            found.parameters.setdefault(node.name, set()).update(_parameters(node))
        elif isinstance(node, ast.ClassDef):
            _add_class(found, node, "\n".join(lines[node.lineno : node.end_lineno]))
        elif "__all__" in _bound(node) and isinstance(node.value, ast.List | ast.Tuple):
            items = [getattr(item, "value", None) for item in node.value.elts]
            is_changed = re.search(r"__all__( \+=|\.append|\.extend)", text)
            if all(isinstance(item, str) for item in items) and not is_changed:
                found.exported = set(items)
    if "__getattr__" in found.defined:
        found.perhaps = set(_QUOTED.findall(text))
    return found


def _statements(body: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Those of one scope, whichever branch they are in."""
    for node in body:
        if isinstance(node, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _statements(ast.iter_child_nodes(node))
        else:
            yield node


def _bound(node: ast.AST) -> list[str]:
    if isinstance(node, _Function | ast.ClassDef):
        return [node.name]
    targets = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", [])
    parts = (part for target in targets for part in getattr(target, "elts", [target]))
    return [] if isinstance(node, ast.Delete) else [p.id for p in parts if isinstance(p, ast.Name)]


def _add_class(found: Outline, node: ast.ClassDef, source: str) -> None:
    body = list(_statements(node.body))
    found.bases[node.name] = [ast.unparse(b).split("[")[0].split(".")[-1] for b in node.bases]
    found.attributes[node.name] = {*_SETS.findall(source), *(n for s in body for n in _bound(s))}
    if any(re.match(r"[\w.]*(dataclass|config)\b", ast.unparse(d)) for d in node.decorator_list):
        annotated = (part for part in body if isinstance(part, ast.AnnAssign))
        found.fields[node.name] = {name for part in annotated for name in _bound(part)}
    for part in body:
        if isinstance(part, _Function):
            found.parameters.setdefault(f"{node.name}.{part.name}", set()).update(_parameters(part))


def _parameters(function: _Function) -> set[str]:
    given = function.args
    positional = [argument.arg for argument in (*given.posonlyargs, *given.args)]
    keywords = dict(zip((a.arg for a in given.kwonlyargs), given.kw_defaults, strict=True))
    required = positional[: len(positional) - len(given.defaults)]
    required += [name for name, default in keywords.items() if default is None]
    names = {*positional, *keywords, *(f"{name}!" for name in required)}
    for decorator in map(ast.unparse, function.decorator_list):
        if re.match(r"[\w.]*deprecate\w*(kwarg|argument)", decorator):  # It takes the old names.
            names.update(_QUOTED.findall(decorator))
    return names - {"self", "self!", "cls", "cls!"} | ({"**"} if given.kwarg else set())
