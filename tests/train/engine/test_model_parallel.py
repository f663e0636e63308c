"""However a model is split over ranks, it learns what it learns in one process."""

import json
import random
import signal
from functools import partial
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Gemma3Config, Qwen3Config

from tests.train.engine import tiny
from tests.train.engine.ranks import Run, metrics
from tests.train.engine.test_export import LORA, assert_holds_what_was_learned, save_pretrained
from tests.train.engine.test_new_tokens import with_new_end
from tests.train.engine.test_resume import kill_at_fsync
from trainwright.models import build
from trainwright.train import selftest
from trainwright.train.objective import Forward, Objective

_SIZES = {"num_hidden_layers": 3, "num_attention_heads": 4}
_GROUPED = {**_SIZES, "num_key_value_heads": 2}
# GPT-2 and Qwen3 tie their embedding to their head, and 257 tokens divide among no ranks.
MODELS = {
    "llama": tiny.model("llama", **_GROUPED),
    "gpt_neox": tiny.model("gpt_neox", **_SIZES),
    "gpt2": tiny.model("gpt2", **_SIZES),
    "qwen3": tiny.model("qwen3", **_GROUPED),
    "mpt": tiny.model("mpt", n_heads=4, n_layers=3),  # Its blocks return tuples, and it has ALiBi.
    "gemma2": tiny.model("gemma2", **_GROUPED),  # It caps its logits, and its layers alternate.
    "phi3": {"type": "phi3", "settings": tiny.model("llama", **_GROUPED)["settings"]},
    "mixtral": tiny.model("mixtral", **_GROUPED),
}
grid = pytest.mark.grid
FSDP = {"strategy": "fsdp"}
LAYOUTS = {
    "tensor": (2, {"tensor": 2}),
    "pipeline": (2, {"pipeline": 2}),
    "context": (2, {"context": 2}),
    "tensor-fsdp": (4, {"tensor": 2, **FSDP}),
    "pipeline-ddp": (4, {"pipeline": 2}),
    "tensor-pipeline": (4, {"tensor": 2, "pipeline": 2}),
}
MORE_LAYOUTS = {
    "three-stages": (3, {"pipeline": 3, "activation_checkpointing": True}),
    "tensor-ddp": (4, {"tensor": 2, "activation_checkpointing": True}),
    "tensor-context": (4, {"tensor": 2, "context": 2}),
    "context-ddp": (4, {"context": 2}),
    "context-fsdp": (2, {"context": 2, "activation_checkpointing": True, **FSDP}),
    "pipeline-fsdp": (4, {"pipeline": 2, **FSDP}),
    "pipeline-gathered": (4, {"pipeline": 2, "reshard_after_forward": False, **FSDP}),
    "pipeline-context": (4, {"pipeline": 2, "context": 2}),
    "tensor-hybrid": (8, {"tensor": 2, "strategy": "hybrid", "shard_size": 2}),
    "all": (8, {"tensor": 2, "pipeline": 2, "context": 2, **FSDP}),
}
IN_CI = [
    ("gpt2", "tensor-pipeline", "finetune"),
    ("qwen3", "tensor-fsdp", "pretrain"),
    ("gpt_neox", "pipeline-ddp", "pretrain"),
    ("llama", "context", "finetune"),
]
GRID = [
    *product(["llama", "gpt_neox", "gpt2", "qwen3"], LAYOUTS, ["pretrain", "finetune"]),
    *product(["gpt2"], MORE_LAYOUTS, ["finetune"]),
    *product(["mpt", "gemma2", "phi3", "mixtral"], ["tensor-pipeline"], ["finetune"]),
    ("gemma2", "context", "finetune"),
]


@pytest.fixture(scope="module")
def data(examples):
    draw = random.Random(0)
    texts = (" ".join(draw.choices("abcdef", k=draw.randrange(5, 90))) for _ in range(60))
    path = examples.with_name("texts.jsonl")
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return {"finetune": examples, "pretrain": path}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    done = {}

    def run(config):
        if repr(config) not in done:
            done[repr(config)] = Run(config, tmp_path_factory.mktemp("alone")).succeed().out
        return done[repr(config)]

    return run


def assert_alike(out, expected, tolerance=1e-5):
    assert list(metrics(out, "loss")) == list(metrics(expected, "loss"))
    for key in ("loss", "eval_loss", "tokens"):
        assert metrics(out, key) == pytest.approx(metrics(expected, key), abs=tolerance), key
    assert metrics(out, "grad_norm") == pytest.approx(metrics(expected, "grad_norm"), rel=tolerance)


@pytest.mark.parametrize(
    ("kind", "layout", "task"),
    [case if case in IN_CI else pytest.param(*case, marks=grid) for case in GRID],
)
def test_ten_clipped_steps_equal_one_process(kind, layout, task, data, alone, tmp_path):
    ranks, parallel = (LAYOUTS | MORE_LAYOUTS)[layout]
    sections = {"model": MODELS[kind], "optimizer": {"clip": 0.2}}
    expected = alone(tiny.config(data[task], **sections))

    run = Run(tiny.config(data[task], **sections, parallel=parallel), tmp_path, ranks).succeed()

    assert "that it gives whole" in run.output(0)
    assert min(metrics(expected, "grad_norm").values()) > 0.2
    assert_alike(tmp_path, expected)


@grid
@pytest.mark.parametrize(
    ("kind", "layout"),
    [("gpt2", "tensor-pipeline"), ("qwen3", "tensor-fsdp"), ("qwen3", "pipeline-context")],
)
@pytest.mark.parametrize("has_new_token", [False, True])
def test_lora_learns_the_same_and_exports(kind, layout, has_new_token, examples, alone, tmp_path):
    base = save_pretrained(tmp_path / "base", kind, **MODELS[kind]["settings"])
    ranks, parallel = (LAYOUTS | MORE_LAYOUTS)[layout]
    configured = partial(tiny.config, examples, model={"name": base, "lora": LORA})
    if has_new_token:
        configured = partial(with_new_end, examples, base)

    Run(config := configured(parallel=parallel, export={}), tmp_path, ranks).succeed()

    assert_alike(tmp_path, alone(configured()), tolerance=1e-4)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert_holds_what_was_learned(exported, config, tmp_path)


@grid
@pytest.mark.parametrize("layout", ["tensor-pipeline", "tensor-fsdp", "pipeline-context"])
def test_bf16_learns_nearly_the_same(layout, examples, alone, tmp_path):
    ranks, parallel = (LAYOUTS | MORE_LAYOUTS)[layout]
    configured = partial(tiny.config, examples, model=MODELS["qwen3"], precision="bf16", duration=4)

    Run(configured(parallel=parallel), tmp_path, ranks).succeed()

    assert_alike(tmp_path, alone(configured()), tolerance=0.02)


@grid
@pytest.mark.parametrize("layout", ["tensor", "pipeline", "context"])
def test_compiled_blocks_learn_the_same(layout, examples, alone, tmp_path):
    configured = partial(tiny.config, examples, model=MODELS["qwen3"], duration=3)

    Run(configured(parallel={layout: 2}, compile=True), tmp_path, 2).succeed()

    assert_alike(tmp_path, alone(configured()))


def test_a_killed_run_ends_bit_for_bit_and_goes_on_in_one_process(examples, tmp_path):
    model = {"type": "gpt2", "settings": {**tiny.WITH_DROPOUT["settings"], **_SIZES}}
    configured = partial(tiny.config, examples, model=model, duration=6, checkpoints={"every": 2})
    config, out = configured(parallel={"tensor": 2, "pipeline": 2}), tmp_path / "killed"
    unbroken = Run(config, tmp_path / "unbroken", 4).succeed().out

    run = Run(config, out, 4, before=partial(kill_at_fsync, 3, 3))  # In its second save.
    run.processes[3].join()
    assert run.kill()[3] == -signal.SIGKILL
    assert "checkpoints/step-2" in Run(config, out, 4).succeed().output(0)

    last = "checkpoints/step-6"
    tiny.assert_identical(tiny.stored_tensors(out / last), tiny.stored_tensors(unbroken / last))
    assert (out / "metrics.jsonl").read_text() == (unbroken / "metrics.jsonl").read_text()
    longer = configured(duration=10, export={})
    assert "resuming" in Run(longer, out).succeed().output(0)
    exported = AutoModelForCausalLM.from_pretrained(out / "model")
    assert_holds_what_was_learned(exported, longer, out)


@grid
def test_a_checkpoint_goes_from_any_layout_to_the_next(examples, alone, tmp_path):
    configured = partial(tiny.config, examples, model=MODELS["gpt2"])
    layouts = ["tensor-fsdp", "three-stages", "tensor-pipeline", "context-fsdp", "pipeline-fsdp"]

    for ranks, parallel in map((LAYOUTS | MORE_LAYOUTS).get, layouts):
        Run(configured(parallel=parallel, stop_every=2), tmp_path, ranks).succeed()

    assert_alike(tmp_path, alone(configured()))


@grid
@pytest.mark.parametrize("layout", ["tensor-pipeline", "pipeline-fsdp", "tensor-context"])
def test_answers_and_tasks_are_those_of_one_process(layout, examples, alone, tmp_path):
    task = examples.with_name("task.jsonl")
    rows = [
        {"query": f"{n} rank?", "choices": ["rank", "zzq"], "gold": n % 3 // 2} for n in range(5)
    ]
    task.write_text("".join(json.dumps(row) + "\n" for row in rows))
    entry = {"label": "t", "dataset_uri": str(task), "icl_task_type": "multiple_choice"}
    evaluation = {"answers": 1, "icl_tasks": [{**entry, "num_fewshot": [0]}]}
    configured = partial(tiny.config, examples, model=MODELS["gpt2"], evaluation=evaluation)
    ranks, parallel = (LAYOUTS | MORE_LAYOUTS)[layout]

    Run(configured(parallel=parallel), tmp_path, ranks).succeed()

    expected = alone(configured())
    assert metrics(tmp_path, "icl/t/0-shot") == metrics(expected, "icl/t/0-shot") != {}
    (samples,) = expected.glob("samples*")
    assert (tmp_path / samples.name).read_text() == samples.read_text()


@grid
def test_a_frozen_stage_takes_the_weights_that_are_loaded(examples, alone, tmp_path):
    trained = alone(tiny.config(examples, model=MODELS["llama"])) / "checkpoints/step-10"
    model = {**MODELS["llama"], "weights": str(trained), "freeze": ["embed", r"layers\.[01]\."]}
    configured = partial(tiny.config, examples, model=model, evaluation={"first": False})

    Run(configured(parallel={"pipeline": 2, **FSDP}), tmp_path, 4).succeed()

    assert_alike(tmp_path, alone(configured()))


def draw_as_another_gpu(odd, rank):
    def place(model, *arguments):
        torch.rand(int(rank in odd))
        initialize(model, *arguments)

    initialize, build.initialize = build.initialize, place


@grid
@pytest.mark.parametrize(
    ("parallel", "odd"),
    [({"pipeline": 2}, {1, 3}), ({"strategy": "hybrid", "shard_size": 2}, {2, 3})],
)
def test_replicas_start_equal_on_unlike_devices(parallel, odd, examples, alone, tmp_path):
    configured = partial(tiny.config, examples, model=MODELS["gpt2"], duration=2)

    before = partial(draw_as_another_gpu, odd)
    Run(configured(parallel=parallel), tmp_path, 4, before=before).succeed()

    assert_alike(tmp_path, alone(configured()))


@grid
def test_a_vision_tower_is_not_taken_for_a_stage(examples, alone, tmp_path):
    text = {**MODELS["gemma2"]["settings"], "num_hidden_layers": 4, "vocab_size": 300}
    tower = {
        **tiny.SETTINGS["gpt_neox"],
        "num_hidden_layers": 4,
        "image_size": 28,
        "patch_size": 14,
    }
    config = Gemma3Config(text_config=text, vision_config=tower, mm_tokens_per_image=4)
    AutoModelForCausalLM.from_config(config).save_pretrained(base := tmp_path / "base")
    configured = partial(tiny.config, examples, model={"name": str(base)}, duration=2)

    Run(configured(parallel={"pipeline": 2}), tmp_path, 2).succeed()

    assert_alike(tmp_path, alone(configured()))


@grid
def test_an_overflow_is_not_put_down_to_the_split(examples, tmp_path):
    base = save_pretrained(tmp_path / "base", "llama", **_GROUPED)
    weights = load_file(file := f"{base}/model.safetensors")
    weights["model.layers.1.mlp.down_proj.weight"] *= 1e9
    save_file(weights, file)
    config = tiny.config(examples, model={"name": base}, precision="fp16", parallel={"tensor": 2})

    Run(config, tmp_path, 2).fail("nan-loss", "precision=bf16")


def weigh_tokens_unevenly(rank):
    def loss(_, forward, batch):
        return forward.token_losses(batch).square().sum() / 10

    Objective.loss = loss


@grid
@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_an_objective_gets_each_targets_loss(kind, examples, tmp_path):
    model = tiny.model(kind, **_SIZES, num_key_value_heads=4) if kind != "gpt2" else MODELS[kind]
    configured = partial(tiny.config, examples, model=model, duration=3)
    whole = Run(configured(), tmp_path / "whole", before=weigh_tokens_unevenly).succeed().out

    config = configured(parallel={"tensor": 2, "context": 2})
    Run(config, tmp_path, 4, before=weigh_tokens_unevenly).succeed()

    assert_alike(tmp_path, whole)


def run_twice(rank):
    Objective.loss = lambda _, forward, batch: sum(
        Forward.cross_entropy(forward, batch) for _ in "ab"
    )


@grid
def test_a_pipeline_refuses_an_objective_that_runs_the_model_twice(examples, tmp_path):
    run = Run(tiny.config(examples, parallel={"pipeline": 2}), tmp_path, 2, before=run_twice)

    assert run.wait()[1] == 1 and "has to run the model once" in run.output(1)


def forget_the_norms(is_affordable, rank):
    plan = Qwen3Config.base_model_tp_plan
    Qwen3Config.base_model_tp_plan = {key: it for key, it in plan.items() if "norm" not in key}
    selftest._MOST_ON_CPU *= is_affordable


@pytest.mark.parametrize("is_affordable", [False, pytest.param(True, marks=grid)])
def test_a_plan_that_is_wrong_fails_the_self_test(is_affordable, examples, tmp_path):
    config = tiny.config(examples, model=MODELS["qwen3"], parallel={"tensor": 2})

    run = Run(config, tmp_path, 2, before=partial(forget_the_norms, is_affordable))

    run.fail(
        "Qwen3ForCausalLM fails its self-test with parallel.tensor=2", "tensor=1 parallel=fsdp"
    )
