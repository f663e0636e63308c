"""Finetuning on uneven examples: tokens a second and MFU beside Hugging Face's Trainer."""

import json

import numpy as np
from train_support import Task, main

TASKS = [
    Task("toy", batch=4, steps=8, length=30),
    Task("16M", batch=8, steps=14, length=100),
    Task("135M", batch=4, steps=6, length=100),
    Task("1B", batch=64, steps=7, length=400),
]
SPREAD, LONGEST = 0.9, 2048  # Log-normal lengths: most are short, and a few long.


def make_data(task, folder):
    """The prompt, which bears no loss, is between a fifth and four fifths of each."""
    random, rows = np.random.default_rng(0), []
    lengths = random.lognormal(np.log(task.length), SPREAD, task.steps * task.batch)
    for length in lengths.clip(16, min(10 * task.length, LONGEST)).astype(int):
        tokens = (task.vocabulary ** random.random(length)).astype(int).tolist()
        prompt = int(length * random.uniform(0.2, 0.8))
        rows.append({"input_ids": tokens, "labels": [-100] * prompt + tokens[prompt:]})
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows, {"train": "rows.jsonl"}


if __name__ == "__main__":
    main(__doc__, TASKS, make_data)
