"""This machine's answers to what an importer asks, which itself reads nothing."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from trainwright.checkpoints.folder import is_checkpoint, latest_checkpoint
from trainwright.checkpoints.state import saved_state
from trainwright.config.locations import Site
from trainwright.config.schema import Batch, Tokenizer
from trainwright.findings import TrainwrightError
from trainwright.storage.location import expanded


class Disk(Site):
    def has(self, path: str, pattern: str = "") -> bool:
        path = expanded(path)
        return any(Path(path).glob(pattern)) if pattern else os.path.exists(path)

    def is_same(self, path: str, other: str) -> bool:
        return os.path.realpath(expanded(path)) == os.path.realpath(expanded(other))

    def checkpoint(self, path: str) -> str | None:
        if not is_checkpoint(path := expanded(path)):
            return None
        latest = latest_checkpoint(path)
        is_composers = not latest.name.startswith("step-")  # Its sharded checkpoints are DCP too.
        return None if is_composers else str(latest)

    def batch_of_run(self, out: str) -> Batch | None:
        saved = saved_state(out)
        return saved[1].config.batch if saved else None

    def tokenizer_of(self, megatron: str) -> tuple[Tokenizer, int] | None:
        from trainwright.data.formats.megatron import megatron_prefix
        from trainwright.tokens.provenance import read_provenance

        with suppress(TrainwrightError):  # Opening the data reports it.
            if (prefix := megatron_prefix(megatron)) and (made := read_provenance(prefix)):
                tokenizer = Tokenizer(name=made.tokenizer, options=made.tokenizer_kwargs)
                return tokenizer, made.vocab_size
        return None
