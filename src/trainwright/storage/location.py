"""A location is a path or a URL. `Path("s3://b")` is a folder named `s3:`, so tell them apart."""

from __future__ import annotations

import os
from pathlib import Path

from trainwright.findings import TrainwrightError
from trainwright.storage.errors import invalid, shown

Location = str | os.PathLike[str]


def is_url(location: str) -> bool:
    return "://" in location


def is_web(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def require_writable(location: str) -> None:
    if is_web(location):
        raise invalid(
            f"{shown(location)} is read-only", "write to a folder, s3://, gs:// or azure://"
        )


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
        raise TrainwrightError(  # No ValueError, which argparse would reword.
            f"{name} takes a path on this machine, and {text} is a URL",
            cause="config-invalid",
            fix="name a local path, and copy it to or from there with the store's own tool",
        )
    return Path(text)
