"""Small chat templates, each with the habits of a real model's that can lose part of a record."""


def _template(turn, first="", ask=""):
    """`turn` is given the message `m`, and writes what stands between its role and its end."""
    return (
        f"{first}{{% for m in messages %}}<|turn|>{{{{ m.role }}}}:{turn}<|end|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|turn|>assistant:{ask}{{% endif %}}"
    )


def _refuse(condition, why):
    return f"{{% if {condition} %}}{{{{ raise_exception('{why}') }}}}{{% endif %}}"


_TOOLS = "{% if tools %}TOOLS {{ tools | tojson }}{% endif %}"
_CALL = "CALL {{ c.function.name }} {{ c.function.arguments | tojson }}"
_ANSWER_ALONE = "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}"

# Only roles and contents, and a system prompt of its own.
SMOLLM2 = _template("{{ m.content }}", "{{ 'Be kind.' if messages[0].role != 'system' }}")

# Everything, but reasoning only after the last question, where an empty block stands in for none.
QWEN3 = _template(
    "{% set thought, _, said = m.content.rpartition('</think>') %}"
    "{% if m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>{{ m.reasoning_content or thought.replace('<think>', '') | trim }}</think>{% endif %}"
    "{{ said | trim }}{% for c in m.tool_calls or [] %}" + _CALL + "{% endfor %}",
    _TOOLS,
    "{% if enable_thinking is false %}<think></think>{% endif %}",
)

# One call a message and no text beside it. Results are quoted.
LLAMA3 = _template(
    "{% if 'tool_calls' in m %}"
    + _refuse("m.tool_calls | length != 1", "One call at a time")
    + "{% set c = m.tool_calls[0] %}"
    + _CALL
    + "{% elif m.role == 'tool' %}{{ m.content | tojson }}"
    "{% else %}{{ m.content | trim }}{% endif %}",
    _TOOLS,
)

# The system prompt and the tools go before the last question. An id has nine characters.
MISTRAL = _template(
    "{% if m.role == 'user' and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    + _TOOLS
    + "{{ system }}{% endif %}"
    + _refuse("m.role == 'system'", "Roles must alternate")
    + _refuse("m.role == 'tool' and m.tool_call_id | length != 9", "Nine characters")
    + "{{ m.content }}{{ m.tool_call_id }}{% for c in m.tool_calls or [] %}"
    + _refuse("c.id | length != 9", "Nine characters")
    + _CALL
    + " {{ c.id }}{% endfor %}",
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% set messages = messages[1:] if system else messages %}",
)

# Nothing but the user and the model in turn.
GEMMA = _template(
    _refuse("m.role != ['user', 'assistant'][loop.index0 % 2]", "Roles must alternate")
    + "{{ m.content | trim }}"
)

# Strips all reasoning, and opens it when it asks. Only the last system message counts.
DEEPSEEK_R1 = _template(
    _ANSWER_ALONE,
    "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}"
    "{% set messages = messages | rejectattr('role', 'eq', 'system') | list %}",
    "<think>\n",
)

# Strips all reasoning too, and thinks only when told to. Arguments have to be JSON text.
DEEPSEEK_V3 = _template(
    "{{ '</think>' if m.role == 'assistant' }}"
    + _ANSWER_ALONE
    + "{% for c in m.tool_calls or [] %}"
    "CALL {{ c.function.name + ' ' + c.function.arguments }}{% endfor %}",
    ask="{{ '<think>' if thinking else '</think>' }}",
)

TEMPLATES = {
    "none": None,
    "SmolLM2": SMOLLM2,
    "Qwen3": QWEN3,
    "Llama 3": LLAMA3,
    "Mistral": MISTRAL,
    "Gemma": GEMMA,
    "DeepSeek-R1": DEEPSEEK_R1,
    "DeepSeek-V3": DEEPSEEK_V3,
}
