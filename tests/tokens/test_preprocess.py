import random
import sys

import pytest

from tests.train.batches.support import EOS, make_config, marked_example, write_jsonl
from trainwright.findings import TrainwrightError
from trainwright.train.batches.feed import Feed
from trainwright.train.plan.description import describe

FUNCTIONS = """
import random

def quiz(row): return {"prompt": f"Q: {row['Frage']} A:", "response": f" {row['Antwort']}"}
def varied(row): return {"prompt": str(random.random()), "response": "a"}
def divides(row): return 1 / 0
def misspelt(row): return row["frage"]
def forgetful(row): pass
"""


@pytest.fixture
def with_function(tmp_path, monkeypatch):
    """Gives the config for a `preprocess`, in a working directory with the functions above."""
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "steps.py").write_text(FUNCTIONS)
    (tmp_path / "own" / "broken.py").write_text("def (")
    (tmp_path / "d.csv").write_text("Frage,Antwort\n2+2,4\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield lambda spec, **top: make_config({"path": "d.csv", "preprocess": spec}, top=top)
    for name in ("own", "own.steps", "steps"):
        sys.modules.pop(name, None)


def test_a_function_beside_the_user_or_beside_the_config(with_function, tokenizer):
    for config in (
        with_function("own.steps:quiz"),
        with_function("steps:quiz", import_paths=["own"]),
    ):
        assert marked_example(config, tokenizer) == f"Q: 2+2 A:[ 4{EOS}]"


def test_a_map_of_columns(with_function, tokenizer):
    config = with_function({"prompt": "Frage", "response": "Antwort"})

    assert marked_example(config, tokenizer) == f"2+2[4{EOS}]"


def test_a_random_function_gives_every_rank_the_same_data(with_function, tokenizer):
    states = []
    for seed in (1, 2):
        random.seed(seed)
        before = random.getstate()
        states.append(Feed(with_function("own.steps:varied"), tokenizer).state())
        assert random.getstate() == before

    assert states[0] == states[1]


@pytest.mark.parametrize(
    ("spec", "problem"),
    [
        ("own.steps:divides", r"d\.csv:2 made preprocessing raise ZeroDivisionError.*steps\.py:6"),
        ("own.steps:misspelt", r"d\.csv:2 has no 'frage'.*did you mean Frage"),
        ("own.steps:forgetful", "return NoneType"),
        ("own.steps:quizz", "has no function quizz; did you mean quiz"),
        ("other.steps:quiz", r"missing-module.*cannot import other\.steps"),
        ("own.broken:quiz", "raised SyntaxError"),
        ("tatsu-lab/alpacca", "did you mean tatsu-lab/alpaca"),
        ({"prompt": "Frage", "response": "Reply"}, "has no 'Reply'.*'Frage' and 'Antwort'"),
    ],
)
def test_what_goes_wrong_is_named(with_function, tokenizer, spec, problem):
    with pytest.raises(TrainwrightError, match=problem):
        describe(with_function(spec), tokenizer)


CHATML = f"<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n[A{EOS}]"


@pytest.mark.parametrize(
    ("name", "record", "expected"),
    [
        ("tatsu-lab/alpaca", {"text": "Q\n### Response:\nA"}, f"Q\n### Response:[\nA{EOS}]"),
        (
            "HuggingFaceH4/databricks_dolly_15k",
            {"instruction": "Q", "input": "C", "output": "A"},
            "Below is an instruction that describes a task. Write a response that appropriately "
            f"completes the request.\n\n### Instruction:\nQ\nC\n\n### Response:\n[A{EOS}]",
        ),
        ("bigscience/P3", {"inputs": "Q", "targets": "A"}, f"Q:[A{EOS}]"),
        ("Muennighoff/flan", {"inputs": "Q", "targets": "A"}, f"Q[ A{EOS}]"),
        ("Muennighoff/P3", {"inputs": "Q\n", "targets": "A"}, f"Q\n[A{EOS}]"),
        ("math-ai/StackMathQA", {"Q": "Q", "A": "A"}, CHATML),
        (
            "teknium/OpenHermes-2.5",
            {
                "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}],
                "system_prompt": "left out",
            },
            CHATML,
        ),
    ],
)
def test_llm_foundrys_built_ins(tmp_path, tokenizer, name, record, expected):
    source = {"path": str(write_jsonl(tmp_path / "d.jsonl", [record])), "preprocess": name}

    assert marked_example(make_config(source, prompt_style="plain"), tokenizer) == expected


def test_a_built_in_is_picked_by_the_datasets_name(tmp_path, tokenizer, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bigscience/P3").mkdir(parents=True)
    write_jsonl(tmp_path / "bigscience/P3/train.jsonl", [{"inputs": "Q", "targets": "A"}])

    config = make_config("bigscience/P3", prompt_style="plain")

    assert marked_example(config, tokenizer) == f"Q:[A{EOS}]"
