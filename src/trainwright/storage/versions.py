"""What users store carries a format version. Older ones open, and a newer one is refused."""

from __future__ import annotations

from trainwright.findings import TrainwrightError


def require_known(what: object, version: int, newest: int, cause: str) -> None:
    if version > newest:
        raise TrainwrightError(
            f"{what} has format version {version}, and this trainwright reads up to {newest}",
            cause=cause,
            fix="upgrade trainwright: pull its repository, and install it from there again",
        )
