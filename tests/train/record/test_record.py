import io
import itertools
import math

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from trainwright.config import from_dict
from trainwright.findings import TrainwrightError
from trainwright.train import trackers
from trainwright.train.record import MetricsFile, Progress
from trainwright.train.trackers import Trackers, require_trackers

LINES = [
    '{"step": 1, "loss": 2.0}\n',
    '{"step": 1, "eval_loss": 3.0}\n',
    '{"step": 2, "loss": 1.0}\n',
]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def logging_to(**options):
    return from_dict({"model": "any", "data": "any", "log": {"trackers": options}})


def log_with_a_resume(config, out):
    """Steps 1 to 3, and then 3 again from the checkpoint of step 2."""
    for resumed, losses in [(None, {1: 9.0, 2: 8.0, 3: 7.5}), (2, {3: 7.0})]:
        opened = Trackers(config, out, resumed, warn=pytest.fail)
        for step, loss in losses.items():
            opened.log(step, {"loss": loss})
        opened.close(failed=False)


@pytest.mark.parametrize(("resumed", "kept"), [(None, 0), (1, 2), (2, 3)])
def test_a_resume_drops_later_lines_and_a_torn_one(resumed, kept, tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text("".join(LINES) + '{"step": 2, "eval_lo')

    metrics = MetricsFile(path, resumed)
    metrics.write(3, {"grad_norm": math.inf})
    metrics.close()

    assert path.read_text() == "".join(LINES[:kept]) + '{"step": 3, "grad_norm": null}\n'
    assert metrics.last_evaluation == (1 if resumed else None)


def test_a_log_gets_a_line_every_ten_seconds():
    log = io.StringIO()
    progress = Progress(115, 1000, log, clock=itertools.count().__next__)
    progress.start(100, tokens=5000)

    for done in range(1, 16):
        progress.advance(100 + done, 5000 + 2000 * done, 420, 1.5)

    assert log.getvalue().splitlines() == [
        "step 101/115  loss 1.5000  2,000 tokens/s  MFU 42%  14 s left",
        "step 111/115  loss 1.5000  2,000 tokens/s  MFU 42%  4 s left",
        "step 115/115  loss 1.5000  2,000 tokens/s  MFU 42%  0 s left",
    ]


def test_a_terminal_keeps_one_live_line_below_what_is_said():
    terminal = Terminal()
    progress = Progress(2, 100, terminal, clock=itertools.count().__next__)
    progress.start(0, 0)

    progress.advance(1, 10, 9, 2.0)
    progress.say("held-out \x1b[2Jloss", step=1)
    progress.advance(2, 20, 7, 1.0)
    progress.close()

    screen = [line.rpartition("\r\x1b[K")[2] for line in terminal.getvalue().split("\n")]
    assert screen == [
        "step 1/2  held-out loss",
        "step 2/2  loss 1.0000  10 tokens/s  MFU 7%  0 s left",
        "",
    ]


def test_tensorboard_forgets_the_steps_after_the_checkpoint(tmp_path):
    log_with_a_resume(logging_to(tensorboard={}), tmp_path)

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [(1, 9), (2, 8), (3, 7)]


def test_wandb_resumes_its_run(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    pytest.importorskip("wandb")

    log_with_a_resume(logging_to(wandb={"mode": "offline"}), tmp_path)

    assert len({path.name for path in tmp_path.rglob("run-*.wandb")}) == 1


def test_mlflow_resumes_its_run(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    mlflow = pytest.importorskip("mlflow")
    uri = (tmp_path / "store").as_uri()

    log_with_a_resume(logging_to(mlflow={"tracking_uri": uri, "experiment_name": "own"}), tmp_path)

    client = mlflow.MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("own").experiment_id])
    assert (run.data.metrics, run.info.status) == ({"loss": 7.0}, "FINISHED")


def test_a_tracker_that_is_not_installed_gets_its_pip_line(monkeypatch):
    monkeypatch.setattr(trackers, "find_spec", lambda name: None)

    with pytest.raises(TrainwrightError, match="pip install wandb"):
        require_trackers(logging_to(wandb={}))


def test_a_tracker_that_cannot_start_stops_the_run(tmp_path):
    (tmp_path / "tensorboard").write_text("a file")

    with pytest.raises(TrainwrightError, match="cannot start logging to tensorboard"):
        Trackers(logging_to(tensorboard={}), tmp_path, None, warn=pytest.fail)


def test_a_tracker_that_fails_later_is_dropped_with_one_warning(tmp_path):
    warnings = []
    opened = Trackers(logging_to(tensorboard={}), tmp_path, None, warn=warnings.append)

    for step in (1, 2):
        opened.log(step, {"loss": object()})

    assert [(finding.severity, finding.summary[:34]) for finding in warnings] == [
        ("warning", "logging to tensorboard has stopped")
    ]
