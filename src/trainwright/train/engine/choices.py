"""What a run has chosen for itself, in the lines that it prints first."""

from __future__ import annotations

from collections.abc import Iterator

from trainwright.findings.text import format_list
from trainwright.train.engine.flops import Peak
from trainwright.train.engine.trainer import Trainer
from trainwright.train.world import World


def describe_choices(trainer: Trainer, world: World, peak: Peak, longest: int) -> Iterator[str]:
    ranks = f" on {world.size} ranks" if world.size > 1 else ""
    tokens = max(trainer.microbatch_tokens, longest)
    yield (
        f"training in {trainer.dtype} on {world.device.type}: "
        f"{trainer.parallel.name}{ranks}, at most {tokens:,} tokens a pass"
    )
    attention, fused = trainer.paths.attention, trainer.fused
    means = "a document at a time" if attention else "as the model has it"
    means = f"by {attention.kernel.name}" if attention and attention.kernel else means
    layers = (f"; {_listed(kinds)} fused by {name}" for name, kinds in fused.used.items())
    yield f"attention {means}{''.join(layers)}"
    yield from trainer.paths.fallbacks
    for name, kinds in fused.failed.items():
        yield f"{_listed(kinds)} by {name} failed the self-test, so PyTorch stands in"
    source = "the card's published peak" if peak.is_published else "a measured matrix product"
    rate, unit = (peak.flops / 1e12, "T") if peak.flops >= 1e13 else (peak.flops / 1e9, "G")
    yield f"MFU is against {source}, {rate:,.0f} {unit}FLOP/s a rank"


def _listed(kinds: set[str]) -> str:
    return format_list(sorted(kinds))
