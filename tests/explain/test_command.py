import bz2
import gzip
import json
import random
import subprocess
import sys

import pytest

from tests.explain.cases import LOGS, read
from tests.support import assert_clear_error, trainwright
from trainwright.cli.main import main


def report_on(capsys, *arguments):
    assert main(["explain", "--json", *map(str, arguments)]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_piped_log_is_explained_and_the_exit_status_is_zero():
    result = trainwright("explain", stdin=read("fd-leak"))
    assert result.returncode == 0
    assert result.stdout.startswith("error[open-files-limit]: rank 2: too many files are open")
    assert "stdin:" in result.stdout


def test_a_missing_file_is_named_with_its_neighbour():
    result = trainwright("explain", LOGS / "torchrun/segfualt.log")
    assert_clear_error(result, "segfualt.log does not exist", "did you mean segfault.log")


def test_a_folder_with_no_log(tmp_path, capsys):
    assert main(["explain", str(tmp_path)]) == 1
    assert "holds no file that looks like a log" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
        (gzip.compress(b""), "is empty"),
        (random.Random(0).randbytes(20_000), "is not text"),
        (b"\x1f\x8b not really", "is a damaged gzip file"),
    ],
    ids=["empty", "blank", "empty gzip", "binary", "damaged gzip"],
)
def test_what_is_no_log_is_not_called_healthy(content, reason, tmp_path, capsys):
    (tmp_path / "job.log").write_bytes(content)
    report = report_on(capsys, tmp_path / "job.log")
    assert report["status"] == "warning"
    assert report["findings"][0]["summary"].endswith(f"job.log {reason}")


def test_several_files_are_one_job(tmp_path, capsys):
    (tmp_path / "job.err").write_text(read("sigkill"))
    (tmp_path / "job.out").write_text("")
    (tmp_path / "dmesg").write_text("Memory cgroup out of memory: Killed process 9421 (python)\n")
    (first,) = report_on(capsys, *sorted(tmp_path.iterdir(), reverse=True))["findings"]
    assert (first["cause"], first["confidence"], first["ranks"]) == ("host-oom", "proven", [1])


def test_a_file_that_cannot_be_read_is_named_beside_the_verdict(tmp_path, capsys):
    (tmp_path / "rank0.log").write_text("step 1 loss 3.2\n")
    (tmp_path / "rank1.log").write_bytes(random.Random(0).randbytes(20_000))
    report = report_on(capsys, tmp_path)
    assert report["status"] == "warning"
    assert report["findings"][0]["summary"].endswith("rank1.log is not text")


def test_logs_that_break_off_are_not_called_healthy(tmp_path, capsys):
    steps = "".join(f"step {step} loss 3.2\n" for step in range(9000))
    stored = gzip.compress(f"{steps}MemoryError\n".encode())
    for rank in range(5):
        (tmp_path / f"rank{rank}.log.gz").write_bytes(stored[: len(stored) // 2])
    (finding,) = report_on(capsys, tmp_path)["findings"]
    assert (finding["cause"], finding["severity"]) == ("not-checked", "warning")
    assert finding["summary"].endswith("rank2.log.gz is damaged or missing and 2 more")


def test_a_tokenizers_files_are_no_logs(tmp_path, capsys):
    (tmp_path / "job.log").write_text("step 1 loss 3.2\n")
    (tmp_path / "vocab.txt").write_text("Segmentation fault\n")
    assert report_on(capsys, tmp_path)["status"] == "ok"


@pytest.mark.parametrize("level", [1, 9])
def test_bzip2_at_any_level(level, tmp_path, capsys):
    (tmp_path / "job.log.bz2").write_bytes(bz2.compress(read("fd-leak").encode(), level))
    assert report_on(capsys, tmp_path)["findings"][0]["cause"] == "open-files-limit"


def test_a_run_directory_gives_the_launchers_verdict(tmp_path, capsys):
    (tmp_path / "job.py").write_text("import os\nassert os.environ['RANK'] != '1', 'not me'\n")
    (tmp_path / "older.py").write_text("import no_such_module\n")
    trainwright("run", "--run-dir", "runs/older", "older.py", cwd=tmp_path)
    trainwright("run", "--nproc-per-node", 2, "--run-dir", "runs/new", "job.py", cwd=tmp_path)
    written = json.loads((tmp_path / "runs/new/report.json").read_text())["findings"]
    assert written[0]["ranks"] == [1]
    assert report_on(capsys, tmp_path / "runs/new")["findings"] == written
    assert report_on(capsys, tmp_path / "runs")["findings"] == written


def test_a_causes_page_shows_the_messages_that_people_search_for(capsys):
    assert main(["explain", "--cause", "shm_exhausted"]) == 0
    page = capsys.readouterr().out
    assert all(text in page for text in ("Bus error", "unhandled system error", "--shm-size"))
    assert report_on(capsys, "--cause", "gpu-oom")["cause"]["title"] == "GPU memory ran out"


def test_a_misspelt_cause(capsys):
    assert main(["explain", "--cause", "gpu-om"]) == 2
    assert "did you mean gpu-oom" in capsys.readouterr().err


def test_it_needs_nothing_that_only_linux_has():
    absent = ["fcntl", "resource", "termios", "pty", "pwd", "grp", "psutil", "pynvml", "torch"]
    script = (
        f"import os, signal, sys; sys.modules.update(dict.fromkeys({absent}))\n"
        "del os.fork, os.killpg, os.sched_getaffinity, signal.SIGKILL, signal.SIGBUS\n"
        "from trainwright.cli.main import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", script, "explain", LOGS / "torchrun"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("error[")
