"""What a command says as it goes: results on standard output, the rest on standard error."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trainwright.findings.text import format_duration, mask_secrets, printable

#: Takes the share that is done, where that is known, and the counts so far.
Update = Callable[[float | None, str], None]

_SECONDS_BETWEEN_LINES = 10


def say(line: str) -> None:
    """Print users' text so that it stays text."""
    print(printable(line), flush=True)


def note(text: str) -> None:
    """Announce a choice that was made for the user."""
    import logging  # A healthy launcher never needs it.

    logging.getLogger("trainwright").warning("note: %s", mask_secrets(printable(text)))


@contextmanager
def progress(label: str, is_shown: bool = True) -> Iterator[Update]:
    """A bar on a terminal, and a line now and then in a log."""
    if not is_shown:
        yield lambda share, counts: None
    elif sys.stderr.isatty():
        with _bar(label) as update:
            yield update
    else:
        yield _lines(label)


@contextmanager
def _bar(label: str) -> Iterator[Update]:
    from rich import progress as bars
    from rich.console import Console

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=20),
        bars.TaskProgressColumn(),
        bars.TextColumn("{task.fields[counts]}", markup=False),
        bars.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task(label, total=None, counts="")
        yield lambda share, counts: bar.update(
            task, total=None if share is None else 1, completed=share, counts=counts
        )


def _lines(label: str) -> Update:
    started = shown = time.monotonic()

    def update(share: float | None, counts: str) -> None:
        nonlocal shown
        if time.monotonic() - shown >= _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            done = "" if share is None else f"{share:.0%}, "
            elapsed = format_duration(shown - started)
            print(f"{label}: {done}{counts} after {elapsed}", file=sys.stderr, flush=True)

    return update
