"""Let the model answer a few prompts, and keep its answers in samples.json and on the terminal."""

from __future__ import annotations

import json
import shutil
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from trainwright.findings.text import printable
from trainwright.infer.decoding import before_stop, continue_tokens, seeded
from trainwright.infer.model import positions_of
from trainwright.train.batches.questions import Question
from trainwright.train.batches.sampler import matches

_NEW_TOKENS = 64
_CUT = "..."
_GREEDY = {"do_sample": False}
_SAMPLED = {"do_sample": True, "temperature": 0.7, "top_k": 40}  # Greedy free text runs in circles.
SAMPLES = "samples.json"

Samples = Sequence[tuple[Question, str]]

_SHOWN_OF_AN_ANSWER = 400


def generate(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    questions: Sequence[Question],
    *,
    in_step: bool = False,
) -> list[str]:
    """Texts that depend on the weights alone. Training's random numbers are left as they were.

    With `in_step`, the number of forward passes does not depend on the answers, so the ranks of a
    sharded model stay together even where their arithmetic differs in the last bit.
    """
    was_training = model.training
    model.eval()
    try:
        with seeded(model, 0):
            return [_answer(model, tokenizer, question, in_step) for question in questions]
    finally:
        model.train(was_training)


def _answer(
    model: Any, tokenizer: PreTrainedTokenizerBase, question: Question, in_step: bool
) -> str:
    positions = positions_of(model.config)
    new_tokens = min(_NEW_TOKENS, max(positions - len(question.tokens), positions // 2))
    (tokens,) = continue_tokens(
        model,
        [question.tokens[new_tokens - positions :]],
        () if in_step else question.stop,
        max_new_tokens=new_tokens,
        **(_SAMPLED if question.is_open else _GREEDY),
    )
    own = before_stop(tokens, question.stop)
    known = [token for token in own if token < len(tokenizer)]
    return str(tokenizer.decode(known)) + (_CUT if len(own) == len(tokens) else "")


def record_samples(path: Path, samples: Samples, step: int, *, is_last: bool) -> str:
    """Adds to the file, which carries earlier answers across a resume. Returns them as text."""
    when = "after" if is_last else f"step {step}" if step else "before"
    entries, blocks = [], []
    for (question, answer), earlier in zip(samples, _earlier(path, samples, step), strict=True):
        context = [{"role": role, "content": text} for role, text in question.context]
        entry = {"context": context} if context else {}
        entries.append({**entry, "prompt": question.text, **earlier, when: answer})
        answers = {when: answer}
        if is_last:
            before = earlier.get("before")
            answers = {"model": answer} if before is None else {"before": before, when: answer}
            answers |= {} if question.expected is None else {"expected": question.expected}
        blocks.append(_shown(question, answers))
    text = json.dumps(entries, indent=2, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8", errors="replace")
    return "\n\n".join(blocks)


def _earlier(path: Path, samples: Samples, step: int) -> list[dict[str, Any]]:
    def is_earlier(key: str) -> bool:
        return key == "before" or (key.startswith("step ") and int(key[5:]) < step)

    try:
        stored = json.loads(path.read_bytes())
        found = matches([entry["prompt"] for entry in stored], [it.text for it, _ in samples])
        entries: list[Any] = [{} if index is None else stored[index] for index in found]
        return [{key: entry[key] for key in filter(is_earlier, entry)} for entry in entries]
    except (OSError, ValueError, KeyError, TypeError):
        return [{} for _ in samples]


def _shown(question: Question, answers: dict[str, str]) -> str:
    """Whatever the data or the model wrote is indented and inert."""
    width = min(max(shutil.get_terminal_size().columns, 40), 100)
    rows = [(role, _inert(text)) for role, text in (*question.context, ("prompt", question.text))]
    rows += [(label, _shortened(_inert(text))) for label, text in answers.items()]
    headed = ((f"  {label + ': ':<10}", text) for label, text in rows)
    return "\n".join(
        textwrap.fill(text, width, initial_indent=heading, subsequent_indent=" " * len(heading))
        for heading, text in headed
    )


def _inert(text: str) -> str:
    return " ".join(printable(" ".join(text.split())).split()) or "(nothing)"


def _shortened(text: str) -> str:
    half = _SHOWN_OF_AN_ANSWER // 2
    return text if len(text) <= _SHOWN_OF_AN_ANSWER else f"{text[:half]} ... {text[-half:]}"
