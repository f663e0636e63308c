"""The in-context tasks that a run scores whenever it evaluates."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from trainwright.config import Config
from trainwright.config.foundry.icl import read_gauntlet, read_tasks
from trainwright.findings import TrainwrightError
from trainwright.infer.icl import read_examples
from trainwright.sources.left_out import Account
from trainwright.storage.errors import invalid

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from trainwright.infer.scores import Ranks


class _Stopped(Exception):
    pass


class Benchmarks:
    """Making one reads and checks the tasks, which the plan does too."""

    def __init__(self, config: Config, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self._config, self._tokenizer, self._account = config, tokenizer, Account()
        self.tasks = read_examples(read_tasks(config.evaluation.icl_tasks), self._account)
        self._gauntlet = read_gauntlet(config.evaluation.gauntlet) if self.tasks else None
        self._said: set[str] = set()
        if self.tasks and tokenizer is None:
            raise invalid("in-context tasks need a tokenizer", "name one with tokenizer=NAME")

    def score(
        self,
        model: Any,
        ranks: Ranks,
        *,
        is_sharded: bool,
        must_stop: Callable[[], bool],
        say: Callable[[str], None],
    ) -> dict[str, float]:
        """A collective. A task that cannot be scored is no reason to end the run."""
        from trainwright.infer.model import Loaded, positions_of
        from trainwright.infer.scores import Examiner, Results, averages

        def stop_if_told() -> None:
            if must_stop():
                raise _Stopped

        evaluation, positions = self._config.evaluation, positions_of(model.config)
        length = min(evaluation.icl_seq_len or self._config.data.seq_len or positions, positions)
        examiner = Examiner(
            loaded=Loaded("the model", model, self._tokenizer, length),
            ranks=ranks,
            account=(account := Account(self._account)),
            batch_size=self._config.batch.eval,
            limit=evaluation.icl_samples,
            is_sharded=is_sharded,
            is_quiet=True,
            before_batch=stop_if_told,
        )
        results: Results = {}
        for examples in self.tasks:
            try:
                results |= examiner.score(examples)
            except _Stopped:
                return {}
            except TrainwrightError as error:
                say(f"{examples.task.label} is not scored: {error.finding.summary}")
        values = {f"icl/{name}": result["accuracy"] for name, result in results.items()}
        if self._gauntlet:
            means = averages(self._gauntlet, results, account)
            values |= {f"icl/{name}": mean["score"] for name, mean in means.items()}
        for line in sorted({f"left out {entry}" for entry in account} - self._said):
            self._said.add(line)
            say(line)
        return values
