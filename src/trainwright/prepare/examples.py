"""Finetuning records as shards: tokenized and marked as `train` would, or else as they are."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from trainwright.config.schema import Data, Source
from trainwright.data.formats.mds import ShardSeries
from trainwright.data.formats.megatron import MegatronWriter, labels_beside
from trainwright.findings import TrainwrightError
from trainwright.prepare.encoder import provenance_of
from trainwright.prepare.recipe import Recipe
from trainwright.prepare.sinks import (
    FULL,
    Counts,
    finish_pair,
    finish_shards,
    shard_format,
    sync_shard,
)
from trainwright.prepare.splits import Pass, outputs_of
from trainwright.prepare.workspace import Workspace
from trainwright.prepare.writing import State, is_held_out
from trainwright.sources.left_out import Account, LeftOut
from trainwright.sources.parts import Download, File, Part, records_of
from trainwright.sources.records.model import Reading
from trainwright.sources.splits import VALIDATION
from trainwright.tokens.corpus import Corpus, Rows, wanted_columns
from trainwright.tokens.encode import Encoder, unmarked
from trainwright.tokens.example import IGNORE, Tokens
from trainwright.tokens.provenance import Provenance
from trainwright.tokens.tokenizer import load_tokenizer


def write_examples(
    recipe: Recipe, passes: Sequence[Pass], workspace: Workspace, stem: str | None
) -> State:
    """It starts over after an interruption, but finds the tokens in `train`'s cache."""
    data = choices_of(recipe)
    name, arguments = recipe.tokenizer, recipe.tokenizer_kwargs
    encoder = Encoder(load_tokenizer(name, **arguments), data) if name else None
    rows = [rows_of(each.parts, recipe.preprocess, data, recipe.encoding) for each in passes]
    stores = [Corpus(each, encoder) if encoder else _Records(each) for each in rows]
    made = _provenance(recipe, [each for each in stores if isinstance(each, Corpus)])
    account = Account(entry for store in stores for entry in store.left_out)
    state = State("examples")
    for number, output in enumerate(outputs_of(recipe)):
        current, store = next(
            pair for pair in zip(passes, stores, strict=True) if output in pair[0].outputs
        )
        side = bool(current.holdout) and output.source_split == VALIDATION
        records = [n for n in _usable(store) if is_held_out(n, current.holdout) == side]
        chosen, place = set(records[: output.limit]), output.folder or "the dataset"
        account.add(LeftOut("records", len(records) - len(chosen), FULL, place))
        if not chosen:
            reasons = "".join(f"; left out {entry}" for entry in islice(account, 2))
            message, fix = (
                f"{place} would have no sample{reasons}",
                "check the source and --holdout",
            )
            raise TrainwrightError(message, cause="input-invalid", fix=fix)
        folder, counts = workspace.folder(number), Counts(len(chosen), len(chosen))
        if isinstance(store, Corpus) and made:
            is_kept = np.isin(store.records, list(chosen)) & (store.loss_tokens > 0)
            counts = Counts(len(chosen), int(is_kept.sum()), int(store.lengths[is_kept].sum()))
            sequences = map(store.marked, np.flatnonzero(is_kept).tolist())
            if stem:
                state.files.append(_write_pairs(folder / stem, sequences, made))
            else:
                turns = map(_as_turns, sequences)
                state.files.append(_write_mds(recipe, folder, {"turns": "json"}, turns, made))
        elif isinstance(store, _Records):
            state.files.append(_write_mds(recipe, folder, store.columns, store.samples(chosen)))
        state.sinks.append({"counts": asdict(counts)})
    state.left_out = list(account)
    return state


def choices_of(recipe: Recipe) -> Data:
    skipped: list[Any] = ["records"] if recipe.skip_bad else []
    return Data(
        train=(),
        train_on_responses=recipe.train_on_responses,
        train_on_prompts=recipe.train_on_prompts,
        prompt_style=recipe.prompt_style,
        leave_out=(*recipe.leave_out, *skipped),
    )


def rows_of(
    parts: Sequence[Part],
    preprocess: str | Mapping[str, str] | None,
    data: Data,
    encoding: str | None = None,
) -> Rows:
    kind: Any = "files" if isinstance(parts[0], File | Download) else "datasets"
    source = Source(path=parts[0].name, format=kind, preprocess=preprocess)
    reading = Reading(wanted_columns(source), encoding=encoding)
    read = partial(records_of, parts, reading, "records" in data.leave_out)
    return Rows(source, read, parts[0].name, data)


class _Records:
    """Checked and preprocessed. A column that is text in all of them is `str`, any other `json`."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self.count = rows, 0
        texts: dict[str, int] = {}
        for fields in rows.fields():
            self.count += 1
            for name, value in fields.items():
                texts[name] = texts.get(name, 0) + isinstance(value, str)
        self.columns = {name: "str" if n == self.count else "json" for name, n in texts.items()}
        self.left_out = [entry for entry in rows.left_out if entry.what == "records"]

    def samples(self, chosen: set[int]) -> Iterator[dict[str, Any]]:
        for number, fields in enumerate(self._rows.fields()):
            if number in chosen:
                sample = {name: fields.get(name) for name in self.columns}
                yield json.loads(json.dumps(sample, default=_as_json))


def _as_json(value: Any) -> Any:
    """Parquet has times and decimals, and JSON has not."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def _usable(store: Corpus | _Records) -> list[int]:
    if isinstance(store, _Records):
        return list(range(store.count))
    return list(np.unique(store.records[store.loss_tokens > 0]).tolist())


def _provenance(recipe: Recipe, corpora: Sequence[Corpus]) -> Provenance | None:
    if not corpora:
        return None
    encoder = corpora[0].encoder
    made = provenance_of(recipe, encoder.tokenizer.get_vocab(), encoder.tokenizer.eos_token_id)
    is_extended = any(each.extends_template for each in corpora)
    has_chats = any(each.uses_template for each in corpora)
    template = encoder.template.source(extended=is_extended) if has_chats else None
    return replace(made, chat_template=template, has_labels=recipe.format == "megatron")


def _as_turns(marked: Tokens) -> dict[str, Any]:
    """llm-foundry's: each prompt with its response. Nothing predicts the first token."""
    is_trained = np.concatenate([[False], marked[1:] >= 0])
    pieces = np.split(unmarked(marked), np.flatnonzero(np.diff(is_trained)) + 1)
    pairs = zip(pieces[::2], pieces[1::2], strict=False)
    return {"turns": [{"input_ids": prompt, "labels": response} for prompt, response in pairs]}


def _write_mds(
    recipe: Recipe,
    folder: Path,
    columns: Mapping[str, str],
    samples: Iterable[Mapping[str, Any]],
    made: Provenance | None = None,
) -> list[str]:
    with ThreadPoolExecutor(1) as pool:
        shards = ShardSeries(shard_format(recipe, columns), folder, pool, 1, sync_shard)
        for sample in samples:
            shards.add(sample)
        return finish_shards(shards, made)


def _write_pairs(prefix: Path, sequences: Iterable[Tokens], made: Provenance) -> list[str]:
    """GPT-NeoX's: the tokens, and beside them the same with IGNORE for what is not trained."""
    with (
        closing(MegatronWriter(labels_beside(str(prefix)), np.int32)) as labels,
        closing(MegatronWriter(prefix, np.int32)) as tokens,
    ):
        for marked in sequences:
            tokens.write(unmarked(marked))
            labels.write(np.where(marked < 0, IGNORE, marked))
        return [*finish_pair(labels, made), *finish_pair(tokens, made)]
