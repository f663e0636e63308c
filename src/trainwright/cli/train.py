"""Pretrain or finetune a causal language model, watched as by `trainwright run`.

  trainwright train --model openai-community/gpt2 --data chat.jsonl
  trainwright train config.yaml optimizer.lr=1e-4 --nproc-per-node 2
  trainwright train config.yaml --dry-run --nproc-per-node 8 --gpu-memory 40gb
  trainwright train mpt-125m.yaml --dry-run               (from llm-foundry)
  trainwright train -d configs 125M.yml local_setup.yml   (from GPT-NeoX)

The same command resumes a run that was stopped.
There is a rank for each GPU, or one without any.
"""

from __future__ import annotations

import argparse
import shlex
import shutil
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from trainwright.check import PlannedJob
from trainwright.cli.launch_flags import add_launch_flags
from trainwright.findings import Finding, Report, TrainwrightError
from trainwright.findings.errors import TRAIN_MODULES, require_extra, wrong_usage
from trainwright.findings.report import show
from trainwright.findings.text import format_list, printable
from trainwright.launch.arguments import job_from, supervision_from
from trainwright.launch.layout import resolve_nproc
from trainwright.storage.location import local_path

if TYPE_CHECKING:
    from trainwright.train.plan import Machine, Plan, Request

_DATA_SUFFIXES = (".jsonl", ".csv", ".tsv", ".parquet")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("words", nargs="*", metavar="CONFIG | key=value", help="files, then changes to them")
    add("-d", "--conf-dir", metavar="DIR", help="the folder that holds the files")
    add("--model", metavar="ID", help="with no config: a model or checkpoint to finetune")
    add("--data", action="append", default=[], metavar="PATH", help="with no config: its data")
    add("--out", metavar="DIR", help="a folder or URL for checkpoints, logs and the exported model")
    add("--dry-run", action="store_true", help="show the plan and every key; load no weights")
    add("--gpu-memory", metavar="SIZE", help="plan a dry run for GPUs of this size, such as 40gb")
    add("--write-config", type=Path, metavar="FILE", help="a dry run that saves our own format")
    add("--json", action="store_true", help="print one report as JSON, and nothing else")
    add_launch_flags(parser)


def main(args: argparse.Namespace) -> int:
    require_extra("train", "training", *TRAIN_MODULES)
    from trainwright.train.call import end_with_caller
    from trainwright.train.plan import make_plan, make_plan_in_child

    end_with_caller()
    request, machine = _request(args), _machine(args)
    with redirect_stdout(sys.stderr):  # A preprocessing function may print.
        plan = (make_plan if request.dry_run else make_plan_in_child)(request, machine)
    return _report(plan, args) if request.dry_run else _train(plan, args)


def _request(args: argparse.Namespace) -> Request:
    from trainwright.config.documents import is_override
    from trainwright.train.plan import Request

    files = [word for word in args.words if not is_override(word)]
    if files and files[0].endswith(".py"):  # The old command's script: train.py, pretrain_gpt2.py.
        del files[0]
    if files and files[0].endswith(_DATA_SUFFIXES):
        raise wrong_usage(f"{files[0]} is data, which goes in --model ID --data PATH")
    if files and (args.model or args.data):
        raise wrong_usage("give either a config, or --model and --data")
    if not files and not (args.model and args.data):
        raise wrong_usage("name a config, or give both --model and --data")
    for file in (*files, args.conf_dir or ""):
        local_path(file, "a config")
    return Request(
        files=tuple(files),
        folder=args.conf_dir,
        model=args.model,
        data=tuple(args.data),
        overrides=tuple(filter(is_override, args.words)),
        out=args.out,
        dry_run=args.dry_run or args.write_config is not None,
    )


def _machine(args: argparse.Namespace) -> Machine:
    from trainwright.train.plan import Machine, usable_gpus

    described = None if args.gpu_memory is None else _gpu_memory(args)
    gpus = () if described else usable_gpus()
    default_nproc = "gpu" if gpus else "1"
    if layout := job_from(args, (), default_nproc).layout:
        ranks, local_ranks = layout.world_size, layout.local_world_size or layout.nproc
    else:  # An elastic job has at least its smallest size.
        local_ranks = resolve_nproc(args.nproc_per_node or default_nproc)
        fewest = (args.nnodes or "1").partition(":")[0]
        ranks = local_ranks * (int(fewest) if fewest.isdecimal() else 1)
    if described:
        return Machine.described(described, ranks, local_ranks)
    return Machine.of(gpus, ranks, local_ranks)


def _gpu_memory(args: argparse.Namespace) -> int:
    from trainwright.storage.sizes import parse_bytes

    if not (args.dry_run or args.write_config):
        raise wrong_usage("--gpu-memory describes another machine, so it goes with --dry-run")
    if args.nproc_per_node in ("auto", "cpu", "gpu"):
        raise wrong_usage("with --gpu-memory, give --nproc-per-node that machine's number of GPUs")
    with suppress(TrainwrightError):
        if (size := parse_bytes("", args.gpu_memory)) >= 1 << 20:
            return size
    raise wrong_usage(f"--gpu-memory takes a size such as 40gb, not {args.gpu_memory!r}")


def _report(plan: Plan, args: argparse.Namespace) -> int:
    from trainwright.train.plan import text

    report = plan.report
    is_written = args.write_config and report.status != "failed"
    if is_written:
        _write_config(plan, args.write_config)
    if args.json:
        print(report.to_json())
    else:
        _print(sys.stdout, text.summary(plan, _width()), text.details(plan, _width()))
        show(report)
    if is_written:
        command = f"trainwright train {shlex.quote(str(args.write_config))}"
        print(f"\nWrote the config. Run it with: {command}", file=sys.stderr)
    return int(report.status == "failed")


def _write_config(plan: Plan, path: Path) -> None:
    from trainwright.config import from_dict, native, to_dict
    from trainwright.config.codec import encode
    from trainwright.config.stored import secrets_of

    assert plan.written
    native.write(from_dict(to_dict(plan.written)), path)
    if keys := [".".join(map(str, place)) for place, _ in secrets_of(encode(plan.written))]:
        said = f"No secret is written, so give again what {format_list(keys)} held"
        print(printable(said), end="\n\n", file=sys.stderr)


def _train(plan: Plan, args: argparse.Namespace) -> int:
    from trainwright.checkpoints.bucket import working_folder
    from trainwright.train.plan import OFFLINE, text
    from trainwright.train.supervise import rank_arguments, train

    if errors := [finding for finding in plan.findings if _refuses(finding, args)]:
        if args.json:
            print(plan.report.to_json())
        else:
            show(Report.of(errors))
        return 1
    assert plan.config and plan.config.out
    _print(sys.stderr, text.summary(plan, _width()), text.count_of_ignored(plan, _width()))
    out = working_folder(plan.config.out)
    job = job_from(args, rank_arguments(out), str(plan.machine.local_ranks))
    job = replace(
        job,
        env={**job.env, **OFFLINE} if plan.is_offline else job.env,
        report_extra={"left_out": plan.left_out, "out": str(out.absolute())},
        needs=PlannedJob(uses_gpus=True if plan.machine.gpu else None),
        warnings=tuple(
            replace(found, severity="warning") if found.severity == "error" else found
            for found in plan.findings
        ),
    )
    supervision = replace(supervision_from(args, job), stdout_to_stderr=args.json)
    outcome = train(plan.config, out, job, supervision)
    if args.json:
        print(outcome.report.to_json())
    return outcome.exit_status


def _refuses(finding: Finding, args: argparse.Namespace) -> bool:
    is_waived = args.no_check and finding.cause in ("gpu-oom", "host-oom")
    return finding.severity == "error" and not is_waived


def _width() -> int:
    return max(40, min(shutil.get_terminal_size().columns, 100))


def _print(stream: TextIO, *blocks: str) -> None:
    for block in filter(None, blocks):
        print(block, end="\n\n", file=stream, flush=True)
