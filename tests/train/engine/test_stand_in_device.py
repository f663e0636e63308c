"""A step on a device that is not the CPU, and that only exists as fake tensors.

Reading a value from it is what makes a host wait for a GPU, and a tensor that was left on the CPU
raises beside its own. Naming the device is for good, so this runs in a process of its own.
"""

import multiprocessing

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.train.engine import tiny
from trainwright.train.batches.batch import Batch
from trainwright.train.mesh import World
from trainwright.train.plan import Machine
from trainwright.train.plan.trace import FakeTrainer
from trainwright.train.selftest import sample_batch
from trainwright.train.trainer import Trainer

LORA = {"model": {**tiny.model(), "lora": 4}, "parallel": {"activation_checkpointing": True}}
CASES = {
    "packed": ({}, True),
    "whole rows": ({}, False),
    "dropout": ({"model": tiny.WITH_DROPOUT}, True),
    "window": ({"model": tiny.model("mistral")}, False),
    "whole logits": ({"model": tiny.model("gemma2")}, True),
    "recomputed LoRA": (LORA, True),
    "Lion": ({"optimizer": {"name": "lion"}}, True),
}


class Reads(TorchDispatchMode):
    """Notes each copy to the host. Any other way to a value raises, since it has none."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given, made = (
            {leaf.device.type for leaf in tree_leaves(tree) if torch.is_tensor(leaf)}
            for tree in (args, result)
        )
        if "standin" in given and "cpu" in made:
            self.seen.append(str(func))
        return result


def reads_of_a_steady_step(sections, packed):
    with FakeTensorMode(allow_non_fake_inputs=True):
        config = tiny.config(precision="fp32", **sections)
        world = World(device=torch.device("standin", 0))
        trainer = FakeTrainer(config, None, world, Machine(gpu="card"), wants_packing=packed)
        trainer._read = lambda values: [1.0] * len(values.cpu())
        trainer.microbatch_tokens = 32
        batch = sample_batch(trainer.built.model, rows=6, length=16, packed=packed)
        trainer.step(batch, 1, 1.0)
        with Reads() as reads:
            trainer.step(batch, 2, 1.0)
    return reads.seen


def try_all(results):
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    _setup_privateuseone_for_python_backend("standin")
    torch.standin.get_amp_supported_dtype = lambda: [torch.bfloat16]
    # Fake mode would work a tensor of one known value out for real, on the device.
    torch.from_numpy = lambda array: torch.empty(array.shape, dtype=torch.int64)

    def outcome(case):
        try:
            return reads_of_a_steady_step(*case)
        except Exception as error:
            return repr(error)

    outcomes = {name: outcome(case) for name, case in CASES.items()}
    Trainer._accepts = lambda trainer, norm: bool(next(iter(trainer.weights.values())).sum())
    outcomes["a second read"] = outcome(CASES["packed"])
    Batch.to = lambda batch, device: batch
    outcomes["a batch left behind"] = outcome(CASES["packed"])
    results.send(outcomes)


@pytest.fixture(scope="module")
def outcomes():
    if torch.__version__ < "2.10":
        pytest.skip("this torch has no devices that are written in Python")
    context = multiprocessing.get_context("forkserver")
    results, sender = context.Pipe(duplex=False)
    context.Process(target=try_all, args=(sender,)).start()
    sender.close()
    return results.recv()


@pytest.mark.parametrize("case", CASES)
def test_a_steady_step_reads_the_device_once(case, outcomes):
    assert outcomes[case] == ["aten._to_copy.default"], outcomes[case]


def test_the_stand_in_notices_what_it_is_there_for(outcomes):
    assert "DataDependent" in outcomes["a second read"]
    assert "cpu" in outcomes["a batch left behind"] and "standin" in outcomes["a batch left behind"]
