"""The plan's peak tensor memory beside that of real steps, as the allocator counts it."""

import gc
import os
import sys
from dataclasses import replace
from itertools import accumulate, product
from multiprocessing import get_context

import torch
from torch.profiler import ProfilerActivity, profile, record_function
from trial_support import HAS_GPU, parser, report, share_one_gpu

from trainwright.config import from_dict
from trainwright.launch.children import free_port
from trainwright.train.mesh import World
from trainwright.train.plan import Machine
from trainwright.train.plan.survey import Survey
from trainwright.train.selftest import sample_batch
from trainwright.train.trainer import Trainer

ARCHITECTURES = ("llama", "gpt2", "mixtral")
RUNS = {
    "full": {},
    "LoRA": {"lora": {"rank": 16, "targets": ["q_proj", "v_proj", "o_proj", "c_attn", "c_proj"]}},
    "recomputed": {"parallel": {"activation_checkpointing": True}},
    "FSDP2": {"parallel": "fsdp"},
}
MIB = 2**20
ROWS = 2  # In each of a step's two passes.


def configure(architecture, run, sizes):
    width, layers, vocabulary, length = sizes
    settings = {"hidden_size": width, "num_hidden_layers": layers, "vocab_size": vocabulary}
    settings |= {"num_attention_heads": width // 32, "max_position_embeddings": length}
    if architecture != "gpt2":
        settings |= {"num_key_value_heads": width // 64, "intermediate_size": 3 * width}
    if architecture == "mixtral":
        settings |= {"num_local_experts": 4, "intermediate_size": width}
    ranks = 2 if run == "FSDP2" else 1
    fields = {
        "model": {"type": architecture, "settings": settings, "lora": RUNS[run].get("lora")},
        "data": {"train": "unused", "seq_len": length, "task": "pretrain"},
        "batch": {"size": 2 * ROWS * ranks, "micro": ROWS},
        "parallel": RUNS[run].get("parallel", "ddp"),
    }
    return from_dict(fields), ranks


def predict(config, ranks):
    machine = Machine(ranks=ranks, local_ranks=ranks)
    if HAS_GPU:
        is_old = not torch.cuda.is_bf16_supported(including_emulation=False)
        machine = replace(machine, gpu="this", gpu_without_bf16="this" if is_old else None)
    memory = Survey(config, frozenset({"data"})).sizer(config).memory(config, machine)
    assert not memory.untraced, memory.untraced
    return memory


def take_steps(config, world):
    trainer = Trainer(config, None, world, wants_packing=False)
    length = config.data.seq_len
    trainer.microbatch_tokens = ROWS * length
    batch = sample_batch(trainer.built.model, rows=2 * ROWS, length=length)
    trainer.step(batch, 1, 1.0)
    if HAS_GPU:
        torch.cuda.reset_peak_memory_stats()
    with record_function("steady"):
        trainer.step(batch, 2, 1.0)


def measure(config, world):
    gc.collect()
    if HAS_GPU:
        take_steps(config, world)
        return torch.cuda.max_memory_allocated()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        take_steps(config, world)
        gc.collect()
    return peak(sorted(walk(profiled.profiler.kineto_results.experimental_event_tree())))


def walk(events):
    """When memory was taken or freed, where, and how much. The steady step's start has no place."""
    for event in events:
        if event.name == "[memory]":
            yield event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size
        elif event.name == "steady":
            yield event.start_time_ns, 0, 0
        yield from walk(event.children)


def peak(events):
    """The profiler misses what gloo frees on its own threads, so that counts only for a moment."""
    changes, taken = [0] * (len(events) + 1), {}
    for index, (_, place, size) in enumerate(events):
        if size > 0:
            changes[index] += size
            changes[index + 1] -= size
            taken[place] = index
        elif place in taken:
            changes[taken.pop(place) + 1] -= size
            changes[index] += size
    start = next(index for index, (_, place, _) in enumerate(events) if not place)
    return max(list(accumulate(changes))[start:])


def as_rank(rank, ranks, port, config, results):
    os.environ.update(
        RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    share_one_gpu(rank)
    before = HAS_GPU and torch.cuda.device_memory_used(0)  # By NVML, so with CUDA's context.
    world = World.join()
    tensors = measure(config, world)
    held = torch.cuda.device_memory_used(0) - before if HAS_GPU and ranks == 1 else None
    world.leave()
    if world.leads:
        results.send((tensors, held))


def measure_apart(context, as_rank, config, ranks):
    """In processes of its own, so that nothing is left from an earlier case."""
    (results, sender), port = context.Pipe(duplex=False), free_port()
    for rank in range(ranks):
        context.Process(target=as_rank, args=(rank, ranks, port, config, sender)).start()
    sender.close()
    measured = results.recv()
    for process in context.active_children():
        process.join()
    return measured


def rows(sizes):
    context = get_context("forkserver")
    modules = [f"transformers.models.{name}.modeling_{name}" for name in ARCHITECTURES]
    context.set_forkserver_preload(["trainwright.train.trainer", "peft", *modules])
    for architecture, run in product(ARCHITECTURES, RUNS):
        config, ranks = configure(architecture, run, sizes)
        memory = predict(config, ranks)
        tensors, held = measure_apart(context, as_rank, config, ranks)
        row = {"model": architecture, "run": run, "predicted MiB": memory.tensors / MIB}
        row |= {"measured MiB": tensors / MIB, "ratio": memory.tensors / tensors}
        if HAS_GPU:
            row |= {"with allowance MiB": memory.total / MIB, "held MiB": held and held / MIB}
        yield {**row, "passed": abs(row["ratio"] - 1) <= 0.1}


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    # The width, the layers, the vocabulary and a row's tokens.
    sizes = (1024, 12, 32_000, 2048) if HAS_GPU else (256, 12, 16_000, 256)
    sys.exit(not report(rows((64, 8, 1000, 64) if options.toy else sizes), options.json))
