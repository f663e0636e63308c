"""What a config's data holds, for the plan that is shown before any rank starts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Literal

import numpy as np

from trainwright.findings.text import format_list
from trainwright.tokens.example import IGNORE, Example, require_known_tokens
from trainwright.tokens.provenance import read_provenance
from trainwright.train.batches.reader import source_name
from trainwright.train.batches.splits import Splits
from trainwright.train.config.schema import Config
from trainwright.train.schedule import Pace

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Description:
    """Counts are of one epoch. For pretraining, tokens are judged by each source's first rows."""

    task: Literal["pretrain", "finetune"]
    layout: str
    seq_len: int
    longest: int
    is_uneven: bool
    samples: int
    held_out: int
    pace: Pace
    tokens: int
    trained_tokens: int
    truncated: int
    """Records that are cut to `seq_len`, and still trained on."""
    fully_masked: int
    """Records that are left out, since they have no token to train on."""
    example: tuple[tuple[str, bool], ...]
    """The first finetuning example in spans of text, each trained or not. It is the user's text."""
    notes: tuple[str, ...]
    warnings: tuple[tuple[str, str], ...]
    """Each with its fix."""


def describe(
    config: Config, tokenizer: PreTrainedTokenizerBase | None, vocab_size: int | None = None
) -> Description:
    """Raises TrainwrightError for whatever would stop the ranks from opening the data."""
    splits = Splits(config, tokenizer)
    mix = splits.train
    firsts = [part.read(np.zeros(1, np.int64))[0] for part in mix.parts]
    if vocab_size is not None:
        require_known_tokens(firsts, vocab_size)
    tokens, trained_tokens = (round(mean * mix.size) for mean in mix.mean_tokens())
    return Description(
        task="finetune" if splits.finetuning else "pretrain",
        layout=format_list(dict.fromkeys(part.reader.layout for part in mix.parts)),
        seq_len=splits.seq_len,
        longest=splits.longest,
        is_uneven=splits.is_uneven,
        samples=mix.size,
        held_out=sum(held.size for held in splits.evaluation.values()),
        pace=splits.pace,
        tokens=tokens,
        trained_tokens=trained_tokens,
        truncated=sum(examples.truncated for examples in splits.finetuning),
        fully_masked=sum(examples.fully_masked for examples in splits.finetuning),
        example=_spans(firsts[0], tokenizer) if tokenizer and splits.finetuning else (),
        notes=tuple(_notes(config, splits, tokenizer)),
        warnings=tuple(
            (f"the record at {place} {doubt.problem}", doubt.fix)
            for examples in splits.finetuning
            for doubt, place in examples.corpus.rows.doubts.items()
        ),
    )


def _spans(example: Example, tokenizer: PreTrainedTokenizerBase) -> tuple[tuple[str, bool], ...]:
    trained = [False, *(example.targets[:-1] != IGNORE).tolist()]
    tokens, spans, end, shown = example.inputs.tolist(), [], 0, 0
    for is_trained, run in groupby(trained):
        # Decoded from the start each time: alone, a span could lose the space before it.
        end += len(list(run))
        text = str(tokenizer.decode(tokens[:end]))
        spans.append((text[shown:], is_trained))
        shown = len(text)
    return tuple(spans)


def _notes(
    config: Config, splits: Splits, tokenizer: PreTrainedTokenizerBase | None
) -> Iterator[str]:
    for part in splits.train.parts:
        name = source_name(part.source)
        yield from (f"{name}: {note}" for note in part.reader.notes())
        made = read_provenance(name) if part.source.format in ("mds", "megatron") else None
        if made and tokenizer and not made.matches(tokenizer.get_vocab()):
            yield f"{name} was tokenized with {made.tokenizer}, which is not this run's tokenizer"
    if tokenizer and splits.uses_template and not tokenizer.chat_template:
        yield "the tokenizer has no chat template, so ChatML is used, and exported with the model"
    if splits.train.size < splits.samples_per_step and config.data.drop_last:
        yield f"the samples ({splits.train.size:,}) do not fill a batch, so each step repeats some"
    if config.data.eval and not splits.evaluation:
        yield "the evaluation data holds no sample, so nothing is evaluated"
