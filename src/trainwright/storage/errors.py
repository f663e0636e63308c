"""Errors about stored data. Each is also the built-in that mosaicml-streaming's users catch."""

from __future__ import annotations

import re
from collections.abc import Collection

from trainwright.findings import TrainwrightError
from trainwright.findings.errors import from_os_error
from trainwright.findings.text import MASK, did_you_mean, format_list, mask_secrets

RESTORE = "copy or write it again"


class InvalidValueError(TrainwrightError, ValueError):
    """An argument, a sample or a saved state that cannot be used."""


class CorruptDataError(TrainwrightError, ValueError):
    """An index or a shard that is not what it should be."""


class MissingDataError(TrainwrightError, FileNotFoundError):
    """An index or a shard that is not there."""


class OutputExistsError(TrainwrightError, FileExistsError):
    """A destination that already holds something."""


def shown(text: object) -> str:
    """A URL, or a client's message that quotes one. Any login or query may be a secret."""
    text = re.sub(r"(https?://)[^/?\s]*@", rf"\1{MASK}@", str(text))
    return mask_secrets(re.sub(r"\?[^\s'\"]+", f"?{MASK}", text))


def invalid(message: str, fix: str) -> InvalidValueError:
    return InvalidValueError(message, cause="config-invalid", fix=fix)


def corrupt(path: object, problem: object) -> CorruptDataError:
    return CorruptDataError(
        f"{path} is damaged: {problem}",
        cause="data-corrupt",
        fix=f"{RESTORE}; `trainwright verify` lists all that is damaged",
    )


def missing(
    path: object, fix: str = "copy it there, or write the dataset again"
) -> MissingDataError:
    return MissingDataError(f"{path} does not exist", cause="file-not-found", fix=fix)


def occupied(message: str, fix: str) -> OutputExistsError:
    return OutputExistsError(message, cause="output-exists", fix=fix)


def raise_if_plain(error: Exception) -> None:
    """Of all that another library may raise as it reads, these need no guess at their cause."""
    if isinstance(error, TrainwrightError | MemoryError):
        raise error
    if isinstance(error, OSError) and error.filename:
        raise from_os_error(error, "read") from error


def require_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        message = f"{name} {value!r} is unknown{did_you_mean(str(value), choices)}"
        raise invalid(message, f"use {format_list(choices, 'or')}")


def require_known(what: object, version: int, newest: int, cause: str) -> None:
    if version > newest:
        raise TrainwrightError(
            f"{what} has format version {version}, and this trainwright reads up to {newest}",
            cause=cause,
            fix="upgrade trainwright: pull its repository, and install it from there again",
        )
