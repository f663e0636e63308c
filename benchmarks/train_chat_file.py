"""Making a large chat file ready to train on: CPU time and peak memory beside `datasets.map`.

Both render each answer with and without its prompt, tokenize, and mask the prompts. Time is taken
from after the imports and the tokenizer's loading. It needs the hub for that tokenizer.
"""

import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = (5_000, 50_000)


def write_chats(path, count):
    words, chance = " ".join(topics.values()).split(), random.Random(0)

    def message(role):
        start = chance.randrange(len(words))
        return {"role": role, "content": " ".join(words[start : start + chance.randint(9, 150)])}

    with path.open("w") as file:
        for _ in range(count):
            print(json.dumps({"messages": [message("user"), message("assistant")]}), file=file)


def trainwright(path, tokenizer):
    from trainwright.config import from_dict
    from trainwright.train.plan.description import describe

    config = from_dict({"model": TOKENIZER, "data": {"train": path, "holdout": 0}})
    return lambda: describe(config, tokenizer).samples


def datasets(path, tokenizer):
    import datasets

    def tokenize(rows):
        chats = rows["messages"]
        wholes = tokenizer.apply_chat_template(chats)["input_ids"]
        prompts = tokenizer.apply_chat_template([c[:-1] for c in chats], add_generation_prompt=True)
        starts = map(len, prompts["input_ids"])
        labels = [[-100] * n + whole[n:] for n, whole in zip(starts, wholes, strict=True)]
        return {"input_ids": wholes, "labels": labels}

    def run():
        chats = datasets.Dataset.from_json(path, cache_dir=os.environ["TRAINWRIGHT_CACHE"])
        return len(chats.map(tokenize, batched=True, remove_columns="messages"))

    return run


def trial(library, path):
    from transformers import AutoTokenizer

    run = globals()[library](path, AutoTokenizer.from_pretrained(TOKENIZER))
    start, loaded = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    count = run()
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - loaded) / 1024
    print(f"{count:,} | {time.process_time() - start:.1f} CPU-s | {grown:.0f} MiB |")


def main():
    print("| | chats | time | added memory |\n|---|---|---|---|")
    for count in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            write_chats(path := Path(folder, "chats.jsonl"), count)
            env = {**os.environ, "TRAINWRIGHT_CACHE": folder, "TOKENIZERS_PARALLELISM": "false"}
            for label in ("datasets", "trainwright", "trainwright again, as each rank"):
                command = [sys.executable, __file__, label.split()[0], path]
                result = subprocess.run(command, env=env, capture_output=True, text=True)
                if result.returncode:
                    sys.exit(result.stderr)
                print(f"| {label} | {result.stdout.strip()}", flush=True)


if __name__ == "__main__":
    trial(*sys.argv[1:]) if sys.argv[1:] else main()
