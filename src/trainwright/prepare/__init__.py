"""Documents -> tokens -> shards.

`splits` decides what is read for which output, `writing` reads it in batches, `encoder` tokenizes
those, `sinks` cut and write the samples, and `workspace` keeps the unfinished dataset out of sight
until it is whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from trainwright.findings.errors import require_extra, wrong_usage
from trainwright.prepare.recipe import Recipe

if TYPE_CHECKING:
    from trainwright.prepare.pipeline import Summary

__all__ = ["Recipe", "prepare"]


def prepare(recipe: Recipe, *, show_progress: bool = True, keys: Sequence[str] = ()) -> Summary:
    """Write the dataset, or finish the one that an interrupted call began.

    With `keys`, each of these fields is the text of a Megatron pair of its own.
    """
    require_extra("prepare", "`prepare`", "numpy", "zstandard", "xxhash", "tokenizers", "pyarrow")
    from trainwright.prepare.pipeline import run

    if len(set(keys)) > 1 and recipe.format != "megatron":
        raise wrong_usage(
            "an MDS dataset takes one of --jsonl-keys",
            "run once for each, with an --out of its own, or add --format megatron",
        )
    recipes = [replace(recipe, text_key=key) for key in dict.fromkeys(keys)]
    return run(recipes or [recipe], show_progress)
