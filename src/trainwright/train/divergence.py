"""Say where a run stopped being finite."""

from __future__ import annotations

import math
from pathlib import Path

from trainwright.checkpoints.folder import list_checkpoints
from trainwright.findings import Evidence, Finding, Fix, TrainwrightError
from trainwright.storage.remote import Remote
from trainwright.train.batches.batch import Batch, collate
from trainwright.train.mesh import World
from trainwright.train.trainer import Trainer

_MOST_NAMED = 8


class Diverged(TrainwrightError):
    """Raised on every rank, with the same finding."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.summary)
        self.finding = finding


def blame(
    what: str,
    batch: Batch,
    trainer: Trainer,
    world: World,
    kept: Path | Remote | None,
    *,
    is_saved: bool,
) -> Diverged:
    """`what` went wrong on `batch`. Each example goes through alone, to see which are at fault.

    `kept` is the latest checkpoint, and `is_saved` says that it holds the present weights.
    """
    examples = batch.examples
    losses = trainer.measure([collate([example]) for example in examples])
    own = [e.name for e, loss in zip(examples, losses, strict=True) if not math.isfinite(loss)]
    speaks = world.rank in trainer.mesh.groups("data")[0]  # For all that have its samples.
    failing, everyone = world.gather(own * speaks), world.gather(batch.samples * speaks)
    suspects = failing if any(failing) else everyone
    names = list(dict.fromkeys(name for names in suspects for name in names))
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    seen = f"one at a time, {sum(map(len, failing))} of its {sum(map(len, everyone))} samples fail"
    fixes = ["look at these samples"] if suspects != everyone else []
    if trainer.dtype == "fp16":
        fixes.append("fp16 overflows above 65,504: resume with precision bf16 or fp32")
    fixes.append(
        "lower the learning rate or lengthen the warm-up"
        + (", and resume with checkpoints.accept_changes=true" if kept else "")
    )
    finding = Finding(
        "nan-loss",
        f"{what}, on {', '.join(names[:_MOST_NAMED])}{more}",
        ranks=tuple(rank for rank, names in enumerate(suspects) if names),
        evidence=(Evidence(seen),),
        fixes=tuple(map(Fix, fixes)),
        notes=(_way_back(kept, is_spoilt=is_saved and failing == everyone),),
    )
    return Diverged(finding)


def _way_back(kept: Path | Remote | None, *, is_spoilt: bool) -> str:
    if kept is None:
        return "no checkpoint was saved yet"
    if not is_spoilt:
        return f"the last good checkpoint is {kept}"
    if isinstance(kept, Remote):
        return f"{kept} holds the weights that fail: delete it to go on from an earlier one"
    earlier = [path for path in list_checkpoints(kept.parent) if path != kept]
    then = f"resume from the last good checkpoint, {earlier[-1]}" if earlier else "start again"
    return f"{kept} holds the weights that fail: delete it to {then}"
