"""Plain data to typed values and back, guided by annotations."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from trainwright.config.schema import Duration
from trainwright.config.trees import Spelt, plain
from trainwright.findings.text import did_you_mean, format_list

UNKNOWN = "is not a known key"

_LONGEST_QUOTE = 60
_LARGEST: dict[type, float] = {int: 2**64, float: 3e38}  # What torch can hold.
_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    NoneType: "null",
    Duration: "a duration such as 300 steps, 2 epochs, 1B tokens or 3%",
}


class Invalid(ValueError):
    """Everything that is wrong with a value: what to say of each dotted key."""

    def __init__(self, problems: Mapping[str, str]) -> None:
        super().__init__("; ".join(f"{key} {problem}" for key, problem in problems.items()))
        self.problems = dict(problems)


class _WrongKind(Invalid):
    """The value as a whole is not of the kind, so another member of a union may fit."""

    def __init__(self, kind: Any, value: Any, key: str) -> None:
        choices = [choice for member in _members(kind) for choice in _choices(member)]
        hint = did_you_mean(value, choices) if isinstance(value, str) else ""
        super().__init__({key: f"must be {_describe(kind)}, not {quote(value)}{hint}"})


def decode(kind: Any, value: Any, key: str = "") -> Any:
    """`value` as the annotation `kind`, or Invalid with every problem below `key`."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return plain(value)
    if origin in (Union, UnionType):
        return _decode_union(kind, value, key)
    if origin is Annotated:
        with suppress(_WrongKind):
            if arguments[1].holds(decoded := decode(arguments[0], value, key)):
                return decoded
    elif origin is Literal:
        if value in arguments:
            return value
    elif origin is tuple:
        return _decode_tuple(kind, value, key)
    elif origin is Mapping:
        return _decode_mapping(kind, value, key)
    elif kind in _WORDS:
        with suppress(ValueError, OverflowError):
            return _decode_scalar(kind, value)
    else:
        return _decode_section(kind, value, key)
    raise _WrongKind(kind, value, key)


def encode(value: Any, *, brief: bool = False) -> Any:
    """Plain data that decodes to `value`. `brief` leaves out the defaults."""
    if isinstance(value, Duration):
        return str(value)
    if isinstance(value, Mapping):
        return {key: encode(item, brief=brief) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [encode(item, brief=brief) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    return {
        field.name: encode(getattr(value, field.name), brief=brief)
        for field in dataclasses.fields(value)
        if not brief or getattr(value, field.name) != _default(field)
    }


def longhand(kind: Any, value: Any) -> Any:
    """`value` with each shorthand spelt out, and otherwise as it is, valid or not."""
    if get_origin(kind) is tuple:
        item = get_args(kind)[0]
        is_list = isinstance(value, list)
        return [longhand(item, each) for each in value] if is_list else longhand(item, value)
    section = _members(kind)[0]
    if not _is_section(section) or value is None:
        return value
    if not isinstance(value, dict):
        if not hasattr(section, "shorthand") or isinstance(value, bool):
            return value
        value = {section.shorthand: value}
    kinds = field_kinds(section)
    return {name: longhand(kinds.get(name), item) for name, item in value.items()}


def _is_section(kind: Any) -> bool:
    return kind is not Duration and dataclasses.is_dataclass(kind)


def dotted_keys(section: Any, prefix: str = "") -> Iterator[str]:
    """Every key below a section. Those of a list's items follow the list's own name."""
    for name, kind in field_kinds(section).items():
        inner = (*get_args(kind), kind)[0]
        yield from dotted_keys(inner, f"{prefix}{name}.") if _is_section(inner) else [prefix + name]


def _describe(kind: Any) -> str:
    """The words that complete "must be ..."."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType, Literal):
        members = [member for member in _members(kind) if member is not NoneType]
        words = [word for member in members for word in _choices(member) or [_describe(member)]]
        return format_list(words, "or")
    if origin is Annotated:
        return str(arguments[1].words)
    if origin is tuple:
        count = "" if arguments[-1] is ... else f" of {len(arguments)}"
        each = "" if arguments[0] is Any else f", each {_describe(arguments[0])}"
        return f"a list{count}{each}"
    return _WORDS.get(kind, "a map")


def quote(value: Any) -> str:
    """`value` as the user would have typed it, kept short."""
    is_number = isinstance(value, Spelt)
    text = str(value) if is_number else json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."


def _join(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)


@cache
def field_kinds(section: type) -> dict[str, Any]:
    """The annotation of each of a dataclass's fields."""
    hints = get_type_hints(section, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(section)}


def _decode_scalar(kind: type, value: Any) -> Any:
    if type(value) is kind and kind not in (int, float):
        return value
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise ValueError(value)
    if kind is Duration:
        return Duration.parse(str(plain(value)))
    if kind is str:
        return str(value)
    number = value if isinstance(value, int) else float(value)
    if abs(number) < _LARGEST.get(kind, 0) and kind(number) == number:
        return kind(number)
    raise ValueError(value)


def _decode_union(kind: Any, value: Any, key: str) -> Any:
    members = get_args(kind)
    if int in members:  # It takes numbers too, so their spelling does not matter.
        value = plain(value)
    if type(value) in members and not isinstance(value, float):
        return value
    for member in members:
        with suppress(_WrongKind):
            return decode(member, value, key)
    raise _WrongKind(kind, value, key)


def _decode_tuple(kind: Any, value: Any, key: str) -> tuple[Any, ...]:
    kinds = get_args(kind)
    if kinds[-1] is ... and not isinstance(value, list | tuple):
        return () if value is None else (decode(kinds[0], value, key),)
    if kinds[-1] is ...:
        kinds = kinds[:1] * len(value)
    if not isinstance(value, list | tuple) or len(value) != len(kinds):
        raise _WrongKind(kind, value, key)
    items = _decode_each(dict(enumerate(value)), dict(enumerate(kinds)), key)
    return tuple(items.values())


def _decode_mapping(kind: Any, value: Any, key: str) -> dict[Any, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise _WrongKind(kind, value, key)
    name_kind, item_kind = get_args(kind)
    return _decode_each(value, dict.fromkeys(_choices(name_kind) or value, item_kind), key)


def _decode_section(kind: Any, value: Any, key: str) -> Any:
    if not isinstance(value, Mapping) and not isinstance(value := longhand(kind, value), Mapping):
        raise _WrongKind(kind, value, key)
    required = [f.name for f in dataclasses.fields(kind) if _default(f) is dataclasses.MISSING]
    return kind(**_decode_each(value, field_kinds(kind), key, *required))


def _decode_each(
    items: Mapping[Any, Any], kinds: Mapping[Any, Any], key: str, *required: str
) -> dict[Any, Any]:
    decoded = {}
    problems = {_join(key, name): "is missing" for name in required if name not in items}
    for name, item in items.items():
        if name not in kinds:
            problems[_join(key, name)] = UNKNOWN + did_you_mean(str(name), kinds)
            continue
        try:
            decoded[name] = decode(kinds[name], item, _join(key, name))
        except Invalid as error:
            problems.update(error.problems)
    if problems:
        raise Invalid(problems)
    return decoded


def _default(field: dataclasses.Field[Any]) -> Any:
    return (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )


def _members(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _choices(kind: Any) -> list[str]:
    return list(get_args(kind)) if get_origin(kind) is Literal else []
