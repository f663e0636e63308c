import dataclasses
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.config.samples import FOUNDRY, NEOX, config_of, errors, finetuning, notices, read
from tests.support import REPOSITORY
from trainwright.config import Config, Duration, from_dict, load, save, to_dict
from trainwright.config.codec import dotted_keys
from trainwright.config.native import write
from trainwright.config.read import read_config
from trainwright.config.schema import Batch, Lora, Source
from trainwright.config.trees import leaves, merge, nest
from trainwright.findings import TrainwrightError

SHORTEST = {"model": "base", "data": "chat.jsonl"}


def test_shorthands_stand_for_a_sections_main_key():
    config = config_of({**SHORTEST, "batch": 8, "model.lora": 4, "precision": "bf16"})
    assert (config.model.name, config.model.lora) == ("base", Lora(rank=4))
    assert config.data.train == (Source(path="chat.jsonl"),)
    assert (config.batch, config.precision.dtype) == (Batch(size=8), "bf16")


def test_overrides_and_later_files_keep_the_rest_of_a_section():
    first = {"model": "base", "data": ["a", "b"], "batch": {"size": 8, "micro": 2}}
    config = config_of(first, {"seed": 3}, "batch=16", "data.train.1.weight=2")
    assert (config.batch, config.seed) == (Batch(size=16, micro=2), 3)
    assert config.data.train == (Source(path="a"), Source(path="b", weight=2))


def test_an_index_reaches_a_list_that_was_written_as_its_one_item():
    config = config_of(SHORTEST, "data.train.0.weight=3", "data.train.1=more.jsonl")
    assert config.data.train == (Source(path="chat.jsonl", weight=3), Source(path="more.jsonl"))
    assert errors(read(SHORTEST, "data.train.3.weight=3")) == [
        "data.train.3 (command line): is not a known key"
    ]


def test_text_that_looks_like_a_number_stays_as_typed():
    names = ("out=2024_01_15", "name=1.10", "model.revision=1234e56")
    config = config_of(SHORTEST, *names, "seed=010", "model.settings={a: [1e-5, 1_000]}")
    assert (config.out, config.name, config.model.revision) == ("2024_01_15", "1.10", "1234e56")
    assert (config.seed, type(config.seed)) == (10, int)
    assert [(type(n), n) for n in config.model.settings["a"]] == [(float, 1e-5), (int, 1000)]


def test_a_file_of_something_else_gets_a_screenful_of_errors():
    reading = read({f"token{number}": number for number in range(500)})
    assert errors(reading)[20:] == [
        "there are 480 further errors",
        "the config lacks model and data",
    ]
    assert len(reading.keys.refused) == 502


def test_null_switches_off_what_can_be_off_and_otherwise_means_the_default():
    config = config_of(SHORTEST, "export=null", "optimizer.clip=null", "batch=")
    assert (config.export, config.optimizer.clip, config.batch) == (None, None, Batch())


@pytest.mark.parametrize(
    ("text", "duration"),
    [
        ("300", Duration(300, "steps")),
        ("1 epoch", Duration(1, "epochs")),
        ("2.5B tokens", Duration(2.5e9, "tokens")),
        ("1e6 samples", Duration(1e6, "samples")),
        ("10_000 steps", Duration(1e4, "steps")),
        ("5tokens", Duration(5, "tokens")),
        ("0.03", Duration(0.03, "fraction")),
        ("0.5 steps", Duration(0.5, "steps")),
        ("0.5k", Duration(500, "steps")),
        ("7%", Duration(0.07, "fraction")),
    ],
)
def test_durations_read_and_write(text, duration):
    assert Duration.parse(text) == Duration.parse(str(duration)) == duration


def test_all_problems_come_at_once_each_with_its_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.yaml").write_text(
        "model: base\nbatch: -4\noptimizer:\n  lr: fast\n  beta: [0.9, 0.99]\n"
        "precision: bf17\nsede: 1\nname: a\nname: b\n"
    )
    reading = read_config(["run.yaml"], ["duration=5%"])
    assert errors(reading) == [
        "name (run.yaml:9): is written twice",
        "batch.size (run.yaml:2): must be a whole number above 0, not -4",
        'optimizer.lr (run.yaml:4): must be a number above 0, not "fast"',
        "optimizer.beta (run.yaml:5): is not a known key; did you mean betas?",
        'precision.dtype (run.yaml:6): must be fp32, bf16, fp16 or auto, not "bf17"; '
        "did you mean bf16?",
        "duration (command line): must be a number above 0 of steps, epochs, samples or tokens",
        "sede (run.yaml:7): is not a known key; did you mean seed?",
        "the config lacks data",
    ]
    assert reading.keys.used == ("model.name",)


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("model.type=llama", "model"),
        ("model.init={std: 0.1}", "model.init"),
        ("model.freeze=[(]", "model.freeze.0"),
        ("data.train=[]", "data.train"),
        ("data.eval={split: val}", "data.eval"),
        ("model=''", "model"),
        ("duration=1:30", "duration"),
        ("duration=1e308T", "duration"),
        ("batch=true", "batch"),
        ("batch=2.5", "batch.size"),
        ("optimizer.lr=.nan", "optimizer.lr"),
        ("optimizer.betas=[0.9, 1]", "optimizer.betas.1"),
        ("checkpoints=0 steps", "checkpoints.every"),
        ("log.trackers.wnadb={}", "log.trackers.wnadb"),
    ],
)
def test_a_bad_value_is_refused_by_name(override, key):
    (error,) = errors(read(SHORTEST, override))
    assert re.match(rf"{key}\b", error)


LOOKS_NUMERIC = {"model": {"name": "base", "settings": {"tag": "1e5"}}, "data": "010"}


@pytest.mark.parametrize("tree", [LOOKS_NUMERIC, FOUNDRY, NEOX, finetuning(packing_ratio="auto")])
def test_any_config_survives_json_and_the_native_format(tree, tmp_path):
    config = config_of(tree)
    save(config, tmp_path / "config.json")
    write(config, tmp_path / "config.yaml")
    assert load(tmp_path / "config.json") == config
    for name in ("config.json", "config.yaml"):
        reading = read_config([tmp_path / name])
        assert (reading.format, reading.findings, reading.config) == ("trainwright", (), config)


def test_a_newer_format_is_refused():
    with pytest.raises(TrainwrightError, match="format version 3"):
        from_dict({**to_dict(config_of(SHORTEST)), "version": 3})


@pytest.mark.parametrize("tree", [FOUNDRY, NEOX])
def test_our_keys_override_an_imported_config(tree):
    reading = read(tree, "batch.micro=1", "parallel=fsdp", "model.lora=2", "optimizer.clip=3")
    config = reading.config
    assert (config.batch.micro, config.parallel.strategy) == (1, "fsdp")
    assert (config.model.lora.rank, config.optimizer.clip, config.optimizer.lr) == (2, 3, 0.002)
    assert {"batch.micro", "optimizer.clip"} <= set(reading.keys.used)
    assert errors(reading) == []
    assert list(read(tree, "batch.mikro=1").keys.refused) == ["batch.mikro"]


ODD_VALUES = st.sampled_from(
    [None, True, 0, -1, 0.5, 1e300, 10**400, "", "x", "${", "${x}", "???", [], [[]], {}, {"x": 1}]
)


@pytest.mark.parametrize("tree", [to_dict(from_dict(SHORTEST)), FOUNDRY, finetuning(), NEOX])
@settings(max_examples=60)
@given(data=st.data())
def test_whatever_a_key_holds_every_key_is_accounted_for_once(tree, data):
    path = data.draw(st.sampled_from([path for path, _ in leaves(tree) if path != ("version",)]))
    path = path[: data.draw(st.integers(1, len(path)))]
    changed = merge(merge(tree, nest(path, None)), nest(path, data.draw(ODD_VALUES)))
    reading = read(changed)
    keys = reading.keys
    accounted = [*keys.used, *keys.ignored, *keys.refused]
    assert len(accounted) == len(set(accounted))
    for leaf, _ in leaves(changed):
        name = ".".join(leaf).replace("-", "_")
        assert any(key == name or key.startswith(f"{name}.") for key in accounted), name
    assert bool(keys.refused) <= bool(errors(reading))
    json.dumps(dataclasses.asdict(keys))


def test_a_key_in_the_wrong_place_is_pointed_to_the_right_one():
    reading = read({**SHORTEST, "fp16": True, "save": 1}, "model.lora.r=8", "lr=1", "epochs=3")
    assert [error.rpartition("; ")[2] for error in errors(reading)] == [
        "did you mean model.lora.rank?",
        "did you mean precision?",
        "save: is not a known key",
        "did you mean optimizer.lr?",
        "did you mean duration, as in 3epochs?",
    ]
    assert config_of(SHORTEST, "duration=3epochs").duration == Duration(3, "epochs")
    assert read({"something": "else"}).format == "trainwright"


def test_an_unknown_dotted_key_has_its_line_and_is_not_told_to_take_another_value(tmp_path):
    (file := tmp_path / "run.yaml").write_text("model: base\ndata: rows\nbatch.mikro: 2\n")
    (error,) = read_config([file]).findings
    assert error.summary == f"batch.mikro ({file}:3): is not a known key; did you mean micro?"
    assert error.fixes[0].text == "correct it, or remove it"


def test_an_override_that_does_nothing_is_a_warning():
    assert "lr does nothing: optimizer.params.lr overwrites it" in notices(read(NEOX, "lr=1"))
    assert "does nothing" not in notices(read(NEOX, "train_data_paths=[a]", "data_path=null"))
    assert "fixes the batch" in notices(read(FOUNDRY, "global_num_gpus=8"))
    assert "the loader's applies" in notices(read(FOUNDRY, "train_loader.dataset.max_seq_len=8"))


def test_the_manual_lists_every_key():
    manual = (REPOSITORY / "docs/config.md").read_text()
    keys = (re.sub(r"^data\.(train|eval)\.", "", key) for key in dotted_keys(Config))
    assert [key for key in keys if f"`{key}`" not in manual] == []


@pytest.mark.parametrize("path", sorted(REPOSITORY.glob("examples/*.yaml")), ids=lambda p: p.name)
def test_the_examples_read_without_a_remark(path):
    reading = read_config([path])
    assert (reading.format, reading.findings) == ("trainwright", ())
