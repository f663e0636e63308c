"""What is said of errors that no rule knows, and the bug report."""

from urllib.parse import parse_qs, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.support import trainwright
from trainwright.explain import explain, own_failure
from trainwright.findings import Platform

STEPS = "step 1 loss 3.2\nstep 2 loss 3.1\nstep 3 loss 3.0\n"
TOKEN = "hf_" + "aB3dE6gH9j" * 4
KV_CACHE = "ValueError: No available memory for the cache blocks."


def raised_in(library, message):
    return (
        "Traceback (most recent call last):\n"
        '  File "/home/ada/train.py", line 40, in <module>\n'
        "    trainer.train()\n"
        f'  File "/venv/lib/python3.11/site-packages/{library}/core.py", line 7, in run\n'
        f"    raise error\n{message}\n"
    )


def first(log):
    return explain(log).findings[0]


@pytest.mark.parametrize("before", ["", STEPS])
@pytest.mark.parametrize(
    "line",
    [
        "torch._dynamo.exc.ArgsMismatch: the frame has 3 arguments",
        "[rank1]: ray.exceptions.ObjectLost: 4f",
        "tiles.kernel.TooWide: 4096 columns",
        "SpecViolation: the graph is not functional",
        "StopIteration",
        "module 'torch' has no attribute 'compiler'",
        "OutOfTiles: 3 more are needed",
        "Caught OSError in DataLoader worker process 0.",
        "(Worker pid=41) ERROR 05-12 10:00:01 [core.py:396] the scheduler gave up",
        "F0512 10:00:01.000 41 raylet.cc:9] Check failed: ready",
        "thread 'main' panicked at src/lib.rs:9:1",
    ],
)
def test_a_log_that_ends_with_an_error_is_not_ok(before, line):
    report = explain(f"{before}{line}\n")
    assert report.status == "failed"
    assert report.findings[0].confidence == "possible"
    assert explain(f"{line}\n{STEPS}Training complete\n").status == "ok"


@pytest.mark.parametrize(
    "line",
    [
        "PyTorch: setting up devices",
        "Error rate: 0.12",
        "FailureRate: 0.0",
        "OutOfVocabulary: 12",
        "ERROR: upload failed, retrying",
        "wandb: ERROR Error while calling W&B API",
    ],
)
def test_a_running_job_may_have_printed_this_last(line):
    assert explain(f"{STEPS}{line}\n").status == "ok"


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        ("ValueError: No tile fits. Try a smaller `tile`.", "Try a smaller `tile`."),
        ("ValueError: Bad mode, please pass mode='a'", "Bad mode, please pass mode='a'"),
        ("ValueError: No tile fits.\nHint: pad it\nSet TORCH_LOGS=x for more", "Hint: pad it"),
    ],
)
def test_the_messages_own_advice_is_the_first_fix(message, advice):
    fix = first(raised_in("peft", message)).fixes[0]
    assert (fix.text, fix.command) == (f'the message itself advises: "{advice}"', None)


@pytest.mark.parametrize(
    "message",
    [
        "AssertionError: Check failed: a == b",
        "RuntimeError: INTERNAL ASSERT FAILED, please report a bug to PyTorch.",
        "AttributeError: 'Net' object has no attribute 'fc'. Did you mean: 'fc1'?",
        "ValueError: You can't tile a scalar",
    ],
)
def test_not_every_order_is_advice(message):
    assert "advises" not in str(explain(raised_in("peft", message)))


def test_an_unknown_error_gets_the_users_line_its_library_and_a_search():
    message = f"tiles.TileError: tile 17 of /data/ada/x.bin on node-3 is odd at 0x7f for {TOKEN}"
    finding = first(raised_in("deepspeed", message))
    assert [item.text for item in finding.evidence[1:]] == [
        "at /home/ada/train.py:40, in <module>: trainer.train()",
        "at deepspeed/core.py:7, where deepspeed raised it",
    ]
    link = urlsplit(finding.fixes[-1].command)
    assert link.path == "/deepspeedai/DeepSpeed/issues"
    assert parse_qs(link.query) == {"q": ["TileError tile of on is odd at for"]}


def test_an_unknown_error_inside_a_library_points_at_versions():
    finding = first(raised_in("trl", "RuntimeError: beta is odd"))
    assert "upgrade trl with the calling code" in finding.fixes[0].text


@pytest.mark.parametrize(
    "message", ["RuntimeError: odd", "RuntimeError: Tensors must be contiguous"]
)
def test_the_libraries_that_called_the_one_that_raised_are_suspects_too(message):
    files = ("ray/worker.py", "verl/actor.py", "torch/optim/adam.py")
    frames = "".join(f'  File "/v/site-packages/{file}", line 1, in f\n' for file in files)
    assert "upgrade torch and verl with" in str(first(frames + message).fixes)


@pytest.mark.parametrize(
    ("file", "confidence"),
    [
        ("/src/verl/verl/protocol.py", "possible"),
        ("Megatron-LM/megatron/core/utils.py", "possible"),
        ("pyarrow/error.pxi", "possible"),
        ("/src/verl/examples/mine.py", "proven"),
        ("/home/ray/train.py", "proven"),
    ],
)
def test_a_clone_of_a_library_is_not_the_jobs_own_code(file, confidence):
    finding = first(f'  File "{file}", line 4, in main\n    step()\nIndexError: out of range')
    assert (finding.cause, finding.confidence) == ("user-exception", confidence)
    assert ("suspect the versions" in str(finding.fixes)) == (confidence == "possible")


@pytest.mark.parametrize(
    "message",
    [
        "AttributeError: 'Net' object has no attribute 'fc'",
        "TypeError: step() got an unexpected keyword argument 'closure'",
        "NameError: name 'scale' is not defined",
    ],
)
def test_a_slip_points_at_versions_first_only_inside_a_library(message):
    assert "upgrade" in first(raised_in("peft", message)).fixes[0].text
    own = first(f'  File "/app/train.py", line 4, in main\n    step()\n{message}')
    assert (own.cause, own.confidence) == ("user-exception", "proven")
    assert own.fixes[0].text.startswith("mend the code")
    assert own.fixes[1].text.startswith("if the")


@pytest.mark.parametrize(
    ("stated", "is_shown"),
    [
        ("", True),
        ("[INFO] DeepSpeed info: version=0.15.2, git-hash=unknown\n", True),
        ("[INFO] DeepSpeed info: version=0.15.10+abc, git-hash=unknown\n", False),
        ("- DeepSpeed version: 0.16.4\n", False),
        ("DeepSpeed version: 0.16.4\nDeepSpeed version: 0.14.0\n", True),
        ("this script requires deepspeed version 0.16.4\n", True),
        ("NCCL version 2.21.5+cuda12.4\n", True),
    ],
)
def test_a_fix_for_other_releases_than_the_log_states_is_left_out(stated, is_shown):
    fixes = str(first(f"{stated}RuntimeError: still have inflight params").fixes)
    assert ("before 0.15.3" in fixes) == is_shown
    assert "stage3_prefetch_bucket_size" in fixes


def test_a_librarys_class_points_at_versions_in_the_jobs_own_line_too():
    message = "AttributeError: 'GRPOConfig' object has no attribute 'epsilon'"
    finding = first(f'  File "/app/train.py", line 4, in main\n    args.epsilon\n{message}')
    assert (finding.cause, finding.confidence) == ("version-mismatch", "possible")


def test_a_complaint_without_a_class_fails_a_job_only_where_it_is_all_that_there_is():
    message = "the tiles cannot be joined\n"
    assert first(message).confidence == "possible"
    assert explain(f"starting\nreading\nwarming up\n{message}").status == "ok"


def test_a_piece_of_a_known_message_gets_its_advice():
    finding = first("one of the variables needed for gradient")
    assert finding.confidence == "possible"
    assert "changed in place" in finding.summary


def test_a_few_unknown_words_are_not_ok():
    report = explain("the tiles went astray in worker 3")
    assert (report.status, report.findings[0].cause) == ("warning", "not-checked")
    assert report.findings[0].fixes[-1].command.endswith("the+tiles+went+astray+in+worker")
    assert explain("llamafactory-cli 不是内部或外部命令也不是可运行的程序").status != "ok"


@pytest.mark.parametrize(
    "excerpt",
    [
        "E       RuntimeError: the tiles are odd",
        "[10:00:01] CRITICAL [util:177] Uncaught TileError: odd",
        "Error executing job with overrides: []\nValueError('odd')",
        "Exception has occurred: IndexError",
        "(Runner pid=9) [10:00:01,052 C 9 9] task_receiver.cc:219: Check failed: valid",
        'Traceback (most recent call last):\n  File "/lib/python3.11/threading.py", line 9, in f\n'
        "ValueError: odd",
    ],
)
def test_an_excerpt_with_an_error_and_no_progress_is_not_ok(excerpt):
    excerpt += "\nand so on" * 8 + "\n"
    assert first(excerpt).confidence == "possible"
    assert explain(excerpt + STEPS).status == "ok"


@pytest.mark.parametrize(
    "line",
    [
        "log_level: CRITICAL",
        "WARNING: no fused kernel (ImportError: libfused.so), using the plain one",
        "node1:9:9 [0] NCCL WARN NET/OFI aws-ofi-nccl initialization failed",
    ],
)
def test_a_job_that_is_starting_may_have_printed_this(line):
    assert explain(line + "\nloading the model" * 8).status == "ok"


def test_nobody_else_has_met_the_jobs_own_error():
    log = '  File "/app/train.py", line 4, in main\n    raise ValueError("odd")\nValueError: odd'
    assert "github.com" not in str(explain(log))


def test_a_class_alone_proves_nothing():
    assert first("ImportError: the plug-in is odd").confidence == "possible"
    assert first("FileNotFoundError: odd").confidence == "likely"
    assert first("FileNotFoundError: No such file or directory: 'a'").confidence == "proven"


@pytest.mark.parametrize("has_frames", [True, False])
@pytest.mark.parametrize(
    "message",
    [
        'RuntimeError: a buffer is odd. Made at File "/app/net.py", line 9, in forward',
        'RuntimeError: a buffer is odd. Stack trace: File "/app/net.py", line 9, in forward\n'
        '    x = self.up(x)\n  File "/app/up.py", line 3, in forward\n    return x',
        'RuntimeError: a buffer is odd\n\nfrom user code:\n   File "/app/net.py", line 9, in f',
    ],
)
def test_a_frame_that_a_message_quotes_is_no_traceback(message, has_frames):
    finding = first(raised_in("torch", message) if has_frames else message)
    assert finding.summary.startswith("RuntimeError: a buffer is odd")


def test_the_engines_error_comes_before_its_clients():
    prefix = "(EngineCore_DP0 pid=9) ERROR 05-12 10:00:01 [core.py:396] "
    engine = "".join(prefix + line for line in raised_in("vllm", KV_CACHE).splitlines(True))
    client = raised_in("vllm", "RuntimeError: Engine core initialization failed.")
    assert "raise `gpu_memory_utilization`" in first(engine + client).fixes[0].text


def test_run_and_its_printed_report_give_the_same_advice():
    log = raised_in("vllm", KV_CACHE)
    fixes = first(log).fixes
    assert own_failure(log, source="rank0.log", platform=Platform.UNKNOWN).fixes == fixes
    assert first(str(explain(log))).fixes == fixes


def bug_report(log):
    result = trainwright("explain", "--markdown", stdin=log)
    assert result.returncode == 0
    return result.stdout


def test_a_bug_report_has_the_verdict_the_failure_and_the_versions():
    stated = "NCCL version 2.21.5+cuda12.4\nPlease install peft==0.9\ntorch.__version__ = 2.5.1\n"
    text = bug_report(stated + STEPS * 500 + raised_in("vllm", KV_CACHE))
    assert text.startswith("### gpu-oom: GPU memory ran out\n")
    assert KV_CACHE in text
    assert "at ~/train.py:40" in text
    assert "in the log: nccl 2.21.5+cuda12.4, torch 2.5.1, python 3.11\n" in text
    assert len(text.splitlines()) < 40


def test_a_jobs_words_stay_text_in_a_bug_report():
    message = f"ValueError: a ```` b @octocat <img src=x> [c](d) \x1b[31m{TOKEN} #12"
    text = bug_report(raised_in("peft", message))
    assert TOKEN not in text
    assert "\x1b" not in text
    holders = {token.type for token in MarkdownIt().parse(text) if "octocat" in token.content}
    assert holders == {"fence"}


def test_a_bug_report_on_a_healthy_log():
    assert bug_report(STEPS).startswith("### ok: no problem found\n")


def test_a_slip_without_its_frames_first_asks_for_them():
    assert "whole traceback" in first("KeyError: 'step'").fixes[0].text
    assert "whole traceback" not in str(first(raised_in("megatron", "KeyError: 'step'")).fixes)


def test_a_library_reads_an_error_before_those_that_it_is_built_on():
    error = "AttributeError: 'TrainingArguments' object has no attribute 'model_init_kwargs'"
    assert "`DPOConfig`" in first(error).fixes[0].text
