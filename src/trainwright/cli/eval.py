"""Score models side by side: loss on data, lm-eval's tasks, and llm-foundry's in-context tasks.

  trainwright eval runs/chat gpt2 --data held-out.jsonl
  trainwright eval my-model --tasks lambada_openai my_task.yaml --limit 500
  trainwright eval my-model --tasks eval/yamls/copa.yaml --nproc-per-node 2
  trainwright eval eval/yamls/hf_eval.yaml model_name_or_path=my-model

There is a rank for each GPU, or one without any, and each holds the whole model.
"""

from __future__ import annotations

import argparse
import os
import pickle
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainwright.cli.flags import Parser, positive_int, whole_number
from trainwright.cli.launch_flags import add_launch_flags
from trainwright.cli.model_flags import add_model_flags, sort_words, with_flags
from trainwright.findings import Finding, Report
from trainwright.findings.errors import TRAIN_MODULES, missing_file, require_extra, wrong_usage
from trainwright.findings.notices import note
from trainwright.findings.report import show
from trainwright.findings.text import format_table
from trainwright.launch.arguments import job_from, supervision_from

if TYPE_CHECKING:
    from trainwright.config.documents import Document
    from trainwright.config.inference import Exam
    from trainwright.config.schema import Data
    from trainwright.sources.left_out import LeftOut

_DATA_KEYS = (
    "train task overlong accept_other_tokenizer token_dtype mask_eos_loss mask_pad_loss seq_len"
    " train_on_responses train_on_prompts prompt_style leave_out cache_limit"
)
_COUNTS = ("examples", "tokens", "sample_len")


def add_arguments(parser: Parser) -> None:
    add_launch_flags(parser)
    parser.describe_only(
        {"nproc_per_node": "ranks on this node; the other flags of `run` work too"}
    )
    add = parser.add_argument
    add("--data", action="append", default=[], metavar="PATH", help="anything that `train` reads")
    add("--split", help="of --data; by default its validation split, if it has one")
    add(
        "--tasks",
        "--eval-tasks",
        nargs="+",
        action="extend",
        default=[],
        metavar="TASK",
        help="lm-eval's tasks, llm-foundry's icl_tasks and gauntlet files, or a file of examples",
    )
    add("--include-path", action="append", default=[], metavar="DIR", help="more lm-eval tasks")
    add("--num-fewshot", type=whole_number, metavar="N", help="solved examples before each one")
    add("--apply-chat-template", action="store_true", help="to the prompts of lm-eval's tasks")
    add("--limit", type=positive_int, metavar="N", help="only the first N examples of each")
    add("--batch-size", type=positive_int, metavar="N", help="sequences in one pass of a rank")
    add("--json", action="store_true", help="print one report as JSON, and nothing else")
    add_model_flags(parser)


def main(args: argparse.Namespace) -> int:
    require_extra("train", "evaluation", *TRAIN_MODULES)
    from trainwright import launch
    from trainwright.train.plan import usable_gpus
    from trainwright.train.supervise import thread_share

    exam, has_gpus = _exam(args), bool(usable_gpus())
    with tempfile.TemporaryDirectory() as folder:
        job = job_from(args, ["-m", "trainwright.train.exam", folder], "gpu" if has_gpus else "1")
        if job.layout and job.layout.world_size == 1:
            from trainwright.infer.model import device_named
            from trainwright.train.exam import sit
            from trainwright.train.mesh import World

            device = device_named("cuda:0" if has_gpus else None)
            return _report(exam, *sit(exam, World(device=device)), base=Report(), args=args)
        Path(folder, "exam").write_bytes(pickle.dumps((exam, has_gpus)))
        job = replace(job, env={**thread_share(job.layout), **job.env})
        outcome = launch.run_job(job, replace(supervision_from(args, job), stdout_to_stderr=True))
        if (marks := Path(folder, "marks")).exists():  # Only on the node of rank 0.
            status = _report(
                exam, *pickle.loads(marks.read_bytes()), base=outcome.report, args=args
            )
            return outcome.exit_status or status
        if args.json:
            print(outcome.report.to_json())
        return outcome.exit_status


def _exam(args: argparse.Namespace) -> Exam:
    from trainwright.config.inference import Exam, Named, read_exam

    models, documents, overrides = sort_words(args)
    of_data = [change for change in overrides if args.data and "data" in change.tree]
    overrides = [change for change in overrides if change not in of_data]
    if overrides and not documents:
        raise wrong_usage("with no CONFIG, key=value is only for --data, as in data.seq_len=512")
    exam = Exam(models=tuple(Named(name=name) for name in models))
    if documents:
        exam = read_exam(documents, overrides, models)
    if args.tasks:
        exam = _with_tasks(replace(exam, tasks=(), harness=()), args.tasks)
    if args.num_fewshot is not None:
        tasks = (replace(task, num_fewshot=(args.num_fewshot,)) for task in exam.tasks)
        exam = replace(exam, tasks=tuple(tasks))
    options = ("include_path", "num_fewshot", "apply_chat_template")
    exam = replace(
        exam,
        models=tuple(with_flags(named, args) for named in exam.models),
        data={"data": _data(args, of_data)} if args.data else exam.data,
        harness_options={name: getattr(args, name) for name in options},
        limit=args.limit or exam.limit,
        batch_size=args.batch_size or exam.batch_size,
    )
    _require_sound(exam, args)
    return exam


def _require_sound(exam: Exam, args: argparse.Namespace) -> None:
    if not (exam.data or exam.tasks or exam.harness):
        raise wrong_usage("there is nothing to score: give --data or --tasks")
    if len({named.label or named.name for named in exam.models}) < len(exam.models):
        raise wrong_usage("two models have the same name")
    if args.apply_chat_template and (exam.tasks or not exam.harness):
        raise wrong_usage("--apply-chat-template is only for lm-eval's tasks")
    if args.split and not args.data:
        raise wrong_usage("--split goes with --data")
    if exam.harness:
        require_extra("eval", f"the task {exam.harness[0]}, being lm-eval's,", "lm_eval")


def _with_tasks(exam: Exam, words: Sequence[str]) -> Exam:
    """Both projects write tasks in YAML, so a file's keys tell whose it is."""
    from trainwright.config.foundry.icl import Task, read_gauntlet, read_tasks
    from trainwright.config.inference import is_config
    from trainwright.sources.files import format_of, stem_of
    from trainwright.sources.parts import without_query

    listed = ([word] if os.path.exists(word) else word.split(",") for word in words)
    for name in (os.path.expanduser(name) for names in listed for name in names if name):
        if is_config(name) and not os.path.isfile(name):
            raise missing_file(name)
        text = Path(name).read_bytes().replace(b"\0", b"") if is_config(name) else b""
        keys = set(re.findall(rb"(icl_tasks|_gauntlet)[\"']?\s*:", text))
        if b"icl_tasks" in keys:
            exam = replace(exam, tasks=exam.tasks + read_tasks(name))
        if b"_gauntlet" in keys:
            exam = replace(exam, gauntlet=read_gauntlet(name))
        if format_of(without_query(name)):
            task = Task(label=stem_of(os.path.basename(without_query(name))), dataset_uri=name)
            exam = replace(exam, tasks=(*exam.tasks, task))
        elif not keys:
            exam = replace(exam, harness=(*exam.harness, name))
    return exam


def _data(args: argparse.Namespace, overrides: Sequence[Document]) -> Data:
    from trainwright.config.codec import Invalid, decode
    from trainwright.config.schema import Data
    from trainwright.config.trees import merge

    # Under `train`, which is where the fixes of errors in the data point.
    tree = {"train": [{"path": path, "split": args.split} for path in args.data]}
    for override in overrides:
        change = override.tree["data"]
        if not isinstance(change, dict) or not change.keys() <= set(_DATA_KEYS.split()):
            raise wrong_usage(f"of the keys under `data`, these apply: {_DATA_KEYS}")
        tree = merge(tree, change)
    try:
        data: Data = decode(Data, tree, "data")
    except Invalid as error:
        raise wrong_usage(str(error)) from None
    return replace(data, train=(), eval=data.train)


def _report(
    exam: Exam,
    models: Mapping[str, Mapping[str, Any]],
    left_out: Sequence[LeftOut],
    failures: Sequence[Finding],
    *,
    base: Report,
    args: argparse.Namespace,
) -> int:
    from trainwright.sources.left_out import Account, LeftOut
    from trainwright.sources.left_out import as_json as listed

    ignored = Account(LeftOut("config keys", 1, why, key) for key, why in exam.ignored.items())
    left_out = [*ignored, *left_out]
    if args.json:
        first = next(iter(models.values()))
        extra = {"results": first, "models": models, "left_out": listed(left_out)}
        print(Report.of([*failures, *base.findings], **base.extra, **extra).to_json())
        return int(bool(failures))
    for entry in left_out:
        note(f"left out {entry}")
    columns = [dict(_cells(results)) for results in models.values()]
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [[*name, *(column.get(name, "") for column in columns)] for name in names]
    print(format_table([["task", "metric", *models], *rows]), flush=True)
    for failure in failures:
        show(failure)
    return int(bool(failures))


def _cells(results: Mapping[str, Any]) -> Iterator[tuple[tuple[str, str], str]]:
    for task, metrics in results.items():
        for metric, value in metrics.items():
            if metric == "categories":
                yield from _cells({f"{task}/{k}": {"accuracy": v} for k, v in value.items()})
            elif metric not in _COUNTS and "_stderr" not in metric:
                error = metrics.get(metric.replace(",", "_stderr,", 1)) if "," in metric else None
                cell = f"{value:.4f}" + ("" if error is None else f" +- {error:.4f}")
                yield (task, metric.removesuffix(",none")), cell
