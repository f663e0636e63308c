"""The same job, as different launchers, collectors and editors store its output."""

import bz2
import csv
import gzip
import html
import io
import json
import lzma
import re
from itertools import zip_longest

import pytest

from tests.explain.cases import gist, read
from trainwright.explain import explain, explain_files

STAMP = "2025-03-01T02:11:09.123456789Z"
JOBS = {
    "exception": ("user-exception", (1,)),
    "big-batches": ("shm-exhausted", (0, 1, 2)),
    "segfault": ("native-crash", (2,)),
    "stuck-lock": ("rank-stalled", (2,)),
    "mismatch": ("collective-mismatch", (1,)),
    "healthy": None,
}


def per_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines())


def relabelled(label):
    """Another launcher's prefix in place of torch's."""
    return lambda text: re.sub(r"(?m)^\[rank(\d)\]: ", label, text)


def as_csv(text):
    table = io.StringIO()
    csv.writer(table).writerows((1740795069123, line) for line in text.splitlines())
    return table.getvalue()


def interleaved(text):
    lines = text.splitlines()
    ranks = [[line for line in lines if line.startswith(f"[rank{n}]")] for n in range(3)]
    mixed = [line for row in zip_longest(*ranks) for line in row if line]
    others = [line for line in lines if not line.startswith("[rank")]
    return "\n".join(others[:7] + mixed + others[7:])


FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be without a bom": lambda text: text.encode("utf-16-be"),
    "invalid bytes": lambda text: text.encode().replace(b"step", b"\xff\xfe\x80 step"),
    "a hole": lambda text: b"\0" * 5000 + text.encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip cut short": lambda text: gzip.compress(text.encode())[:-8],
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "colour": per_line(lambda line: re.sub(r"(\w*Error|File|line)", "\x1b[1;35m\\1\x1b[0m", line)),
    "progress bars": per_line(lambda line: f"\r  3%|▎  | 12/400 [00:09<04:51,  1.33it/s]\r{line}"),
    "blank lines": per_line(lambda line: f"{line}\n"),
    "indented": per_line(lambda line: f"    {line}"),
    "quoted": per_line(lambda line: f"> {line}"),
    "lost line breaks": lambda text: text.replace("\n", " "),
    "lost breaks under srun": lambda text: " ".join(f"0: {line}" for line in text.splitlines()),
    "lost breaks under pdsh": lambda text: " ".join(f"n-a: {line}" for line in text.splitlines()),
    "a web page": html.escape,
    "a forum's quotes": lambda text: re.sub(r'"(.*?)"', r"“\1”", text),
    "a notebook": lambda text: json.dumps({"text": text.splitlines(keepends=True)}, indent=1),
    "skypilot": per_line(lambda line: f"(worker1, rank=1, pid=811, ip=10.0.0.4) {line}"),
    "torchx": per_line(lambda line: f"trainer/0 [0]:{line}"),
    "determined": per_line(lambda line: f"[{STAMP}] 5c1e88aa [rank=0] || {line}"),
    "interleaved": interleaved,
    "torchrun --tee": relabelled(r"[default\1]:"),
    "srun --label": per_line(lambda line: f" 0: {line}"),
    "pdsh": per_line(lambda line: f"10.0.0.4: {line}"),
    "ray": per_line(lambda line: f"\x1b[36m(Worker pid=811, ip=10.0.0.4)\x1b[0m {line}"),
    "kubectl": per_line(lambda line: f"[pod/train-0/main] {STAMP} {line}"),
    "containerd": per_line(lambda line: f"{STAMP} stderr F {line}"),
    "compose": per_line(lambda line: f"trainer-1  | {line}"),
    "docker json": per_line(lambda line: json.dumps({"log": f"{line}\n", "time": STAMP})),
    "cloudwatch tail": per_line(lambda line: f"{STAMP} job/algo-1-1740795069 {line}"),
    "cloudwatch csv": as_csv,
    "cloudwatch json": lambda text: json.dumps(
        {"events": [{"timestamp": 1, "message": line} for line in text.splitlines()]}, indent=2
    ),
    "cloudwatch json in one line": lambda text: json.dumps(
        {"events": [{"timestamp": 1, "message": line} for line in text.splitlines()]}
    ),
    "github actions": per_line(lambda line: f"train\tRun job\t{STAMP} {line}"),
    "journald": per_line(lambda line: f"Mar 01 02:11:09 node-0 torchrun[4102]: {line}"),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_a_log_does_not_change_its_verdict(form, tmp_path):
    for job, truth in JOBS.items():
        stored = FORMS[form](read(job))
        (tmp_path / "job.log").write_bytes(stored if isinstance(stored, bytes) else stored.encode())
        assert gist(explain_files([str(tmp_path / "job.log")])) == truth, job


@pytest.mark.parametrize(
    "label", [r"[1,\1]<stderr>:", r"[1,mpirank:\1,algo-1]<stdout>:", r"\1: ", r"[\1] "]
)
def test_mpirun_and_srun_labels_are_ranks_when_no_launcher_stands_between(label):
    ranks_only = "".join(re.findall(r"(?m)^\[rank.*\n", read("exception")))
    assert gist(explain(relabelled(label)(ranks_only))) == ("user-exception", (1,))


def test_ranks_that_write_over_each_other_without_a_prefix():
    log = """\
Traceback (most recent call last):Traceback (most recent call last):

  File "train.py", line 40, in <module>
  File "train.py", line 40, in <module>
        step(batch)step(batch)
RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:598] Connection closed by peer
KeyError: 'labels'
"""
    assert explain(log).findings[0].summary == "KeyError: 'labels'"


def test_a_carriage_return_does_not_advance_the_line_number():
    log = "start\n 1%|\r 2%|\r 3%|\r\nOSError: [Errno 24] Too many open files\n"
    assert explain(log).findings[0].evidence[0].line == 3


def test_lines_are_numbered_where_carriage_returns_alone_end_them():
    log = "start\rloading\rOSError: [Errno 24] Too many open files\r"
    assert explain(log).findings[0].evidence[0].line == 3


def split_by_rank(job, path_of):
    for rank in range(3):
        path = path_of(rank)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(re.findall(rf"(?m)^\[rank{rank}\]: (.*\n)", read(job))))


def test_a_folder_of_one_log_a_rank(tmp_path):
    split_by_rank("exception", lambda rank: tmp_path / f"rank{rank}.log")
    (tmp_path / "train.py").write_text('raise RuntimeError("CUDA out of memory")')
    first = explain_files([str(tmp_path)]).findings[0]
    assert (first.cause, first.ranks) == ("user-exception", (1,))
    assert first.evidence[0].source == str(tmp_path / "rank1.log")


def test_a_silent_ranks_empty_file_names_it(tmp_path):
    split_by_rank("stuck-lock", lambda rank: tmp_path / f"rank{rank}.log")
    assert gist(explain_files([str(tmp_path)])) == ("rank-stalled", (2,))


def test_torchruns_log_tree_is_judged_by_its_last_attempt(tmp_path):
    split_by_rank("fd-leak", lambda rank: tmp_path / f"job_x/attempt_9/{rank}/stderr.log")
    split_by_rank("exception", lambda rank: tmp_path / f"job_x/attempt_10/{rank}/stderr.log")
    assert gist(explain_files([str(tmp_path)])) == ("user-exception", (1,))


def test_torchruns_error_file(tmp_path):
    stack = 'Traceback (most recent call last):\n  File "/w/t.py", line 7, in main\nKeyError: 3\n'
    record = {"message": {"message": "KeyError: 3", "extraInfo": {"py_callstack": stack}}}
    (tmp_path / "attempt_0/2").mkdir(parents=True)
    (tmp_path / "attempt_0/2/error.json").write_text(json.dumps(record))
    first = explain_files([str(tmp_path)]).findings[0]
    assert (first.cause, first.ranks) == ("user-exception", (2,))
    assert "/w/t.py:7" in first.evidence[1].text
