"""Direct preference optimization (Rafailov et al., 2023), with no second model in memory."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from trainwright.findings import TrainwrightError
from trainwright.findings.notices import progress
from trainwright.tokens.example import Example, Ids, grouped
from trainwright.train.batches.batch import Batch, collate
from trainwright.train.batches.mix import Mix
from trainwright.train.objective import Forward, Objective

if TYPE_CHECKING:
    from trainwright.train.trainer import Trainer

REFERENCE = "reference.npz"

_PAIRS_AT_ONCE = {"cpu": 16, "cuda": 64}  # For each rank. A stop waits for them.
_PROBED_TOKENS = 64


class DPO(Objective):
    """Each pair weighs the same. An example that is in none counts as chosen over nothing."""

    def __init__(self, reference: Reference, beta: float, *, dropout: bool = False) -> None:
        self.reference, self._beta, self._dropout = reference, beta, dropout

    def weight(self, batch: Batch) -> float:
        return len(grouped(batch.examples))

    def loss(self, forward: Forward, batch: Batch) -> Tensor:
        if not self._dropout:  # It stays so for the backward pass, which may recompute.
            forward.model.train(False)
        own, examples = log_probabilities(forward, batch), batch.examples
        pairs = grouped(examples)
        numbers = {example: number for number, pair in enumerate(pairs) for example in pair}
        places = torch.tensor([2 * numbers[e] + e.is_rejected for e in examples], dtype=torch.int64)
        reference = torch.from_numpy(self.reference.of(examples))
        ratios = own - reference.to(own.device, non_blocking=True)
        rewards = own.new_zeros(2 * len(pairs)).index_add(
            0, places.to(own.device, non_blocking=True), self._beta * ratios
        )
        chosen, rejected = rewards.view(-1, 2).unbind(1)
        margins = chosen - rejected
        self.log(reward_margin=margins, reward_accuracy=margins > 0)
        self.log(chosen_reward=chosen, rejected_reward=rejected)
        return -F.logsigmoid(margins).sum()


def log_probabilities(forward: Forward, batch: Batch) -> Tensor:
    """Of each example's targets. The spare piece keeps an empty batch in the graph."""
    pieces = torch.split(forward.token_losses(batch), [*(e.loss_tokens for e in batch.examples), 0])
    return -torch.stack([piece.sum() for piece in pieces])[:-1]


class Reference:
    """What the model that the run starts from makes of each answer. Every checkpoint holds it.

    An answer goes by a hash of its tokens, so no other data can be taken for it. Before more is
    added, the model has to give the same losses as before on a probe.
    """

    def __init__(self, checkpoint: Path | None = None, gather: str | None = None) -> None:
        """`gather` is the dtype in which FSDP gathers the weights, if that is set."""
        self._gather = gather
        self._keys, self._values = np.zeros(0, np.uint64), np.zeros(0, np.float32)
        self._probe: dict[str, NDArray[np.generic]] = {}
        if checkpoint:
            with np.load(checkpoint / REFERENCE) as stored:
                self._probe = dict(stored)
            self._keys, self._values = self._probe.pop("keys"), self._probe.pop("values")  # type: ignore[assignment]

    def encode(self) -> bytes:
        np.savez(file := io.BytesIO(), keys=self._keys, values=self._values, **self._probe)  # type: ignore[arg-type]
        return file.getvalue()

    def of(self, examples: Sequence[Example]) -> NDArray[np.float32]:
        """0 for an example that is in no pair, as those are that size a microbatch."""
        is_paired = np.array([example.pair is not None for example in examples], bool)
        places, is_known = self._find(examples)
        assert is_known[is_paired].all(), "a pair has no reference"
        values = np.zeros(len(examples), np.float32)
        values[is_paired] = self._values[places[is_paired]]
        return values

    def lacking(self, wanted: Sequence[tuple[Mix, Ids]]) -> list[tuple[Mix, Ids]]:
        """Those of these samples that have not been scored."""

        def lacks(mix: Mix, sample: Ids) -> bool:
            return not (len(self._keys) and self._find(mix.read(sample))[1].all())

        found = (
            (mix, ids[[lacks(mix, one) for one in ids[:, None]]]) for mix, ids in wanted if len(ids)
        )
        return [(mix, ids) for mix, ids in found if len(ids)]

    def add(
        self,
        wanted: Sequence[tuple[Mix, Ids]],
        trainer: Trainer,
        files: str = "",
        must_stop: Callable[[], bool] = bool,
        *,
        is_shown: bool,
    ) -> None:
        """A collective. The trainer has the run's first weights, and `files` is their hash."""
        mesh, total = trainer.mesh, sum(len(samples) for _, samples in wanted)
        self._require_same_model(wanted[0][0].read(wanted[0][1][:1])[0], trainer, files)
        size = _PAIRS_AT_ONCE[trainer.peers.device.type] * mesh.data_size
        rounds = (
            (mix, ids[at : at + size]) for mix, ids in wanted for at in range(0, len(ids), size)
        )
        keys, values, done = [], [], 0
        with progress("scoring with the reference model", is_shown) as show:
            for mix, taken in rounds:
                own = mix.read(taken[mesh.data_rank :: mesh.data_size])
                parts = collate(own, packed=trainer.paths.packs).split(trainer.microbatch_tokens)
                scored = trainer.read(log_probabilities, parts)
                keys.append(_keys([example for part in parts for example in part.examples]))
                values.append(np.array([v for part in scored for v in part], np.float32))
                done += len(taken)
                show(done / total, f"{done:,} of {total:,} pairs")
                if must_stop():
                    break
        found = trainer.peers.gather((np.concatenate(keys), np.concatenate(values)))
        every_key, every_value = map(
            np.concatenate, zip((self._keys, self._values), *found, strict=True)
        )
        self._keys, firsts = np.unique(every_key, return_index=True)
        self._values = every_value[firsts]

    def _find(self, examples: Sequence[Example]) -> tuple[Ids, NDArray[np.bool_]]:
        keys = _keys(examples)
        first, past = (np.searchsorted(self._keys, keys, side) for side in ("left", "right"))
        return first, past > first

    def _require_same_model(self, first: Example, trainer: Trainer, files: str) -> None:
        tokens = np.asarray(self._probe.get("tokens", first.inputs[:_PROBED_TOKENS]), np.int64)
        (found,) = trainer.read(Forward.token_losses, [collate([Example.of(first.name, tokens)])])
        losses = np.array(trainer.peers.gather(found)[0])
        rounding = 1e-4 if {trainer.dtype, self._gather or "fp32"} == {"fp32"} else 0.05
        self._probe = self._probe or {
            "tokens": tokens,
            "losses": losses,
            "rounding": np.array(rounding),
            "files": np.array(files),  # In 16 bits, a light finetuning hides within the rounding.
        }
        rounding = max(rounding, float(self._probe["rounding"]))
        if (
            np.abs(losses - self._probe["losses"]).mean() > rounding
            or files != self._probe["files"]
        ):
            raise TrainwrightError(
                "this resume needs the reference's scores for further pairs, and the model that "
                "the config names is no longer the one that the run started from",
                cause="checkpoint-mismatch",
                fix="put those weights back, or resume with the data, duration and evaluation "
                "that the checkpoint has",
            )


def _keys(examples: Sequence[Example]) -> NDArray[np.uint64]:
    contents = (np.concatenate([e.inputs, e.targets], dtype="<i8").tobytes() for e in examples)
    return np.array(list(map(xxhash.xxh3_64_intdigest, contents)), np.uint64)
