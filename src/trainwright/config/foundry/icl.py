"""llm-foundry's in-context tasks, and the gauntlet that averages their scores. Keys are its own."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from trainwright.config.codec import Invalid, decode
from trainwright.config.documents import read_document
from trainwright.config.foundry.variables import combine
from trainwright.config.keys import Ledger
from trainwright.config.schema import Beta, Count, Whole
from trainwright.storage.errors import invalid


@dataclass(frozen=True, kw_only=True)
class Task:
    label: str
    dataset_uri: str
    icl_task_type: Literal[
        "language_modeling",
        "multiple_choice",
        "schema",
        "generation_task_with_answers",
        "question_answering",  # The name of 2023 for the one before.
        "auto",  # By the fields of the first record.
    ] = "auto"
    num_fewshot: tuple[Whole, ...] = (0,)
    fewshot_random_seed: int = 1234
    prompt_string: str = ""
    example_delimiter: str = "\n"
    continuation_delimiter: str = " "
    question_prelimiter: str = ""
    prelimiter: str = ""  # Another name for the one before.
    strip_dataset: bool = True
    has_categories: bool = False
    cot_delimiter: str = ""
    early_stopping_criteria: tuple[str, ...] | None = None
    do_normalization: bool = True
    generation_kwargs: Mapping[str, Any] = field(default_factory=dict)
    hf_loading_vars: Mapping[str, Any] = field(default_factory=dict)
    hf_parsing_map: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    metric_names: tuple[str, ...] = ()
    max_seq_len: Count | None = None
    batch_size: Count | None = None


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    name: str
    num_fewshot: Whole
    random_baseline: Beta = 0.0


@dataclass(frozen=True, kw_only=True)
class Category:
    name: str
    benchmarks: tuple[Benchmark, ...]


@dataclass(frozen=True, kw_only=True)
class Gauntlet:
    categories: tuple[Category, ...]
    weighting: Literal["EQUAL", "SAMPLE_SZ", "LOG_SAMPLE_SZ"] = "EQUAL"
    subtract_random_baseline: bool = True
    rescale_accuracy: bool = True
    averages: Mapping[str, tuple[str, ...]] | None = None


def read_tasks(given: Any, config: str = "") -> tuple[Task, ...]:
    """`given` is the value of `icl_tasks` in the file `config`: a list, or a file that has one."""
    tasks, file = _read(tuple[Task, ...], given, config, "icl_tasks")
    return tuple(replace(task, dataset_uri=_found(task.dataset_uri, file)) for task in tasks or ())


def read_gauntlet(given: Any, config: str = "") -> Gauntlet | None:
    gauntlet: Gauntlet | None = _read(Gauntlet, given, config, "eval_gauntlet", "model_gauntlet")[0]
    return gauntlet


def _read(kind: Any, given: Any, file: str, *keys: str) -> tuple[Any, str]:
    for _ in range(2):  # An eval config may name the file that has them.
        if not isinstance(given, str):
            break
        document = read_document(file := _found(given, file))
        tree = combine([document], [], ledger := Ledger([document]))
        for path in document.repeated:
            ledger.refuse(path, "is written twice")
        if errors := [found for found in ledger.findings("") if found.severity == "error"]:
            raise invalid(errors[0].summary, f"correct it in {file}")
        if not (given := next(filter(None, map(tree.get, keys)), None)):
            raise invalid(f"{file} has no {keys[0]}", f"name a file with a top-level `{keys[0]}:`")
    if not given:
        return None, file
    try:
        return decode(kind, list(given) if isinstance(given, tuple) else given, keys[0]), file
    except Invalid as error:
        problems = "; ".join(f"{key} {text}" for key, text in list(error.problems.items())[:5])
        raise invalid(f"{file or 'the config'}: {problems}", "correct it, or remove it") from None


def _found(path: str, file: str) -> str:
    """llm-foundry's paths start from the folder of its scripts, up to three above their file."""
    folders = Path(file).absolute().parents[:3] if file else ()
    places = (os.path.expanduser(path), *(str(folder / path) for folder in folders))
    return next(filter(os.path.exists, places), path)
