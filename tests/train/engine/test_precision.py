import pytest
import torch

from tests.train.engine import tiny
from tests.train.engine.ranks import Run, metrics
from trainwright.config.schema import Precision
from trainwright.findings import TrainwrightError
from trainwright.train.optimizer import LossScale, choose_dtype


@pytest.fixture(scope="module")
def fp32(examples, tmp_path_factory):
    return Run(tiny.config(examples), tmp_path_factory.mktemp("fp32")).succeed().out


@pytest.mark.parametrize(
    ("dtype", "ranks", "strategy"), [("bf16", 1, "ddp"), ("bf16", 2, "fsdp"), ("fp16", 2, "ddp")]
)
def test_16_bits_are_used_and_stay_near_fp32(dtype, ranks, strategy, fp32, examples, tmp_path):
    config = tiny.config(examples, precision={"dtype": dtype, "loss_scale": 256}, parallel=strategy)

    said = Run(config, tmp_path, ranks).succeed().output(0)

    assert "padded" not in said and "not chunked" not in said
    for key in ("loss", "grad_norm"):
        assert metrics(tmp_path, key) == pytest.approx(metrics(fp32, key), rel=0.03)
    assert metrics(tmp_path, "loss") != pytest.approx(metrics(fp32, "loss"), abs=1e-5)


def test_fp16_skips_steps_until_the_scale_fits_and_resumes_with_it(examples, tmp_path):
    sections = {"precision": {"dtype": "fp16", "loss_scale": 2**22}, "parallel": "fsdp"}
    unbroken = Run(tiny.config(examples, **sections), tmp_path / "unbroken", 2).succeed().out
    for stop_every in (2, None):
        Run(tiny.config(examples, **sections, stop_every=stop_every), tmp_path, 2).succeed()

    norms, held_out = metrics(tmp_path, "grad_norm"), metrics(tmp_path, "eval_loss")
    assert norms[1] is None and norms[2] is None and norms[10] > 0
    assert held_out[10] < held_out[0]
    assert (tmp_path / "metrics.jsonl").read_text() == (unbroken / "metrics.jsonl").read_text()


def test_the_scale_halves_on_overflow_and_doubles_after_a_window():
    scale, values = LossScale(8), []
    for overflowed in (False, True, False, False, False):
        scale.update(overflowed=overflowed, window=2)
        values.append(scale.value)
    assert values == [8, 4, 4, 8, 8]


def test_a_card_without_bf16_gets_fp16_or_a_choice(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla V100")
    card = torch.device("cuda", 0)

    assert choose_dtype(Precision(), card) == "fp16"
    with pytest.raises(TrainwrightError, match=r"(?s)bf16-unsupported.*V100.*fp16.*fp32"):
        choose_dtype(Precision(dtype="bf16"), card)
