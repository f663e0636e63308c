"""Turn a dataset's own columns into a known layout: by the user's function, a map or a built-in."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from trainwright.findings import TrainwrightError
from trainwright.findings.text import did_you_mean, format_list
from trainwright.storage.errors import invalid
from trainwright.tokens.conventions import RECORD_FLAGS
from trainwright.tokens.layouts import Record, alpaca_prompt

Preprocess = Callable[[Record], Any]


class Watched(dict[str, Any]):
    """A record that knows which of its columns a function has not read."""

    def __init__(self, record: Record) -> None:
        super().__init__(record)
        self.unread = dict(record)

    def __getitem__(self, name: str) -> Any:
        self.unread.pop(name, None)
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:
        """With this, Python copies and unpacks it through `__getitem__`."""
        return super().__iter__()

    def get(self, name: str, default: Any = None) -> Any:
        self.unread.pop(name, None)
        return super().get(name, default)

    def pop(self, name: str, *default: Any) -> Any:
        self.unread.pop(name, None)
        return super().pop(name, *default)

    def items(self) -> Any:
        return dict(self).items()

    def values(self) -> Any:
        return dict(self).values()


def _alpaca(record: Record) -> Record:
    prompt, heading, response = record["text"].partition("### Response:")
    return {"prompt": prompt + heading, "response": response}


def _dolly(record: Record) -> Record:
    instruction = "\n".join(filter(None, (record["instruction"], record["input"])))
    return {"prompt": alpaca_prompt(instruction), "response": record["output"]}


def _p3(record: Record) -> Record:
    return {"prompt": record["inputs"] + ":", "response": record["targets"]}


def _spaced(record: Record) -> Record:
    prompt, response = record["inputs"], record["targets"]
    is_spaced = any(side in (" ", "\t", "\n") for side in (prompt[-1:], response[:1]))
    return {"prompt": prompt, "response": response if is_spaced else " " + response}


def _stack_math(record: Record) -> Record:
    turns = {"user": record["Q"], "assistant": record["A"]}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


BUILT_IN: dict[str, Preprocess] = {
    "tatsu-lab/alpaca": _alpaca,
    "HuggingFaceH4/databricks_dolly_15k": _dolly,
    "bigscience/P3": _p3,
    "Muennighoff/P3": _spaced,
    "Muennighoff/flan": _spaced,
    "teknium/OpenHermes-2.5": lambda record: {"conversations": record["conversations"]},
    "math-ai/StackMathQA": _stack_math,
    "AI-MO/NuminaMath-CoT": lambda record: {"messages": record["messages"]},
}
"""What llm-foundry does to these datasets when a config names no function."""


def load_preprocess(spec: str | Mapping[str, str] | None, folders: Sequence[str]) -> Preprocess:
    """`module:function` is looked for in the working directory, then in `folders`."""
    if spec is None:
        return lambda record: record
    if not isinstance(spec, str):
        flags = [key for key in RECORD_FLAGS if key not in spec.values()]
        return lambda record: {
            **{key: record[key] for key in flags if key in record},
            **{part: record[column] for part, column in spec.items()},
        }
    if spec in BUILT_IN:
        return BUILT_IN[spec]
    if not spec.rpartition(":")[0]:
        raise invalid(
            f"there is no built-in preprocessor {spec}{did_you_mean(spec, BUILT_IN)}",
            f"write `module:function`, or one of {format_list(BUILT_IN, 'or')}",
        )
    return import_named(spec, folders, "preprocessing function")


def import_named(spec: str, folders: Sequence[str], what: str) -> Callable[..., Any]:
    """A user's function or class, as `module:name`."""
    name, _, attribute = spec.rpartition(":")
    folders = [os.getcwd(), *map(os.path.abspath, folders)]
    # The folders stay on the path, since the function may import its neighbours when it runs.
    sys.path[:0] = [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(name.removesuffix(".py").replace("/", "."))
    except ModuleNotFoundError as error:
        raise TrainwrightError(
            f"cannot import {name} for the {what}: {error}",
            cause="missing-module",
            fix=f"install it, or put it in {format_list(dict.fromkeys(folders), 'or')}",
        ) from None
    except TrainwrightError:
        raise
    except Exception as error:
        raise TrainwrightError(
            f"importing {name} for the {what} raised {type(error).__name__}: {error}",
            cause="user-exception",
            fix=f"mend {name}",
        ) from None
    found: Callable[..., Any] | None = getattr(module, attribute, None)
    if not callable(found):
        raise invalid(
            f"{name} has no {what.split()[-1]} {attribute}{did_you_mean(attribute, dir(module))}",
            f"write the {what} as `module:name`",
        )
    return found
