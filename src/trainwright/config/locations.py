"""The paths in a config, and what an importer may ask about the places that they name."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from trainwright.config.schema import Batch, Config, Tokenizer
from trainwright.config.stored import without_secrets
from trainwright.findings import Finding, TrainwrightError
from trainwright.storage.location import expanded, local_path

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


def only_weights(checkpoint: str) -> str:
    return (
        f"the config asks to resume from {without_secrets(checkpoint)}, but only weights carry "
        "over from another project: the run starts at step 0, with a new optimizer and schedule"
    )


@dataclass(frozen=True)
class Site:
    """All that an importer may know besides its documents. This one has an empty disk."""

    ranks: int = 1
    out: str | None = None
    """The folder that the command names."""
    run_name: str | None = None

    def has(self, path: str, pattern: str = "") -> bool:
        """Whether the path exists, and holds a match of `pattern` if there is one."""
        return False

    def is_same(self, path: str, other: str) -> bool:
        return path == other

    def checkpoint(self, path: str) -> str | None:
        """The latest checkpoint of ours at `path`, which may be one or the folder of a run."""
        return None

    def batch_of_run(self, out: str) -> Batch | None:
        return None

    def tokenizer_of(self, megatron: str) -> tuple[Tokenizer, int] | None:
        """With its size, where `prepare` made that dataset."""
        return None
