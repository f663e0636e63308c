"""`trainwright eval` on one rank, which reads data and meets the others as training does.

Several ranks each run `python -m trainwright.train.exam FOLDER`.
"""

from __future__ import annotations

import math
import pickle
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from trainwright.config.inference import Exam
from trainwright.config.schema import Config, Model
from trainwright.findings import Finding, TrainwrightError
from trainwright.findings.notices import progress
from trainwright.infer.icl import read_examples
from trainwright.infer.model import Loaded, explaining_memory, load
from trainwright.infer.scores import BATCH_TOKENS, Examiner, Results, averages, require_finite
from trainwright.sources.left_out import Account, LeftOut
from trainwright.tokens.encode import Encoder
from trainwright.tokens.example import require_known_tokens
from trainwright.train.batches.batch import collate
from trainwright.train.batches.mix import Mix, evaluation_mix
from trainwright.train.batches.reader import source_name
from trainwright.train.batches.sources import Sources, require_same_tokenizer
from trainwright.train.batches.splits import open_parts
from trainwright.train.mesh import World
from trainwright.train.objective import Forward
from trainwright.train.rank import reporting_failure

_SAMPLES_AT_ONCE = 32


class Marks(NamedTuple):
    """Meaningful on rank 0."""

    models: dict[str, Results]
    left_out: list[LeftOut]
    failures: list[Finding]
    """Of the models that could not be loaded."""


def sit(exam: Exam, world: World) -> Marks:
    """Whatever needs no model is read first, so that a mistake shows at once."""
    account, failures = Account(), []
    models: dict[str, Results] = {}
    with redirect_stdout(sys.stderr), explaining_memory():
        tasks = read_examples(exam.tasks, account)
        sources = {name: Sources(data) for name, data in exam.data.items()}
        if exam.harness:
            from trainwright.infer.harness import Harness

            harness = Harness(exam.harness, exam.harness_options)

        def results_of(loaded: Loaded, own: Account) -> Results:
            results = {
                name: _loss(loaded, each, exam, world, own) for name, each in sources.items()
            }
            examiner = Examiner(
                loaded=loaded,
                ranks=world,
                account=own,
                batch_size=exam.batch_size,
                limit=exam.limit,
            )
            for examples in tasks:
                results |= examiner.score(examples)
            if exam.gauntlet:
                results |= averages(exam.gauntlet, results, own)
            if exam.harness:
                results |= harness.score(loaded, world, exam.batch_size, exam.limit)
            return results

        left_out = dict.fromkeys(account)
        for named in exam.models:
            try:
                loaded, failure = load(named, world.device), None
            except TrainwrightError as error:
                if not models:
                    raise
                failure = error.finding  # The scores so far may have taken hours.
            if failure := next(filter(None, world.gather(failure)), None):
                failures.append(failure)
                continue
            models[loaded.name] = results_of(loaded, own := Account())
            left_out |= dict.fromkeys(own)
            del loaded
    return Marks(models, list(left_out), failures)


def _loss(
    loaded: Loaded, sources: Sources, exam: Exam, world: World, account: Account
) -> dict[str, float]:
    """The mean over the trained tokens, which is training's `eval_loss`."""
    mix = _open(loaded, sources, exam.data_samples or exam.limit, account)
    loss = tokens = 0.0
    starts = range(0, mix.size, _SAMPLES_AT_ONCE * world.size)
    with torch.no_grad(), progress("data", world.leads) as update:
        for start in starts:
            ids = np.arange(start, min(start + starts.step, mix.size))[world.rank :: world.size]
            examples = mix.read(ids) if len(ids) else []
            require_known_tokens(examples, loaded.model.config.get_text_config().vocab_size)
            batch = collate(examples)
            rows = exam.batch_size and exam.batch_size * batch.input_ids.shape[1]
            for part in batch.split(rows or BATCH_TOKENS // 2):
                loss += Forward(loaded.model).cross_entropy(part.to(world.device)).item()
            tokens += batch.loss_tokens
            update(start / mix.size, f"{start:,} of {mix.size:,} samples")
    loss, tokens = map(sum, world.share(loss, tokens))
    name = source_name(sources.eval[0])
    if not tokens:
        why = "".join(f"; left out: {entry}" for entry in account)
        fix = "check the data; `trainwright peek` shows it"
        raise TrainwrightError(
            f"{name} has no token to predict{why}", cause="input-invalid", fix=fix
        )
    require_finite(mean := loss / tokens, f"on {name}")
    return {"loss": mean, "perplexity": math.exp(min(mean, 700)), "tokens": int(tokens)}


def _open(loaded: Loaded, sources: Sources, most: int | None, account: Account) -> Mix:
    tokenizer = loaded.own_tokenizer
    for seq_len in (sources.data.seq_len, loaded.length):
        data = replace(sources.data, seq_len=seq_len)
        config = Config(model=Model(name=loaded.name), data=data)
        encoder = None if tokenizer is None else Encoder(tokenizer, data)
        parts, length = open_parts(sources.eval, (), config, encoder)
        if length <= loaded.length:
            break
    for part in parts:
        if tokenizer is not None and not data.accept_other_tokenizer:
            require_same_tokenizer(part.source, tokenizer)
    mix = evaluation_mix(parts, most)
    spare = sum(map(len, parts)) - mix.size
    unused = LeftOut("samples", spare, "a limit is set", source_name(sources.eval[0]))
    for entry in (*sources.left_out, *(e for part in parts for e in part.reader.left_out), unused):
        account.add(entry)
    return mix


def _run_rank(folder: Path) -> int:
    exam, needs_gpu = pickle.loads((folder / "exam").read_bytes())
    world = World.join(needs_gpu=needs_gpu)
    marks = sit(exam, world)
    world.leave()
    if world.leads:
        (folder / "marks").write_bytes(pickle.dumps(tuple(marks)))
    return 0


if __name__ == "__main__":
    sys.exit(reporting_failure(lambda: _run_rank(Path(sys.argv[1]))))
