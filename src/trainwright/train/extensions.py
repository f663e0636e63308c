"""A user's own classes, which the config names as `module:name` so that every rank finds them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from trainwright.config import Config, schema
from trainwright.storage.errors import invalid
from trainwright.tokens.preprocess import import_named

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from trainwright.train.mesh import World

T = TypeVar("T")


@dataclass(kw_only=True)
class Event:
    step: int
    total: int
    metrics: Mapping[str, float]
    """Of this step or evaluation, over all ranks, and named as in metrics.jsonl."""
    rank: int
    model: PreTrainedModel
    """As this rank holds it, which may be a part. It runs only within `infer`."""
    infer: Callable[[Callable[[PreTrainedModel], Any]], Any]
    """Calls a function with the model in evaluation mode. All ranks have to, if it is spread."""
    out: Path
    """The run's folder on this machine."""
    checkpoint: str | None = None
    """In `on_save`, its path or URL."""
    is_last: bool = field(default=False, init=False)

    def stop(self) -> None:
        """End the run at this step, with its checkpoint and export. One rank speaks for all."""
        self.is_last = True


class Callback:
    """Every rank makes its own, with the config's `options` as keyword arguments."""

    def on_step(self, event: Event) -> None:
        """After the weights are updated."""

    def on_evaluation(self, event: Event) -> None:
        """After one that gave any metric."""

    def on_save(self, event: Event) -> None:
        """Once a checkpoint is whole. With this defined, training waits for each."""


class Callbacks:
    """Those that the config names. `event` makes one with all that stays the same in a run."""

    def __init__(
        self,
        config: Config,
        world: World,
        event: Callable[..., Event],
        finish_save: Callable[[], None],
    ) -> None:
        self._all = [constructor(named, Callback, config)() for named in config.callbacks]
        self._world, self._event, self._finish_save = world, event, finish_save
        self.await_saves = any(type(each).on_save is not Callback.on_save for each in self._all)
        self.ended_at: int | None = None

    def tell(self, hook: str, step: int, metrics: object, checkpoint: str | None = None) -> None:
        """A collective."""
        event = self._event(step=step, metrics=metrics, checkpoint=checkpoint)
        try:
            for callback in self._all:
                getattr(callback, hook)(event)
        except (Exception, SystemExit) as error:
            if not isinstance(error, SystemExit) or error.code:
                self._finish_save()  # No reason to lose the checkpoint being written.
                raise
            event.stop()  # To exit with 0 here would pass for a finished run, with nothing saved.
        if self._all and any(self._world.share(event.is_last)[0]):
            self.ended_at = step


def constructor(
    named: schema.Callback | schema.Objective, base: type[T], config: Config
) -> Callable[[], T]:
    """Raises for all that can be known without calling it."""
    name, kind = named.name, base.__name__
    if name.startswith("__main__:"):
        raise invalid(
            f"{name} lives in the calling script or notebook, which the ranks cannot import",
            "put the class in a file of its own, such as mine.py, and name it as mine:Name",
        )
    found = import_named(name, config.import_paths, kind.lower())
    if not (isinstance(found, type) and issubclass(found, base)):
        raise invalid(
            f"{name} is no subclass of {kind}", f"derive it from trainwright.train.{kind}"
        )
    if base is Callback:
        hooks = {hook for hook in dir(found) if hook.startswith("on_")}
        if unknown := sorted(hooks.difference(dir(base))):
            fix = "name it on_step, on_evaluation or on_save"
            raise invalid(f"{name} has {unknown[0]}, which nothing would call", fix)
    try:
        inspect.signature(found).bind(**named.options)
    except TypeError as error:
        fix = f"make the {kind.lower()}'s `options` the keyword arguments of its __init__"
        raise invalid(f"the options do not fit {name}: {error}", fix) from None
    return partial(found, **named.options)
