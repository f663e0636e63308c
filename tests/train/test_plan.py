import json
import os
import re
import socket
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from tests.config.samples import (
    FOUNDRY,
    NEOX,
    errors,
    finetuning,
    notices,
    save_base_model,
    write,
    write_rows,
)
from trainwright.checkpoints.save import Saver
from trainwright.checkpoints.state import STATE, RunState
from trainwright.findings import TrainwrightError
from trainwright.host.gpus import Gpu
from trainwright.tokens.tokenizer import open_tokenizer
from trainwright.train.batches.feed import Feed
from trainwright.train.mesh import World
from trainwright.train.plan import Machine, Request, make_plan, text
from trainwright.train.plan.types import Figures

GIB = 1 << 30
WIDTH, LAYERS, VOCABULARY, POSITIONS = 32, 2, 320, 64
ROWS = [{"prompt": f"Is {number} odd?", "response": str(number % 2 == 1)} for number in range(400)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch, base):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base").symlink_to(base)
    write_rows(tmp_path / "rows.jsonl", ROWS)


def plan_of(tree, *overrides, dry_run=True, **machine):
    files = (str(write(Path("run.yaml"), tree)),)
    return make_plan(Request(files=files, overrides=overrides, dry_run=dry_run), Machine(**machine))


def quick(*overrides, **machine):
    request = Request(model="base", data=("rows.jsonl",), overrides=overrides, dry_run=True)
    return make_plan(request, Machine(**machine))


def causes(plan, severity):
    return [finding.cause for finding in plan.findings if finding.severity == severity]


def test_an_llm_foundry_plan_needs_no_data():
    plan = plan_of(FOUNDRY, "max_duration=102401tok", "scheduler.t_warmup=0.1dur")
    assert replace(plan.figures, parameters=0) == Figures(
        parameters=0,
        global_batch_size=16,
        seq_len=64,
        steps=101,
        lr=2e-3,
        warmup_steps=10,
        weight_decay=0.05,
    )
    assert (plan.report.status, causes(plan, "warning")) == ("warning", ["file-not-found"])


def block(*, biases, norm_biases, mlp=2 * 4 * WIDTH, keys=WIDTH):
    """A transformer layer's parameters. `mlp` sums the widths of its two or three matrices."""
    weights = WIDTH * (2 * WIDTH + 2 * keys + mlp + 2)
    return weights + biases * (2 * WIDTH + 2 * keys + mlp // 2 + WIDTH) + norm_biases * 2 * WIDTH


GLU = "model.ffn_config={ffn_type: mptglu, ffn_hidden_size: 40, ffn_act_fn: {name: silu}}"
GROUPED = "model.attn_config={rope: true, attn_type: grouped_query_attention, kv_n_heads: 2}"
WITH_BIASES = LAYERS * block(biases=True, norm_biases=True) + 2 * WIDTH


@pytest.mark.parametrize(
    ("overrides", "architecture", "beside_embedding"),
    [
        ([], "GPT2LMHeadModel", WITH_BIASES + POSITIONS * WIDTH),
        (["model.attn_config.rope=true"], "GPTNeoXForCausalLM", WITH_BIASES),
        (
            ["model.attn_config.alibi=true", "model.no_bias=true"],
            "MptForCausalLM",
            LAYERS * block(biases=False, norm_biases=False) + WIDTH,
        ),
        (
            [GLU, GROUPED, "model.norm_type=rmsnorm", "model.no_bias=true"],
            "LlamaForCausalLM",
            LAYERS * block(biases=False, norm_biases=False, mlp=120, keys=16) + WIDTH,
        ),
    ],
)
def test_each_form_of_mpt_has_its_own_parameters(overrides, architecture, beside_embedding):
    plan = plan_of(FOUNDRY, *overrides)
    assert (errors(plan), plan.shape.architecture) == ([], architecture)
    assert plan.figures.parameters == VOCABULARY * WIDTH + beside_embedding


@pytest.mark.parametrize(
    ("overrides", "beside_embedding"),
    [
        (["no_weight_tying=true"], WITH_BIASES + 512 * WIDTH),
        (["pos_emb=learned"], WITH_BIASES + POSITIONS * WIDTH),
        (
            [
                *("norm=rmsnorm", "activation=swiglu", "intermediate_size=120", "num_kv_heads=2"),
                *("use_bias_in_mlp=false", "use_bias_in_attn_linear=false"),
            ],
            LAYERS * block(biases=False, norm_biases=False, mlp=120, keys=16) + WIDTH,
        ),
    ],
)
def test_each_form_of_neox_has_its_own_parameters(overrides, beside_embedding):
    plan = plan_of(NEOX, *overrides)
    assert (errors(plan), plan.figures.parameters) == ([], 512 * WIDTH + beside_embedding)


def test_a_vocabulary_file_is_counted_and_padded(base):
    plan = plan_of(NEOX, "tokenizer_type=HFTokenizer", f"vocab_file={base}/tokenizer.json")
    assert plan.figures.parameters == 384 * WIDTH + WITH_BIASES


def test_what_rests_on_a_bad_value_is_unknown_and_the_rest_is_still_planned():
    plan = plan_of(FOUNDRY, "optimizer.lr=quick", "model.name=hf_t5", "code_paths=[a.py]")
    assert plan.figures == Figures(global_batch_size=16, seq_len=64, steps=200, warmup_steps=10)
    assert len(errors(plan)) == 3
    assert "name holds 'nowhere'" in errors(quick("optimizer.groups=[{match: nowhere}]"))[0]
    assert errors(plan_of({"data": "rows.jsonl"})) == ["the config lacks model"]


def test_problems_of_every_kind_come_together():
    tree = {"model": "base", "data": {"train": "row.jsonl", "eval": "test.jsonl", "seq_len": 65}}
    plan = plan_of(tree, "batch=0", "out=rows.jsonl/run", dry_run=False)
    phrases = [
        "batch.size",
        "did you mean rows.jsonl?",
        "test.jsonl",
        "not a folder",
        "64 positions",
    ]
    assert len(errors(plan)) == len(phrases)
    assert all(any(phrase in error for error in errors(plan)) for phrase in phrases)


def save_step_3(config):
    data = {"block_size": 1}
    with suppress(TrainwrightError):  # Some configs name data that is not there.
        data = Feed(config, open_tokenizer(config)).state()
    blank = {"tokens": 0, "microbatch_tokens": 0, "loss_scale": {}, "base_model": None}
    state = RunState(step=3, world_size=2, config=config, data=data, **blank)
    saver = Saver(Path(config.out, "checkpoints"), World(), keep=None)
    saver.save(3, {}, {STATE: state.encode()}, in_background=False)


def test_a_neox_run_resumes_with_its_batch_on_another_number_of_ranks():
    save_step_3(plan_of(NEOX, "save=run", ranks=2).config)
    plan = plan_of(NEOX, "save=run", ranks=4)
    assert (plan.config.batch.size, plan.resumes_from) == (6, "step-3")
    assert "the batch that it began with" in notices(plan)
    assert plan_of(NEOX, "save=run", "global_num_gpus=4").config.batch.size == 12
    assert plan_of(NEOX, "save=other", ranks=4).config.batch.size == 12
    Path("run/checkpoints/step-3", STATE).write_text("[")
    assert plan_of(NEOX, "save=run", ranks=4).config.batch.size == 12


def test_a_new_default_folder_points_to_the_run_that_it_could_continue():
    tree = {"model": "base", "data": "rows.jsonl"}
    save_step_3(short := plan_of(tree).config)
    assert short.out == "trainwright-runs/run-7951aa"  # Another hash would orphan users' runs.
    (note,) = plan_of(tree, "duration=2epochs").findings
    assert note.fixes[0].text.endswith(f"--out {short.out}")
    assert plan_of(tree).findings == plan_of(tree, "duration=2epochs", "batch=8").findings == ()


@pytest.mark.parametrize(("limit", "stored"), [("1e9", "1000000000.0"), ("1_000", 1000)])
def test_a_cache_limit_is_stored_as_released_since_the_folder_depends_on_it(limit, stored):
    assert quick(f"data.cache_limit={limit}").config.data.cache_limit == stored


def test_a_run_keeps_the_sequence_length_that_its_examples_once_gave_it():
    config = quick().config
    save_step_3(replace(config, data=replace(config.data, seq_len=48)))
    plan = quick()
    assert (plan.figures.seq_len, plan.resumes_from, plan.findings) == (48, "step-3", ())


@pytest.mark.parametrize("kind", ["null", "HFTokenizer"])
def test_a_guessed_vocabulary_serves_a_plan_and_starts_no_run(kind):
    def refusals(*overrides):
        plan = plan_of(*words, *overrides, dry_run=False)
        return [error for error in errors(plan) if "vocab_file" in error]

    words = (NEOX, "save=run", f"tokenizer_type={kind}")
    plan = plan_of(*words)
    assert (errors(plan), plan.shape.vocabulary) == ([], 50304)
    assert len(refusals()) == 1 and refusals("padded_vocab_size=512") == []
    save_step_3(plan.config)
    assert refusals() == []


def test_a_plan_goes_by_the_gpus_that_its_ranks_take():
    new = Gpu(index=0, name="A100", capability=(8, 0), memory_total=80 * GIB)
    old = Gpu(index=1, name="T4", capability=(7, 5), memory_total=16 * GIB)
    one, both = (vars(Machine.of([new, old], ranks, ranks)) for ranks in (1, 2))
    tree = {"model": "base", "data": "rows.jsonl"}
    assert (one["memory"], both["memory"]) == (80 * GIB, 16 * GIB)
    assert "2 on T4, DDP, fp16" in text.summary(plan_of(tree, **both), 80)
    assert plan_of(tree, "precision=bf16", **one).findings == ()
    assert causes(plan_of(tree, "precision=bf16", **both), "warning") == ["bf16-unsupported"]
    pure = (FOUNDRY, "precision=amp_bf16", "fsdp_config.mixed_precision=PURE")
    *_, lacking = plan_of(*pure, dry_run=False, **both).findings
    assert (lacking.cause, lacking.severity) == ("bf16-unsupported", "error")
    mended = plan_of(*pure, *re.findall(r"\S+=\w+", lacking.fixes[0].text), **both)
    assert causes(mended, "warning") == ["file-not-found"]


def test_what_a_folder_already_holds_is_judged_before_any_rank_starts():
    tree = {"model": "base", "data": "rows.jsonl", "batch": 8, "out": "run"}
    save_step_3(plan_of(tree).config)

    same = plan_of(tree, dry_run=False)
    assert errors(same) == [] and "it holds step-3 to resume" in text.summary(same, 200)
    taken, other = plan_of(tree, "batch=4", "export=base", dry_run=False).findings
    assert (taken.cause, other.cause) == ("output-exists", "checkpoint-mismatch")
    assert "resume with batch.size=8" in other.fixes[0].text
    assert causes(plan_of(tree, "seed=3"), "warning") == ["checkpoint-mismatch"]
    assert "a folder of its own" in errors(plan_of(tree, "out=new/run", "export=new"))[0]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    plan = plan_of({"model": "~/base", "data": "~/rows.jsonl", "export": "~/new", "out": "~/run"})
    assert plan.report.status == "ok"
    assert (plan.config.export.path, plan.config.out) == (f"{tmp_path}/new", f"{tmp_path}/run")


def test_missing_data_is_named_beside_a_missing_tokenizer():
    files = ("tokenizer_type=HFTokenizer", "vocab_file=lost.json", "data_path=by_tokenizer")
    assert causes(plan_of(NEOX, *files), "warning") == ["file-not-found"] * 2


def test_a_finetuning_plan_marks_an_example_and_counts_what_is_cut(tmp_path):
    long = [{"prompt": "?" * 70, "response": "lost"}, {"prompt": "Go", "response": "on" * 40}]
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi\x1b[2J ", "response": "Ho"}] * 30 + long)
    plan = plan_of(finetuning(hf_name="rows.jsonl"), "max_duration=2ep", "scheduler.t_warmup=0ba")
    data = json.loads(plan.report.to_json())["data"]
    assert (data["samples"], data["truncated"], data["fully_masked"]) == (31, 1, 1)
    assert plan.figures.steps == 2
    assert "| Hi [[Ho<|endoftext|>]]" in text.details(plan, 80)
    assert "| Hi\n           | [[Ho<|endoftext|>]]" in text.details(plan, 33)
    assert "1 row truncated, 1 fully masked" in " ".join(text.summary(plan, 80).split())


def test_with_no_config_the_settings_follow_the_data_and_yield_to_overrides():
    plan = quick()
    config = plan.config
    assert (plan.report.status, plan.data.samples, plan.data.held_out) == ("ok", 380, 20)
    assert (config.batch.size, plan.figures.steps, config.data.seq_len) == (8, 3 * 48, 64)
    assert (config.model.lora, config.evaluation.answers) == (None, 3)
    changed = quick("batch=100", "optimizer.lr=0.01")
    assert (changed.figures.steps, changed.figures.lr) == (3 * 4, 0.01)
    assert "rate of 1e+30 will almost surely diverge" in notices(quick("optimizer.lr=1e30"))
    assert quick("batch.micro=1").config.out == config.out != changed.config.out


def test_a_bare_fraction_is_a_share_of_the_run():
    plan = quick("duration=200", "schedule.warmup=0.03", "evaluation.every=0.1")
    assert (plan.report.status, plan.figures.warmup_steps) == ("ok", 6)
    assert str(plan.config.evaluation.every) == "10%"
    assert "the whole run is 100%" in errors(quick("schedule.until=1.0"))[0]


def test_with_no_config_even_a_short_run_keeps_two_checkpoints():
    saves = quick().config.checkpoints
    assert (saves.keep, saves.at) == (2, (3 * 48 // 2,))


def test_with_no_config_a_run_that_gets_more_data_keeps_its_duration():
    save_step_3(begun := quick("out=run").config)
    write_rows(Path("more.jsonl"), ROWS * 30)
    changed = ("out=run", "batch=8", "checkpoints.accept_changes=true")
    request = Request(model="base", data=("rows.jsonl", "more.jsonl"), overrides=changed)
    for overrides, duration in (((), begun.duration), (("duration=1epochs",), "1 epoch")):
        plan = make_plan(replace(request, overrides=changed + overrides), Machine())
        assert (str(plan.config.duration), causes(plan, "error")) == (str(duration), [])


def test_with_no_config_memory_is_saved_only_as_far_as_needed():
    seven_billion = "model.settings={n_embd: 4096, n_layer: 32, n_head: 32}"

    def chosen(ranks, memory):
        plan = quick(seven_billion, ranks=ranks, local_ranks=ranks, gpu="card", memory=memory * GIB)
        assert plan.report.status == "ok"
        return plan.config.parallel.strategy, plan.config.model.lora is not None, plan.figures.lr

    assert chosen(8, 80) == ("fsdp", False, 2e-5)
    assert chosen(1, 24) == ("ddp", True, 8e-5)


@pytest.mark.slow
def test_with_no_config_qlora_is_the_last_resort_and_a_run_stays_with_it(monkeypatch):
    large = "model.settings={n_embd: 4096, n_layer: 32, n_head: 32}"
    tight = quick(large, gpu="card", memory=8 * GIB)
    assert (tight.report.status, tight.config.model.quantize) == ("ok", "nf4")
    assert "nothing else fits in memory, so this run is QLoRA" in notices(tight)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "bitsandbytes", None)
        assert not quick(large, gpu="card", memory=8 * GIB).config.model.quantize
    save_step_3(tight.config)
    roomy = quick(large, gpu="card", memory=80 * GIB)
    assert roomy.resumes_from == "step-3" and "QLoRA" not in notices(roomy)


@pytest.mark.slow
def test_4_bits_are_offered_where_an_adapter_is_not_enough():
    large = "model.settings={n_embd: 4096, n_layer: 32, n_head: 32}"
    plan = quick(large, "model.quantize=null", gpu="card", memory=8 * GIB)
    assert plan.shape.quantizable == 0 and "model.quantize=nf4 (" in plan.remedies[0].text


def test_with_no_config_4_bits_imply_an_adapter_and_need_a_base_of_their_own():
    assert quick("model.quantize=nf4").config.model.lora.rank == 16
    assert "original weights" in errors(quick("model.quantize=nf4", "model.weights=base"))[0]


def test_with_no_config_a_run_stays_an_adapters_on_a_card_that_would_hold_all():
    large = "model.settings={n_embd: 2048, n_layer: 16, n_head: 16}"
    tight = quick(large, gpu="card", memory=8 * GIB).config
    assert tight.model.lora and not quick(large, gpu="card", memory=80 * GIB).config.model.lora
    save_step_3(tight)
    assert quick(large, gpu="card", memory=80 * GIB).resumes_from == "step-3"


def test_a_pretrained_model_that_cannot_fit_is_offered_an_adapter_and_more_gpus():
    tree = {"model": "base", "data": "rows.jsonl"}
    large = "model.settings={n_embd: 2048, n_layer: 16, n_head: 16}"
    adapter, gpus = plan_of(tree, large, gpu="card", memory=10 * GIB).findings[0].fixes
    assert "add model.lora=16 (" in adapter.text and gpus.text.startswith("use 2 such GPUs")


def test_a_model_that_cannot_fit_stops_a_run_and_only_warns_a_dry_one():
    large = ("hidden_size=4096", "num_layers=4", "zero_optimization.stage=3")
    plan = plan_of(NEOX, *large, gpu="card", memory=8 * GIB)
    assert plan.memory.state == 16 * plan.figures.parameters
    assert "gpu-oom" in causes(plan, "warning")
    refused = plan_of(NEOX, *large, dry_run=False, gpu="card", memory=8 * GIB)
    assert "gpu-oom" in causes(refused, "error")
    sharded = plan_of(NEOX, *large, ranks=8, gpu="card", memory=8 * GIB)
    assert "gpu-oom" not in causes(sharded, "warning")


def test_an_imported_config_is_fitted_to_this_machine_and_written_for_any(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    plan = plan_of(NEOX, "precision=fp16", "use_wandb=true", "lr_decay_iters=100000")
    assert (plan.config.precision.dtype, plan.written.precision.dtype) == ("fp32", "fp16")
    assert (list(plan.config.log.trackers), list(plan.written.log.trackers)) == ([], ["wandb"])
    assert "the run ends after 250 of its 1,000 warm-up steps" in notices(plan)
    assert plan_of(NEOX, "precision=fp16", gpu="card").config.precision.dtype == "fp16"


def test_the_summary_says_where_the_decay_ends_and_counts_the_listed_saves():
    plan = plan_of(NEOX, "lr_decay_iters=1000", "checkpoint_scale=log", "checkpoint_factor=10")
    shown = text.summary(plan, 200)
    assert "then linear to 0 at 1,000 steps\n" in shown
    assert shown.endswith("with a checkpoint at 3 listed steps and at the end")


def test_an_mpt_that_the_stock_class_would_miscompute_is_refused():
    settings = {"d_model": 32, "n_layers": 1, "attn_config": {"alibi": False}}
    plan = plan_of({"model": {"type": "mpt", "settings": settings}, "data": "rows.jsonl"})
    assert "alibi=False" in errors(plan)[0]


def test_a_hub_that_never_answers_is_a_warning(monkeypatch):
    from huggingface_hub import constants

    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(os, "environ", {**os.environ, "HF_HUB_ETAG_TIMEOUT": "1"})
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        plan = plan_of({"model": "bsae", "data": "rows.jsonl", "duration": 5})
        adapted = plan_of({"model": "base", "data": "rows.jsonl"}, "model.lora.adapter=no/body")
    assert (plan.is_offline, plan.report.status) == (True, "warning")
    assert [finding.cause for finding in (*plan.findings, *adapted.findings)] == ["hub-access"] * 2
    assert plan.findings[0].summary.endswith("did you mean base?")
    assert (plan.figures.parameters, plan.figures.steps) == (None, 5)
