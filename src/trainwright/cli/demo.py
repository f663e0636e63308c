"""Prepare real text, train a small model on two ranks, then break a job to show the diagnosis.

It downloads nothing, and runs on the CPU in about a minute. Each step is the command it prints.
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
from pathlib import Path

from trainwright.cli.main import main as trainwright
from trainwright.findings import TrainwrightError
from trainwright.findings.errors import TRAIN_MODULES, require_extra
from trainwright.findings.text import printable
from trainwright.launch.job import HANG_STATUS
from trainwright.storage.files import write_atomically

_BAR_WIDTH = 50

_CONFIG = """\
# A byte-level Llama of 0.1 M parameters. Edit this file, and train it into a new folder:
#   trainwright train train.yaml --out my-run
model:
  type: llama
  settings:
    hidden_size: 64
    intermediate_size: 192
    num_hidden_layers: 2
    num_attention_heads: 4
tokenizer: bytes
data:
  train: {train}
  eval: {val}
batch: 16
duration: 200 steps
optimizer: {{lr: 6e-3}}
evaluation:
  every: 50 steps
  prompts: ["The statement"]
"""

_BROKEN_JOB = '''\
"""A common bug: only rank 0 logs, and its logging holds a collective."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
loss = torch.ones(1)
if dist.get_rank() == 0:
    dist.all_reduce(loss)
    print("mean loss:", loss.item() / dist.get_world_size())
dist.barrier()
'''


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        default="trainwright-demo",
        metavar="DIR",
        help="default: %(default)s",
    )


def main(args: argparse.Namespace) -> int:
    require_extra("train", "the demo", *TRAIN_MODULES)
    out: Path = args.out
    text, config, broken, data = (
        out / n for n in ("text.jsonl", "train.yaml", "broken.py", "data")
    )
    paths = {split: json.dumps(str(data.absolute() / split)) for split in ("train", "val")}
    _write_unless_there(text, _python_reference())
    _write_unless_there(config, _CONFIG.format(**paths))
    _write_unless_there(broken, _BROKEN_JOB)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Two ranks cannot share a machine's one GPU.
    two_ranks = ("--standalone", "--nproc-per-node", "2")

    _heading("1. Turn Python's own reference manual into shards of tokens")
    tokens = ("--tokenizer", "bytes", "--concat-tokens", "128", "--holdout", "0.1")
    if (data / "val" / "index.json").exists():
        print(printable(f"They are in {data} already."))
    elif status := _command("prepare", text, "--out", data, *tokens):
        return status

    _heading("2. Train on two ranks")
    if status := _command("train", config, "--out", out, *two_ranks):
        return status
    print(f"\nHeld-out loss\n{_loss_curve(out / 'metrics.jsonl')}")

    _heading("3. Run a deadlock, about which torchrun would be silent for 30 minutes")
    status = _command("run", "--run-dir", out / "broken-run", *two_ranks, broken)
    if status >= 128:
        return status
    if status != HANG_STATUS:
        raise TrainwrightError(
            f"the broken job should have been ended as a deadlock, but exited with {status}",
            fix="read the report above; proving a deadlock on the CPU needs torch 2.8 or newer",
        )

    _heading("That error was the demo's own doing. Next")
    print(printable(f"Edit {config} and train again, or launch your own job:"))
    print("  trainwright run --nproc-per-node 2 your_script.py")
    return 0


def _python_reference() -> str:
    from pydoc_data.topics import topics

    # Several topics repeat each other's sections, which would leak into the held-out split.
    sections = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n\n"))
    return "".join(json.dumps({"text": section}) + "\n" for section in sections)


def _write_unless_there(path: Path, text: str) -> None:
    """The user may have edited it."""
    if not os.path.exists(path):
        write_atomically(path, [text.encode()])


def _heading(text: str) -> None:
    print(f"\n== {text} ==\n", flush=True)


def _command(*words: object) -> int:
    arguments = list(map(str, words))
    print(printable(f"$ trainwright {shlex.join(arguments)}"), flush=True)
    return trainwright(arguments)


def _loss_curve(metrics: Path) -> str:
    events = map(json.loads, metrics.read_text().splitlines())
    losses = {event["step"]: event["eval_loss"] for event in events if "eval_loss" in event}
    highest = max(losses.values(), default=1.0)
    return "\n".join(
        f"  step {step:4}  {loss:5.2f}  {'#' * round(_BAR_WIDTH * loss / highest)}"
        for step, loss in losses.items()
    )
