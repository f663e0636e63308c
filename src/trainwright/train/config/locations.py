"""What the paths in a config point at."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainwright.findings import TrainwrightError
from trainwright.train.config.schema import Config


def with_home_expanded(config: Config) -> Config:
    """No shell expands the `~` in a file, or in `key=~/path`. Data and tokenizers do their own."""

    def expanded(section: Any, *names: str) -> Any:
        paths = {name: path for name in names if (path := getattr(section, name, None))}
        return section and replace(section, **{n: os.path.expanduser(p) for n, p in paths.items()})

    model = expanded(config.model, "name", "weights")
    return replace(
        config,
        out=config.out and os.path.expanduser(config.out),
        model=replace(model, lora=expanded(model.lora, "adapter")),
        export=expanded(config.export, "path"),
    )


def own_checkpoint(path: str) -> str | None:
    """The latest checkpoint of ours at `path`, which may be one or the folder of a run."""
    from trainwright.train.checkpoint.folder import is_checkpoint, latest_checkpoint

    if not is_checkpoint(path := os.path.expanduser(path)):
        return None
    latest = latest_checkpoint(path)
    is_composers = not latest.name.startswith("step-")  # Its sharded checkpoints are DCP too.
    return None if is_composers else str(latest)


def saved_config(out: str) -> Config | None:
    """That of the latest checkpoint in a run's folder. A damaged one is the ranks' to report."""
    from trainwright.train.checkpoint.state import RunState

    with suppress(TrainwrightError, OSError, ValueError, LookupError, TypeError):
        if checkpoint := own_checkpoint(out):
            return RunState.read(Path(checkpoint)).config
    return None
