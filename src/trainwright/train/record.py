"""What rank 0 records of a run: metrics.jsonl, the line of progress, and samples.json."""

from __future__ import annotations

import json
import math
import os
import shutil
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TextIO

from trainwright.config import Config
from trainwright.findings import Finding
from trainwright.findings.text import format_duration, printable
from trainwright.train.answers import SAMPLES, Samples, record_samples
from trainwright.train.trackers import Trackers

METRICS = "metrics.jsonl"

_SECONDS_BETWEEN_REDRAWS = 0.2
_SECONDS_BETWEEN_LINES = 10.0
_STEPS_AVERAGED = 50
_CLEAR_LINE = "\r\x1b[K"


class Recorder:
    """Records nothing, as every rank but the first does."""

    last_evaluation: int | None = None

    def say(self, text: str, step: int | None = None) -> None: ...

    def start(self, step: int, tokens: int) -> None: ...

    def trained(self, step: int, values: Mapping[str, float], flops: float) -> None: ...

    def evaluated(self, step: int, values: Mapping[str, float], title: str = "") -> None: ...

    def answered(self, step: int, samples: Samples, *, is_last: bool) -> None: ...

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

    def trained(self, step: int, values: Mapping[str, float], flops: float) -> None:
        speed, mfu = self._progress.advance(step, int(values["tokens"]), flops, values["loss"])
        if step % self._every == 0 or step == self._total:
            self._metrics.write(step, values)
            self._trackers.log(step, {**values, "tokens_per_second": speed, "mfu": mfu})

    def evaluated(self, step: int, values: Mapping[str, float], title: str = "") -> None:
        self._metrics.write(step, values)
        self._trackers.log(step, values)
        names = (name.removeprefix("eval_").removeprefix("loss/") for name in values)
        self.say(title + "  ".join(map("{} {:.4f}".format, names, values.values())), step)

    def answered(self, step: int, samples: Samples, *, is_last: bool) -> None:
        shown = record_samples(self._samples, samples, step, is_last=is_last)
        if is_last:
            self._progress.close()
        if step:
            self.say(f"\n{shown}\n")

    def __exit__(self, error_type: object, *_: object) -> None:
        self._progress.close()
        self._metrics.close()
        self._trackers.close(failed=error_type is not None)


class MetricsFile:
    def __init__(self, path: Path, resumed_step: int | None) -> None:
        """Drops the lines after `resumed_step`, or all of them for a new run."""
        self._path = path
        self.last_evaluation: int | None = None
        with path.open("a+b") as file:
            file.seek(0)
            kept = 0
            for line in file:
                event = _parse(line)
                if resumed_step is None or (event and event["step"] > resumed_step):
                    break
                if event and any(key.startswith(("eval_loss", "icl/")) for key in event):
                    self.last_evaluation = int(event["step"])
                kept += len(line) if line.endswith(b"\n") else 0  # A kill may have cut the last.
            file.truncate(kept)
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        # JSON has no word for the infinite norm of a step that fp16 skipped.
        event = {key: value if math.isfinite(value) else None for key, value in values.items()}
        try:
            os.write(self._descriptor, json.dumps({"step": step, **event}).encode() + b"\n")
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._path) from error

    def close(self) -> None:
        os.close(self._descriptor)


def _parse(line: bytes) -> dict[str, float] | None:
    try:
        event = json.loads(line)
    except ValueError:
        return None
    is_whole = line.endswith(b"\n") and isinstance(event, dict)
    return event if is_whole and isinstance(event.get("step"), int) else None


class Progress:
    def __init__(
        self, total: int, peak: float, stream: TextIO, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """`peak` is the FLOP/s of all ranks' devices together."""
        self._total = total
        self._peak = peak
        self._flops = 0.0
        self._stream = stream
        self._clock = clock
        self._is_live = stream.isatty()
        self._shown_at = -math.inf
        self._live_line = ""
        self._first_step = 1
        self._marks: deque[tuple[float, int, int, float]] = deque(maxlen=_STEPS_AVERAGED + 1)

    def start(self, step: int, tokens: int) -> None:
        self._first_step = step + 1
        self._marks.append((self._clock(), step, tokens, self._flops))

    def advance(self, step: int, tokens: int, flops: float, loss: float) -> tuple[float, float]:
        """`flops` are this step's. Returns the tokens a second and the MFU of the latest steps."""
        now = self._clock()
        self._flops += flops
        self._marks.append((now, step, tokens, self._flops))
        then, step_then, tokens_then, flops_then = self._marks[0]
        if step == self._first_step:  # It pays for warming up, and for compiling.
            self._marks.popleft()
        elapsed = max(now - then, 1e-9)
        speed = (tokens - tokens_then) / elapsed
        mfu = (self._flops - flops_then) / elapsed / self._peak
        pause = _SECONDS_BETWEEN_REDRAWS if self._is_live else _SECONDS_BETWEEN_LINES
        left = format_duration((self._total - step) * elapsed / (step - step_then))
        pace = f"{speed:,.0f} tokens/s  MFU {mfu:.0%}"
        line = f"{self._place(step)}  loss {loss:.4f}  {pace}  {left} left"
        if self._is_live:  # Kept current, since `say` draws it again.
            self._live_line = line[: shutil.get_terminal_size().columns - 1]
        if now - self._shown_at >= pause or step == self._total:
            self._shown_at = now
            self._write(_CLEAR_LINE + self._live_line if self._is_live else line + "\n")
        return speed, mfu

    def say(self, text: str, step: int | None = None) -> None:
        """A line that stays, above the live one."""
        text = printable(text if step is None else f"{self._place(step)}  {text}")
        self._write(f"{_CLEAR_LINE if self._live_line else ''}{text}\n{self._live_line}")

    def close(self) -> None:
        if self._live_line:
            self._live_line = ""
            self._write("\n")

    def _place(self, step: int) -> str:
        return f"step {step:>{len(str(self._total))}}/{self._total}"

    def _write(self, text: str) -> None:
        encoding = self._stream.encoding or "utf-8"
        self._stream.write(text.encode(encoding, "replace").decode(encoding))
        self._stream.flush()
