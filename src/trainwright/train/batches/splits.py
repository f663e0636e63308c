"""A config's data, opened: what is trained on, what is evaluated, and how much a step takes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

from trainwright.checkpoints.state import RunState
from trainwright.config.schema import Boundary, Config, Data, Source
from trainwright.data.formats.megatron import MegatronDataset
from trainwright.data.sampling.order import Shuffle, apportion
from trainwright.findings import TrainwrightError
from trainwright.findings.text import format_bytes
from trainwright.sources.records import Record
from trainwright.sources.resolve import require_one_training_split
from trainwright.sources.splits import TRAIN
from trainwright.storage.errors import invalid
from trainwright.tokens.corpus import Corpus
from trainwright.tokens.encode import Encoder, NoTokenizerError, require_encoder
from trainwright.tokens.labels import open_labels
from trainwright.tokens.layouts import is_for_pretraining
from trainwright.train.batches.finetuning import Examples, Pairs, fitting_length
from trainwright.train.batches.identity import Identity, agree, fingerprint
from trainwright.train.batches.mix import Mix, evaluation_mix, training_mix
from trainwright.train.batches.reader import Part, Reader, source_name
from trainwright.train.batches.sampler import Sampler, matches
from trainwright.train.batches.shards import ShardRows, Shards, joined_tokens, pad_of, stored_length
from trainwright.train.batches.sources import (
    Sources,
    provenance_of,
    rows_of,
    rows_of_pairs,
    source_records,
)
from trainwright.train.batches.windows import Windows
from trainwright.train.schedule import Pace

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


_HELD_OUT_SHARE, _MOST_HELD_OUT, _FEWEST_TO_SPLIT = 0.05, 500, 10

Stored = Corpus | MegatronDataset | Shards

_WINDOW = 1024  # For documents, which have no length of their own.
_MOST_BYTES_TO_JOIN = 16 << 30


class Splits:
    def __init__(
        self,
        config: Config,
        tokenizer: PreTrainedTokenizerBase | None,
        saved: RunState | None = None,
    ) -> None:
        """`saved` is the checkpoint that the run goes on from."""
        self.sources = sources = Sources(config.data)
        _require_chosen_splits(sources, saved)
        self.has_pairs = _has_pairs(config, sources.train[0], saved)
        if self.has_pairs:
            config = replace(config, data=replace(config.data, task="preference"))
        self._config, data = config, config.data
        self._prepared_template = tokenizer and _prepared_template(sources.train, data)
        if tokenizer and self._prepared_template:  # The export needs the one that was trained.
            tokenizer.chat_template = self._prepared_template
        self.encoder = None if tokenizer is None else Encoder(tokenizer, data)
        self.opened, self.seq_len = open_parts(sources.train, sources.eval, config, self.encoder)
        train, held_out = self.opened[: len(sources.train)], self.opened[len(sources.train) :]
        for part in train:
            for examples in examples_of(part) if data.overlong == "auto" else ():
                examples.require_whole(source_name(part.source))
            _require_samples(part)
        self._saved, self._old = saved, saved and Sampler.of(saved.data)
        self._identities = list(map(fingerprint, train))
        self._held = self._counts_to_hold(train, has_evaluation=bool(held_out))
        if any(self._held):
            train, held = map(list, zip(*map(Part.hold_out, train, self._held), strict=True))
            held_out = held + held_out
        self.train = training_mix(train, data)
        self.held_out = held_out
        self.evaluated = _by_label(held_out, config.evaluation.samples)
        self.boundary = None if self.finetuning else _boundary(data, self.encoder)

    @cached_property
    def identity(self) -> Identity:
        return Identity.of(self.train.parts, self.sources, self._kept_sources())

    @cached_property
    def sampler(self) -> Sampler:
        data = self._config.data
        own = Sampler(
            sources=self._identities,
            held=self._held,
            shards=self.train.shards,
            draws=list(map(int, self.train.draws)),
            size=self.samples_per_step,
            per_epoch=self.steps_per_epoch,
            drop_last=data.drop_last,
        )
        if not (self._saved and self._old):
            return own
        step = self._saved.step
        return own.after(self._old, step + data.skipped(step), self.shuffle(self._saved.data))

    def shuffle(self, state: Mapping[str, Any]) -> Shuffle:
        data = self._config.data
        seed = self._config.seed if data.seed is None else data.seed
        return Shuffle(data.shuffle, seed, state["lanes"], state["block_size"])

    @property
    def finetuning(self) -> list[Examples]:
        return [examples for part in self.train.parts for examples in examples_of(part)]

    @property
    def is_uneven(self) -> bool:
        return bool(self.boundary) or any(part.reader.is_uneven for part in self.train.parts)

    @property
    def longest(self) -> int:
        """The tokens of the longest example that is trained on."""
        return max((examples.longest for examples in self.finetuning), default=self.seq_len)

    @property
    def longest_sample(self) -> int:
        """The fewest tokens that a pass must hold: those of an example, or of a pair."""
        pairs = (part.reader for part in self.train.parts if isinstance(part.reader, Pairs))
        return max((reader.longest for reader in pairs), default=self.longest)

    @property
    def uses_template(self) -> bool:
        corpora = [examples.corpus for examples in self.finetuning]
        return bool(corpora and self._prepared_template) or any(c.uses_template for c in corpora)

    def wording(self, earlier: str | None = None) -> str | None:
        """That of the prompts, where it is known that they went through no chat template.

        Data that shows no prompt's wording leaves the model's `earlier` one, or its template.
        """
        if self.uses_template:
            return None
        if not self.finetuning:
            return earlier
        first = self.finetuning[0]
        if first.corpus.has_transcripts:
            return earlier or (None if first.corpus.encoder.tokenizer.chat_template else "plain")
        if first.layout in ("tokenized", "text"):
            return "plain" if provenance_of(self.train.parts[0].source) else earlier
        return "alpaca" if first.layout == "Alpaca" else "plain"

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The tokens with which the trained model ends an answer."""
        if self.encoder is None:
            return ()
        turn = self.encoder.tokens(self.encoder.template.end_of_turn) if self.uses_template else []
        return tuple(dict.fromkeys(turn[-1:] + self.encoder.eos))

    @property
    def samples_per_step(self) -> int:
        ratio = self._config.data.packing_ratio if self.finetuning else 1
        if ratio == "auto":
            ratio = self.seq_len / self.train.mean_tokens()[0]
        return max(1, int(self._config.batch.size * ratio))

    @property
    def steps_per_epoch(self) -> int:
        """With `drop_last`, data that does not fill one batch is repeated until it does."""
        data = self._config.data
        full, rest = divmod(self.train.size, self.samples_per_step)
        steps = max(full, 1) if data.drop_last else full + bool(rest)
        return min(steps, data.epoch_batches or steps)

    @cached_property
    def pace(self) -> Pace:
        samples: float = self.samples_per_step
        if not self._config.data.drop_last:
            samples = min(samples, self.train.size / self.steps_per_epoch)
        pace = Pace(self.steps_per_epoch, samples, samples * self.train.mean_tokens()[0])
        if not (self._saved and (old := self._old)):
            return pace
        new, before = self.sampler, Pace.of(self._saved.data["pace"])
        if new.mixes_as(old) and new.size == old.size:
            return before
        was_left = old.left_from(old.place_of(new.batch)[1]) / old.per_epoch
        is_left = new.left_from(new.position) / new.per_epoch
        return pace.after(before, self._saved.step, was_left - is_left)

    def _counts_to_hold(self, parts: list[Part], *, has_evaluation: bool) -> list[int]:
        """A source that stays in a changed mix keeps its own, so none that was trained is held."""
        counts = [0] * len(parts) if has_evaluation else _shares_to_hold(parts, self._config.data)
        if old := self._old:
            found = zip(matches(old.sources, self._identities, agree), counts, strict=True)
            return [count if index is None else old.held[index] for index, count in found]
        return counts

    def _kept_sources(self) -> list[int | None] | None:
        """Where the mix may change: each source's place in the checkpoint's, if it has one."""
        saved, config = self._saved, self._config
        if not (saved and self._old and config.checkpoints.accept_changes):
            return None
        if saved.data["has_pairs"] != self.has_pairs:
            return None
        old, new = (
            [(source_name(source), source.part) for source in each.data.train]
            for each in (saved.config, config)
        )
        return matches(old, new)


def examples_of(part: Part) -> tuple[Examples, ...]:
    """Its finetuning examples. Of pairs, the chosen come first."""
    if isinstance(part.reader, Pairs):
        return part.reader.sides
    return (part.reader,) if isinstance(part.reader, Examples) else ()


def _require_chosen_splits(sources: Sources, saved: RunState | None) -> None:
    """A run that began on several splits of a source stays with them."""
    begun = [each.path for each in saved.config.data.train] if saved else []
    for index, (given, found) in enumerate(zip(sources.data.train, sources.train, strict=True)):
        if found.found_split == TRAIN and given.path not in begun:
            key = f"data.train.{index}.split="
            require_one_training_split(source_name(given), found.parts, key)


def _has_pairs(config: Config, first: Source, saved: RunState | None) -> bool:
    """A run that began on the `messages` beside each pair stays with them."""
    if config.data.task != "auto" or config.objective.name == "dpo":
        return config.data.task in ("auto", "preference")
    if first.format == "megatron":
        return first.rejected is not None
    if not rows_of(first, config, as_text=False).holds_pairs():
        return False
    if config.objective.is_users and not saved:
        raise invalid(
            f"{source_name(first)} holds preference pairs, and {config.objective.name} would get "
            "the rejected answers as targets too",
            "add data.task=preference if it tells the two answers apart, or data.task=finetune to "
            "train on the messages or responses beside the pairs",
        )
    return not saved or bool(saved.data.get("has_pairs")) or not _is_example(first, config)


def _is_example(source: Source, config: Config) -> bool:
    with suppress(TrainwrightError):
        return any(rows_of(source, config, as_text=False))
    return False


def _prepared_template(sources: Sequence[Source], data: Data) -> str | dict[str, str] | None:
    prepared = [each for each in sources if each.format == "mds" or each.labels]
    if (
        data.task == "pretrain"
        or not prepared
        or not (data.task != "auto" or _is_finetuning(sources[0]))
    ):
        return None
    made = filter(None, map(provenance_of, prepared))
    templates = [each.chat_template for each in made if each.chat_template]
    if any(each != templates[0] for each in templates):
        fix = "prepare them in one command, or train on their records as they are"
        raise invalid("the prepared datasets went through different chat templates", fix)
    return templates[0] if templates else None


def _boundary(data: Data, encoder: Encoder | None) -> Boundary | None:
    wanted = data.isolate_documents
    if wanted not in (True, Boundary()):
        return wanted if isinstance(wanted, Boundary) else None
    if not (encoder and encoder.eos):
        raise NoTokenizerError(
            "data.isolate_documents needs a tokenizer with an EOS token to find the documents by",
            cause="config-invalid",
            fix="name the token's id: data.isolate_documents.after=ID",
        )
    return Boundary(after=encoder.eos[0])


def _require_samples(part: Part) -> None:
    if len(part):
        return
    reasons = {e.what: e.why for e in part.reader.left_out if e.what in ("records", "examples")}
    fix = "mend the records" if reasons else "check the data, and the split that is named"
    raise TrainwrightError(
        f"{source_name(part.source)} holds no sample to train on"
        + "".join(f"; {what} are left out since {why}" for what, why in reasons.items()),
        cause="input-invalid",
        fix="raise data.seq_len, or shorten the prompts" if "examples" in reasons else fix,
    )


def _shares_to_hold(parts: list[Part], data: Data) -> list[int]:
    total = sum(map(len, parts))
    if data.holdout == "auto":
        wanted = min(max(1, round(total * _HELD_OUT_SHARE)), _MOST_HELD_OUT)
        count = wanted if total >= _FEWEST_TO_SPLIT else 0
    else:
        count = max(1, round(total * data.holdout)) if 0 < data.holdout < 1 else int(data.holdout)
    if count >= total:
        raise invalid(
            f"data.holdout keeps out {count:,} samples, and there are only {total:,}",
            "lower it: a value below 1 is a share, and 0 holds nothing out",
        )
    counts = apportion(count, [len(part) for part in parts])
    return [min(n, len(part) - 1) for part, n in zip(parts, counts, strict=True)]


def _by_label(parts: Iterable[Part], most: int | None) -> dict[str, Mix]:
    groups: dict[str, list[Part]] = {}
    for part in filter(len, parts):
        groups.setdefault(part.source.label or "", []).append(part)
    return {label: evaluation_mix(group, most) for label, group in groups.items()}


def open_parts(
    train: Sequence[Source], held_out: Sequence[Source], config: Config, encoder: Encoder | None
) -> tuple[list[Part], int]:
    """A part for each source, in order, and the sequence length."""
    sources, data = [*train, *held_out], config.data
    if data.task == "preference":
        return _open_pairs(sources, config, encoder)
    is_finetuning = _is_finetuning(train[0]) if data.task == "auto" else data.task == "finetune"
    if data.overlong == "drop" and not is_finetuning:
        raise invalid("data.overlong=drop is for examples, and these are documents", "use cut")
    stores = [_open(source, config, encoder, is_finetuning, len(sources)) for source in sources]
    seq_len = data.seq_len or max(_natural_length(store, data, is_finetuning) for store in stores)
    readers = [
        Examples(store, seq_len, data.overlong)
        if is_finetuning and isinstance(store, Corpus)
        else _pretraining_reader(source, store, seq_len, config, encoder)
        for source, store in zip(sources, stores, strict=True)
    ]
    return list(map(_whole_part, sources, readers)), seq_len


def _open_pairs(
    sources: Sequence[Source], config: Config, encoder: Encoder | None
) -> tuple[list[Part], int]:
    data = config.data
    stores = [
        [Corpus(rows, require_encoder(encoder, rows.name)) for rows in rows_of_pairs(each, config)]
        for each in sources
    ]
    seq_len = data.seq_len or max(_natural_length(s, data, True) for both in stores for s in both)
    readers = [Pairs(*(Examples(side, seq_len, data.overlong) for side in both)) for both in stores]
    return list(map(_whole_part, sources, readers)), seq_len


def _whole_part(source: Source, reader: Reader) -> Part:
    """A key that chooses or changes the data must not be passed over."""
    part, name = Part(source, reader, reader.usable), source_name(source)
    if source.rejected and not isinstance(reader, Pairs):
        fix = "leave it out, or train on pairs alone with data.task=preference"
        raise invalid(f"{name} has `rejected` sequences, and this run learns no preference", fix)
    if source.part != Source.part and (source.format == "mds" or examples_of(part)):
        fix = "hold samples out with data.holdout, or take some with `choose`"
        raise invalid(f"`part` is for documents to pretrain on, which {name} does not hold", fix)
    is_prepared = source.format in ("mds", "megatron") and not examples_of(part)
    if source.preprocess is not None and is_prepared:
        fix = "leave it out, and prepare the data again as it should be"
        raise invalid(f"`preprocess` cannot change the prepared rows of {name}", fix)
    return part


def _is_finetuning(source: Source) -> bool:
    if source.format == "megatron" or source.preprocess is not None:
        return source.format != "megatron" or source.labels is not None
    records = (item for item in source_records(source) if isinstance(item, Record))
    return not any(is_for_pretraining(first.fields) for first in islice(records, 1))


def _open(
    source: Source, config: Config, encoder: Encoder | None, is_finetuning: bool, among: int
) -> Stored:
    if source.format == "megatron" and not (is_finetuning and source.labels):
        return MegatronDataset(source.path or "")
    if source.format == "mds" and not is_finetuning:
        return Shards(source, config.data.cache_limit, among)
    rows = rows_of(source, config, as_text=not is_finetuning)
    return Corpus(rows, require_encoder(encoder, source_name(source)))


def _natural_length(store: Stored, data: Data, is_finetuning: bool) -> int:
    if isinstance(store, Shards):
        return stored_length(store, data) or _WINDOW
    if isinstance(store, Corpus) and is_finetuning:
        return fitting_length(store, may_cut=data.overlong != "auto")
    return _WINDOW


def _pretraining_reader(
    source: Source, store: Stored, seq_len: int, config: Config, encoder: Encoder | None
) -> Reader:
    if isinstance(store, Shards):
        return _whole_rows(source, store, seq_len, config, encoder)
    dataset = store.dataset if isinstance(store, Corpus) else store
    windows = _windows(source, dataset, seq_len, config.data, encoder)
    if isinstance(store, Corpus):
        windows.left_out = [*store.left_out, *windows.left_out]
        windows.is_corrected |= store.is_corrected
    return windows


def _whole_rows(
    source: Source, shards: Shards, seq_len: int, config: Config, encoder: Encoder | None
) -> Reader:
    """Unless the config cuts them, long rows go on in further samples."""
    data = config.data
    if data.overlong != "auto" or not len(shards):
        return ShardRows(shards, seq_len, data, encoder)
    if not shards.holds_text and (length := shards.even_length(data)) is not None:
        pieces = -(-(length - 1) // seq_len) if length > seq_len else 0
        return ShardRows(shards, seq_len, data, encoder, pieces)
    if shards.size > _MOST_BYTES_TO_JOIN:
        raise invalid(
            f"the rows of {shards.name} differ in length, and its {format_bytes(shards.size)} are "
            "too much to join into windows before the run",
            "make rows of one length with `trainwright prepare --concat-tokens`, or let each row "
            "be cut to data.seq_len with data.overlong=cut",
        )
    if shards.holds_text:
        rows = rows_of(source, config, as_text=True)
        dataset = Corpus(rows, require_encoder(encoder, shards.name)).dataset
    else:
        dataset = joined_tokens(shards, data)
    if dataset.lengths(0, len(dataset)).max(initial=0) <= seq_len:
        return ShardRows(shards, seq_len, data, encoder)
    windows = _windows(source, dataset, seq_len, data, encoder)
    read = "text" if shards.holds_text else "tokens"
    windows.left_out = [*shards.unread_columns(read), *windows.left_out]
    windows.identity, windows.is_corrected = f"{len(shards)} samples", True
    return windows


def _windows(
    source: Source, dataset: MegatronDataset, seq_len: int, data: Data, encoder: Encoder | None
) -> Windows:
    name = source_name(source)
    start, stop = (round(share * len(dataset)) for share in source.part)
    return Windows(
        dataset,
        range(start, max(start, stop)),
        name=name,
        seq_len=seq_len,
        shuffle=data.shuffle,
        masked_after=require_encoder(encoder, name).eos if data.mask_eos_loss else (),
        pad=pad_of(data, encoder),
        labels=open_labels(dataset, source.labels) if source.labels else None,
    )
