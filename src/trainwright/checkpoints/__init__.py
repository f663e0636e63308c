"""Checkpoints. What is exported here needs no torch; `save` and `load` do."""

from trainwright.checkpoints.folder import is_checkpoint, verify_checkpoint

__all__ = ["is_checkpoint", "verify_checkpoint"]
