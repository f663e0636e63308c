import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, TokenizersBackend

from tests.train.batches.support import (
    CHAT_TEMPLATE,
    EOS,
    byte_tokenizer,
    chat,
    examples_of,
    make_config,
    marked_example,
    take,
    write_jsonl,
)
from trainwright.findings import TrainwrightError
from trainwright.tokens.example import IGNORE
from trainwright.train.batches.feed import Feed
from trainwright.train.plan.description import describe

TURNS = "{% for m in messages %}<|turn|>{{ m.role[0] }}:CONTENT<|end|>{% endfor %}"
ASK = "{% if add_generation_prompt %}<|turn|>a:{% endif %}"
PLAIN = TURNS.replace("CONTENT", "{{ m.content }}")


def sequences(tmp_path, tokenizer, record, **data):
    """Each sequence that the record gives: its text, and its trained text."""
    config = make_config(write_jsonl(tmp_path / "d.jsonl", [record]), drop_last=False, **data)
    return sorted(
        (tokenizer.decode(each.inputs), tokenizer.decode(each.targets[each.targets != IGNORE]))
        for each in examples_of(take(Feed(config, tokenizer).training(), 1))
    )


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({}, "<|turn|>u:A<|end|><|turn|>a:[B<|end|>]<|turn|>u:CC<|end|><|turn|>a:[D<|end|>]"),
        (
            {"train_on_responses": "last"},
            "<|turn|>u:A<|end|><|turn|>a:B<|end|><|turn|>u:CC<|end|><|turn|>a:[D<|end|>]",
        ),
        (
            {"train_on_prompts": True},
            "<|turn|>[u:A<|end|><|turn|>a:B<|end|><|turn|>u:CC<|end|><|turn|>a:D<|end|>]",
        ),
        (
            {"train_on_prompts": 9},
            "<|turn|>u:A<|end|><|turn|>a:[B<|end|><|turn|>u:CC<|end|><|turn|>a:D<|end|>]",
        ),
    ],
)
def test_which_turns_are_trained(tmp_path, data, expected):
    config = make_config(write_jsonl(tmp_path / "d.jsonl", [chat("A", "B", "CC", "D")]), **data)

    assert marked_example(config, byte_tokenizer(PLAIN + ASK)) == expected


def test_a_greeting_and_a_turn_of_weight_zero_are_context(tmp_path):
    messages = [{"role": "assistant", "content": "G"}, *chat("A", "B", "C", "D")["messages"]]
    messages[2]["weight"] = 0

    ((text, trained),) = sequences(tmp_path, byte_tokenizer(PLAIN + ASK), {"messages": messages})

    assert "a:G" in text and "a:B" in text
    assert trained == "D<|end|>"


def test_an_answer_that_repeats_the_prompt_is_found_in_its_own_place(tmp_path):
    config = make_config(write_jsonl(tmp_path / "d.jsonl", [chat("a:", "a:")]))

    example = marked_example(config, byte_tokenizer(PLAIN + ASK))

    assert example == "<|turn|>u:a:<|end|><|turn|>a:[a:<|end|>]"


def test_a_template_that_drops_earlier_reasoning_gives_a_sequence_a_turn(tmp_path):
    content = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    tokenizer = byte_tokenizer(TURNS.replace("CONTENT", content) + ASK)

    found = sequences(tmp_path, tokenizer, chat("A", "x</think>B", "C", "y</think>D"))

    history = "<|turn|>u:A<|end|><|turn|>a:"
    assert found == [
        (f"{history}B<|end|><|turn|>u:C<|end|><|turn|>a:y</think>D<|end|>", "y</think>D<|end|>"),
        (f"{history}x</think>B<|end|>", "x</think>B<|end|>"),
    ]


def test_a_template_that_closes_the_whole_chat_gives_one_sequence(tmp_path):
    template = (
        PLAIN + "{% if add_generation_prompt %}<|turn|>a:{% else %}{{ eos_token }}{% endif %}"
    )

    ((text, trained),) = sequences(tmp_path, byte_tokenizer(template), chat("A", "B", "C", "D"))

    assert EOS not in text
    assert trained == "B<|end|>D<|end|>"


def test_a_template_that_opens_answers_differently_when_asked(tmp_path):
    template = PLAIN + "{% if add_generation_prompt %}<|turn|>a:<think>{% endif %}"

    found = sequences(tmp_path, byte_tokenizer(template), chat("A", "<b>"))

    assert found == [("<|turn|>u:A<|end|><|turn|>a:<b><|end|>", "<b><|end|>")]


def test_a_system_prompt_that_only_the_last_question_gets_is_kept(tmp_path):
    content = "{{ 'SYS ' if loop.last and m.role == 'user' }}{{ m.content }}"
    tokenizer = byte_tokenizer(TURNS.replace("CONTENT", content) + ASK)

    found = sequences(tmp_path, tokenizer, chat("A", "B"))

    assert found == [("<|turn|>u:SYS A<|end|><|turn|>a:B<|end|>", "B<|end|>")]


def test_a_template_with_no_end_of_turn_token_gets_eos(tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content + '\\n\\n' }}{% endfor %}"
    tokenizer = byte_tokenizer(template + "{{ 'assistant: ' if add_generation_prompt }}")

    assert sequences(tmp_path, tokenizer, chat("A", "B")) == [
        (f"user: A\n\nassistant: B{EOS}", f"B{EOS}")
    ]


def test_tool_calls_are_trained_and_their_results_are_not(tmp_path):
    content = "{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}"
    tokenizer = byte_tokenizer(
        "{{ tools[0].name if tools }}" + TURNS.replace("CONTENT", content) + ASK
    )
    user, answer = chat("A", "D")["messages"]
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}
    messages = [user, call, {"role": "tool", "content": "R"}, answer]

    ((text, trained),) = sequences(
        tmp_path, tokenizer, {"messages": messages, "tools": [{"name": "T"}]}
    )

    assert text.startswith("T<|turn|>") and "t:R" in text
    assert trained == "f<|end|>D<|end|>"


def calling(arguments):
    """As Parquet holds it: a key that one message has is null in the others."""
    calls = [{"function": {"name": "f", "arguments": arguments}}]
    user = {"role": "user", "content": "A", "tool_calls": None}
    return {"messages": [user, {"role": "assistant", "content": None, "tool_calls": calls}]}


@pytest.mark.parametrize(
    ("written", "arguments"),
    [("|tojson", {"x": "\ud83d"}), ("|tojson", '{"x": "\ud83d"}'), (" + ''", '{"x": "\ud83d"}')],
)
def test_arguments_are_written_once_however_they_are_stored(tmp_path, written, arguments):
    call = f"m.tool_calls[0].function.name + (m.tool_calls[0].function.arguments{written})"
    content = f"{{{{ {call} if 'tool_calls' in m else m.content }}}}"
    tokenizer = byte_tokenizer(TURNS.replace("CONTENT", content) + ASK)
    config = make_config(write_jsonl(tmp_path / "d.jsonl", [calling(arguments)]), batch=1)

    assert marked_example(config, tokenizer).endswith('a:[f{"x": "\ufffd"}<|end|>]')
    assert describe(config, tokenizer).notes == ()


def test_no_template_means_chatml_which_the_tokenizer_then_keeps(tmp_path):
    tokenizer, record = byte_tokenizer(), chat("A", "B")
    config = make_config(write_jsonl(tmp_path / "d.jsonl", [record]))
    assert any("ChatML" in note for note in describe(config, tokenizer).notes)

    ((text, trained),) = sequences(tmp_path, tokenizer, record)

    asked = tokenizer.apply_chat_template(
        record["messages"][:1], add_generation_prompt=True, tokenize=False
    )
    assert (text, trained) == (f"{asked}B{EOS}", f"B{EOS}")
    assert asked == "<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\n"


def test_a_templates_refusal_names_the_record(tmp_path):
    refusal = "{{ raise_exception('Too long') if messages[2] }}"
    file = write_jsonl(tmp_path / "d.jsonl", [chat("A", "B"), chat(*"ABCD")])

    with pytest.raises(TrainwrightError, match=r"d\.jsonl:2 is refused by .*: Too long"):
        describe(make_config(file), byte_tokenizer(refusal + CHAT_TEMPLATE))


def test_a_template_that_cannot_run_is_the_configs_fault(tmp_path):
    file = write_jsonl(tmp_path / "d.jsonl", [chat("A", "B")])

    with pytest.raises(TrainwrightError, match="chat template") as error:
        describe(make_config(file), byte_tokenizer("{% for %}"))

    assert error.value.finding.cause == "config-invalid"


@pytest.fixture
def llama_like():
    """It adds BOS, puts a space before each text, and its end of turn swallows whitespace."""
    words = ["<s>", "</s>", "▁Q", "▁A", "▁hi", "▁yo", "?"]
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="?"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    eos = AddedToken("</s>", rstrip=True, special=True)
    return TokenizersBackend(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token=eos,
        post_processor=backend.post_processor,
    )


def test_a_chat_is_tokenized_whole_with_one_bos(tmp_path, llama_like):
    llama_like.chat_template = (
        "<s>{% for m in messages %}"
        "{{ 'Q ' + m.content + ' A' if m.role == 'user' else ' ' + m.content + '</s>\\n' }}"
        "{% endfor %}"
    )
    record = chat("hi", "yo", "yo", "hi")
    config = make_config(write_jsonl(tmp_path / "d.jsonl", [record]), batch=1)

    (example,) = examples_of(take(Feed(config, llama_like).training(), 1))

    assert (
        example.inputs.tolist() == llama_like.apply_chat_template(record["messages"])["input_ids"]
    )
    assert example.targets[example.targets != IGNORE].tolist() == [5, 1, 4, 1]


def test_a_plain_pair_gets_one_bos(tmp_path, llama_like):
    file = write_jsonl(tmp_path / "d.jsonl", [{"prompt": "hi", "response": "yo"}])

    (example,) = examples_of(take(Feed(make_config(file, batch=1), llama_like).training(), 1))

    assert example.inputs.tolist() == [0, 4, 5, 1]
    assert example.targets.tolist() == [IGNORE, 5, 1, IGNORE]


def test_smollm2_whose_own_assistant_mask_is_empty(tmp_path):
    try:
        tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        pytest.skip("needs the hub")
    record = chat("Hi there", "Hello!", "Bye", "So long.")

    ((text, trained),) = sequences(tmp_path, tokenizer, record)

    assert text + "\n" == tokenizer.apply_chat_template(record["messages"], tokenize=False)
    assert trained == "Hello!<|im_end|>So long.<|im_end|>"
