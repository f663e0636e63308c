"""Pretraining on full rows: tokens a second and MFU beside Hugging Face's Trainer."""

import numpy as np
from train_support import Task, main

from trainwright.data import MDSWriter

TASKS = [
    Task("toy", batch=4, steps=8, length=64),
    Task("16M", batch=8, steps=8, length=256),
    Task("135M", batch=2, steps=6, length=256),
    Task("1B", batch=32, steps=7, length=2048),
]


def make_data(task, folder):
    shares = np.random.default_rng(0).random((task.steps * task.batch, task.length))
    tokens = (task.vocabulary**shares).astype(np.int32)  # Zipf's law, as in text.
    with MDSWriter(out=str(folder / "mds"), columns={"tokens": "ndarray:int32"}) as writer:
        for row in tokens:
            writer.write({"tokens": row})
    return [{"input_ids": row, "labels": row} for row in tokens.tolist()], {"train": "mds"}


if __name__ == "__main__":
    main(__doc__, TASKS, make_data)
