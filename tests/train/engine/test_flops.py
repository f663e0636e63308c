import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.train.engine import tiny
from trainwright.models.architecture import outline
from trainwright.train.flops import Flops, measured_peak, published_peak
from trainwright.train.mesh import World
from trainwright.train.selftest import sample_batch
from trainwright.train.trainer import Trainer

PAIR = 2 * 12 * 32  # Two layers, 32 wide.


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3"])
def test_the_products_are_those_that_torch_counts_and_attention_is_causal(kind):
    config = tiny.config(model=tiny.model(kind, vocab_size=50))
    trainer = Trainer(config, None, World(), wants_packing=True)
    batch = sample_batch(trainer.built.model, rows=3, length=20, packed=True)

    with FlopCounterMode(display=False) as counter:
        flops = trainer.step(batch, 1, 1.0).flops

    counts = counter.get_flop_counts()["Global"]
    products = counts[torch.ops.aten.mm] + counts.get(torch.ops.aten.addmm, 0)
    head_gradient = 2 * 50 * 32 * batch.loss_tokens  # In place, which torch does not count.
    assert flops == products + head_gradient + PAIR * 3 * (20 * 21 // 2)


def test_windows_frozen_weights_and_idle_experts_count_for_less():
    def flops(model):
        made = outline(tiny.config(model=model), None)
        return Flops(made).of(sample_batch(made, rows=1, length=20))

    dense, mlp = flops(tiny.model()), 20 * 2 * 3 * 32 * 48
    assert dense - flops(tiny.model("mistral")) == PAIR * (12 * 13 // 2)
    assert dense - flops({**tiny.model(), "freeze": ["mlp"]}) == 2 * mlp
    routers = 6 * 20 * 2 * 3 * 32
    assert flops(tiny.model("mixtral")) - dense == pytest.approx(6 * mlp + routers)  # 2 of 3.


@pytest.mark.parametrize(
    ("card", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", 362),
        ("NVIDIA A10G", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_a_card_has_its_own_peak_or_none(card, tflops):
    assert published_peak(card, torch.bfloat16) == (tflops and tflops * 1e12)


def test_a_cpu_has_a_measured_peak():
    assert 0 < measured_peak(torch.device("cpu"), torch.float32) < 1e15
