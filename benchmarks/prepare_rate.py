"""`prepare`'s tokens a second, as a share of the bare tokenizer's.

The bare tokenizer is already loaded, has the texts in memory, and keeps nothing. `prepare` is a
whole process: it starts, loads the tokenizer, parses JSONL, cuts samples, compresses and writes.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from prepare_support import DOCUMENT_CHARACTERS, Cost, documents, prepare, write_jsonl

from trainwright.tokens.tokenizer import load_tokenizer

BATCH = 1000


def bare(encode: Callable[[list[str]], object], texts: list[str]) -> Cost:
    began, cpu_began = time.perf_counter(), time.process_time()
    for start in range(0, len(texts), BATCH):
        encode(texts[start : start + BATCH])
    return Cost(time.perf_counter() - began, time.process_time() - cpu_began, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--megabytes", type=float, default=30)
    parser.add_argument("--characters", type=int, default=DOCUMENT_CHARACTERS, help="a document")
    args = parser.parse_args()
    texts = list(documents(args.megabytes, args.characters))
    backend = load_tokenizer(args.tokenizer).backend_tokenizer
    with tempfile.TemporaryDirectory() as folder:
        write_jsonl(source := Path(folder, "corpus.jsonl"), texts)
        ours = partial(prepare, source, "--out", Path(folder, "out"), "-t", args.tokenizer)
        costs = {
            "encode_batch": bare(backend.encode_batch, texts),
            "encode_batch_fast": bare(backend.encode_batch_fast, texts),
            "prepare, MDS and zstd": ours("--concat-tokens=2048", "--compression=zstd"),
            "prepare, Megatron": ours("--format=megatron"),
        }
    print(f"{len(texts):,} documents, {args.megabytes:g} MB, {args.tokenizer}")
    print(f"{'':24}{'MB/s':>8}{'MB/CPU-s':>10}  CPU rate against encode_batch, and _fast")
    usual, tuned = costs["encode_batch"].cpu_seconds, costs["encode_batch_fast"].cpu_seconds
    for name, (seconds, cpu_seconds, _) in costs.items():
        rates = f"{args.megabytes / seconds:8.2f}{args.megabytes / cpu_seconds:10.2f}"
        print(f"{name:24}{rates}{usual / cpu_seconds:8.0%}{tuned / cpu_seconds:8.0%}")


if __name__ == "__main__":
    main()
