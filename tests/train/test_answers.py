import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.train.batches.support import (
    CHAT_TEMPLATE,
    byte_tokenizer,
    chat,
    make_config,
    pairs,
    write_jsonl,
)
from trainwright.train.answers import generate, record_samples
from trainwright.train.batches.feed import Feed
from trainwright.train.batches.questions import Question

EOS, END_OF_TURN = 256, 258


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer(CHAT_TEMPLATE)


@pytest.fixture(scope="module")
def model():
    """It has 32 positions and dropout, and after `a` says `bc`, ends its turn, and then repeats."""
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 32, "vocab_size": 300}
    config = AutoConfig.for_model("gpt2", tie_word_embeddings=False, eos_token_id=ord("b"), **sizes)
    model = AutoModelForCausalLM.from_config(config)
    successors = {ord("a"): ord("b"), ord("b"): ord("c"), ord("c"): END_OF_TURN, END_OF_TURN: 299}
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_(name.endswith("ln_f.weight"))
        for place, (token, successor) in enumerate({**successors, 299: ord("a")}.items()):
            model.transformer.wte.weight[token, place] = model.lm_head.weight[successor, place] = 1
    return model


@pytest.mark.parametrize("in_step", [False, True])
def test_an_answer_ends_with_its_turn_and_leaves_training_as_it_was(model, tokenizer, in_step):
    question = Question("a", (ord("a"),), stop=(END_OF_TURN, EOS))
    random_state = torch.get_rng_state()

    assert generate(model, tokenizer, [question], in_step=in_step) == ["bc"]
    assert model.training and torch.equal(torch.get_rng_state(), random_state)


def test_a_continuation_is_sampled_alike_on_every_run(model, tokenizer):
    texts = []
    for seed in (1, 2):
        random_state = torch.manual_seed(seed).get_state()
        texts += generate(model, tokenizer, [Question("a", (ord("a"),), is_open=True)])
        assert torch.equal(torch.get_rng_state(), random_state)

    assert texts[0] == texts[1] != generate(model, tokenizer, [Question("a", (ord("a"),))])[0]


def test_a_prompt_longer_than_the_model_keeps_its_end(model, tokenizer):
    (answer,) = generate(model, tokenizer, [Question("", (*[0] * 99, ord("a")))])

    assert answer == "bc<|end|>a" * 3 + "b..."


def test_answers_keep_clear_of_cudnn_attention(model, tokenizer):
    is_enabled, seen = torch.backends.cuda.cudnn_sdp_enabled, set()
    torch.backends.cuda.enable_cudnn_sdp(True)

    with model.register_forward_hook(lambda *_: seen.add(is_enabled())):
        generate(model, tokenizer, [Question("a", (ord("a"),), stop=(END_OF_TURN,))])

    assert seen == {False} and is_enabled()


def test_samples_are_legible_in_any_script_and_outlast_a_resume(tmp_path):
    path, asked = tmp_path / "samples.json", Question("你好", (1,))

    for step in (0, 2, 4, 6):
        record_samples(path, [(asked, f"é{step}")], step, is_last=step == 6)
    record_samples(path, [(Question("new", (2,)), "a"), (asked, "again")], 4, is_last=False)

    assert '"你好"' in (text := path.read_text(encoding="utf-8"))
    assert json.loads(text) == [
        {"prompt": "new", "step 4": "a"},
        {"prompt": "你好", "before": "é0", "step 2": "é2", "step 4": "again"},
    ]


def test_the_whole_prompt_is_shown(tmp_path):
    record = chat("First?", "One.", long := "word " * 200 + "end?", "Two.") | {"system": "Count."}
    config = make_config(write_jsonl(tmp_path / "c.jsonl", [record]), evaluation={"answers": 1})
    (question,) = Feed(config, byte_tokenizer(CHAT_TEMPLATE)).questions()

    shown = record_samples(tmp_path / "samples.json", [(question, "2")], 5, is_last=False)

    expected = f"system: Count. user: First? assistant: One. prompt: {long} step 5: 2"
    assert shown.split() == expected.split()


def test_what_is_shown_is_inert_and_fits_the_terminal(monkeypatch, tmp_path):
    monkeypatch.setenv("COLUMNS", "60")
    question = Question("\x1b[2Jclear\r\nerror[fake]: x", (1,), expected="[bold]word " * 99)

    record_samples(path := tmp_path / "samples.json", [(question, "")], 0, is_last=False)
    answer = "\x1b]0;title\x07new\u202e"
    lines = record_samples(path, [(question, answer)], 1, is_last=True).splitlines()

    assert lines[:3] == [
        "  prompt:   clear error[fake]: x",
        "  before:   (nothing)",
        "  after:    new\ufffd",
    ]
    assert lines[3].startswith("  expected: [bold]word")
    assert len(lines) < 16 and all(len(line) <= 60 and line.startswith("  ") for line in lines)


def test_questions_are_held_out_and_worded_as_in_training(tmp_path, tokenizer):
    file = write_jsonl(
        tmp_path / "d.jsonl", [chat("Hi", "Yo", f"q{n}", f"a{n}") for n in range(20)]
    )
    config = make_config(file, holdout=5, evaluation={"answers": 2, "prompts": ["mine"]})
    feed = Feed(config, tokenizer)

    *held_out, mine = feed.questions()

    names = [name for batch in feed.evaluation()[""] for name in batch.samples]
    numbers = sorted(int(name.rpartition(":")[2]) - 1 for name in names)[:2]
    assert [(q.text, q.expected) for q in held_out] == [(f"q{n}", f"a{n}") for n in numbers]
    assert tokenizer.decode(mine.tokens).endswith("user: mine<|end|>\n<|turn|>assistant: ")
    assert (mine.stop, mine.expected) == ((END_OF_TURN, EOS), None)


def test_with_nothing_held_out_and_no_template_prompts_are_plain(tmp_path):
    file = write_jsonl(tmp_path / "d.jsonl", pairs(2))
    config = make_config(file, evaluation={"answers": 1, "prompts": ["mine", ""]})

    assert Feed(config, byte_tokenizer()).questions() == [
        Question("q0", tuple(b"q0"), (EOS,), "a0"),
        Question("mine", tuple(b"mine"), (EOS,)),
    ]
