"""Loss, speed and time left: one live line on a terminal, and a line now and then in a log."""

from __future__ import annotations

import math
import shutil
import time
from collections import deque
from collections.abc import Callable
from typing import TextIO

from trainwright.findings.text import format_duration, printable

_SECONDS_BETWEEN_REDRAWS = 0.2
_SECONDS_BETWEEN_LINES = 10.0
_STEPS_AVERAGED = 50
_CLEAR_LINE = "\r\x1b[K"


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
