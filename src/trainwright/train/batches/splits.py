"""A config's data, opened: what is trained on, what is evaluated, and how much a step takes."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from trainwright.data.sampling.order import apportion
from trainwright.findings import TrainwrightError
from trainwright.tokens.encode import Encoder
from trainwright.train.batches.finetuning import Examples
from trainwright.train.batches.identity import Identity
from trainwright.train.batches.mix import Mix, evaluation_mix, training_mix
from trainwright.train.batches.opening import open_parts
from trainwright.train.batches.reader import Part, source_name
from trainwright.train.batches.sources import Sources
from trainwright.train.config.schema import Boundary, Config, Data
from trainwright.train.schedule import Pace

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_HELD_OUT_SHARE, _MOST_HELD_OUT, _FEWEST_TO_SPLIT = 0.05, 500, 10


class Splits:
    def __init__(self, config: Config, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self._config, data = config, config.data
        self.encoder = None if tokenizer is None else Encoder(tokenizer, data)
        self.sources = sources = Sources(data)
        self.opened, self.seq_len = open_parts(sources.train, sources.eval, config, self.encoder)
        train, held_out = self.opened[: len(sources.train)], self.opened[len(sources.train) :]
        for part in train:
            if isinstance(part.reader, Examples) and data.overlong == "auto":
                part.reader.require_whole(source_name(part.source))
            _require_samples(part)
        if not held_out:
            train, held_out = _hold_out(train, data)
        self.train = training_mix(train, data)
        self.held_out = held_out
        self.evaluation = _by_label(held_out, config.evaluation.samples)
        self.boundary = None if self.finetuning else _boundary(data, self.encoder)

    @cached_property
    def identity(self) -> Identity:
        return Identity.of(self.train.parts, self.sources)

    @property
    def finetuning(self) -> list[Examples]:
        return [part.reader for part in self.train.parts if isinstance(part.reader, Examples)]

    @property
    def is_uneven(self) -> bool:
        return bool(self.boundary) or any(part.reader.is_uneven for part in self.train.parts)

    @property
    def longest(self) -> int:
        """The tokens of the longest example that is trained on."""
        return max((examples.longest for examples in self.finetuning), default=self.seq_len)

    @property
    def uses_template(self) -> bool:
        return any(examples.corpus.uses_template for examples in self.finetuning)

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

    @property
    def pace(self) -> Pace:
        samples: float = self.samples_per_step
        if not self._config.data.drop_last:
            samples = min(samples, self.train.size / self.steps_per_epoch)
        return Pace(self.steps_per_epoch, samples, samples * self.train.mean_tokens()[0])


def _boundary(data: Data, encoder: Encoder | None) -> Boundary | None:
    wanted = data.isolate_documents
    if wanted not in (True, Boundary()):
        return wanted if isinstance(wanted, Boundary) else None
    if not (encoder and encoder.eos):
        raise TrainwrightError(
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


def _hold_out(parts: list[Part], data: Data) -> tuple[list[Part], list[Part]]:
    total = sum(map(len, parts))
    if data.holdout == "auto":
        wanted = min(max(1, round(total * _HELD_OUT_SHARE)), _MOST_HELD_OUT)
        count = wanted if total >= _FEWEST_TO_SPLIT else 0
    else:
        count = max(1, round(total * data.holdout)) if 0 < data.holdout < 1 else int(data.holdout)
    if not count:
        return parts, []
    if count >= total:
        raise TrainwrightError(
            f"data.holdout keeps out {count:,} samples, and there are only {total:,}",
            cause="config-invalid",
            fix="lower it: a value below 1 is a share, and 0 holds nothing out",
        )
    counts = apportion(count, [len(part) for part in parts])
    pairs = [part.hold_out(min(n, len(part) - 1)) for part, n in zip(parts, counts, strict=True)]
    return [kept for kept, _ in pairs], [held for _, held in pairs]


def _by_label(parts: Iterable[Part], most: int | None) -> dict[str, Mix]:
    groups: dict[str, list[Part]] = {}
    for part in filter(len, parts):
        groups.setdefault(part.source.label or "", []).append(part)
    return {label: evaluation_mix(group, most) for label, group in groups.items()}
