"""One call for each event of a run, passed on to everything that keeps or shows it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from trainwright.findings import Finding
from trainwright.train.batches.questions import Question
from trainwright.train.config import Config
from trainwright.train.record.metrics import METRICS, MetricsFile
from trainwright.train.record.progress import Progress
from trainwright.train.record.samples import SAMPLES, answers_before, show, write_samples
from trainwright.train.record.trackers import Trackers


class Recorder:
    """Records nothing, as every rank but the first does."""

    last_evaluation: int | None = None

    def say(self, text: str, step: int | None = None) -> None: ...

    def start(self, step: int, tokens: int) -> None: ...

    def trained(
        self, step: int, *, loss: float, lr: float, tokens: int, norm: float, flops: float
    ) -> None: ...

    def evaluated(self, step: int, loss: float, by_label: Mapping[str, float]) -> None: ...

    def answered(self, questions: Sequence[Question], when: str, answers: list[str]) -> None: ...

    def __enter__(self) -> None: ...

    def __exit__(self, error_type: object, *_: object) -> None: ...


class LeadRecorder(Recorder):
    """Rank 0's."""

    def __init__(
        self,
        config: Config,
        out: Path,
        *,
        total: int,
        resumed: int | None,
        peak: float,
        warn: Callable[[Finding], None],
    ) -> None:
        self._every = config.log.every
        self._total = total
        self._samples = out / SAMPLES
        self._trackers = Trackers(config, out, resumed, warn)
        self._metrics = MetricsFile(out / METRICS, resumed)
        self._progress = Progress(total, peak, sys.stdout)
        self.last_evaluation = self._metrics.last_evaluation
        if resumed is None:
            self._samples.unlink(missing_ok=True)

    def say(self, text: str, step: int | None = None) -> None:
        self._progress.say(text, step)

    def start(self, step: int, tokens: int) -> None:
        self._progress.start(step, tokens)

    def trained(
        self, step: int, *, loss: float, lr: float, tokens: int, norm: float, flops: float
    ) -> None:
        speed, mfu = self._progress.advance(step, tokens, flops, loss)
        if step % self._every == 0 or step == self._total:
            values = {"loss": loss, "lr": lr, "tokens": tokens, "grad_norm": norm}
            self._metrics.write(step, values)
            self._trackers.log(step, {**values, "tokens_per_second": speed, "mfu": mfu})

    def evaluated(self, step: int, loss: float, by_label: Mapping[str, float]) -> None:
        values = {"eval_loss": loss, **{f"eval_loss/{k}": v for k, v in by_label.items()}}
        self._metrics.write(step, values)
        self._trackers.log(step, values)
        parts = "".join(f"  {label} {value:.4f}" for label, value in by_label.items())
        self.say(f"held-out loss {loss:.4f}{parts}", step)

    def answered(self, questions: Sequence[Question], when: str, answers: list[str]) -> None:
        """`when` is `before` or `after`."""
        if when == "before":
            write_samples(self._samples, questions, before=answers)
            return
        before = answers_before(self._samples, questions)
        write_samples(self._samples, questions, before=before, after=answers)
        self._progress.close()
        self.say(f"\n{show(questions, answers, before)}\n")

    def __exit__(self, error_type: object, *_: object) -> None:
        self._progress.close()
        self._metrics.close()
        self._trackers.close(failed=error_type is not None)
