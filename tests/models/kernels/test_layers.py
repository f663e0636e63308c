from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP

from tests.train.engine import tiny
from trainwright.models import model_config
from trainwright.models.kernels.functions import LIGER, OWN
from trainwright.models.kernels.layers import fuse_layers
from trainwright.train.mesh import World
from trainwright.train.selftest import sample_batch
from trainwright.train.trainer import Trainer

FP32 = torch.empty(0)
ALL = {"RMSNorm", "SwiGLU", "RoPE"}


def stock(kind, like="llama", **settings):
    model = {"type": kind, "settings": {**tiny.SETTINGS[like], "vocab_size": 50, **settings}}
    torch.manual_seed(0)
    made = AutoModelForCausalLM.from_config(model_config(tiny.config(model=model)))
    for weight in made.parameters():
        weight.data.normal_(std=0.3)  # A fresh norm's weight hides what is done with it.
    return made


@pytest.mark.parametrize(
    ("model", "kinds"),
    [
        (("llama",), ALL),
        (("qwen3", "qwen3"), ALL),
        (("gemma2", "gemma2"), {"RMSNorm", "RoPE"}),  # Its norm adds 1, and its gate is a GELU.
        (("helium", "qwen3"), {"RMSNorm", "SwiGLU"}),  # It turns neighbours, not halves.
        (("gpt2", "gpt2"), set()),
    ],
)
def test_only_layers_that_compute_the_same_are_fused(model, kinds):
    fused, plain = stock(*model), stock(*model)
    tokens = torch.arange(24).view(2, 12)

    used = fuse_layers(fused, [OWN], FP32).used

    assert used.get("PyTorch", set()) == kinds
    ours, theirs = (
        torch.autograd.grad(each(tokens, labels=tokens).loss, list(each.parameters()))
        for each in (fused, plain)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)


def test_an_mlp_that_differs_only_at_large_values_is_left_alone():
    class Clamped(LlamaMLP):
        def forward(self, x):
            return self.down_proj(F.silu(self.gate_proj(x).clamp(max=7)) * self.up_proj(x))

    config = LlamaConfig(**tiny.SETTINGS["llama"])
    assert fuse_layers(LlamaMLP(config), [OWN], FP32).used
    assert not fuse_layers(Clamped(config), [OWN], FP32).used


def test_functions_that_raise_or_have_a_wrong_gradient_give_way_and_are_named():
    wrong = replace(OWN, name="wrong", swiglu=lambda gate, gated: F.silu(gate) * gated.detach())

    fused = fuse_layers(stock("llama"), [LIGER, wrong, OWN], FP32)  # Liger needs a GPU.

    assert fused.failed == {"Liger": ALL, "wrong": {"SwiGLU"}}
    assert fused.used == {"wrong": {"RMSNorm", "RoPE"}, "PyTorch": {"SwiGLU"}}


@pytest.mark.parametrize("lora", [None, {"rank": 8, "targets": ["q_proj"]}])
def test_under_bf16_no_product_of_weights_is_in_fp32(lora):
    model = {**tiny.model("mixtral", vocab_size=48), "lora": lora}
    trainer = Trainer(tiny.config(model=model, precision="bf16"), None, World(), wants_packing=True)

    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiled:
        trainer.step(sample_batch(trainer.built.model, rows=2, length=8, packed=True), 1, 1.0)

    products = [e for e in profiled.events() if e.name in ("aten::_grouped_mm", "aten::mm")]
    assert "aten::_grouped_mm" in {event.name for event in products}
    assert {event.input_dtypes[0] for event in products} == {"c10::BFloat16"}
