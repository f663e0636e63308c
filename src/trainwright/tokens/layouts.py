"""Recognise the ways in which people lay out finetuning records.

Checkpoints know their data by a hash of each row's `repr`. To rename a row's class or field, or to
read a record differently, stops the runs on such data from resuming.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from trainwright.findings.text import format_list
from trainwright.tokens.example import IGNORE

Record = Mapping[str, Any]
Message = dict[str, Any]

# The columns that can hold each part, in order of preference.
_MESSAGES = ("messages", "conversations", "conversation")
_PROMPT = ("instruction", "prompt", "question", "query", "problem", "user", "input")
_CONTEXT = ("input", "context")
_RESPONSE = ("response", "completion", "output", "answer", "solution", "assistant", "target")
_SYSTEM = ("system", "system_prompt")
KNOWN_COLUMNS = ("text", *_MESSAGES, *_PROMPT, *_RESPONSE)

_ROLES = {
    "system": "system",
    "developer": "system",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "bing", "bard"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_SURROGATE = re.compile("[\ud800-\udfff]")
_WRITTEN_MESSAGES = re.compile(
    rf"""\[\s*\{{\s*(["']content["'].*?)?["']role["']\s*:\s*["']({"|".join(_ROLES)})["']""",
    re.S | re.I,
)
IN_CELLS = "messages in cells"


class BadRecord(Exception):
    """What is wrong with a record, in words that follow its name."""

    def __init__(self, problem: str, fix: str = "mend or remove that record") -> None:
        super().__init__(problem)
        self.fix = fix


class Doubt(NamedTuple):
    """Why a record that can be trained on may not be meant so, in words that follow its name."""

    problem: str
    fix: str


@dataclass(frozen=True)
class Chat:
    layout: str
    messages: list[Message]
    """An assistant's message with a `weight` of 0 is context, not a target."""
    tools: list[Any] | None = None

    @property
    def calls_tools(self) -> bool:
        return any(message.get("tool_calls") for message in self.messages)


@dataclass(frozen=True)
class Pair:
    layout: str
    prompt: str
    response: str
    system: str
    plain_prompt: str
    """All that comes before the response when there is no chat template."""

    def as_chat(self) -> Chat:
        turns = {"system": self.system, "user": self.prompt, "assistant": self.response}
        messages = [{"role": role, "content": text} for role, text in turns.items() if text]
        return Chat(self.layout, messages)


@dataclass(frozen=True)
class Tokenized:
    pieces: list[list[int]]
    """Prompts and responses in turn."""
    layout: str = "tokenized"


@dataclass(frozen=True)
class Document:
    text: str
    layout: str = "text"


Row = Chat | Pair | Tokenized | Document


def recognise(record: Record, token_dtype: str = "int64", *, is_csv: bool = False) -> Row:
    if (row := _for_finetuning(record, token_dtype, is_csv)) is not None:
        return row
    if record.keys() == {"text"}:
        return document(record)
    raise BadRecord(
        f"has no layout that is known for finetuning: {columns_of(record)}",
        fix="name the columns `messages`, `conversations`, `instruction` and `output`, or `prompt` "
        "and `response`; or say which is which with "
        "'data.train.0.preprocess={prompt: COLUMN, response: COLUMN}'"
        + ("; or train on `text` alone with data.task=pretrain" if "text" in record else ""),
    )


def doubt_about(record: Record, row: Row) -> Doubt | None:
    if record.get("label") is False and "completion" in record:
        return Doubt(
            "has a `label` of false, and its completion is trained on like any other",
            "if that marks it as unwanted, keep only the records whose `label` is true",
        )
    if isinstance(row, Pair) and _are_written_messages(row.prompt, row.response):
        return Doubt(
            "holds its messages as text, which is trained with its brackets and quotes",
            "to train on the conversation, store the prompt and the response as lists",
        )
    return None


def is_for_pretraining(record: Record) -> bool:
    try:
        return bool({"text", "tokens"} & record.keys()) and not _for_finetuning(record, "uint8")
    except BadRecord:
        return False


def _for_finetuning(record: Record, token_dtype: str, is_csv: bool = False) -> Row | None:
    columns = {str(name).strip().lower(): value for name, value in record.items()}
    prompt, response = _first(_PROMPT, columns), _first(_RESPONSE, columns)
    name = _first(_MESSAGES, columns)
    if name and (columns[name] or not (prompt and response)):
        return _chat(_messages(columns[name], name), columns, name)
    if "turns" in columns or {"input_ids", "labels"} <= columns.keys():
        return _tokenized(columns, token_dtype)
    return _exchange(columns, prompt, response, is_csv) if prompt and response else None


def document(record: Record) -> Document:
    if "text" not in record:
        raise BadRecord(
            f"has no `text` to pretrain on: {columns_of(record)}",
            fix="name the column `text`; for prompts and responses, set data.task=finetune",
        )
    return Document(_text(record["text"], "text"))


def alpaca_prompt(instruction: str, context: str = "") -> str:
    """The wording that Alpaca-tuned models expect, to the letter."""
    paired = ", paired with an input that provides further context" if context else ""
    return (
        f"Below is an instruction that describes a task{paired}. "
        "Write a response that appropriately completes the request.\n\n"
        f"### Instruction:\n{instruction}\n\n"
        + (f"### Input:\n{context}\n\n" if context else "")
        + "### Response:\n"
    )


def well_formed(text: str) -> str:
    """Half of a surrogate pair is legal in JSON, and no tokenizer takes it."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def columns_of(record: Record) -> str:
    names = [repr(str(name)[:40]) for name in record]
    shown = names[:20] + [f"{len(names) - 20} more"] * (len(names) > 20)
    return f"its columns are {format_list(shown)}" if names else "it has no columns"


def _first(names: tuple[str, ...], columns: Record) -> str | None:
    """The first of `names` that holds a value, or else the first that is there at all."""
    present = [name for name in names if name in columns]
    return min(present, key=lambda name: columns[name] is None, default=None)


def _joined(names: Iterable[str], columns: Record) -> str:
    texts = (_text(columns.get(name), name) for name in names)
    return "\n\n".join(filter(str.strip, texts))


def _are_written_messages(*cells: Any) -> bool:
    return all(isinstance(cell, str) and _WRITTEN_MESSAGES.match(cell) for cell in cells)


def _exchange(columns: Record, prompt: str, response: str, is_csv: bool) -> Row:
    layout = "Alpaca" if prompt == "instruction" else f"{prompt}/{response}"
    # Other formats have lists, so in them a text is meant as text.
    in_cells = is_csv and _are_written_messages(columns[prompt], columns[response])
    if in_cells or isinstance(columns[prompt], list):
        given = [{**message, "weight": 0} for message in _messages(columns[prompt], prompt)]
        messages = given + _messages(columns[response], response)
        return _chat(messages, columns, IN_CELLS if in_cells else layout)
    question, answer = _text(columns[prompt], prompt), _text(columns[response], response)
    further = (*_CONTEXT, "question") if layout == "Alpaca" else _CONTEXT
    context = _joined((name for name in further if name != prompt), columns)
    system = _joined(_SYSTEM, columns)
    asked = "\n\n".join(filter(None, (question, context)))
    plain = alpaca_prompt(question, context) if layout == "Alpaca" and asked else asked
    pair = Pair(layout, asked, answer, system, "\n\n".join(filter(None, (system, plain))))
    if history := columns.get("history"):
        return _chat(_history(history) + pair.as_chat().messages[bool(system) :], columns, layout)
    return pair


def _history(value: Any) -> list[Message]:
    exchanges = _parsed(value, "history")
    if not all(isinstance(exchange, list) and len(exchange) == 2 for exchange in exchanges):
        raise BadRecord("has a `history` that is not a list of [prompt, response] pairs")
    return [
        {"role": role, "content": _text(text, "history")}
        for exchange in exchanges
        for role, text in zip(("user", "assistant"), exchange, strict=True)
    ]


def _chat(messages: list[Message], columns: Record, layout: str) -> Chat:
    system = _joined(_SYSTEM, columns)
    if system and all(message["role"] != "system" for message in messages):
        messages = [{"role": "system", "content": system}, *messages]
    tools = _parsed(columns.get("tools"), "tools")
    return Chat("ShareGPT" if layout == "conversations" else layout, messages, tools or None)


def _parsed(value: Any, column: str) -> list[Any]:
    """A list, which a CSV cell holds as JSON or, when pandas wrote it, as Python."""
    if value is None or value == "":
        return []
    if isinstance(value, str):
        for parse in (json.loads, ast.literal_eval):
            try:
                value = parse(value)
                break
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    if not isinstance(value, list):
        raise BadRecord(
            f"has {_kind(value)} in `{column}`, where a list belongs",
            fix="write the list as JSON, or save the data as JSONL or Parquet",
        )
    return value


def _messages(value: Any, column: str) -> list[Message]:
    return [_message(item, column) for item in _parsed(value, column)]


def _message(item: Any, column: str) -> Message:
    if not isinstance(item, Mapping):
        raise BadRecord(f"has {_kind(item)} in `{column}`, where a message belongs")
    role, content = _first(("role", "from"), item), _first(("content", "value", "text"), item)
    if not role or not (content or item.get("tool_calls")):
        raise BadRecord(
            f"has a message with neither `role` and `content` nor `from` and `value`: "
            f"{columns_of(item)}"
        )
    speaker = str(item[role]).strip().lower()
    if speaker not in _ROLES:
        raise BadRecord(
            f"has a message with the role {speaker[:40]!r}",
            fix="use the roles system, user (or human), assistant (or gpt) and tool",
        )
    extras = {key: value for key, value in item.items() if key not in (role, content)}
    return {**extras, "role": _ROLES[speaker], "content": _content(content and item[content])}


def _content(value: Any) -> str:
    if not isinstance(value, list):
        return _text(value, "content")
    if not all(isinstance(part, Mapping) and part.get("text") is not None for part in value):
        raise BadRecord("has a message with a part that is not text")
    return "".join(_text(part["text"], "content") for part in value)


def _text(value: Any, column: str) -> str:
    if isinstance(value, str):
        return well_formed(value)
    if value is None or (isinstance(value, float) and np.isnan(value)):
        return ""
    if isinstance(value, int | float | np.number):
        return str(value)
    raise BadRecord(f"has {_kind(value)} in `{column}`, where text belongs")


def _kind(value: Any) -> str:
    kinds = {str: "text", list: "a list", dict: "a map", type(None): "nothing"}
    return kinds.get(type(value), f"a value of type {type(value).__name__}")


def _tokenized(columns: Record, dtype: str) -> Tokenized:
    try:
        pieces = [
            _ids(turn[side], dtype)
            for turn in columns.get("turns", [columns])
            for side in ("input_ids", "labels")
        ]
    except (KeyError, TypeError, ValueError, OverflowError):
        raise BadRecord("does not hold token ids in `input_ids` and `labels`") from None
    if "turns" not in columns and (pieces[0] == pieces[1] or IGNORE in pieces[1]):
        pieces = _pieces_of_aligned(*pieces)
    if not all(0 <= min(piece) <= max(piece) < 2**31 for piece in pieces if piece):
        raise BadRecord("has a token id that is negative or too large")
    return Tokenized(pieces)


def _ids(value: Any, dtype: str) -> list[int]:
    array = np.frombuffer(value, dtype) if isinstance(value, bytes) else np.asarray(value, np.int64)
    return [int(token) for token in array]


def _pieces_of_aligned(tokens: list[int], labels: list[int]) -> list[list[int]]:
    """Hugging Face's `labels` mirror `input_ids`, where llm-foundry's are the response."""
    if len(tokens) != len(labels):
        raise BadRecord(f"has {len(tokens)} `input_ids` and {len(labels)} `labels`")
    runs = groupby(zip(tokens, labels, strict=True), key=lambda pair: pair[1] == IGNORE)
    pieces = [[token for token, _ in run] for _, run in runs]
    if labels and labels[0] != IGNORE:  # Nothing predicts the first token, so it is the prompt.
        pieces[:1] = [pieces[0][:1], pieces[0][1:]]
    return pieces[: len(pieces) // 2 * 2]
