"""A newcomer installs the wheel, outside the checkout, and tries it."""

import json
import subprocess
import sys
import venv

import pytest

from tests.launch.running import needs_imports_without_shm
from tests.support import REPOSITORY, assert_clear_error, container, read_report, trainwright


def call(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The folder into which the wheel alone is installed."""
    folder = tmp_path_factory.mktemp("wheel")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--quiet", "--target", folder, REPOSITORY], check=True)
    return folder


@needs_imports_without_shm
def test_the_demo_in_a_container_whose_shm_is_full(tmp_path, installed):
    env = {"PYTHONPATH": str(installed), "HF_HUB_OFFLINE": "1"}
    result = trainwright(
        "demo", "--out", "my demo", cwd=tmp_path, env=env, prefix=container("--fill")
    )
    assert result.returncode == 0, result.stderr
    out = tmp_path / "my demo"
    events = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    losses = [event["eval_loss"] for event in events if "eval_loss" in event]
    assert losses[-1] < losses[0] / 2
    assert "Held-out loss" in result.stdout and "The statement" in result.stdout
    assert "error[collective-mismatch]" in result.stderr
    assert read_report(out)["status"] != "failed"
    assert list(out.glob("checkpoints/step-*")) and (out / "train.yaml").exists()


def test_the_demo_names_a_folder_that_it_cannot_write(tmp_path):
    (tmp_path / "file").touch()
    assert_clear_error(trainwright("demo", "--out", tmp_path / "file/demo"), tmp_path / "file")


def test_the_base_install_has_the_guard_and_says_how_to_get_the_rest(tmp_path, installed):
    import psutil
    import pynvml
    import rich

    venv.create(tmp_path / "base", symlinks=True)
    (site,) = (tmp_path / "base").glob("lib/*/site-packages")
    for package in (
        *installed.glob("trainwright*"),
        *psutil.__path__,
        *rich.__path__,
        pynvml.__file__,
    ):
        (site / str(package).rpartition("/")[2]).symlink_to(package)
    base = [tmp_path / "base/bin/python", "-I", "-m", "trainwright"]

    assert (installed / "trainwright/py.typed").exists()
    assert "explain" in call(*base, "--help").stdout
    assert json.loads(call(*base, "check", "--json", cwd=tmp_path).stdout)["schema"] == 1
    (tmp_path / "job.py").write_text("import no_such_module")
    assert "error[missing-module]: rank 0" in call(*base, "run", "job.py", cwd=tmp_path).stderr
    for command, package in (("train job.yaml", "peft"), ("demo", "peft"), ("peek .", "xxhash")):
        result = call(*base, *command.split(), cwd=tmp_path)
        assert_clear_error(result, f"{base[0]} -m pip install", f"'{package}>=")
