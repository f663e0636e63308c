"""A place in a dataset's order, and the dictionary in which users store it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainwright.data.arguments import whole_number
from trainwright.data.sampling.order import Shuffle
from trainwright.storage.errors import InvalidValueError

_FORMAT, _VERSION = "trainwright.data", 2


@dataclass(frozen=True)
class Cursor:
    """`position` counts samples over all ranks. A `shuffle` overrides the dataset's own."""

    epoch: int = 0
    position: int = 0
    shuffle: Shuffle | None = None


def dump_state(epoch: int, position: int, shuffle: Shuffle, dataset: str) -> dict[str, Any]:
    """`dataset` is the fingerprint of what is shuffled."""
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "dataset": dataset,
        "epoch": epoch,
        "sample_in_epoch": position,
        "shuffle": shuffle.enabled,
        "shuffle_seed": shuffle.seed,
        "num_canonical_nodes": shuffle.lanes,
        "shuffle_block_size": shuffle.block_size,
        "sampling_method": "fixed" if shuffle.same_subset else "balanced",
    }


def load_state(state: Mapping[str, Any], dataset: str) -> Cursor:
    try:
        epoch = whole_number("epoch", state["epoch"], least=0)
        position = whole_number("sample_in_epoch", state["sample_in_epoch"], least=0)
        next_epoch = f"go on from the next epoch instead: dataset.set_epoch({epoch + 1})"
        if state.get("format") != _FORMAT:
            raise _refusal(
                "was saved by mosaicml-streaming, whose order is another, so its position"
                f" (sample {position} of epoch {epoch}) means other samples here",
                next_epoch,
            )
        if state["version"] not in (1, _VERSION):
            problem = f"has version {state['version']}, and the newest known is {_VERSION}"
            raise _refusal(problem, "upgrade trainwright")
        if state["dataset"] != dataset:
            raise _refusal(
                "was saved for other shards, weights, epoch_size or batching",
                f"open the dataset as it was then, or {next_epoch}",
            )
        shuffle = Shuffle(
            enabled=bool(state["shuffle"]),
            seed=whole_number("shuffle_seed", state["shuffle_seed"], least=0),
            lanes=whole_number("num_canonical_nodes", state["num_canonical_nodes"]),
            block_size=whole_number("shuffle_block_size", state["shuffle_block_size"]),
            same_subset=state["sampling_method"] == "fixed",
        )
    except (KeyError, TypeError) as error:
        problem = f"has no {error}" if isinstance(error, KeyError) else "is not a dictionary"
        raise _refusal(problem, "pass what `state_dict` returned") from None
    return Cursor(epoch, position, shuffle)


def _refusal(problem: str, fix: str) -> InvalidValueError:
    return InvalidValueError(f"this data state {problem}", cause="checkpoint-mismatch", fix=fix)
