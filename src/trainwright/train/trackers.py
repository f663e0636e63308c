"""TensorBoard, Weights & Biases and MLflow, each imported only when a config asks for it."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from trainwright.config import Config, to_dict
from trainwright.findings import Finding, TrainwrightError
from trainwright.findings.text import format_list
from trainwright.storage.errors import invalid

Options = Mapping[str, Any]


class Tracker(Protocol):
    def log(self, step: int, values: Mapping[str, float]) -> None: ...

    def close(self, *, failed: bool) -> None: ...


class TensorBoard:
    def __init__(self, options: Options, config: Config, out: Path, resumed: int | None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(
            options.get("log_dir") or out / "tensorboard",
            purge_step=0 if resumed is None else resumed + 1,
        )

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for key, value in values.items():
            self._writer.add_scalar(key, value, step)

    def close(self, *, failed: bool) -> None:
        self._writer.close()


class WandB:
    def __init__(self, options: Options, config: Config, out: Path, resumed: int | None) -> None:
        import wandb

        memo = out / ".wandb-run"
        defaults = {"name": config.name, "dir": out, "config": to_dict(config)}
        if resumed is not None and memo.exists():
            defaults |= {"id": memo.read_text(), "resume": "allow"}
        self._run = wandb.init(**{**defaults, **options})
        memo.write_text(self._run.id)
        # W&B's own step cannot go back, and a resume repeats the steps after its checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self, *, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class MLflow:
    def __init__(self, options: Options, config: Config, out: Path, resumed: int | None) -> None:
        import mlflow

        self._mlflow = mlflow
        if uri := options.get("tracking_uri"):
            mlflow.set_tracking_uri(uri)
        if experiment := options.get("experiment_name"):
            mlflow.set_experiment(experiment)
        memo = out / ".mlflow-run"
        run = mlflow.start_run(
            run_id=memo.read_text() if resumed is not None and memo.exists() else None,
            run_name=options.get("run_name") or config.name,
            tags=options.get("tags"),
        )
        memo.write_text(run.info.run_id)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._mlflow.log_metrics(dict(values), step=step, synchronous=False)

    def close(self, *, failed: bool) -> None:
        self._mlflow.flush_async_logging()
        self._mlflow.end_run("FAILED" if failed else "FINISHED")


_KINDS: dict[str, Callable[[Options, Config, Path, int | None], Tracker]] = {
    "tensorboard": TensorBoard,
    "wandb": WandB,
    "mlflow": MLflow,
}


def require_trackers(config: Config) -> None:
    """Imports none of them."""
    if missing := [name for name in config.log.trackers if find_spec(name) is None]:
        raise TrainwrightError(
            f"the config logs to {format_list(missing)}, which is not installed",
            cause="missing-module",
            fix="take it out of the config, or install it:",
            command=f"{shlex.quote(sys.executable)} -m pip install {' '.join(missing)}",
        )


class Trackers:
    """One that fails at the start stops the run. One that fails later is only dropped."""

    def __init__(
        self, config: Config, out: Path, resumed: int | None, warn: Callable[[Finding], None]
    ) -> None:
        self._warn = warn
        self._open: dict[str, Tracker] = {}
        for name, options in config.log.trackers.items():
            try:
                self._open[name] = _KINDS[name](options, config, out, resumed)
            except Exception as error:
                raise invalid(
                    f"cannot start logging to {name}: {' '.join(str(error).split())}",
                    f"check its options and login, or take {name} out of the config",
                ) from error

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._each(lambda tracker: tracker.log(step, values))

    def close(self, *, failed: bool) -> None:
        self._each(lambda tracker: tracker.close(failed=failed))

    def _each(self, action: Callable[[Tracker], None]) -> None:
        for name, tracker in list(self._open.items()):
            try:
                action(tracker)
            except Exception as error:
                del self._open[name]
                summary = f"logging to {name} has stopped, and metrics.jsonl goes on: {error}"
                self._warn(Finding("remote-unreachable", summary, severity="warning"))
