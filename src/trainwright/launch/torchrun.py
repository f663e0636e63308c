"""Hand a job to torchrun where only torchrun can do what its flags ask."""

from __future__ import annotations

import argparse
import math

from trainwright.findings.errors import wrong_usage
from trainwright.launch.job import Layout, Supervision
from trainwright.launch.layout import node_range, resolve_nproc

# torchrun's flags, with the default of each that only torchrun itself can honour otherwise.
OWN_FLAGS = {
    "--rdzv-backend": "static",
    "--rdzv-endpoint": "",
    "--rdzv-id": "none",
    "--rdzv-conf": "",
    "--event-log-handler": "null",
    "--logs-specs": None,
    "--signals-to-handle": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
    "--numa-binding": None,
    "--duplicate-stdout-filters": "",
    "--duplicate-stderr-filters": "",
}
OWN_SWITCHES = ("--virtual-local-rank",)
# They tune torchrun's own process, and change nothing for the ranks.
TUNING = ("--monitor-interval", "--start-method", "--local-addr")
_PLACE = ("--nnodes", "--node-rank", "--master-addr", "--master-port")
_SHARED = ("--max-restarts", "--role", "--log-dir", "--redirects", "--tee", "--local-ranks-filter")


def is_needed(args: argparse.Namespace) -> bool:
    least, most = node_range(args.nnodes or "1")
    return least < most or any(
        getattr(args, destination(flag)) not in (None, default)
        for flag, default in {**OWN_FLAGS, **dict.fromkeys(OWN_SWITCHES, False)}.items()
        if not (args.standalone and flag.startswith("--rdzv"))
    )


def flags(args: argparse.Namespace, default_nproc: str, layout: Layout | None) -> list[str]:
    """With a `layout`, this node's place comes from that."""
    if args.world_size or args.base_rank is not None or args.stdout or args.stderr:
        raise wrong_usage("composer's flags cannot be combined with an elastic job's")
    values = {flag: getattr(layout or args, destination(flag)) for flag in _PLACE}
    values |= {flag: getattr(args, destination(flag)) for flag in (*_SHARED, *OWN_FLAGS, *TUNING)}
    values["--nproc-per-node"] = (
        layout.nproc if layout else resolve_nproc(args.nproc_per_node or default_nproc)
    )
    if args.shutdown_timeout != Supervision.grace:  # Older torchruns lack the flag.
        values["--shutdown-timeout"] = math.ceil(args.shutdown_timeout)
    switches = [flag for flag in ("--standalone", *OWN_SWITCHES) if vars(args)[destination(flag)]]
    return [f"{flag}={value}" for flag, value in values.items() if value is not None] + switches


def destination(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")
