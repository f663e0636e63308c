"""What a chat template has a place for, and in which form, found by trying it.

What a template has no place for is worded by Jinja that goes before it. Each part of that preamble
rewrites `messages`, and changes nothing in a conversation that does not need it. Being part of the
template, it is exported, so the model is prompted as it was trained.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any

from trainwright.tokens.conventions import wrapped
from trainwright.tokens.layouts import BadRecord, Chat, Message, Record, well_formed

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
OPENS, CLOSES = "<think>", "</think>"

Shape = Callable[[Record], Record]

_WORD, _OTHER = "a_probed_word", "another_probed_word"
_QUESTION, _ANSWER = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}
_ARGUMENTS, _ID = {"a": "b"}, "123456789"
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
_TOOL = {"name": _OTHER, "description": "A tool", "parameters": {**_PARAMETERS, "required": ["a"]}}
_SHORT_ID = re.compile("[a-zA-Z0-9]{9}")

_EACH_MESSAGE = """\
{%- set rewritten = namespace(messages=[], is_open=false) %}
{%- for message in messages %}
BODY
    {%- set rewritten.messages = rewritten.messages + [message] %}
{%- endfor %}
{%- set messages = rewritten.messages %}
"""

_TOOLS = r"""{%- if tools %}
    {%- set listed = 'You may call these tools:\n<tools>\n' ~ tools | map('tojson') | join('\n')
        ~ '\n</tools>\nTo call one, answer with its name and arguments as JSON in <tool_call> tags.'
    %}
    {%- if messages[0].role == 'system' %}
        {%- set listed = messages[0].content ~ '\n\n' ~ listed %}
        {%- set messages = messages[1:] %}
    {%- endif %}
    {%- set messages = [{'role': 'system', 'content': listed}] + messages %}
    {%- set tools = none %}
{%- endif %}
"""

_TOOL_CALLS = r"""    {%- if message.tool_calls %}
        {%- set said = namespace(text=message.content or '') %}
        {%- for call in message.tool_calls %}
            {%- set call = call.function or call %}
            {%- set arguments = call.arguments or {} %}
            {%- set is_json = arguments is string and arguments[0] == '{' %}
            {%- set said.text = said.text ~ ('\n' if said.text and said.text[-1] != '\n' else '')
                ~ '<tool_call>\n{"name": ' ~ call.name | tojson ~ ', "arguments": '
                ~ (arguments if is_json else arguments | tojson) ~ '}\n</tool_call>' %}
        {%- endfor %}
        {%- set others = message.items() | rejectattr(0, 'eq', 'tool_calls') | list %}
        {%- set message = dict(others, content=said.text) %}
    {%- endif %}"""

_REASONING = r"""    {%- set thought = message.reasoning_content or message.thinking
        or message.reasoning %}
    {%- if thought and message.role == 'assistant' %}
        {%- set thought = '<think>\n' ~ thought | trim ~ '\n</think>\n\n' %}
        {%- set message = dict(message, content=thought ~ (message.content or ''),
            reasoning_content=none, thinking=none, reasoning=none) %}
    {%- endif %}"""

# It joins the user's turn beside it, since many templates want the roles to alternate.
_AS_USER = r"""    {%- set is_moved = WHICH %}
    {%- if is_moved %}
        {%- set message = {'role': 'user', 'content': TEXT} %}
    {%- endif %}
    {%- if (is_moved or rewritten.is_open) and message.role == 'user'
        and rewritten.messages and rewritten.messages[-1].role == 'user' %}
        {%- set text = rewritten.messages[-1].content ~ '\n\n' ~ message.content %}
        {%- set message = dict(message, content=text) %}
        {%- set rewritten.messages = rewritten.messages[:-1] %}
    {%- endif %}
    {%- set rewritten.is_open = is_moved %}"""


def bare(item: Record) -> Record:
    """A tool or a call without OpenAI's wrapping."""
    function = item.get("function")
    return function if isinstance(function, Mapping) else item


def reasoning_key(message: Message) -> str | None:
    return next((key for key in REASONING_KEYS if message.get(key)), None)


def decoded(arguments: Any) -> Any:
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(arguments)
    return arguments


class Template:
    """A template that `is_for_tools` is only ever given conversations that have them."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        text: str,
        leave_out: Collection[str] = (),
        is_for_tools: bool = False,
    ) -> None:
        self._tokenizer, self.text, self._leave_out = tokenizer, text, leave_out
        self._usual_tools = [wrapped(_TOOL)] if is_for_tools else None
        self.names = frozenset(re.findall(r"\w+", text))
        """Among them are all the keys and variables that it reads."""

    def render(self, chat: Chat, text: str, *, ask: bool = False) -> str:
        try:
            rendered = self._tokenizer.apply_chat_template(
                chat.messages,
                tools=chat.tools,
                chat_template=text,
                add_generation_prompt=ask,
                tokenize=False,
                **chat.options,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise BadRecord(f"is refused by the tokenizer's chat template: {error}") from None
        return well_formed(str(rendered))

    @cached_property
    def extended(self) -> str:
        """The template with a place for everything."""
        return preamble(self._lacking) + self.text

    def text_for(self, chat: Chat) -> str:
        held = {"tools"} if chat.tools else set()
        for index, message in enumerate(chat.messages):
            if message["role"] == "system":
                held |= {"system", "later_system"} if index else {"system"}
            if message["role"] == "tool":
                held.add("results")
            if message.get("tool_calls"):
                held.add("tool_calls")
            if message["role"] == "assistant" and reasoning_key(message):
                held.add("reasoning")
        return self.extended if held and held & self._lacking else self.text

    def decoded(self, chat: Chat) -> Chat:
        """With messages as templates expect them, which is not how files hold them.

        Parquet gives each message the keys of all, as nulls. OpenAI's arguments are JSON text,
        which most templates would quote a second time.
        """
        messages = [{k: v for k, v in each.items() if v is not None} for each in chat.messages]
        for message in messages:
            if message.get("tool_calls") and not self._keeps_json_text:
                message["tool_calls"] = [
                    _with_arguments(call, decoded) if "function" in call else call
                    for call in message["tool_calls"]
                ]
        options = {name: value for name, value in chat.options.items() if name in self.names}
        return replace(chat, messages=messages, options=options)

    def fitted(self, chat: Chat) -> Chat:
        """With tools, calls and reasoning in the form that this template reads."""
        messages = [self._fitted(message) for message in chat.messages]
        if any("tool_calls" in message for message in messages) and self._needs_short_ids:
            messages = _with_short_ids(messages)
        tools = chat.tools
        if tools and len(self._tool_shapes) == 1:  # One that takes both writes them as they are.
            tools = [_shaped(tool, self._tool_shapes[0]) for tool in tools]
        return replace(chat, messages=messages, tools=tools)

    @cached_property
    def reasoning_keys(self) -> list[str]:
        """The keys of a message from which it reads reasoning."""
        return [key for key in REASONING_KEYS if _WORD in self._answered(**{key: _WORD})]

    def _fitted(self, message: Message) -> Message:
        if "tool_calls" in message:
            message = dict(message)
            if calls := message.pop("tool_calls"):
                message["tool_calls"] = list(map(self._fitted_call, calls))
        if message["role"] != "assistant":
            return message
        if key := reasoning_key(message):
            if self.reasoning_keys and key not in self.reasoning_keys:
                return {**message, self.reasoning_keys[0]: message[key]}
        elif message["content"].lstrip().startswith(OPENS) and self._wants_reasoning_apart:
            thought, is_closed, answer = message["content"].lstrip()[len(OPENS) :].partition(CLOSES)
            if is_closed:
                apart = {self.reasoning_keys[0]: thought.strip()} if thought.strip() else {}
                return {**message, **apart, "content": answer.lstrip()}
        return message

    def _fitted_call(self, call: Record) -> Record:
        if not self._keeps_json_text:
            call = _with_arguments(call, decoded)
        elif not self._takes_maps:
            call = _with_arguments(call, _encoded)
        return _shaped(call, self._call_shape)

    @cached_property
    def _lacking(self) -> set[str]:
        lacking = set() if self._tool_shapes else {"tools"}
        lacking |= set() if self._call_shape else {"tool_calls"}
        lacking |= set() if self.reasoning_keys else {"reasoning"}
        lacking -= {*self._leave_out}
        first, later = ({"role": "system", "content": word} for word in (_WORD, _OTHER + "s"))
        result = {"role": "tool", "content": _WORD + "s", "tool_call_id": _ID, "name": _WORD}
        call = self._fitted(_calling(wrapped, _ARGUMENTS))
        trials = {
            "system": [first, _QUESTION],
            "later_system": [first, _QUESTION, _ANSWER, later, _QUESTION],
            "results": [_QUESTION, call, result],
        }
        for name, messages in trials.items():
            tools = self._probed_tools if name == "results" else None
            text = self._try(messages, tools, preamble(lacking), ask=True)
            if not all(message["content"] in text for message in messages):
                lacking.add(name)
        return lacking

    @cached_property
    def _tool_shapes(self) -> list[Shape]:
        shapes = (wrapped, bare)
        return [s for s in shapes if _OTHER in self._try([_QUESTION], [s(_TOOL)], ask=True)]

    @property
    def _probed_tools(self) -> list[Record]:
        return [shape(_TOOL) for shape in self._tool_shapes[:1]]

    @cached_property
    def _call_shape(self) -> Shape | None:
        """None if it writes no calls."""
        forms = (_ARGUMENTS, json.dumps(_ARGUMENTS))
        shapes = (s for s in (wrapped, bare) for form in forms if _WORD in self._called(s, form))
        return next(shapes, None)

    @cached_property
    def _keeps_json_text(self) -> bool:
        text = json.dumps(_ARGUMENTS)
        return text in self._called(self._call_shape, text)

    @cached_property
    def _takes_maps(self) -> bool:
        text = self._called(self._call_shape, _ARGUMENTS)
        return _WORD in text and str(_ARGUMENTS) not in text

    @cached_property
    def _needs_short_ids(self) -> bool:
        """Mistral's templates refuse OpenAI's ids, and calls that have none."""
        arguments = _ARGUMENTS if self._takes_maps else json.dumps(_ARGUMENTS)
        return bool(self._call_shape) and not self._called(self._call_shape, arguments, "call_1")

    @cached_property
    def _wants_reasoning_apart(self) -> bool:
        """It would strip a `<think>` block from the answer, or it marks reasoning otherwise."""
        if not self.reasoning_keys:
            return False
        inline = self._answered(content=f"{OPENS}{_WORD}{CLOSES}Hi")
        apart = self._answered(**{self.reasoning_keys[0]: _WORD})
        return _WORD not in inline or inline.count(CLOSES) != apart.count(CLOSES)

    def _answered(self, **keys: str) -> str:
        return self._try([_QUESTION, {**_ANSWER, **keys}])

    def _called(self, shape: Shape | None, arguments: Any, call_id: str = _ID) -> str:
        call = _calling(shape or wrapped, arguments, call_id)
        return self._try([_QUESTION, call], self._probed_tools)

    def _try(
        self, messages: list[Any], tools: Any = None, before: str = "", *, ask: bool = False
    ) -> str:
        with suppress(BadRecord):
            chat = Chat("", messages, tools or self._usual_tools)
            return self.render(chat, before + self.text, ask=ask)
        return ""


def _calling(shape: Shape, arguments: Any, call_id: str = _ID) -> Message:
    call = {"id": call_id, **shape({"name": _WORD, "arguments": arguments})}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _shaped(item: Record, shape: Shape | None) -> Record:
    if shape is None or not isinstance(item, Mapping) or shape(item) is item:
        return item
    return {**{key: item[key] for key in ("id",) if key in item}, **shape(item)}


def _encoded(arguments: Any) -> str:
    if isinstance(arguments, str):
        return arguments
    return json.dumps(arguments, ensure_ascii=False, default=str)


def _with_arguments(call: Record, convert: Callable[[Any], Any]) -> Record:
    if "arguments" not in (function := bare(call)):
        return call
    converted = {**function, "arguments": convert(function["arguments"])}
    return converted if function is call else {**call, "function": converted}


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """A result that names no call answers the first that has none yet."""
    numbers = count(1)
    waiting: list[tuple[Any, str]] = []

    def short(given: Any) -> str:
        return given if _SHORT_ID.fullmatch(str(given)) else f"call{next(numbers):05}"

    messages = list(map(dict, messages))
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = [(call.get("id"), short(call.get("id"))) for call in calls]
            pairs = zip(calls, waiting, strict=True)
            message["tool_calls"] = [{**call, "id": new} for call, (_, new) in pairs]
        elif message["role"] == "tool" and waiting:
            named = (pair for pair in waiting if pair[0] == message.get("tool_call_id"))
            waiting.remove(pair := next(named, waiting[0]))
            message["tool_call_id"] = pair[1]
    return messages


def _for_each(body: str) -> str:
    return _EACH_MESSAGE.replace("BODY", body)


def _as_user(which: str, text: str = "message.content") -> str:
    return _for_each(_AS_USER.replace("WHICH", which).replace("TEXT", text))


_PARTS = {
    "tools": _TOOLS,
    "tool_calls": _for_each(_TOOL_CALLS),
    "reasoning": _for_each(_REASONING),
    "results": _as_user(
        "message.role == 'tool'", r"'<tool_response>\n' ~ message.content ~ '\n</tool_response>'"
    ),
    "system": _as_user("message.role == 'system'"),
    "later_system": _as_user("message.role == 'system' and not loop.first"),
}


def preamble(lacking: Collection[str]) -> str:
    return "".join(part for name, part in _PARTS.items() if name in lacking)
