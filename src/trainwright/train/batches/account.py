"""All that a config's data holds and the run does not use."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from trainwright.sources.left_out import LeftOut
from trainwright.train.batches.reader import Part, source_name
from trainwright.train.batches.splits import Splits
from trainwright.train.batches.windows import Windows
from trainwright.train.config.schema import Config, Data

_KEYS_OF_THE_OTHER_TASK = {
    "finetuning": ("mask_eos_loss", "mask_pad_loss", "isolate_documents", "document_weighting"),
    "pretraining": ("train_on_responses", "train_on_prompts", "prompt_style", "packing_ratio"),
}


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
        rest = sum(map(len, held)) - sum(each.size for each in splits.evaluation.values())
        why = "evaluation.samples allows no more"
        yield LeftOut("held-out samples", rest, why, source_name(held[0].source))
