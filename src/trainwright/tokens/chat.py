"""Find the assistant's part of a conversation in the text that a chat template makes of it.

Few templates mark that part, so it is found by rendering the conversation up to each answer with
and without it. The model then learns each answer after exactly the text it sees when it is asked.
"""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from trainwright.findings import TrainwrightError
from trainwright.tokens.layouts import BadRecord, Chat, Message, well_formed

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
_QUESTION = {"role": "user", "content": "Hello"}
_TOOL, _ARGUMENTS = "a_probed_tool", '{"a": "b"}'


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._template = None if tokenizer.chat_template else CHATML
        probe = [_QUESTION, {"role": "assistant", "content": _MARK}]
        closing = self._render(probe).partition(_MARK)[2]
        specials = [token for token in tokenizer.get_added_vocab() if token.strip() in closing]
        found = min(filter(str.strip, specials), key=closing.find, default=None)
        self.end_of_turn: str = found or tokenizer.eos_token or ""
        """The token with which the model ends an answer."""
        self._after_end = closing.partition(found)[2] if found else closing
        self._missing_end = "" if found else self.end_of_turn

    @property
    def drops_tool_calls(self) -> bool:
        return self._written_call is not None and _TOOL not in self._written_call

    def scripts(self, chat: Chat) -> list[list[str]]:
        """Sequences to train on, each a list of prompts and responses in turn.

        That is one sequence, unless the template rewrites earlier turns (by dropping their
        reasoning, say). A new sequence starts wherever it does.
        """
        scripts: list[list[str]] = []
        so_far = ""
        chat = self._conventional(chat)
        for index in answer_indices(chat):
            prompt, response = self._exchange(chat, index)
            if not scripts or not prompt.startswith(so_far):
                scripts.append([])
                so_far = ""
            scripts[-1] += [prompt[len(so_far) :], response]
            so_far = prompt + response
        return scripts

    def prompt(self, chat: Chat, index: int) -> str:
        """The text that asks for message `index`."""
        return self._render(self._conventional(chat).messages[:index], chat, ask=True)

    @cached_property
    def _written_call(self) -> str | None:
        """What the template makes of a call with JSON text for arguments, unless it refuses."""
        function = {"name": _TOOL, "arguments": _ARGUMENTS}
        call = {"id": "123456789", "type": "function", "function": function}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        with suppress(TrainwrightError):
            return self._render([_QUESTION, answer])
        return None

    def _conventional(self, chat: Chat) -> Chat:
        """With messages as templates expect them, which is not how files hold them.

        Parquet gives each message the keys of all, as nulls. OpenAI's arguments are JSON text,
        which most templates would quote a second time.
        """
        messages = [{k: v for k, v in each.items() if v is not None} for each in chat.messages]
        for message in messages:
            calls = message.get("tool_calls")
            if isinstance(calls, list) and _ARGUMENTS not in (self._written_call or ""):
                message["tool_calls"] = list(map(_with_parsed_arguments, calls))
        return replace(chat, messages=messages)

    def _exchange(self, chat: Chat, index: int) -> tuple[str, str]:
        history = chat.messages[:index]
        prompt = self._render(history, chat, ask=True)
        whole = self._render(chat.messages[: index + 1], chat)
        start = len(prompt)
        if not whole.startswith(prompt):
            marked = self._render([*history, {"role": "assistant", "content": _MARK}], chat)
            start = next(
                (n for n, char in enumerate(whole) if char != marked[n : n + 1]), len(whole)
            )
            # Where only the opening of the answer differs (a forced `<think>`), the answer's own
            # is right. Where the history differs (a system prompt moves), the prompt's is.
            if whole.startswith(self._render(history, chat)):
                prompt = whole[:start]
        return prompt, whole[start:].removesuffix(self._after_end) + self._missing_end

    def _render(self, messages: list[Message], chat: Chat | None = None, ask: bool = False) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tools=chat.tools if chat else None,
                chat_template=self._template,
                add_generation_prompt=ask,
                tokenize=False,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            if chat is not None:
                raise BadRecord(f"is refused by the tokenizer's chat template: {error}") from None
            raise TrainwrightError(
                f"the tokenizer's chat template fails on one question and its answer: {error}",
                cause="config-invalid",
                fix="give a template that works as tokenizer.options.chat_template",
            ) from None
        return well_formed(str(text))


def _with_parsed_arguments(call: Any) -> Any:
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        function = call["function"]
        return {**call, "function": {**function, "arguments": json.loads(function["arguments"])}}
    return call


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
