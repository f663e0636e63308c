"""torchrun's and composer's flags for where each rank's output goes."""

from __future__ import annotations

import argparse
import os
import re

from trainwright.findings.errors import wrong_usage
from trainwright.launch.job import Layout, Route

_STREAMS = {1: "stdout", 2: "stderr"}


def routes_from(args: argparse.Namespace, layout: Layout) -> dict[tuple[int, int], Route]:
    shown = _ranks_filter(args.local_ranks_filter)
    folder = args.log_dir and os.path.join(args.log_dir, f"none_{os.urandom(4).hex()}")
    routes = {}
    for local_rank, rank in enumerate(layout.ranks, layout.first_local_rank):
        redirected = _streams("--redirects", args.redirects, local_rank)
        teed = _streams("--tee", args.tee, local_rank)
        for stream, name in _STREAMS.items():
            if (template := getattr(args, name)) and local_rank:
                file = _filled(f"--{name}", str(template), layout, rank, local_rank)
                routes[rank, stream] = Route(console=False, file=file)
                continue
            is_kept = (redirected | teed) & stream
            is_shown = teed & stream or not redirected & stream
            routes[rank, stream] = Route(
                console=bool(is_shown) and (shown is None or local_rank in shown),
                prefix=f"[{layout.role}{local_rank}]:" if teed & stream else "",
                file=f"{folder}/attempt_{{attempt}}/{local_rank}/{name}.log"
                if folder and is_kept
                else None,
            )
    return routes


def _streams(flag: str, text: str | None, local_rank: int) -> int:
    """`3` is both streams of every rank; `0:1,1:2` is rank 0's first and rank 1's second."""
    if text is None or re.fullmatch("[0-3]", text):
        return int(text or 0)
    if not re.fullmatch(r"\d+:[0-3](,\d+:[0-3])*", text):
        raise wrong_usage(f"{flag} takes 0 to 3, or pairs such as 0:1,1:3, not {text!r}")
    pairs = (pair.split(":") for pair in text.split(","))
    return next((int(streams) for rank, streams in pairs if int(rank) == local_rank), 0)


def _ranks_filter(text: str | None) -> set[int] | None:
    if text and not re.fullmatch(r"\d+(,\d+)*", text):
        raise wrong_usage(f"--local-ranks-filter takes ranks such as 0,1, not {text!r}")
    return set(map(int, text.split(","))) if text else None


def _filled(flag: str, template: str, layout: Layout, rank: int, local_rank: int) -> str:
    names = {
        "rank": rank,
        "local_rank": local_rank,
        "world_size": layout.world_size,
        "local_world_size": layout.nproc,
        "node_rank": layout.node_rank,
    }
    try:
        return template.format(**names)
    except (KeyError, IndexError, ValueError, AttributeError) as error:
        known = ", ".join(f"{{{name}}}" for name in names)
        raise wrong_usage(f"{flag} {template} may use only {known}") from error
