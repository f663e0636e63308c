"""A location is a path or a URL. `Path("s3://b")` is a folder named `s3:`, so tell them apart."""

from __future__ import annotations

import os
from pathlib import Path

from trainwright.findings import TrainwrightError

Location = str | os.PathLike[str]


def is_url(location: str) -> bool:
    return "://" in location


def expanded(location: Location) -> str:
    """No shell expands the `~` in a config or in `key=~/path`, and `file://` names a path."""
    return os.path.expanduser(os.fspath(location).removeprefix("file://"))


def normalize(location: Location) -> str:
    """A URL without its last slash, or an absolute path."""
    text = expanded(os.fspath(location).strip())
    return text.rstrip("/") if is_url(text) else os.path.abspath(text)


def local_path(location: Location, name: str) -> Path:
    """For the flag or key `name`, which cannot take a URL."""
    if is_url(text := expanded(location)):
        raise TrainwrightError(
            f"{name} takes a path on this machine, and {text} is a URL",
            cause="config-invalid",
            fix="name a local path, and copy it to or from there with the store's own tool",
        )
    return Path(text)
