"""Check that what a conversation holds is in the text that a chat template made of it."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from trainwright.tokens.conventions import MESSAGE_FLAGS, flag
from trainwright.tokens.layouts import Message, Record, is_empty, well_formed
from trainwright.tokens.template import CLOSES, OPENS, REASONING_KEYS, bare, decoded, reasoning_key

_CHECKED_APART = ("role", "content", "tool_calls")
_OF_EVERY_CALL = ("function", "type", "name", "index")


class Missing(NamedTuple):
    what: str
    """In the plural."""
    kind: str | None = None
    """The value of `data.leave_out` that allows it. None if the model learns the same without."""


def thought_and_answer(message: Message) -> tuple[str, str]:
    """An assistant's reasoning, wherever it is stored and without its tags, and what it says."""
    if message["role"] != "assistant":
        return "", message["content"]
    inline, is_closed, answer = message["content"].rpartition(CLOSES)
    key = reasoning_key(message)
    thoughts = (str(message[key]) if key else "", inline.replace(OPENS, "", 1))
    return "\n".join(
        filter(None, map(str.strip, thoughts))
    ), answer.lstrip() if is_closed else answer


def missing_of_message(
    message: Message, text: str, names: Collection[str], *, is_trained: bool
) -> Iterator[Missing]:
    """`names` are those in the template. It may well hide the reasoning of an earlier answer."""
    thought, said = thought_and_answer(message)
    if not has_arrived(said, text):
        beside = " beside tool calls" if message.get("tool_calls") else ""
        yield Missing(f"{message['role']} messages{beside}", "messages")
    if not has_arrived(thought, text):
        what = "passages of reasoning"
        yield Missing(what, "reasoning") if is_trained else Missing(f"{what} in untrained answers")
    for call in message.get("tool_calls", ()):
        yield from _missing_of_call(call, text)
    for key in [key for key in message if key not in _CHECKED_APART]:
        if not _is_used(message, key, text, names):
            yield Missing(f"values of the message key {str(key)[:40]!r}")


def missing_of_tool(tool: Any, text: str) -> Iterator[Missing]:
    """Templates that reword a schema keep its meaning, but seldom each detail."""
    function = bare(tool) if isinstance(tool, Mapping) else {"name": tool}
    if not _holds([function.get("name"), function.get("description")], text):
        yield Missing("tools", "tools")
    elif not _holds(list(_details(function)), text):
        yield Missing("details of tools' schemas")


def has_arrived(said: str, text: str) -> bool:
    """As it is, or else each of its words: a template may trim it, escape it or respace it."""
    said = well_formed(said).strip()
    if said in text or json.dumps(said, ensure_ascii=False)[1:-1] in text:
        return True
    words = {*(re.findall(r"\w+", said) or re.findall(r"\S", said))}
    return all(word in text or json.dumps(word)[1:-1] in text for word in words)


def _is_used(message: Message, key: str, text: str, names: Collection[str]) -> bool:
    value, is_answer = message[key], message["role"] == "assistant"
    if key in MESSAGE_FLAGS and (wanted := flag(key, value)) is not None:
        return is_answer or not wanted
    if key in REASONING_KEYS and is_answer and value == message.get(reasoning_key(message) or key):
        return True
    return is_empty(value) or (key in names and _holds(value, text))


def _missing_of_call(call: Record, text: str) -> Iterator[Missing]:
    function = bare(call)
    rest = {k: v for k, v in (dict(call) | dict(function)).items() if k not in _OF_EVERY_CALL}
    ids = {"id": rest.pop("id", None)}
    arguments, rest = (
        (rest.pop("arguments"), rest) if "arguments" in rest else ([*rest.values()], {})
    )
    has_arguments = _holds(arguments, text) or _holds(decoded(arguments), text)
    if not (has_arguments and _holds(function["name"], text)):
        yield Missing("tool calls", "tool_calls")
        return
    for key, value in (ids | rest).items():
        if not _holds(value, text):
            yield Missing(f"values of the tool call key {str(key)[:40]!r}")


def _holds(value: Any, text: str) -> bool:
    """All its keys, texts and numbers. Templates spell true, null and NaN in many ways."""
    if isinstance(value, Mapping):
        return _holds([*value, *value.values()], text)
    if isinstance(value, list | tuple):
        return all(_holds(item, text) for item in value)
    is_constant = not isinstance(value, str) and str(value).lstrip("-").isalpha()
    return is_constant or has_arrived(str(value), text)


def _details(schema: Any) -> Iterator[Any]:
    """What a JSON schema says, without the words of JSON Schema itself."""
    if isinstance(schema, Mapping):
        for key, value in schema.items():
            if key == "properties" and isinstance(value, Mapping):
                yield from (*value, *_details([*value.values()]))
            elif key != "type" or not isinstance(value, str):
                yield from _details(value)
    elif isinstance(schema, list):
        for item in schema:
            yield from _details(item)
    else:
        yield schema
