"""Small tokenizers, configs and readers of batches for these tests."""

import json
from contextlib import closing
from itertools import islice

from trainwright.checkpoints.state import RunState
from trainwright.config import from_dict
from trainwright.tokens.tokenizer import load_tokenizer
from trainwright.train.batches.feed import Feed
from trainwright.train.plan.description import describe

EOS = "<|endoftext|>"
# Like most templates, it does not mark the assistant's part, and adds a system prompt of its own.
CHAT_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|turn|>system: Be brief.<|end|>{{ '\\n' }}{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}<|end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant: {% endif %}"
)


def byte_tokenizer(chat_template=None):
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_tokens(["<|turn|>", "<|end|>"], special_tokens=True)
    tokenizer.chat_template = chat_template
    return tokenizer


def make_config(train, batch=4, evaluation=None, top=None, **data):
    sources = train if isinstance(train, list) else [train]
    sources = [source if isinstance(source, dict) else str(source) for source in sources]
    return from_dict(
        {
            "model": {"type": "llama"},
            "data": {"train": sources, "holdout": 0, **data},
            "batch": batch,
            "evaluation": evaluation or {},
            **(top or {}),
        }
    )


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def chat(*texts):
    """User and assistant in turn."""
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}


def pairs(count):
    """Of uneven lengths, each with its number in it."""
    return [{"prompt": f"q{n}" + "?" * (n * 7 % 23), "response": f"a{n}"} for n in range(count)]


def marked_example(config, tokenizer):
    """The first example as text, with its trained tokens in brackets."""
    spans = describe(config, tokenizer).example
    return "".join(f"[{text}]" if trained else text for text, trained in spans)


def take(batches, count):
    with closing(batches):
        return list(islice(batches, count))


def examples_of(batches):
    return [example for batch in batches for row in batch.rows for example in row]


def resumed_feed(config, tokenizer, state, **place):
    """From a checkpoint of the same config, which has `state` for its data."""
    return Feed(config, tokenizer, saved=state and saved_at(0, config, state), **place)


def saved_at(step, config, data):
    unused = {"tokens": 0, "world_size": 1, "microbatch_tokens": 1, "loss_scale": {}}
    return RunState.decode(
        RunState(step=step, config=config, data=data, base_model=None, **unused).encode()
    )


def global_batches(config, tokenizer, steps, world_size=1, first_step=0, state=None):
    """The names of each step's samples over all ranks."""
    feeds = [
        resumed_feed(config, tokenizer, rank=rank, world_size=world_size, state=state)
        for rank in range(world_size)
    ]
    shares = [take(feed.training(first_step), steps) for feed in feeds]
    return [
        sorted(name for batch in step for name in batch.samples)
        for step in zip(*shares, strict=True)
    ]
