"""What the plan makes of a config that splits its model."""

import json
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from tests.config.samples import FOUNDRY, NEOX, write, write_rows
from tests.support import trainwright, typed
from tests.train.engine import tiny
from tests.train.engine.ranks import metrics
from trainwright.cli.main import main
from trainwright.config.read import read_config
from trainwright.models.architecture import outline
from trainwright.train.layout import refusal, stages_of
from trainwright.train.plan import Machine, Request, make_plan
from trainwright.train.plan.build import fit_split
from trainwright.train.plan.survey import Survey

EIGHT_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "hidden_size": 64}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def configured(kind="llama", parallel=None, lora=None, **settings):
    settings = {**tiny.SETTINGS.get(kind, {}), "vocab_size": 64, **settings}
    model = {"type": kind, "settings": settings, "lora": lora}
    return tiny.config(model=model, parallel=parallel or {}, data={"task": "pretrain"})


@pytest.mark.parametrize(
    ("vocabulary", "layers"), [(8, [3, 3, 3, 3]), (1000, [3, 4, 4, 1]), (99000, [1, 5, 5, 1])]
)
def test_stages_are_balanced_with_the_embedding_and_the_head(vocabulary, layers):
    model = outline(configured(num_hidden_layers=12, vocab_size=vocabulary), None)

    stages = [own for own, _ in stages_of(model, 4, seq_len=64)]

    assert [len(own) for own in stages] == layers
    assert [index for own in stages for index in own] == list(range(12))


@pytest.mark.parametrize(
    ("config", "ranks", "reason", "fix"),
    [
        (configured(parallel={"tensor": 8}, **EIGHT_HEADS), 8, "4 key and value heads", "tensor=4"),
        (configured(parallel={"context": 3}, **EIGHT_HEADS), 6, "8 attention heads", "context=2"),
        (configured(parallel={"pipeline": 4}), 4, "only 2 layers", "pipeline=2"),
        (configured(parallel={"pipeline": 2}), 3, "takes 2 ranks", "a multiple of 2 ranks"),
        (configured(parallel={"tensor": 16}, **EIGHT_HEADS), 16, "within a node", "tensor=4"),
        (configured("gpt2", {"tensor": 2}, n_inner=33), 2, "mlp.c_fc, 33", "tensor=1"),
        (configured("mpt", {"context": 2}), 2, "its attention", "context=1"),
        (configured("opt", {"tensor": 2}), 2, "no plan", "tensor=1"),
        (
            configured("mixtral", {"pipeline": 2}, output_router_logits=True),
            2,
            "balance",
            "pipeline=1",
        ),
        (configured("gpt2", {"tensor": 2}, {"options": {"use_dora": True}}), 2, "LoRA", "tensor=1"),
    ],
)
def test_what_cannot_work_is_refused_with_the_nearest_that_can(config, ranks, reason, fix):
    finding = refusal(config, outline(config, None), ranks, min(ranks, 8)).finding

    assert reason in finding.summary and fix in finding.fixes[0].text


def test_a_style_that_is_not_implemented_is_refused():
    config = configured(parallel={"tensor": 2}, **EIGHT_HEADS)
    model = outline(config, None)
    model.config.base_model_tp_plan = {**model.config.base_model_tp_plan, "layers.*.mlp": "novel"}

    assert "model.layers.0.mlp as novel" in str(refusal(config, model, 2, 2))


def write_20b():
    sizes = {"num_layers": 44, "hidden_size": 6144, "num_attention_heads": 64}
    sizes |= {"seq_length": 2048, "max_position_embeddings": 2048, "pos_emb": "rotary"}
    sizes |= {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 32}
    split = {"pipe_parallel_size": 4, "model_parallel_size": 2, "checkpoint_activations": True}
    write(Path("20B.yml"), {**NEOX, **sizes, **split, "zero_optimization": {"stage": 1}})


@pytest.mark.slow
def test_neox_20b_is_planned_as_4_stages_of_2(capsys):
    write_20b()
    words = ["train", "20B.yml", "--dry-run", "--nnodes=12", "--nproc-per-node=8"]

    assert main([*words, "--gpu-memory=40gb", "--json"]) == 0

    report = json.loads(capsys.readouterr().out)
    assert report["mesh"] == {"data": 12, "pipeline": 4, "context": 1, "tensor": 2}
    assert (report["plan"]["global_batch_size"], report["memory"]["untraced"]) == (1536, None)
    pipeline = report["pipeline"]
    assert (pipeline["layers"], pipeline["passes"]) == ([11] * 4, 32)
    assert 3 / 35 < pipeline["idle_share"] < 0.15
    assert pipeline["memory"][0] > pipeline["memory"][1] > pipeline["memory"][2]


@pytest.mark.slow
def test_neox_20b_scaled_down_trains_on_4_ranks(capsys):
    write_20b()
    write_rows(Path("manual.jsonl"), [{"text": text} for text in topics.values()])
    typed(capsys, "prepare --input manual.jsonl --output-prefix corpus -t bytes --append-eod")
    smaller = "num_layers=4 hidden_size=64 num_attention_heads=4 seq_length=64 pipe_parallel_size=2"
    shorter = "train_iters=12 gradient_accumulation_steps=4 tokenizer_type=null"

    done = trainwright(*f"train 20B.yml {smaller} {shorter} --nproc-per-node 4 --out out".split())

    assert done.returncode == 0 and "tensor 2 x pipeline 2 on 4 ranks" in done.stdout, done.stderr
    losses = metrics("out", "loss")
    assert losses[12] < 0.9 * losses[1]


def test_a_sequence_too_long_for_one_card_is_told_to_split():
    sizes = {**EIGHT_HEADS, "hidden_size": 1024, "intermediate_size": 4096, "vocab_size": 64}
    data = {"train": "elsewhere", "seq_len": 400_000, "task": "pretrain"}
    write(Path("long.yaml"), {"model": tiny.model(**sizes), "data": data, "batch": 4})
    machine = Machine(ranks=4, local_ranks=4, gpu="card", memory=16 << 30, is_elsewhere=True)

    plan = make_plan(Request(files=("long.yaml",), dry_run=True), machine)

    assert plan.memory.total > machine.memory and "parallel.context=" in plan.remedies[0].text


def test_fsdp_stands_in_for_an_imported_split_and_ours_is_refused():
    write(Path("neox.yml"), {**NEOX, "model_parallel_size": 2, "global_num_gpus": 8})
    data = {"train": "elsewhere", "seq_len": 8, "task": "pretrain"}
    write(
        Path("ours.yaml"),
        {"model": tiny.model(vocab_size=8), "data": data, "parallel": {"pipeline": 2}},
    )

    imported, ours = (
        make_plan(Request(files=(name,), dry_run=True), Machine(ranks=3, local_ranks=3))
        for name in ("neox.yml", "ours.yaml")
    )

    assert (imported.config.parallel.ways, imported.config.parallel.strategy) == (1, "fsdp")
    assert imported.written.parallel == imported.config.parallel
    assert any("FSDP stands in, with the same batch" in each.summary for each in imported.findings)
    assert ours.report.status == "failed" and ours.memory is None


@pytest.mark.parametrize(
    ("kind", "parallel", "severity", "words"),
    [
        ("llama", {"pipeline": 2, "strategy": "hybrid", "shard_size": 4}, "error", "groups of 4"),
        ("llama", {"strategy": "hybrid", "shard_size": 8}, "error", "divisor of 12"),
        ("mixtral", {"tensor": 2}, "warning", "splits only 31%"),
    ],
)
def test_the_plan_tells_of_uneven_groups_and_whole_experts(kind, parallel, severity, words):
    config = configured(kind, parallel, vocab_size=300, **EIGHT_HEADS)
    sizer, machine = (
        Survey(config, frozenset({"data"})).sizer(config),
        Machine(ranks=12, local_ranks=4),
    )

    _, finding = fit_split(config, sizer, machine, is_imported=False)

    assert finding.severity == severity and words in finding.summary + finding.fixes[0].text


def test_foundrys_tensor_parallel_degree_is_used():
    tree = {**FOUNDRY, "tp_config": {"strategy": "ffn", "tensor_parallel_degree": 2}}

    reading = read_config([write(Path("train.yaml"), tree)])

    assert reading.config.parallel.tensor == 2 and not reading.keys.refused
