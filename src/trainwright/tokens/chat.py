"""Find the assistant's part of a conversation in the text that a chat template makes of it.

Few templates mark that part, so it is found by rendering the conversation up to each answer with
and without it. The model then learns each answer after exactly the text it sees when it is asked.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from trainwright.findings.text import excerpt
from trainwright.sources.left_out import LeftOut
from trainwright.storage.errors import invalid
from trainwright.tokens.conventions import MESSAGE_FLAGS, flag
from trainwright.tokens.layouts import BadRecord, Chat, Message, Record, is_empty, well_formed
from trainwright.tokens.template import (
    CLOSES,
    OPENS,
    REASONING_KEYS,
    Template,
    bare,
    decoded,
    reasoning_key,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] }}"
    "{{ (eos_token if message['role'] == 'assistant' else '<|im_end|>') + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
"""For a tokenizer that has no template. Answers end in its own EOS, at which generation stops."""

_MARK = "\u2603an answer\u2603"
_MARKED = {"role": "assistant", "content": _MARK}
_QUESTION = {"role": "user", "content": "a probing question"}
_THINKING_SWITCHES = {"enable_thinking", "thinking"}
_UNWRITTEN = "the chat template does not write them"

Script = list[str]
"""Pieces of one text, which is tokenized whole and then cut where they meet."""

_CHECKED_APART = ("role", "content", "tool_calls")
_OF_EVERY_CALL = ("function", "type", "name", "index")


@dataclass
class Rendering:
    """A record as text."""

    scripts: list[Script] = field(default_factory=list)
    unwanted: set[tuple[int, int]] = field(default_factory=set)
    """The prompts, by script and piece, that hold a message which must not be trained on."""
    left_out: list[LeftOut] = field(default_factory=list)
    is_extended: bool = False
    """Whether the template needed its preamble."""
    is_corrected: bool = False
    """Whether the template alone would make another text of the messages as they are stored."""

    @property
    def characters(self) -> int:
        return sum(len(piece) for script in self.scripts for piece in script)

    def leave(self, what: str, why: str, count: int = 1) -> None:
        if count:
            self.left_out.append(LeftOut(what, count, why, ""))


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, leave_out: Collection[str] = ()) -> None:
        self._given, self._leave_out = tokenizer.chat_template or CHATML, leave_out
        texts = self._given if isinstance(self._given, dict) else {"default": self._given}
        self._templates = {
            name: Template(tokenizer, texts.get(name, ""), leave_out, name == "tool_use")
            for name in ("default", "tool_use")
            if name in texts or name == "default"
        }
        asked, _, closing = _probed(self._templates["default"]).partition(_MARK)
        # Up to a block of reasoning, which a template may write in one place and not in another.
        seam = asked.rpartition(_QUESTION["content"])[2].partition(OPENS)[0].strip()
        self._seam = seam if re.search(r"[<\[]", seam) else None  # Any text may say `Assistant:`.
        specials = [token for token in tokenizer.get_added_vocab() if token.strip() in closing]
        found = min(filter(str.strip, specials), key=closing.find, default=None)
        self.end_of_turn: str = found or tokenizer.eos_token or ""
        """The token with which the model ends an answer."""
        self._after_end = closing.partition(found)[2] if found else closing
        self._missing_end = "" if found else self.end_of_turn
        self._eos: str = tokenizer.eos_token or self.end_of_turn

    def has_written(self, text: str) -> bool:
        """By all that leads from a question to its answer, since one token may be only quoted."""
        return self._seam is not None and self._seam in text

    def without_end(self, answer: str) -> str:
        """Less the tokens that end it, and what the template writes after those."""
        for end in (self._eos, self._after_end.strip(), self.end_of_turn):
            if end and answer.rstrip().endswith(end):
                answer = answer.rstrip().removesuffix(end)
        return answer

    def source(self, *, extended: bool) -> str | dict[str, str]:
        """As a tokenizer holds it."""
        if not extended:
            return self._given
        texts = {name: template.extended for name, template in self._templates.items()}
        return {**self._given, **texts} if isinstance(self._given, dict) else texts["default"]

    def render(self, chat: Chat) -> Rendering:
        """Sequences to train on, each a list of prompts and responses in turn.

        That is one sequence, unless the template rewrites earlier turns (by dropping their
        reasoning, say). A new sequence starts wherever it does.
        """
        template, given, chat = self._template(chat), chat, self._without_ends(chat)
        stored = template.decoded(chat)
        fitted = template.fitted(stored)
        text = template.text_for(fitted)
        result = Rendering(is_extended=text is not template.text)
        result.is_corrected = result.is_extended or fitted != stored or bool(fitted.options)
        result.is_corrected |= chat != given
        for name in chat.options:
            if name not in fitted.options:
                what = f"values of {name[:40]!r} in `chat_template_kwargs`"
                result.leave(what, "the chat template does not read them")
        scripts, so_far, done = result.scripts, "", 0
        for index in answer_indices(chat):
            prompt, response, is_restored = self._exchange(template, text, fitted, index)
            answer = stored.messages[index]
            missing = [*missing_of_message(answer, response, template.names, is_trained=True)]
            self._require_allowed(missing)
            if _says_nothing(answer, missing):
                result.is_corrected = True
                continue
            for message in stored.messages[done:index]:
                missing += missing_of_message(message, prompt, template.names, is_trained=False)
            for tool in () if done else stored.tools or ():
                missing += missing_of_tool(tool, prompt)
            self._require_allowed(missing)
            result.left_out += [LeftOut(each.what, 1, _UNWRITTEN, "") for each in missing]
            result.is_corrected |= is_restored
            if not scripts or not prompt.startswith(so_far):
                scripts.append([])
                so_far, done = "", 0
            if any(done <= unwanted < index for unwanted in chat.unwanted):
                result.unwanted.add((len(scripts) - 1, len(scripts[-1])))
            scripts[-1] += [prompt[len(so_far) :], response]
            so_far, done = prompt + response, index + 1
        if done:
            result.leave("messages", "no trained answer follows them", len(chat.messages) - done)
            only_think = sum(
                message["role"] == "assistant"
                and bool(reasoning_key(message))
                and not (message["content"].strip() or message.get("tool_calls"))
                for message in stored.messages[:done]
            )
            result.leave("answers", "they hold only reasoning, and are context", only_think)
        return result

    def exchange(self, chat: Chat, index: int) -> tuple[str, str]:
        """The text that asks for message `index`, and that message as the model should write it."""
        template = self._template(chat)
        chat = template.fitted(template.decoded(self._without_ends(chat)))
        text = template.text_for(chat)
        response = self._exchange(template, text, chat, index)[1]
        asked = template.render(replace(chat, messages=chat.messages[:index]), text, ask=True)
        return asked, response.removesuffix(self.end_of_turn)

    def _without_ends(self, chat: Chat) -> Chat:
        """The template ends each answer, so one that is stored with its end would have two."""
        messages = [
            {**message, "content": self.without_end(message["content"])}
            if message["role"] == "assistant"
            and (self.end_of_turn in message["content"] or self._eos in message["content"])
            else message
            for message in chat.messages
        ]
        return replace(chat, messages=messages)

    def _template(self, chat: Chat) -> Template:
        """The one that transformers picks from a tokenizer's several."""
        is_for_tools = chat.tools and "tool_use" in self._templates
        return self._templates["tool_use" if is_for_tools else "default"]

    def _require_allowed(self, missing: Iterable[Missing]) -> None:
        for what, kind in missing:
            if kind and kind not in self._leave_out:
                raise BadRecord(
                    f"has {what} that the chat template does not write",
                    fix="give a template that writes them as tokenizer.options.chat_template, "
                    f"or train without them with {allowing(kind, self._leave_out)}",
                )

    def _exchange(
        self, template: Template, text: str, chat: Chat, index: int
    ) -> tuple[str, str, bool]:
        """A prompt, its response, and whether that got back reasoning which the template strips."""
        history, answer = chat.messages[:index], chat.messages[index]

        def render(*more: Message, ask: bool = False) -> str:
            return template.render(replace(chat, messages=[*history, *more]), text, ask=ask)

        def split(answer: Message) -> tuple[str, str]:
            prompt, whole, start = asked, render(answer), len(asked)
            if not whole.startswith(asked):
                marked = render(_MARKED)
                start = next(
                    (n for n, char in enumerate(whole) if char != marked[n : n + 1]), len(whole)
                )
                # Where only the opening of the answer differs (a forced `<think>`), the answer's
                # own is right. Where the history differs (a system prompt moves), the prompt's is.
                if whole.startswith(render()):
                    prompt = whole[:start]
            return prompt, whole[start:].removesuffix(self._after_end) + self._missing_end

        asked = render(ask=True)
        prompt, response = split(answer)
        thought, said = thought_and_answer(answer)
        is_stripped = thought and not (CLOSES in response and has_arrived(thought, response))
        if not is_stripped or "reasoning" in self._leave_out:
            return prompt, response, False
        if asked.rstrip().endswith(CLOSES):  # Thinking is off, maybe only by default.
            if not (switches := _THINKING_SWITCHES & (template.names - {*chat.options})):
                return prompt, response, False
            chat = replace(chat, options={**chat.options, **dict.fromkeys(switches, True)})
            return *self._exchange(template, text, chat, index)[:2], True
        if template.reasoning_keys:
            return prompt, response, False
        without = {key: value for key, value in answer.items() if key not in REASONING_KEYS}
        opening = "" if asked.rstrip().endswith(OPENS) else f"{OPENS}\n"
        _, response = split({**without, "content": said})
        return asked, f"{opening}{thought}\n{CLOSES}\n\n{response}", True


def _probed(template: Template) -> str:
    """What it makes of one question and its answer."""
    try:
        chat = Chat("", [_QUESTION, _MARKED])
        asked = template.render(replace(chat, messages=[_QUESTION]), template.text, ask=True)
        text = template.render(chat, template.text)
    except BadRecord as error:
        problem = f"fails on one question and its answer: {str(error).partition(': ')[2]}"
    else:
        if _QUESTION["content"] in asked and _MARK in text:
            return text
        problem = f"does not write a question and its answer, but {excerpt(text, 80)!r}"
    raise invalid(
        f"the tokenizer's chat template {problem}",
        "give a template that works, or its file, as tokenizer.options.chat_template",
    )


def _says_nothing(answer: Message, missing: list[Missing]) -> bool:
    """What is left of it would teach the model to end its turn at once."""
    lost = sum(each.kind in ("messages", "tool_calls") for each in missing)
    said = thought_and_answer(answer)[1].strip() if lost else ""
    return lost > 0 and lost == bool(said) + len(answer.get("tool_calls", ()))


def allowing(kind: str, leave_out: Iterable[str]) -> str:
    """The argument that allows one more kind of loss."""
    return f"'data.leave_out=[{', '.join([*leave_out, kind])}]'"


def answer_indices(chat: Chat) -> list[int]:
    """The messages to train on: the assistant's, if they answer something and say something."""
    roles = [message["role"] for message in chat.messages]
    first_question = roles.index("user") if "user" in roles else len(roles)
    return [
        index
        for index, message in enumerate(chat.messages)
        if index > first_question
        and message["role"] == "assistant"
        and message.get("weight") != 0
        and (message["content"].strip() or message.get("tool_calls"))
    ]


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
