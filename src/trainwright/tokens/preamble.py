"""Jinja that goes before a chat template, and words what the template has no place for.

Each part rewrites `messages`, and changes nothing in a conversation that does not need it. Being
part of the template, it is exported, so the model is prompted as it was trained.
"""

from __future__ import annotations

from collections.abc import Collection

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
