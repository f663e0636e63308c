"""What the paths in a config point at."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainwright.findings import Finding, TrainwrightError
from trainwright.storage.location import expanded, local_path
from trainwright.train.config.schema import Config
from trainwright.train.config.secrets import without_secrets

if TYPE_CHECKING:
    from trainwright.train.checkpoint.state import RunState

_FOLDER_OPTIONS = ("log_dir", "dir", "cache_dir")  # Of trackers, tokenizers and datasets.


def with_home_expanded(config: Config) -> Config:
    """And with `file://` as a path. Data and tokenizers do their own."""

    def paths(section: Any, *names: str) -> Any:
        given = {name: path for name in names if (path := getattr(section, name, None))}
        return section and replace(section, **{n: expanded(path) for n, path in given.items()})

    model = paths(config.model, "name", "weights")
    trackers = {
        tracker: {**options, **{name: expanded(path) for name, path in _folders(options)}}
        for tracker, options in config.log.trackers.items()
    }
    return replace(
        config,
        out=config.out and expanded(config.out),
        model=replace(model, lora=paths(model.lora, "adapter")),
        export=paths(config.export, "path"),
        log=replace(config.log, trackers=trackers),
        import_paths=tuple(map(expanded, config.import_paths)),
    )


def misplaced_urls(config: Config) -> Iterator[Finding]:
    """One for each URL where only a path will do."""
    for key, path in _local_paths(config):
        try:
            local_path(without_secrets(path or ""), key)
        except TrainwrightError as error:
            yield error.finding


def _local_paths(config: Config) -> Iterator[tuple[str, str | None]]:
    model = config.model
    yield "the run's folder (--out)", config.out
    yield "export.path", config.export.path if config.export else None
    yield "model.name", model.name
    yield "model.weights", model.weights
    yield "model.lora.adapter", model.lora.adapter if model.lora else None
    yield from (("import_paths", path) for path in config.import_paths)
    options = [(f"log.trackers.{name}", each) for name, each in config.log.trackers.items()]
    options.append(("tokenizer.options", config.tokenizer.options))
    for source in (*config.data.train, *config.data.eval):
        options.append(("a dataset's options", source.options))
        yield "the `path` that caches a `remote`", source.remote and source.path
        yield "a Megatron dataset", source.path if source.format == "megatron" else None
    for key, each in options:
        yield from ((f"{key}.{name}", path) for name, path in _folders(each))


def _folders(options: Any) -> list[tuple[str, str]]:
    return [(name, str(options[name])) for name in _FOLDER_OPTIONS if options.get(name)]


def own_checkpoint(path: str) -> str | None:
    """The latest checkpoint of ours at `path`, which may be one or the folder of a run."""
    from trainwright.train.checkpoint.folder import is_checkpoint, latest_checkpoint

    if not is_checkpoint(path := expanded(path)):
        return None
    latest = latest_checkpoint(path)
    is_composers = not latest.name.startswith("step-")  # Its sharded checkpoints are DCP too.
    return None if is_composers else str(latest)


def saved_state(out: str | os.PathLike[str]) -> tuple[Path, RunState] | None:
    """The latest checkpoint of a run whose state is whole. Damage is the ranks' to report."""
    from trainwright.train.checkpoint.folder import CHECKPOINTS, list_checkpoints
    from trainwright.train.checkpoint.manifest import find_damage
    from trainwright.train.checkpoint.state import STATE, RunState

    with suppress(TrainwrightError, OSError):
        for checkpoint in reversed(list_checkpoints(Path(expanded(out), CHECKPOINTS))):
            if not find_damage(checkpoint, lambda names: {STATE}.intersection(names)):
                return checkpoint, RunState.read(checkpoint)
    return None


def saved_config(out: str) -> Config | None:
    saved = saved_state(out)
    return saved[1].config if saved else None
