import json
import pickle
import shlex
import sys

import pytest

from tests.support import REPOSITORY
from trainwright.findings import Evidence, Finding, Fix, Report, TrainwrightError
from trainwright.findings.errors import require_extra
from trainwright.findings.report import render
from trainwright.findings.text import format_bytes, format_ranks, printable

LONG_COMMAND = "docker run " + "--ulimit nofile=65536:65536 " * 5 + "..."
FINDING = Finding(
    "shm-exhausted",
    "rank 2 died of SIGBUS " + "and so on " * 12,
    confidence="likely",
    ranks=(2,),
    evidence=(Evidence("\x1b[31m[bold]Bus error\x07", "rank2.log", 41),),
    fixes=(Fix("recreate the container:", LONG_COMMAND),),
)


def test_text_wraps_except_for_commands_and_quotes_safely():
    lines = render(FINDING, width=80).splitlines()
    assert lines[0].startswith("error[shm-exhausted] (likely): rank 2")
    assert [line.strip() for line in lines if len(line) > 80] == [LONG_COMMAND]
    assert "  seen:  rank2.log:41: [bold]Bus error\ufffd" in lines


def test_a_number_stays_with_its_unit():
    for width in range(40, 60):
        lines = render(Finding("host-oom", "it needs 1.5 GiB " * 9), width).splitlines()
        assert sum(line.count("1.5 GiB") for line in lines) == 9


def install_line(extra):
    with pytest.raises(TrainwrightError, match=r"installed: absent\.part\n") as raised:
        require_extra(extra, "a bucket", "json.tool", "absent.part")
    return shlex.split(raised.value.finding.fixes[0].command)


def test_a_missing_extra_gives_the_line_that_installs_its_packages():
    line = install_line("codecs")
    assert line[:4] == [sys.executable, "-m", "pip", "install"]
    packages = {requirement.partition(">=")[0] for requirement in line[4:]}
    assert {"brotli", "numpy", "zstandard"} < packages and not {"trainwright", "torch"} & packages


def test_the_line_is_for_uv_where_that_installed_us(tmp_path, monkeypatch):
    (info := tmp_path / "trainwright-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: trainwright\nRequires-Dist: a>=1; extra == 'data'\n")
    (info / "INSTALLER").write_text("uv")
    monkeypatch.syspath_prepend(tmp_path)
    assert install_line("data") == ["uv", "pip", "install", "--python", sys.executable, "a>=1"]


def test_the_line_names_the_clone_where_nothing_installed_us(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [path for path in sys.path if "-packages" not in path])
        line = install_line("data")
    assert line[-1] == f"{REPOSITORY}[data]"


def test_a_report_puts_errors_first_and_survives_json():
    report = Report.of([Finding("cpu-quota", "w", "warning"), FINDING], plan={"steps": 3})
    fields = json.loads(report.to_json())
    assert (fields["schema"], fields["status"], fields["plan"]) == (1, "failed", {"steps": 3})
    assert fields["findings"][0]["ranks"] == [2]
    assert Report.from_dict(fields) == report


def test_an_error_survives_a_dataloader_and_a_pickle():
    error = TrainwrightError("shard 3 is cut short", cause="data-corrupt", fix="run", command="ls")
    from_worker = (
        "Caught TrainwrightError in DataLoader worker process 0.\nOriginal Traceback:\n"
        f"trainwright.findings.errors.TrainwrightError: {error}\n"
    )
    assert TrainwrightError(from_worker).finding == error.finding
    assert pickle.loads(pickle.dumps(error)).finding == error.finding
    assert TrainwrightError("plain").finding.summary == "plain"


def test_words():
    assert format_ranks([7, 0, 1, 2, 3, 5]) == "ranks 0-3, 5 and 7"
    assert format_ranks(range(0, 100, 2), most_spans=2) == "ranks 0, 2 and 48 more"
    assert [format_bytes(n) for n in (0, 64 << 20, 3 << 29)] == ["0 B", "64 MiB", "1.5 GiB"]
    assert printable("a\x1b]0;title\x07b\r\u202e") == "ab\ufffd\ufffd"
