"""The job's output reaches the console whole, whatever happens to the logs."""

import subprocess

from tests.launch.running import pid_in, run, script, verdict_of
from tests.support import TRAINWRIGHT, assert_clear_error, container, read_report, trainwright
from trainwright.launch.output import Log


def test_bytes_pass_through_unchanged(tmp_path):
    job = script(
        tmp_path, r"os.write(1, b'\xff\xfe 10%\r20%\x1b[1m no newline'); os.write(2, b'e')"
    )
    command = [*TRAINWRIGHT, "run", "--run-dir", "run", "--no-check", "--no-remedies", job]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert (result.stdout, result.stderr) == (b"\xff\xfe 10%\r20%\x1b[1m no newline", b"e")
    assert result.stdout in (tmp_path / "run/rank0.log").read_bytes()


def test_a_log_keeps_its_start_and_its_end_within_the_cap(tmp_path):
    log = Log(tmp_path / "rank0.log", cap=8000)
    for number in range(10_000):
        log.write(b"line %d\n" % number)
    log.close()
    text = (tmp_path / "rank0.log").read_text()
    assert len(text) <= 8000
    assert text.startswith("line 0\n") and text.endswith("line 9999\n")
    assert text.count("was cut") == 1


def test_an_unwritable_run_directory_costs_neither_the_job_nor_the_verdict(tmp_path):
    (tmp_path / "run").write_text("a file where the folder should be")
    healthy = run(tmp_path, script(tmp_path, "print('trained')"))
    assert (healthy.returncode, healthy.stdout) == (0, "trained\n")
    assert "evidence are incomplete" in healthy.stderr
    failed = run(tmp_path, "-n", "2", script(tmp_path, "1 / (RANK - 1)"), env={"TMPDIR": "."})
    assert "error[user-exception]: rank 1: ZeroDivisionError" in failed.stderr


def test_a_full_disk_under_the_run_directory_does_not_stop_the_job(tmp_path):
    job = script(tmp_path, "print('x' * 100_000)")
    result = trainwright("run", "--run-dir", "/dev/shm/run", job, prefix=container("--fill"))
    assert (result.returncode, len(result.stdout)) == (0, 100_001)
    assert "No space left" in " ".join(result.stderr.split())


def test_a_closed_console_does_not_stop_the_job(tmp_path):
    job = script(tmp_path, "for _ in range(2000): print('x' * 1000)\nready('done')")
    command = [*TRAINWRIGHT, "run", "--run-dir", "run", job]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as launcher:
        launcher.stdout.close()
    assert launcher.returncode == 0
    assert (tmp_path / "done").exists()


def test_secrets_and_escapes_stay_out_of_the_report(tmp_path):
    job = script(tmp_path, r"raise ValueError('\x1b[2J denied: ' + os.environ['MY_API_KEY'])")
    result = run(tmp_path, job, env={"MY_API_KEY": "correct-horse-battery"})
    shown = result.stderr.partition("error[")[2]
    assert "denied: ***" in shown and "\x1b" not in shown
    assert "correct-horse" not in str(read_report(tmp_path / "run"))


def test_torchruns_log_flags(tmp_path):
    job = script(tmp_path, "print('out', RANK); print('err', RANK, file=sys.stderr)")
    flags = ["--log-dir", "logs", "--tee", "1", "--redirects", "1:2", "--local-ranks-filter", "1"]
    result = run(tmp_path, "-n", "2", *flags, job)
    assert result.stdout == "[default1]:out 1\n"
    assert "err 0" not in result.stderr and "err 1" not in result.stderr
    kept = {"/".join(p.parts[-3:]): p.read_text() for p in tmp_path.glob("logs/*/*/*/*.log")}
    assert kept == {
        "attempt_0/0/stdout.log": "out 0\n",
        "attempt_0/1/stdout.log": "out 1\n",
        "attempt_0/1/stderr.log": "err 1\n",
    }


def test_composers_log_flags(tmp_path):
    result = run(tmp_path, "-n", "2", "--stdout", "out_{rank}.txt", script(tmp_path, "print(RANK)"))
    assert (result.stdout, (tmp_path / "out_1.txt").read_text()) == ("0\n", "1\n")


def test_ranks_and_restarts_add_to_one_file_of_output(tmp_path):
    (tmp_path / "out.txt").write_text("an earlier run\n")
    body = """
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        os.write(1, f"{attempt}{RANK} ".encode())
        ready(f"printed{attempt}{RANK}")
        after(f"printed{attempt}1"), after(f"printed{attempt}2")
        if (attempt, RANK) == ("0", 0):
            os.kill(os.getpid(), 9)
        """
    run(tmp_path, "-n", 3, "--max-restarts", 1, "--stdout", "out.txt", script(tmp_path, body))
    assert sorted((tmp_path / "out.txt").read_text().split()) == ["01", "02", "11", "12"]


def test_a_file_of_output_that_cannot_be_opened_is_an_error(tmp_path):
    result = run(tmp_path, "-n", 2, "--stderr", "job.py/err", script(tmp_path, "after('never')"))
    assert_clear_error(result, "cannot write job.py")


def test_an_earlier_failure_does_not_end_a_rerun(tmp_path):
    run(tmp_path, "-n", "2", script(tmp_path, "print('first'); raise ValueError"))
    assert verdict_of(tmp_path) == ("user-exception", [0, 1])
    assert run(tmp_path, "-n", "2", script(tmp_path, "time.sleep(1.5)")).returncode == 0
    assert read_report(tmp_path / "run")["status"] != "failed"
    assert "first" in (tmp_path / "run/rank0.log.previous").read_text()


def test_a_secret_is_masked_before_its_line_is_cut(tmp_path):
    shell = 'printf "%0285d %s\\n" 0 $MY_API_KEY; exit 3'
    run(tmp_path, "--", "sh", "-c", shell, env={"MY_API_KEY": "zq8Lw3vNp5Rt7Yx9Bc1Df2Gh4Jk6"})
    assert "0 ***" in (tmp_path / "run/report.json").read_text()


def test_a_console_that_nobody_reads_does_not_make_the_launcher_deaf(tmp_path):
    job = script(tmp_path, "ready()\nwhile True: print('x' * 1000)")
    command = [*TRAINWRIGHT, "run", "--run-dir", "run", job]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as launcher:
        pid_in(tmp_path / "ready0")
        launcher.terminate()
        assert launcher.wait(60) == 143
    assert verdict_of(tmp_path) == ("terminated-externally", [])
