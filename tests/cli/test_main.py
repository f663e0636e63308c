import json
import os
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support import TRAINWRIGHT, trainwright
from trainwright.cli.main import COMMANDS, main

HEAVY = "{'torch', 'numpy', 'transformers'}"


def test_help_imports_nothing_heavy():
    program = f"""
import contextlib, sys
from trainwright.cli.main import COMMANDS, main
for command in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
    assert not {HEAVY} & set(sys.modules), command
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("usage: trainwright") == len(COMMANDS)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_fits_80_columns_but_for_examples(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with suppress(SystemExit):
        main(["help", *command.split()])
    usage, *lines = capsys.readouterr().out.splitlines()
    assert usage.startswith(f"usage: trainwright {command}")
    assert [line for line in lines if len(line) > 80 and line.split()[0] != "trainwright"] == []


@pytest.mark.parametrize(
    ("typed", "said", "usage"),
    [
        ("explian", "did you mean explain?", "trainwright --help"),
        ("train.py --lr 1", "to launch a job", "trainwright run train.py --lr 1"),
        ("torchrun -n 2 job.py", "to launch a job", "trainwright run -n 2 job.py"),
        ("--json check", "a command must come first", "trainwright --help"),
        ("check --prbe", "did you mean --probe?", "trainwright check --help"),
        ("run --bogus job.py", "unknown flag --bogus\n", "trainwright run --help"),
        ("check -n 0", "--nproc-per-node takes", "trainwright check --help"),
    ],
)
def test_wrong_usage_points_to_the_help_of_the_command(typed, said, usage, capsys):
    assert main(typed.split()) == 2
    message = capsys.readouterr().err
    assert said in message and message.rstrip().endswith(usage)


@pytest.mark.parametrize("typed", ["check", "check --help", "check --json --python absent"])
def test_an_output_that_is_gone_closed_or_full(typed):
    def complaints(redirection, **options):
        command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *TRAINWRIGHT, *typed.split()]
        buffered = {**os.environ, "PYTHONUNBUFFERED": ""}
        return subprocess.run(command, stderr=subprocess.PIPE, env=buffered, **options).stderr

    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        assert complaints("", stdout=pipe) == complaints(">&-") == b""
    full = complaints(">/dev/full")
    assert full.startswith(b"error[disk-full]") and len(full.splitlines()) == 2


def test_a_path_that_the_locale_cannot_spell(tmp_path):
    result = trainwright("check", "--out", tmp_path / "é", env={"PYTHONIOENCODING": "ascii"})
    assert "/\\xe9" in result.stdout and not result.stderr


def test_with_json_an_error_is_a_report_too(tmp_path):
    result = trainwright("explain", "--json", tmp_path / "absent.log")
    report = json.loads(result.stdout)
    assert (report["status"], report["findings"][0]["cause"]) == ("failed", "file-not-found")


def test_an_error_of_ours_that_is_also_an_os_error_keeps_its_cause(tmp_path, capsys):
    (tmp_path / "shard.00000.mds").touch()
    assert main(["peek", str(tmp_path)]) == 1
    message = capsys.readouterr().err
    assert message.startswith("error[file-not-found]:") and "fix:   its writer" in message
