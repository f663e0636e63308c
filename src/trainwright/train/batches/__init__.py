"""From stored data to the training loop.

    sources -> rows -> corpus -> finetuning
    sources -> shards, or windows, for pretraining
    readers -> splits (mix) -> feed -> batch

Only `feed` and `batch` import torch, so a dry run can describe the data without it.
"""
