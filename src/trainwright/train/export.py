"""The export that ends a run, and what it needs to be sure of before the first step."""

from __future__ import annotations

import gc
from pathlib import Path

from trainwright.config import Config
from trainwright.models.architecture import DTYPES
from trainwright.models.export import export, require_standalone
from trainwright.train.trainer import Trainer


def export_bytes(config: Config, trainer: Trainer) -> int:
    """What it will take on the checkpoints' disk. Refuses an adapter that cannot stand alone."""
    wanted = config.export
    if wanted and not wanted.merge_lora and trainer.built.adapter:
        require_standalone(trainer.built.base_model)
    elif wanted and wanted.path is None:
        elements = sum(tensor.numel() for tensor in trainer.weights.values())
        return elements * DTYPES[wanted.dtype].itemsize
    return 0


def export_run(config: Config, out: Path, checkpoint: Path) -> Path | None:
    """Returns the model's folder, if the config asks for one."""
    if (wanted := config.export) is None:
        return None
    gc.collect()  # The trainer's memory is needed for the whole model.
    path, trusted = wanted.folder(out), config.model.trust_remote_code
    export(checkpoint, path, dtype=wanted.dtype, merge_lora=wanted.merge_lora, trusted=trusted)
    return path
