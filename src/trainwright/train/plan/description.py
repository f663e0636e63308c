"""What a config's data holds, for the plan that is shown before any rank starts."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from trainwright.checkpoints.state import RunState
from trainwright.config.schema import Config, Data, Objective, Optimizer, span
from trainwright.findings.text import format_list
from trainwright.models.settings import loss_weights
from trainwright.sources.left_out import Account, LeftOut
from trainwright.sources.parts import File
from trainwright.sources.splits import TRAIN, marked_split
from trainwright.tokens.example import Example, require_known_tokens
from trainwright.train.batches.finetuning import Examples, Pairs
from trainwright.train.batches.reader import Part, source_name
from trainwright.train.batches.sources import Resolved, require_same_tokenizer
from trainwright.train.batches.splits import Splits
from trainwright.train.batches.windows import Windows
from trainwright.train.plan.types import Description

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


_KEYS_OF_THE_OTHER_TASK = {
    "finetuning": ("mask_eos_loss", "mask_pad_loss", "isolate_documents", "document_weighting"),
    "pretraining": ("train_on_responses", "train_on_prompts", "prompt_style", "packing_ratio"),
}


def describe(
    config: Config,
    tokenizer: PreTrainedTokenizerBase | None,
    vocab_size: int | None = None,
    saved: RunState | None = None,
) -> Description:
    """Raises TrainwrightError for whatever would stop the ranks from opening the data."""
    splits = Splits(config, tokenizer, saved)
    if tokenizer and not config.data.accept_other_tokenizer:
        for part in splits.opened:
            require_same_tokenizer(part.source, tokenizer)
    mix = splits.train
    firsts = [part.read(np.zeros(1, np.int64)) for part in mix.parts]
    if vocab_size is not None:
        require_known_tokens((example for first in firsts for example in first), vocab_size)
    records = [part.reader for part in mix.parts if isinstance(part.reader, Examples | Pairs)]
    tokens, trained_tokens = (round(mean * mix.size) for mean in mix.mean_tokens())
    return Description(
        task="preference" if splits.has_pairs else "finetune" if splits.finetuning else "pretrain",
        layout=format_list(dict.fromkeys(part.reader.layout for part in mix.parts)),
        seq_len=splits.seq_len,
        longest=splits.longest_sample,
        is_uneven=splits.is_uneven,
        samples=mix.size,
        held_out=sum(held.size for held in splits.evaluated.values()),
        pace=splits.pace,
        tokens=tokens,
        trained_tokens=trained_tokens,
        truncated=sum(reader.truncated for reader in records),
        fully_masked=sum(reader.fully_masked for reader in records),
        example=tuple(_spans(firsts[0], tokenizer)) if tokenizer and records else (),
        notes=tuple(_notes(config, splits, tokenizer)),
        left_out=tuple(Account(left_out(config, splits))),
        identity=splits.identity,
    )


def _spans(
    examples: Sequence[Example], tokenizer: PreTrainedTokenizerBase
) -> Iterator[tuple[str, bool]]:
    for number, example in enumerate(examples):
        if example.pair:
            side = "rejected" if example.is_rejected else "chosen"
            yield "\n\n" * bool(number) + f"({side})\n", False
        yield from example.spans(tokenizer)


def _places(source: Resolved) -> set[object]:
    """An archive or a hub dataset holds several splits in one place."""
    whole: set[object] = {(source.remote or source.path, source.split, source.part)}
    return {
        (part.place, not isinstance(part, File) and source.found_split) for part in source.parts
    } or whole


def _notes(
    config: Config, splits: Splits, tokenizer: PreTrainedTokenizerBase | None
) -> Iterator[str]:
    if tokenizer and splits.uses_template and not tokenizer.chat_template:
        yield "the tokenizer has no chat template, so ChatML is used, and exported with the model"
    if splits.train.size < splits.samples_per_step and config.data.drop_last:
        yield f"the samples ({splits.train.size:,}) do not fill a batch, so each step repeats some"
    lr = config.optimizer.lr
    if splits.has_pairs and config.model.is_pretrained and lr == Optimizer.lr:
        yield f"DPO usually takes an optimizer.lr of 1e-6, or 1e-5 with LoRA, and this is {lr:g}"
    sources = splits.sources
    evaluated = {place for source in sources.eval for place in _places(source)}
    for source in sources.train:
        name = source_name(source)
        if not evaluated.isdisjoint(_places(source)):
            yield f"{name} is both trained on and evaluated, so that loss is not a held-out one"
        marks = {marked_split(os.path.basename(part.name)) for part in source.parts}
        if len(sources.train) > 1 and not source.split and marks and not marks & {None, TRAIN}:
            yield f"{name} is named like held-out data, and is trained on as `data.train` asks"
    if config.data.eval and not splits.evaluated:
        yield "the evaluation data holds no sample, so nothing is evaluated"


def left_out(config: Config, splits: Splits) -> Iterator[LeftOut]:
    yield from splits.sources.left_out
    for part in splits.opened:
        yield from part.reader.left_out
    yield from _outside_of_parts(splits.opened)
    yield from _samples(splits)
    task = "finetuning" if splits.finetuning else "pretraining"
    for key in _KEYS_OF_THE_OTHER_TASK[task]:
        if getattr(config.data, key) != getattr(Data, key):
            yield LeftOut("config keys", 1, f"they do not apply to {task}", f"data.{key}")
    for text in config.data.skip:
        yield LeftOut("batches", len(span(text)), "data.skip passes over them", f"steps {text}")
    objective, lora = config.objective, config.model.lora
    is_dpo = splits.has_pairs and not objective.is_users
    for key in () if is_dpo else ("beta", "dropout"):
        if getattr(objective, key) != getattr(Objective, key):
            yield LeftOut("config keys", 1, "they apply to DPO alone", f"objective.{key}")
    if is_dpo and lora and lora.dropout and not objective.dropout:
        why = "DPO turns dropout off without objective.dropout=true"
        yield LeftOut("config keys", 1, why, "model.lora.dropout")
    for key in loss_weights(config.model.settings) if is_dpo else ():
        yield LeftOut("config keys", 1, "DPO adds no further loss", f"model.settings.{key}")
    for source in (part.source for part in splits.opened):
        if source.options and source.format != "datasets":
            why = f"`load_dataset` does not read {source_name(source)}"
            yield LeftOut("options", len(source.options), why, ", ".join(source.options))


def _outside_of_parts(parts: Sequence[Part]) -> Iterator[LeftOut]:
    windows = [(source_name(p.source), p.reader) for p in parts if isinstance(p.reader, Windows)]
    for name, last in dict(windows).items():
        taken = {reader.documents for each, reader in windows if each == name}
        rest = last.stored_documents - sum(map(len, taken))
        yield LeftOut("documents", rest, "they lie outside of `part`", name)


def _samples(splits: Splits) -> Iterator[LeftOut]:
    mix, what = splits.train, "samples in each epoch"
    for part, draws in zip(mix.parts, mix.draws, strict=True):
        yield LeftOut(what, len(part) - draws, "the mix draws no more", source_name(part.source))
    rest = mix.size - splits.steps_per_epoch * splits.samples_per_step
    why = "data.drop_last drops a short last batch"
    why = why if rest < splits.samples_per_step else "data.epoch_batches ends it"
    yield LeftOut(what, rest, why, source_name(mix.parts[0].source))
    if held := splits.held_out:
        rest = sum(map(len, held)) - sum(each.size for each in splits.evaluated.values())
        why = "evaluation.samples allows no more"
        yield LeftOut("held-out samples", rest, why, source_name(held[0].source))
