"""The training loop: step, evaluate, save, and stop when told to."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainwright.agent import timed
from trainwright.checkpoints.bucket import bucket_of, home_of
from trainwright.checkpoints.folder import CHECKPOINTS
from trainwright.checkpoints.save import Saver
from trainwright.checkpoints.state import STATE, RunState
from trainwright.config import Config
from trainwright.findings import TrainwrightError
from trainwright.findings.text import counted
from trainwright.models.export import model_files
from trainwright.train.batches.batch import Batch
from trainwright.train.batches.feed import Batches, Feed
from trainwright.train.benchmarks import Benchmarks
from trainwright.train.divergence import Diverged, blame
from trainwright.train.extensions import Callbacks, Event
from trainwright.train.mesh import World
from trainwright.train.record import Recorder
from trainwright.train.schedule import Timeline
from trainwright.train.signals import Requests
from trainwright.train.trainer import Trainer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(kw_only=True)
class Loop:
    config: Config
    out: Path
    world: World
    tokenizer: PreTrainedTokenizerBase | None
    feed: Feed
    timeline: Timeline
    trainer: Trainer
    recorder: Recorder
    requests: Requests
    step: int
    tokens: int
    checkpoint: Path | None
    """The latest one, which may still be being written."""
    changes: Sequence[Mapping[str, Any]] = ()
    files: dict[str, bytes] = field(default_factory=dict)
    """Further ones, for every checkpoint."""
    stop_signal: int = 0
    signalled: tuple[int, ...] = ()
    """The ranks that got it."""

    def __post_init__(self) -> None:
        self._bucket, keep = bucket_of(self.config.out), self.config.checkpoints.keep
        self._saver = Saver(self.out / CHECKPOINTS, self.world, keep, self._bucket)
        if self.world.leads:
            self.files |= model_files(
                self.trainer.built, self.tokenizer, self.feed.stop_tokens, self.feed.wording
            )
        self._saved_step = self.step if self.checkpoint else None
        self._benchmarks = Benchmarks(self.config, self.tokenizer)
        self._saves_shared = 0
        self._owes_save = False
        event = partial(
            Event,
            total=self.timeline.total,
            rank=self.world.rank,
            model=self.trainer.built.model,
            infer=self.trainer.infer,
            out=self.out,
        )
        self._callbacks = Callbacks(self.config, self.world, event, self._saver.wait)

    @property
    def _last_step(self) -> int:
        return self.timeline.total if self._callbacks.ended_at is None else self._callbacks.ended_at

    @property
    def is_finished(self) -> bool:
        return self.step >= self._last_step and not self.stop_signal

    def run(self) -> Path:
        """Until the last step, a pause or a signal. Returns the checkpoint of that step."""
        self._begin()
        self.requests.defer_stops()
        try:
            self._train()
        except TrainwrightError:
            self._saver.wait()  # Bad data is no reason to lose the checkpoint being written.
            raise
        if self._last_step < self.timeline.total:
            self.recorder.say("a callback ends the run", self.step)
        self._save(in_background=False)
        self._saver.wait_together()
        if self.is_finished:
            self._answer(is_last=True)
        assert self.checkpoint
        return self.checkpoint

    def _begin(self) -> None:
        self.trainer.objective.take_logged()  # What sizing the microbatch has left.
        model = self.config.model
        if self.step == 0 and (model.is_pretrained or model.weights):
            self._answer()
        # A run that was stopped during an evaluation still owes it.
        if self.world.gather(self.recorder.last_evaluation)[0] != self.step:
            self._evaluate_if_due()
        if self.checkpoint is None and self.timeline.saves_at(0):
            self._save(in_background=True)

    def _train(self) -> None:
        self.recorder.start(self.step, self.tokens)
        batches = self.feed.training(self.step, packed=self.trainer.paths.packs)
        watched = timed(self.feed, batches)
        with closing(batches):
            while self.step < self._last_step and not self._must_stop():
                if self._owes_save:
                    self._owes_save = False
                    self._save(in_background=True)
                    continue
                self._take_step(next(watched))
                self._evaluate_if_due()
                if self.step == self._last_step or self._pauses():
                    return
                if self.timeline.saves_at(self.step):
                    self._save(in_background=True)

    def _take_step(self, batch: Batch) -> None:
        factor = self.timeline.lr_factor(self.step)
        result = self.trainer.step(batch, self.step + 1, factor)
        if not math.isfinite(result.loss):
            raise self._blame(f"the loss is {result.loss} at step {self.step + 1}", batch)
        if result.has_bad_gradient:
            raise self._blame(f"the gradient is not finite at step {self.step + 1}", batch)
        self.step += 1
        self.tokens += result.tokens
        values = {"loss": result.loss, "lr": self.config.optimizer.lr * factor}
        values |= {"tokens": self.tokens, "grad_norm": result.gradient_norm}
        values |= self.trainer.take_logged()
        self.recorder.trained(self.step, values, result.flops)
        self._callbacks.tell("on_step", self.step, values)

    def _evaluate_if_due(self) -> None:
        if not (self.timeline.evaluates_at(self.step) or self.step == self._last_step):
            return
        sets = self.feed.evaluation(packed=self.trainer.paths.packs)
        totals = {label: self._evaluate(batches) for label, batches in sets.items()}
        targets = sum(count for _, count in totals.values())
        logged = {f"eval_{name}": value for name, value in self.trainer.take_logged().items()}
        scores = self._score() if self._benchmarks.tasks and not self.stop_signal else {}
        values = {}
        if targets and not self.stop_signal:
            values = {"eval_loss": sum(loss for loss, _ in totals.values()) / targets}
            values |= {f"eval_loss/{k}": loss / n for k, (loss, n) in totals.items() if k and n}
            self.recorder.evaluated(self.step, values := values | logged, "held-out ")
        if scores:
            self.recorder.evaluated(self.step, scores)
        if values or scores:
            self._callbacks.tell("on_evaluation", self.step, values | scores)
        if 0 < self.step < self._last_step and not self.stop_signal:
            self._answer()

    def _score(self) -> dict[str, float]:
        score = partial(
            self._benchmarks.score,
            ranks=self.trainer.peers,
            is_sharded=self.trainer.is_spread,
            must_stop=self._must_stop,
            say=partial(self.recorder.say, step=self.step),
        )
        return self.trainer.infer(score)

    def _evaluate(self, batches: Batches) -> tuple[float, float]:
        """The summed loss and its weight, over all ranks."""
        rows, objective = self.config.batch.eval, self.trainer.objective
        most_tokens = rows * self.feed.seq_len if rows else self.trainer.microbatch_tokens
        loss = targets = 0.0
        with closing(batches):
            for batch in batches:
                if self._must_stop():
                    break
                own_loss = sum(self.trainer.measure(objective.split(batch, most_tokens)))
                losses, counts = self.world.share(own_loss, objective.weight(batch))
                loss, targets = loss + sum(losses), targets + sum(counts)
                if not math.isfinite(loss):  # Stopping here keeps these weights from being saved.
                    raise self._blame(f"the held-out loss is {loss} at step {self.step}", batch)
        return loss, targets

    def _blame(self, what: str, batch: Batch) -> Diverged:
        self._saver.wait()  # The checkpoints are then as the finding will describe them.
        is_saved = self._saved_step == self.step
        kept = self.checkpoint and home_of(self.checkpoint, self._bucket)
        return blame(what, batch, self.trainer, self.world, kept, is_saved=is_saved)

    def _save(self, *, in_background: bool) -> None:
        if self.step == self._saved_step:
            return
        trainer = self.trainer
        state = RunState(
            step=self.step,
            tokens=self.tokens,
            config=self.config,
            data=self.feed.state(),
            world_size=self.world.size,
            microbatch_tokens=trainer.microbatch_tokens,
            loss_scale=asdict(trainer.loss_scale) if trainer.loss_scale else {},
            base_model=trainer.built.base_model,
            changes=self.changes,
        )
        files = {STATE: state.encode(), **self.files}
        self.recorder.say("saving a checkpoint", self.step)
        self.checkpoint = self._saver.save(
            self.step, trainer.tensors_to_save(), files, in_background=in_background
        )
        self._saved_step = self.step
        if in_background and self._saver.streamed:
            self.recorder.say("the host has no room for a copy, so training waited", self.step)
        if self._callbacks.await_saves:
            self._saver.wait_together()
            home = str(home_of(self.checkpoint, self._bucket))
            self._callbacks.tell("on_save", self.step, {}, home)

    def _answer(self, *, is_last: bool = False) -> None:
        if self.tokenizer is not None and (questions := self.feed.questions()):
            self.recorder.say(f"answering {counted(len(questions), 'prompt')}", self.step)
            answers = []
            for question in questions:
                if not is_last and self._must_stop():  # The save comes first.
                    return
                answers += self.trainer.answer(self.tokenizer, [question])
            samples = list(zip(questions, answers, strict=False))  # Other ranks may have none.
            self.recorder.answered(self.step, samples, is_last=is_last)

    def _must_stop(self) -> bool:
        """A signal to any one rank counts for all."""
        self._saver.raise_if_failed()
        noted = self.requests.saves
        stops, saves = self.world.share(self.requests.stop, noted - self._saves_shared)
        self._saves_shared = noted
        self._owes_save |= any(saves)
        self.stop_signal = int(max(stops))
        self.signalled = tuple(rank for rank, stop in enumerate(stops) if stop)
        return self.stop_signal != 0

    def _pauses(self) -> bool:
        return self.config.stop_every is not None and self.step % self.config.stop_every == 0
