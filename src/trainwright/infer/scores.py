"""Put in-context tasks to a model, and mark them as llm-foundry does."""

from __future__ import annotations

import inspect
import math
import re
import string
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Protocol, TypeVar

import torch
import torch.nn.functional as F
from transformers import StoppingCriteriaList

from trainwright.config.foundry.icl import Gauntlet, Task
from trainwright.findings import TrainwrightError
from trainwright.findings.notices import note, progress
from trainwright.findings.text import counted
from trainwright.infer.decoding import Reader, continue_tokens, seeded
from trainwright.infer.icl import GENERATION, Examples, Item, Wording
from trainwright.infer.model import Loaded, positions_of, require_known
from trainwright.infer.talk import start_of_text
from trainwright.models.architecture import as_ids
from trainwright.sources.left_out import Account, LeftOut
from trainwright.storage.errors import invalid

Results = dict[str, dict[str, Any]]
Row = tuple[list[int], list[int]]  # A context and its continuation.

BATCH_TOKENS = 4096

_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}\u2018\u2019\u00b4]")
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")
T = TypeVar("T")
R = TypeVar("R")


@dataclass(kw_only=True)
class Examiner:
    """Every rank calls it alike. The batches do not depend on their number."""

    loaded: Loaded
    ranks: Ranks
    account: Account = field(default_factory=Account)
    batch_size: int | None = None
    limit: int | None = None
    is_sharded: bool = False
    """So that each of the model's passes needs all ranks."""
    is_quiet: bool = False
    before_batch: Callable[[], None] = lambda: None
    """It may be a collective, since all ranks get as many batches."""

    def score(self, examples: Examples) -> Results:
        """With categories, the accuracy is the mean of theirs."""
        task, results = examples.task, {}
        for shots in task.num_fewshot:
            name, marks = f"{task.label}/{shots}-shot", {}
            for category, records in examples.categories.items():
                wording = Wording(task, records, self.loaded.tokenizer)
                items = list(wording.items(shots, self.limit))
                self._leave("examples", len(records) - len(items), "a limit is set", name)
                few = len(items) * (shots >= len(records))
                self._leave("examples' full shots", few, "there are too few other examples", name)
                marks[category] = self._mark(task, items, f"{name} {category}".strip(), wording)
            means = {category: fmean(own) for category, own in marks.items()}
            results[name] = {
                "accuracy": fmean(means.values()),
                "examples": sum(map(len, marks.values())),
                **({"categories": means} if task.has_categories else {}),
            }
        return results

    def _mark(self, task: Task, items: list[Item], name: str, wording: Wording) -> list[bool]:
        if task.icl_task_type == GENERATION:
            texts = self._generate(task, items, name, "" if wording.joins_space else " ")
            free = sum(is_right("", item.answers, task) for item in items)
            if free and not self.is_quiet:
                said = f"any output is right for {counted(free, 'example')} of {name}"
                note(f"{said}, as in llm-foundry: an answer such as `A` is normalized to nothing")
            return [is_right(t, item.answers, task) for t, item in zip(texts, items, strict=True)]
        rows = [row for item in items for row in self._fitted(task, item, None)]
        scores = iter(self._in_batches(self._likelihoods, rows, task, name))
        marks = []
        for item in items:
            losses, are_greedy = zip(*(next(scores) for _ in item.options), strict=True)
            require_finite(sum(losses), f"on {item.place}")
            is_open = task.icl_task_type == "language_modeling"
            marks.append(are_greedy[0] if is_open else losses.index(min(losses)) == item.gold)
        return marks

    def _fitted(self, task: Task, item: Item, new_tokens: int | None) -> Iterator[Row]:
        """A context that is too long loses its start."""
        model = self.loaded.model
        length = min(task.max_seq_len or self.loaded.length, positions_of(model.config))
        for context, continuation in item.options:
            room = length - (needed := new_tokens or len(continuation))
            if room < 1 or not needed:
                raise TrainwrightError(
                    f"the answer to {item.place} takes {needed:,} tokens, of {length:,} in all",
                    cause="input-invalid",
                    fix="raise max_seq_len, or shorten the answers" if needed else "give it text",
                )
            why = f"the model is given {length:,} tokens"
            self._leave("starts of long prompts", len(context) > room, why, item.place)
            context = context[-room:] or start_of_text(self.loaded.tokenizer)
            require_known(model, max(context + continuation))
            yield context, continuation

    def _in_batches(
        self, work: Callable[[list[Row]], list[R]], rows: list[Row], task: Task, name: str
    ) -> list[R]:
        """The longest go first, so that little is padding and a lack of memory shows at once."""
        lengths = [len(context) + len(continuation) for context, continuation in rows]
        order = sorted(range(len(rows)), key=lambda index: -lengths[index])
        batches, start = [], 0
        while start < len(order):
            fitting = min(64, max(1, BATCH_TOKENS // lengths[order[start]]))
            batches.append(order[start : start + (task.batch_size or self.batch_size or fitting)])
            start += len(batches[-1])

        def run(own: list[list[int]]) -> list[list[R]]:
            done = []
            with progress(name, not (self.is_quiet or self.ranks.rank)) as update:
                for batch in own:
                    self.before_batch()
                    with seeded(self.loaded.model, batch[0]):
                        done.append(work([rows[index] for index in batch]))
                    update(len(done) / len(own), f"{len(done):,} of {len(own):,} batches")
            return done

        results = (
            each for batch in spread(run, batches, self.ranks, in_step=True) for each in batch
        )
        by_index = dict(zip(order, results, strict=True))
        return [by_index[index] for index in range(len(rows))]

    def _likelihoods(self, rows: list[Row]) -> list[tuple[float, bool]]:
        """Each continuation's mean loss, and whether it is what the model would write."""
        model = self.loaded.model
        inputs = [(context + continuation)[:-1] for context, continuation in rows]
        width = max(map(len, inputs))
        # Causal attention never sees padding on the right.
        ids = torch.tensor([row + [0] * (width - len(row)) for row in inputs], device=model.device)
        options: dict[str, Any] = {"use_cache": False}
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            options["logits_to_keep"] = width + 1 - min(len(context) for context, _ in rows)
        logits = model(input_ids=ids, **options).logits
        scores = []
        for own, (context, continuation) in zip(logits, rows, strict=True):
            own = own[len(context) - 1 - (width - len(own)) :][: len(continuation)].float()
            targets = torch.tensor(continuation, device=own.device)
            is_greedy = (own.argmax(-1) == targets).all()
            scores.append(torch.stack([F.cross_entropy(own, targets), is_greedy.float()]))
        return [(loss, bool(is_greedy)) for loss, is_greedy in torch.stack(scores).tolist()]

    def _generate(self, task: Task, items: list[Item], name: str, prefix: str) -> list[str]:
        model, tokenizer = self.loaded.model, self.loaded.tokenizer
        settings = {"do_sample": False, "max_new_tokens": items[0].new_tokens}
        settings |= {"synced_gpus": self.is_sharded, **task.generation_kwargs}
        ends = as_ids(settings.pop("eos_token_id", tokenizer.eos_token_id))
        settings.pop("pad_token_id", None)

        def work(rows: list[Row]) -> list[str]:
            prompts = [context for context, _ in rows]
            stops = tuple(filter(None, task.early_stopping_criteria or ()))
            reader = Reader(tokenizer, max(map(len, prompts)), ends, stops)
            criteria = StoppingCriteriaList([reader] if stops else [])
            try:
                new = continue_tokens(model, prompts, ends, stopping_criteria=criteria, **settings)
            except (TypeError, ValueError) as error:
                if not task.generation_kwargs:
                    raise
                message = f"transformers refuses the generation_kwargs of {task.label}: {error}"
                raise invalid(message, "use the arguments of its GenerationConfig") from None
            return [prefix + reader.read(tokens)[0] for tokens in new]

        new_tokens = settings["max_new_tokens"]
        rows = [row for item in items for row in self._fitted(task, item, new_tokens)]
        return self._in_batches(work, rows, task, name)

    def _leave(self, what: str, count: int, why: str, example: str) -> None:
        self.account.add(LeftOut(what, int(count), why, example))


def is_right(output: str, answers: Sequence[str], task: Task) -> bool:
    """`output` is already cut at the stop strings."""
    if task.cot_delimiter:
        output = output.split(task.cot_delimiter)[-1]
    clean: Callable[[str], str] = _normalized if task.do_normalization else str.strip
    return clean(output).startswith(tuple(map(clean, answers)))


def _normalized(text: str) -> str:
    return " ".join(_ARTICLES.sub(" ", _PUNCTUATION.sub(" ", text.lower())).split())


def require_finite(loss: float, where: str) -> None:
    if not math.isfinite(loss):
        fix = "if the model computes in fp16, try bf16 or fp32; otherwise its weights are broken"
        raise TrainwrightError(f"the loss is {loss} {where}", cause="nan-loss", fix=fix)


def averages(gauntlet: Gauntlet, results: Results, account: Account) -> Results:
    """The score of each category whose tasks have all run, and the means of those."""
    scores = {}
    for category in gauntlet.categories:
        names = [f"{each.name}/{each.num_fewshot}-shot" for each in category.benchmarks]
        if not names or not results.keys() >= set(names):
            why = "not all of their tasks were run"
            account.add(LeftOut("categories of the gauntlet", 1, why, category.name))
            continue
        total = weights = 0.0
        for name, benchmark in zip(names, category.benchmarks, strict=True):
            chance = benchmark.random_baseline * gauntlet.subtract_random_baseline
            score = (results[name]["accuracy"] - chance) / (1 - chance * gauntlet.rescale_accuracy)
            size = results[name]["examples"]
            weight = {"EQUAL": 1, "SAMPLE_SZ": size, "LOG_SAMPLE_SZ": max(1, math.log2(size))}
            total += score * weight[gauntlet.weighting]
            weights += weight[gauntlet.weighting]
        scores[category.name] = total / weights
    means = {}
    for name, members in (gauntlet.averages or {"default_average": tuple(scores)}).items():
        if known := [scores[member] for member in members if member in scores]:
            means[name] = fmean(known)
    return {f"gauntlet/{name}": {"score": score} for name, score in (scores | means).items()}


class Ranks(Protocol):
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def gather(self, value: Any) -> list[Any]: ...


def spread(
    work: Callable[[list[T]], Sequence[R]], items: Sequence[T], ranks: Ranks, in_step: bool = False
) -> list[R]:
    """`work` gives a result for each of its items. With `in_step`, all ranks get as many."""
    own = list(items[ranks.rank :: ranks.size])
    if in_step and len(own) * ranks.size < len(items):
        own.append(items[-1])
    shares = ranks.gather(list(work(own)) if own else [])
    return [shares[index % ranks.size][index // ranks.size] for index in range(len(items))]
