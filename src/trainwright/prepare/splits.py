"""Which parts are read for which outputs. No part is read twice."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from trainwright.findings import TrainwrightError
from trainwright.findings.errors import wrong_usage
from trainwright.findings.notices import note
from trainwright.findings.text import format_list
from trainwright.prepare.recipe import Recipe
from trainwright.sources.resolve import TRAIN, VALIDATION, Part, Source, canonical

#: llm-foundry's splits: the first so many written samples of another.
_CUT_OFFS = {
    "train_small": (TRAIN, 100_000),
    "val_small": (VALIDATION, 10_000),
    "val_xsmall": (VALIDATION, 3_000),
    "val_xxsmall": (VALIDATION, 100),
}
_DEFAULT_HOLDOUT = 0.05


@dataclass(frozen=True)
class Output:
    """`folder` is None for the one dataset that goes straight into `out`."""

    folder: str | None
    source_split: str | None
    limit: int | None


@dataclass(frozen=True)
class Pass:
    """One reading of `parts`. A share `holdout` of its documents goes to the validation outputs."""

    parts: Sequence[Part]
    outputs: Sequence[Output]
    holdout: float = 0


def outputs_of(recipe: Recipe) -> list[Output]:
    if recipe.split or not (recipe.splits or recipe.holdout):
        return [_output(recipe, None, recipe.split)]
    names = dict.fromkeys(recipe.splits or ("train", "val"))
    return [_output(recipe, name, name) for name in names]


def _output(recipe: Recipe, folder: str | None, split: str | None) -> Output:
    source_split, cut_off = _CUT_OFFS.get(split or "", (split and canonical(split), None))
    return Output(
        folder, source_split, min(filter(None, [cut_off, recipe.max_samples]), default=None)
    )


def plan_passes(recipe: Recipe, sources: Sequence[Source]) -> list[Pass]:
    outputs = outputs_of(recipe)
    wanted = dict.fromkeys(output.source_split for output in outputs)
    holdout = recipe.holdout or 0
    if not holdout and {TRAIN, VALIDATION} <= set(wanted) and not _has(sources, VALIDATION):
        holdout = _DEFAULT_HOLDOUT
        note(f"the source has no validation split: {holdout:.0%} is held out (see --holdout)")
    passes = []
    if holdout and (shared := [o for o in outputs if o.source_split in (TRAIN, VALIDATION)]):
        passes.append(Pass(_parts_to_divide(sources, recipe), shared, holdout))
        wanted = {split: None for split in wanted if split not in (TRAIN, VALIDATION)}
    elif holdout:
        raise wrong_usage("--holdout has no split to fill", "add train and val to --splits")
    for split in wanted:
        takers = [output for output in outputs if output.source_split == split]
        passes.append(Pass(_parts(sources, split), takers))
    return passes


def _has(sources: Sequence[Source], split: str) -> bool:
    return any(source.parts(split) for source in sources)


def _parts_to_divide(sources: Sequence[Source], recipe: Recipe) -> list[Part]:
    if not (recipe.splits and _has(sources, TRAIN)):
        return _parts(sources, None)
    if _has(sources, VALIDATION):
        note("--holdout takes the place of the source's own validation split")
    return _parts(sources, TRAIN)


def _parts(sources: Sequence[Source], split: str | None) -> list[Part]:
    if parts := [part for source in sources for part in source.parts(split)]:
        training = sum(len(source.parts(TRAIN)) for source in sources)
        if split is None and 0 < training < len(parts):
            names = format_list(_splits(sources))
            note(f"files named like the splits {names} are read as one; --splits keeps them apart")
        return parts
    raise TrainwrightError(
        f"the source has no split {split or TRAIN}; it has {format_list(_splits(sources))}",
        cause="file-not-found",
        fix="choose among those with --splits, or divide one with --holdout 0.01. "
        "A file belongs to the split in its name or in its folder's",
    )


def _splits(sources: Sequence[Source]) -> list[str]:
    return list(dict.fromkeys(split for source in sources for split in source.splits()))
