"""Compare this machine with what a job needs, and print the fixes for this platform.

  trainwright check
  trainwright check --nproc-per-node 8 --workers 4 --batch-bytes 32MiB
  trainwright check --probe     run collectives, and find a setting that works
  trainwright check --env       a Markdown report to paste into a bug report

Exits with 1 if it finds an error, and with 0 if it finds only warnings or nothing.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from trainwright.check import PlannedJob, check, summary
from trainwright.cli.flags import Parser, positive_int, whole_number
from trainwright.cli.launch_flags import add_launch_flags
from trainwright.findings import Report, TrainwrightError
from trainwright.findings.report import show
from trainwright.host import Host, read_host
from trainwright.host.gpus import visible_gpu_count
from trainwright.launch.arguments import job_from
from trainwright.launch.layout import layout_from
from trainwright.storage.sizes import parse_bytes

# All of `run`'s flags are accepted, so that its command line can be reused. These ones matter.
_LAUNCH_HELP = {
    "run_dir": "for the probe's logs",
    "python": "the job's interpreter, whose torch is judged",
    "nproc_per_node": "ranks on this node (one for each visible GPU)",
    "nnodes": "nodes in the job",
    "node_rank": "this node's number, from 0",
    "master_addr": "the address of node 0",
    "master_port": "the rendezvous port",
}


def add_arguments(parser: Parser) -> None:
    add_launch_flags(parser)
    parser.describe_only(_LAUNCH_HELP)
    add = parser.add_argument
    add("--workers", type=whole_number, metavar="N", help="DataLoader workers of each rank")
    add("--batch-bytes", type=_size, metavar="B", help="one rank's batch, such as 32MiB")
    add("--bf16", action="store_true", help="the job trains in bfloat16")
    add("--out", type=Path, metavar="DIR", help="the folder that the job will write to")
    add("--probe", action="store_true", help="run real collectives; needs torch")
    add(
        "--probe-timeout", type=positive_int, metavar="S", help="seconds for each step of the probe"
    )
    add("--env", action="store_true", help="describe the machine in Markdown, without secrets")
    add("--json", action="store_true", help="print the report as JSON")


def main(args: argparse.Namespace) -> int:
    args.probe = args.probe or args.probe_timeout is not None
    nproc = str(_gpu_count() or (2 if args.probe else 1))
    job = job_from(args, [], nproc)
    layout = job.layout or layout_from(args, nproc)  # An elastic job is judged at its smallest.
    planned = PlannedJob(
        nproc=layout.nproc,
        nnodes=layout.nnodes,
        workers=args.workers,
        batch_bytes=args.batch_bytes,
        bf16=args.bf16,
        folders=(args.out,) if args.out else (),
        port=layout.master_port if job.layout and layout.base_rank == 0 else None,
    )
    host = read_host(folders=planned.folders, python=job.python, port=planned.port)
    report = Report.of(check(host, planned))
    if args.probe:
        from trainwright.probe import probe

        report = probe(report, job, host, args.probe_timeout, args.run_dir, not args.no_remedies)
    _print(report, host, args)
    return int(report.status == "failed")


def _gpu_count() -> int:
    try:
        return visible_gpu_count()
    except (TrainwrightError, OSError):
        return 0  # The checks will say why.


def _print(report: Report, host: Host, args: argparse.Namespace) -> None:
    if args.json:
        extra = {"environment": summary.environment(host)} if args.env else {}
        print(Report(report.findings, {**report.extra, **extra}).to_json())
    elif args.env:
        print(summary.markdown(host, report))
    else:
        rows = summary.summarize(host) | summary.summarize_probe(report)
        print("".join(f"{label:16}{text}\n" for label, text in rows.items()))
        show(report, sys.stdout)


def _size(text: str) -> int:
    try:
        return parse_bytes("", text)
    except TrainwrightError:
        raise argparse.ArgumentTypeError(f"expected a size such as 32MiB, not {text!r}") from None
