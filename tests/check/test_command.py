import json
import subprocess
import sys

import pytest

from tests.support import assert_clear_error, container, trainwright
from trainwright.cli.main import main

DOCKER = {"container": "docker", "CUDA_VISIBLE_DEVICES": ""}


def check(*arguments, **options):
    result = trainwright("check", "--json", *arguments, env=DOCKER, **options)
    return result.returncode, json.loads(result.stdout)


def test_a_default_container_gets_a_warning_and_a_fix():
    status, report = check(prefix=container())
    first = report["findings"][0]
    assert (status, report["status"], first["cause"]) == (0, "warning", "shm-exhausted")
    assert "64 MiB" in first["summary"]
    assert any("8g" in (fix["command"] or "").lower() for fix in first["fixes"])


def test_a_full_shm_is_an_error():
    status, report = check(prefix=container("--fill"))
    first = report["findings"][0]
    assert (status, first["cause"], first["severity"]) == (1, "shm-exhausted", "error")
    assert "/dev/shm/ballast takes 64 MiB" in json.dumps(first["evidence"])


def test_a_roomy_machine_raises_no_alarm():
    status, report = check(prefix=container("--shm", "4g", "--nofile", "4096"))
    assert (status, report["status"]) == (0, "ok"), report


def test_flags_describe_the_job():
    flags = "--nproc_per_node 2 --workers 4 --batch-bytes 32MiB"
    status, report = check(*flags.split(), prefix=container())
    assert status == 1
    assert "the job needs 576 MiB" in report["findings"][0]["summary"]


def test_a_really_full_output_folder(tmp_path):
    fill = (
        'mount -t tmpfs -o size=4k,nr_inodes=9 x "$0" && head -c 4096 /dev/zero >"$0/f"; exec "$@"'
    )
    status, report = check(
        "--out", tmp_path / "run", prefix=[*container(), "sh", "-c", fill, tmp_path]
    )
    assert (status, report["findings"][0]["cause"]) == (1, "disk-full")


def test_a_missing_shm_and_an_unreadable_file_are_not_checked():
    hide = 'mount --bind /dev/null /proc/meminfo && mount -t tmpfs x /dev && exec "$@"'
    status, report = check(prefix=[*container(), "sh", "-c", hide, "sh"])
    summaries = " ".join(finding["summary"] for finding in report["findings"])
    assert status == 0
    assert "could not check memory" in summaries and "could not check /dev/shm" in summaries


def test_env_is_markdown_without_secrets():
    env = {
        "HF_TOKEN": "hunter2hunter2",
        "HF_ENDPOINT": "https://ada:swordfish@hub.example",
        "NCCL_NOTE": "a|b `c`\n<script>\x1b[2J",
        "MY_DIARY": "private",
    }
    text = trainwright("check", "--env", env=env).stdout
    assert "| `HF_TOKEN` | `***` |" in text
    assert "| `NCCL_NOTE` | `` a\\|b `c` <script> `` |" in text
    assert all(f"| `{name}` |" in text for name in ("OS", "python", "torch", "GPUs", "/dev/shm"))
    assert not any(secret in text for secret in ("hunter2", "swordfish", "private", "\x1b"))
    report = json.loads(trainwright("check", "--env", "--json", env=env).stdout)
    assert report["environment"]["variables"]["HF_TOKEN"] == "***"


def test_never_imports_torch():
    code = (
        "import sys, trainwright.probe, trainwright.cli.main as cli; cli.main(['check', '--env']);"
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("typed", "read"),
    [("1e9", "953.7 MiB"), ("1GB", "1 GiB"), ("1g", "1 GiB"), ("1.5 GiB", "1.5 GiB")],
)
def test_sizes_as_people_type_them(typed, read, capsys):
    main(["check", "--json", "--workers", "999999", "--batch-bytes", typed])
    assert f"batches of {read} " in capsys.readouterr().out


@pytest.mark.parametrize("flag", ["--batch-bytes=big", "--batch-bytes=-1", "--workers=1.5"])
def test_a_bad_number_is_wrong_usage(flag):
    result = trainwright("check", flag)
    assert result.returncode == 2
    assert_clear_error(result, flag.partition("=")[0])
