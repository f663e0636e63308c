"""The batches of one rank.

A step's global batch is a pure function of the config, the sampler and the step's number. So any
number of ranks see the same batches, and the step is all the position that a resume needs.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import asdict
from queue import Queue
from threading import Event, Thread
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from trainwright.checkpoints.state import RunState
from trainwright.config.schema import Config
from trainwright.data.sampling.ranks import Ranks
from trainwright.tokens.example import Example, Ids, require_known_tokens
from trainwright.train.batches.batch import Batch, collate
from trainwright.train.batches.identity import FORMAT
from trainwright.train.batches.mix import Mix
from trainwright.train.batches.questions import Question, choose_questions
from trainwright.train.batches.sampler import Sampler
from trainwright.train.batches.splits import Splits

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


Batches = Generator[Batch, None, None]

_STEPS_FETCHED_AHEAD = 32

T = TypeVar("T")


class Feed(Splits):
    """`saved` is the checkpoint that the run goes on from, with what `state()` gave then.

    If the data needs a chat template and `tokenizer` has none, it gets the one that is used, so
    that the exported model is prompted as it was trained.
    """

    correction: str | None = None
    """Says so, where `state` is of an older format that read this data otherwise."""

    def __init__(
        self,
        config: Config,
        tokenizer: PreTrainedTokenizerBase | None,
        *,
        rank: int = 0,
        world_size: int = 1,
        vocab_size: int | None = None,
        saved: RunState | None = None,
    ) -> None:
        super().__init__(config, tokenizer, saved)
        self._vocab_size = vocab_size
        self.collate: Callable[..., Batch] = collate
        self._ranks = Ranks.of(rank, world_size)
        if saved:
            self.correction = self.identity.check(saved.data)
        self._shuffle = self.shuffle(self._layout(saved))
        if self.encoder and self.uses_template:
            self.encoder.keep_template(any(e.corpus.extends_template for e in self.finetuning))

    def state(self) -> dict[str, Any]:
        """The same at every step and on every rank."""
        return {
            "format": FORMAT,
            "lanes": self._shuffle.lanes,
            "block_size": self._shuffle.block_size,
            "data": self.identity.data,
            "has_pairs": self.has_pairs,
            "sampler": asdict(self.sampler),
            "pace": asdict(self.pace),
        }

    def training(self, first_step: int = 0, *, packed: bool = True) -> Batches:
        """This rank's share of every step from `first_step` (counted from 0) on, without end."""
        return self._batches(self.train, self._training_samples(first_step, self._ranks), packed)

    def evaluation(self, *, packed: bool = True) -> dict[str, Batches]:
        """By label: each sample once over all ranks, in the same number of batches on each."""
        return {
            label: self._batches(mix, self._evaluation_samples(mix), packed)
            for label, mix in self.evaluated.items()
        }

    def upcoming(self, first_step: int, last_step: int) -> list[tuple[Mix, Ids]]:
        """The samples that any rank will train on or evaluate, each once."""
        mix = self.train
        is_met = np.zeros(sum(map(len, mix.parts)), bool)
        steps = itertools.islice(
            self._training_samples(first_step, Ranks()), last_step - first_step
        )
        for number, samples in enumerate(steps):
            if number % self.steps_per_epoch == 0 and is_met.all():
                break
            is_met[samples] = True
        evaluated = self.evaluated.values()
        return [
            (mix, np.flatnonzero(is_met)),
            *((each, np.arange(each.size)) for each in evaluated),
        ]

    def questions(self) -> list[Question]:
        return choose_questions(self, self._config.evaluation)

    def _layout(self, saved: RunState | None) -> Mapping[str, Any]:
        """The shuffle's lanes and blocks. A run keeps them, and another mix gets its own blocks."""
        mix = self.train
        if saved:
            old = Sampler.of(saved.data)
            is_same = not old or old.mixes_as(self.sampler)
            return saved.data if is_same else {**saved.data, "block_size": mix.block_size}
        # With a lane each, nodes download only their share. Local data needs no lanes, and
        # without them its order does not depend on the number of nodes.
        lanes = self._ranks.nodes if any(part.source.remote for part in mix.parts) else 1
        return {"lanes": lanes, "block_size": mix.block_size}

    def _training_samples(self, first_step: int, ranks: Ranks) -> Iterator[Ids]:
        sampler, skipped = self.sampler, self._config.data.skipped
        spans = (sampler.span_of(step + skipped(step + 1)) for step in itertools.count(first_step))
        for epoch, of_epoch in itertools.groupby(spans, lambda span: span[0]):
            order = sampler.order(epoch, self._shuffle)
            yield from (order(_share(ranks, start, stop)) for _, start, stop in of_epoch)

    def _evaluation_samples(self, mix: Mix) -> Iterator[Ids]:
        rows = self._config.batch.eval or 1
        size = max(self.samples_per_step, rows * self._ranks.size)
        for start in range(0, mix.size, size):
            yield _share(self._ranks, start, min(start + size, mix.size))

    def _batches(self, mix: Mix, steps: Iterator[Ids], packed: bool) -> Batches:
        packed &= self.is_uneven
        return prefetch(self.collate(each, packed=packed) for each in self._read(mix, steps))

    def _read(self, mix: Mix, steps: Iterator[Ids]) -> Iterator[list[Example]]:
        upcoming = deque(itertools.islice(steps, _STEPS_FETCHED_AHEAD))
        while upcoming:
            mix.expect(np.concatenate(upcoming))
            examples = mix.read(upcoming.popleft())
            if self._vocab_size is not None:
                require_known_tokens(examples, self._vocab_size)
            if boundary := self.boundary:
                examples = [part for each in examples for part in each.documents(**vars(boundary))]
            yield examples
            upcoming.extend(itertools.islice(steps, 1))


def _share(ranks: Ranks, start: int, stop: int) -> Ids:
    return np.array(ranks.positions(start, stop), np.int64)


def prefetch(items: Iterable[T], ahead: int = 2) -> Generator[T, None, None]:
    """`items` in order. An exception is raised here, in the place of the item that caused it."""
    ready: Queue[tuple[T] | BaseException | None] = Queue(ahead)
    closed = Event()

    def produce() -> None:
        try:
            for item in items:
                ready.put((item,))
                if closed.is_set():
                    return
        except BaseException as error:
            ready.put(error)
        else:
            ready.put(None)

    # A daemon, so that a download that hangs cannot keep the process from ending.
    Thread(target=produce, name="trainwright-prefetch", daemon=True).start()
    try:
        while (result := ready.get()) is not None:
            if isinstance(result, BaseException):
                raise result
            yield result[0]
    finally:
        closed.set()
        while not ready.empty():
            ready.get()
