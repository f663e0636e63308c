"""Packed rows give what their examples give alone, at the cost of those alone."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from tests.train.engine import tiny
from trainwright.models import model_config
from trainwright.models.kernels import varlen
from trainwright.tokens.example import Example
from trainwright.train import selftest
from trainwright.train.batches.batch import collate
from trainwright.train.mesh import World
from trainwright.train.trainer import Trainer

# These windows reach the attention function only through the mask.
WINDOW_IN_MASK = {
    "type": "qwen2_moe",
    "settings": tiny.SETTINGS["mistral"]
    | {"use_sliding_window": True, "max_window_layers": 2, "num_experts": 4}
    | {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
}
SINKS = {"type": "gpt_oss", "settings": tiny.SETTINGS["gemma2"] | {"num_local_experts": 4}}
MODELS = [tiny.model(kind) for kind in tiny.SETTINGS] + [WINDOW_IN_MASK, SINKS]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes, self.pairs = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.shapes |= {tuple(t.shape[-2:]) for t in tree_leaves(result) if torch.is_tensor(t)}
        if func is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            self.pairs += args[0].shape[2] * args[1].shape[2]
        return result


def trainer_and_stock(model, **sections):
    model = {**model, "settings": {**model["settings"], "vocab_size": 50}}
    config = tiny.config(model=model, **sections)
    trainer = Trainer(config, None, World(), wants_packing=True)
    stock = AutoModelForCausalLM.from_config(model_config(config), dtype=torch.float32)
    stock.load_state_dict(trainer.built.model.state_dict())
    return trainer, stock


def examples_of(*lengths):
    random = np.random.default_rng(0)
    return [Example.of("", random.integers(1, 50, length)) for length in lengths]


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model["type"])
def test_packed_rows_have_the_gradients_of_their_examples_and_no_mask_over_them(model):
    trainer, stock = trainer_and_stock(model, parallel={"activation_checkpointing": True})
    batch = collate(examples_of(37, 21, 9, 2, 1), packed=trainer.paths.packs)

    with Operators() as seen:
        error = tiny.gradient_error(trainer, stock, batch)

    assert trainer.paths.packs == (model["type"] != "mpt")
    assert error < 1e-5 and (70, 70) not in seen.shapes


@pytest.mark.parametrize(
    ("kind", "lengths", "most_pairs"),
    [
        ("llama", [10] * 60, 60 * 10 * 10),
        ("llama", [600], 600 * (300 + 64)),
        ("mistral", [600], 600 * 2 * 8),
    ],
)
def test_the_cost_follows_the_documents_and_the_window(kind, lengths, most_pairs):
    trainer, _ = trainer_and_stock(tiny.model(kind, num_hidden_layers=1))

    with Operators() as seen:
        trainer.step(collate(examples_of(*lengths), packed=True), 1, 1.0)

    assert 0 < seen.pairs <= most_pairs and (600, 600) not in seen.shapes


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("kind", ["mistral", "gemma2"])
def test_documents_of_several_blocks_are_attended_to_whole(kind, window):
    trainer, stock = trainer_and_stock(tiny.model(kind, sliding_window=window or 2000))
    assert tiny.gradient_error(trainer, stock, collate(examples_of(1100, 150), packed=True)) < 1e-5


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mpt"])
def test_the_documents_of_a_row_keep_their_positions_and_targets(kind):
    trainer, stock = trainer_and_stock(tiny.model(kind))
    row = Example.of("", np.array([5, 6, 0, 7, 8, 9, 0, 0, 4, 3]))

    documents = row.documents(after=0, before=None)

    assert [(each.position, len(each)) for each in documents] == [(0, 3), (3, 4), (7, 1), (8, 2)]
    assert [each.position for each in row.documents(after=None, before=0)] == [0, 2, 6, 7]
    assert np.concatenate([each.targets for each in documents]).tolist() == row.targets.tolist()
    assert (
        tiny.gradient_error(trainer, stock, collate(documents, packed=trainer.paths.packs)) < 1e-5
    )


def flash_attn_varlen_func(
    query, key, value, bounds, _, longest, __, *, dropout_p, softmax_scale, causal, window_size
):
    """As flash-attn documents it: token i sees those from i - left to i + right."""
    assert causal and not dropout_p and bounds.dtype == torch.int32
    assert longest == bounds.diff().max()
    outputs, group = [], query.shape[1] // key.shape[1]
    for q, k, v in zip(
        *(t.split(bounds.diff().tolist()) for t in (query, key, value)), strict=True
    ):
        scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(group, 1)) * softmax_scale
        left = len(q) if window_size[0] == -1 else window_size[0]
        seen = torch.ones(len(q), len(q)).tril().triu(-left)
        weights = scores.masked_fill(seen == 0, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(group, 1)))
    return torch.cat(outputs)


def without_key_gradients(query, key, value, layout):
    return varlen.FLASH_ATTN.attend(query, key.detach() + 0 * key, value, layout)


def without_windows(query, key, value, layout):
    layout = varlen.Layout(layout.bounds, layout.longest, scale=layout.scale)
    return varlen.FLASH_ATTN.attend(query, key, value, layout)


def test_the_first_kernel_that_passes_is_used_and_the_others_are_announced(monkeypatch):
    package = SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func)
    monkeypatch.setitem(sys.modules, "flash_attn", package)
    wrong = [varlen.Kernel(f.__name__, f) for f in (without_key_gradients, without_windows)]
    kernels = [varlen.FLASH, *wrong, varlen.FLASH_ATTN]  # The first has no CPU form, and raises.
    monkeypatch.setattr(selftest, "kernels_for", lambda device, dtype: kernels)

    trainer, stock = trainer_and_stock(tiny.model("mistral"))

    assert trainer.paths.attention.kernel is varlen.FLASH_ATTN
    for kernel, said in zip(kernels[:3], trainer.paths.fallbacks, strict=True):
        assert f"{kernel.name} failed its self-test" in said
    for packed in (True, False):
        batch = collate(examples_of(30, 12, 3), packed=packed)
        assert tiny.gradient_error(trainer, stock, batch) < 1e-5
