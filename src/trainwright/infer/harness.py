"""lm-eval's tasks, run by lm-eval itself on a model that is already loaded."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from trainwright.findings import TrainwrightError
from trainwright.findings.text import did_you_mean, excerpt
from trainwright.infer.model import Loaded, positions_of
from trainwright.infer.scores import Ranks, spread
from trainwright.storage.errors import invalid

_BATCH = 8


class Harness:
    """It finds the tasks and reads their data at once, so that no model is loaded in vain."""

    def __init__(self, names: Sequence[str], options: Mapping[str, Any]) -> None:
        self._options = dict(options)
        files = [name for name in names if os.path.isfile(name)]
        folders = list(self._options.pop("include_path", ()))
        with _explained():
            # The index of lm-eval's own tasks takes seconds, and a file seldom needs it.
            self._manager = TaskManager(include_path=folders, include_defaults=False)
            if not all(map(self._stands_alone, names)):
                folders += [os.path.dirname(file) or "." for file in files]
                self._manager = TaskManager(include_path=folders)
        self._names: list[str] = []
        for name in names:
            found = [name] if name in files else self._manager.match_tasks([name])
            if not found:
                raise invalid(
                    f"{name} is no file, and no task of lm-eval"
                    + did_you_mean(name, self._manager.all_tasks),
                    "`lm-eval ls tasks` lists them; --include-path names a folder of your own",
                )
            self._names += found
        with _explained():
            self._manager.load(self._names)

    def _stands_alone(self, name: str) -> bool:
        if not os.path.isfile(name):
            return name in self._manager.all_subtasks
        with open(name, "rb") as file:
            return not any(line.startswith(b"group:") for line in file)

    def score(
        self, loaded: Loaded, ranks: Ranks, batch_size: int | None, limit: int | None
    ) -> dict[str, dict[str, Any]]:
        """Meaningful on rank 0. lm-eval sees one process, whose requests all ranks work on."""
        is_shortened = loaded.length < positions_of(loaded.model.config)
        with _explained():
            model = HFLM(
                loaded.model,
                backend="causal",
                tokenizer=loaded.tokenizer,
                batch_size=batch_size or _BATCH,
                max_length=loaded.length if is_shortened else None,
            )
            for name in ("loglikelihood", "loglikelihood_rolling", "generate_until"):
                work = partial(getattr(model, name), disable_tqdm=ranks.rank > 0)
                setattr(model, name, partial(spread, work, ranks=ranks))
            outcome = simple_evaluate(
                model,
                tasks=self._names,
                task_manager=self._manager,
                limit=limit,
                log_samples=False,
                **self._options,
            )
        return {
            task: {key: value for key, value in metrics.items() if isinstance(value, int | float)}
            for task, metrics in (outcome["results"] if outcome else {}).items()
        }


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (TrainwrightError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # A task is a program, and can raise anything.
        raise TrainwrightError(
            f"lm-eval stopped with {type(error).__name__}: {excerpt(str(error), 600)}",
            cause="input-invalid",
            fix="check the task's file, and that its data can be reached; "
            "a task that runs the model's code is for `lm-eval` itself",
        ) from None
