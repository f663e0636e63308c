"""What a record says beyond its layout: what not to train on, its tools, its template's options."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any

from trainwright.sources.left_out import LeftOut
from trainwright.sources.records.model import TEXT_FLAGS
from trainwright.tokens.example import IGNORE
from trainwright.tokens.layouts import (
    MASKS,
    BadRecord,
    Chat,
    Columns,
    Message,
    Pair,
    Record,
    Row,
    Tokenized,
    are_aligned,
    integers,
    is_empty,
    parsed,
    pieces_of_aligned,
    tokens_and_labels,
)

RECORD_FLAGS = (*TEXT_FLAGS, "kto_tag", "label", "weight")
MESSAGE_FLAGS = ("loss", "masked", *RECORD_FLAGS)
_FLAG_WORDS = {"true": True, "false": False, "yes": True, "no": False}
_PART_FLAGS = ("train_detail", "training_detail")  # Axolotl's.
_CHAT_LAYOUTS = ("messages", "ShareGPT", "conversation")
_THOUGHT_AND_CALL = re.compile(r"(.*</think>\s*)?(.*)", re.S)


def flag(key: str, value: Any) -> bool | None:
    """Whether `value` says to train, if it says so at all. A `label` of 0 or no is a class."""
    text = str(value).strip().lower()
    if key == "label" and text not in ("true", "false"):
        return None
    said = _FLAG_WORDS.get(text)
    with suppress(ValueError):
        said = {0.0: False, 1.0: True}.get(float(text.replace(",", ".")))
    return None if said is None else said != (key == "masked")


def flag_against(columns: Columns, *, as_text: bool) -> str | None:
    """The column that marks the record as not to be trained on."""
    for key in TEXT_FLAGS if as_text else RECORD_FLAGS:
        if key in columns:
            if (wanted := flag(key, columns[key])) is False:
                return key
            if wanted:
                columns.take(key)
    return None


def honour(row: Row, columns: Columns, token_dtype: str, left_out: list[LeftOut]) -> Row:
    if isinstance(row, Tokenized):
        return row if "turns" in columns else _masked(columns, token_dtype, left_out)
    if not isinstance(row, Pair | Chat):
        return row
    options = _options(columns.take("chat_template_kwargs"))
    tools = (isinstance(row, Chat) and row.tools) or _tools(columns) or options.pop("tools", None)
    if isinstance(row, Pair):
        if not tools:
            return replace(row, options=options) if options else row
        row = row.as_chat()
    # In the other layouts, a `weight` of 0 tells the prompt from the response.
    flags = MESSAGE_FLAGS if row.layout in _CHAT_LAYOUTS else MESSAGE_FLAGS[:-1]
    messages, unwanted = list(map(_with_tool_calls, row.messages)), []
    for index, message in enumerate(messages):
        if any(not is_empty(message.get(key)) for key in _PART_FLAGS):
            raise BadRecord("marks parts of a message for training", fix="mark whole messages")
        if any(flag(key, message[key]) is False for key in MESSAGE_FLAGS if key in message):
            if any(flag(key, message.get(key)) is False for key in flags):
                unwanted.append(index)
            if message["role"] == "assistant":
                messages[index] = {**message, "weight": 0}
    return Chat(row.layout, messages, tools or None, options, tuple(unwanted))


def with_integers(chat: Chat) -> Chat:
    """Arrow makes 3 into 3.0 where another tool's argument of that name is 2.5."""

    def restored(value: Any, schema: Any) -> Any:
        schema = schema if isinstance(schema, Mapping) else {}
        if isinstance(value, Mapping):
            known = schema.get("properties") or {}
            return {name: restored(item, known.get(name)) for name, item in value.items()}
        if isinstance(value, list):
            return [restored(item, schema.get("items")) for item in value]
        is_whole = isinstance(value, float) and value.is_integer()
        return int(value) if is_whole and schema.get("type") == "integer" else value

    def call_of(call: Record) -> Record:
        function = call.get("function") or call
        schema = {"properties": {"arguments": schemas.get(function["name"])}}
        whole: Record = restored(
            call, schema if function is call else {"properties": {"function": schema}}
        )
        return whole

    functions = (tool.get("function") or tool for tool in _maps(chat.tools))
    schemas = {function.get("name"): function.get("parameters") for function in functions}
    messages = [
        {**each, "tool_calls": list(map(call_of, each["tool_calls"]))}
        if each.get("tool_calls")
        else each
        for each in chat.messages
    ]
    return replace(chat, messages=messages)


def _options(value: Any) -> dict[str, Any]:
    if is_empty(value := parsed(value)):
        return {}
    if not isinstance(value, Mapping):
        raise BadRecord("has `chat_template_kwargs` that are not a map of names to values")
    return {str(name): option for name, option in value.items()}


def _tools(columns: Columns) -> list[Any]:
    """Beside a prompt and a response, columns of these names may well hold something else."""
    for name in ("tools", "functions"):
        if name in columns and (tools := _maps(columns[name])):
            columns.take(name)
            return list(map(wrapped, tools)) if name == "functions" else tools
    return []


def wrapped(function: Record) -> Record:
    """A tool or a call in OpenAI's form."""
    return function if "function" in function else {"type": "function", "function": function}


def _maps(value: Any) -> list[Record]:
    items = value if isinstance(value := parsed(value), list) else [value]
    return items if all(isinstance(item, Mapping) for item in items) else []


def _with_tool_calls(message: Message) -> Message:
    """A `function_call` is a role to ShareGPT, and a key in OpenAI's older form."""
    if message["role"] == "function_call":
        thought, call = _THOUGHT_AND_CALL.findall(message["content"])[0]
        message = {**message, "role": "assistant", "content": thought, "function_call": call}
    if not is_empty(message.get("tool_calls")):
        return {**message, "tool_calls": _calls(message["tool_calls"], "tool_calls")}
    if not is_empty(message.get("function_call")):
        calls = [
            wrapped(
                {"arguments" if k == "parameters" else k: v for k, v in call.items()}
            )  # Llama's.
            for call in _calls(message["function_call"], "function_call")
        ]
        return {**message, "function_call": None, "tool_calls": calls}
    return message


def _calls(value: Any, key: str) -> list[Record]:
    calls = _maps(value)
    functions = [call.get("function") or call for call in calls]
    is_named = all(isinstance(each, Mapping) and each.get("name") for each in functions)
    if not is_named or not (calls or is_empty(parsed(value))):
        raise BadRecord(
            f"has something other than a tool call in `{key}`",
            fix='write a call as {"name": NAME, "arguments": {...}}',
        )
    return calls


def _masked(columns: Columns, dtype: str, left_out: list[LeftOut]) -> Tokenized:
    tokens, labels = tokens_and_labels(columns, dtype)
    attended = _mask(columns, "attention_mask", len(tokens), dtype)
    left_out.append(LeftOut("tokens", attended.count(0), "their `attention_mask` is 0", ""))
    is_shifted = len(tokens) > 2 and labels[:-1] == tokens[1:]
    if not (is_shifted or are_aligned(tokens, labels)):
        return Tokenized([list(compress(tokens, attended)), labels])
    if any(label not in (token, IGNORE) for token, label in zip(tokens, labels, strict=True)):
        raise BadRecord(
            "has `labels` that differ from its `input_ids`",
            fix=f"make each label {IGNORE} or the token in the same place: training shifts them",
        )
    for name in columns.keys() & MASKS:
        mask = _mask(columns, name, len(tokens), dtype)
        labels = [label if kept else IGNORE for label, kept in zip(labels, mask, strict=True)]
    tokens, labels = list(compress(tokens, attended)), list(compress(labels, attended))
    if pieces := pieces_of_aligned(tokens, labels):
        unanswered = len(tokens) - sum(map(len, pieces))
        left_out.append(LeftOut("tokens", unanswered, "no trained token follows them", ""))
    return Tokenized(pieces)


def _mask(columns: Columns, name: str, length: int, dtype: str) -> list[int]:
    if is_empty(value := columns.take(name)):
        return [1] * length
    mask = integers(value, name, dtype)
    if len(mask) != length:
        raise BadRecord(f"has {length} `input_ids` and {len(mask)} values in `{name}`")
    if not {*mask} <= {0, 1}:
        raise BadRecord(
            f"has values other than 0 and 1 in `{name}`",
            fix="store one example in a record, unpacked, with a mask of 0 and 1",
        )
    return mask
