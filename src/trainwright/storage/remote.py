"""A folder or URL to fetch from and upload to, with retries, and errors that name the cause."""

from __future__ import annotations

import os
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from trainwright.findings import TrainwrightError
from trainwright.findings.text import mask_secrets
from trainwright.storage.errors import CorruptDataError, MissingDataError, invalid, missing
from trainwright.storage.files import write_atomically
from trainwright.storage.location import Location, is_url, normalize
from trainwright.storage.stores import Store, store_for

T = TypeVar("T")

FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 30
_S3_CODE = re.compile(r"An error occurred \((\w+)\)")
_ABOUT_KEYS = re.compile(r"Credential|Authentication|Profile|Token|Refresh|\b400\b")
_jitter = random.SystemRandom()  # The job's own seeded generator must not move.


class UnreachableError(TrainwrightError, ConnectionError):
    """A failure that may pass."""


def local_and_remote(out: Location | tuple[Location, Location]) -> tuple[Path | None, str | None]:
    """Read streaming's `out`: a folder, a URL, or a folder and a remote."""
    given = out if isinstance(out, tuple | list) else [out]
    match list(dict.fromkeys(normalize(place) for place in given if place)):
        case [url] if is_url(url):
            return None, url
        case [local]:
            return Path(local), None
        case [local, url] if not is_url(local):
            return Path(local), url
    raise invalid(f"out cannot be {out!r}", "give a folder, a URL, or (folder, URL)")


@dataclass(frozen=True)
class Remote:
    """A file or a folder. `remote / name` is what lies below it."""

    url: str
    retries: int = 2
    timeout: float = 60.0

    def __truediv__(self, name: str) -> Remote:
        is_web = self.url.startswith(("http://", "https://"))
        path, mark, query = self.url.partition("?") if is_web else (self.url, "", "")
        return replace(self, url=f"{path.rstrip('/')}/{name}{mark}{query}")

    def __str__(self) -> str:
        return mask_secrets(self.url)

    def read(self, consume: Callable[[Iterator[bytes]], T]) -> T:
        """Give the file's pieces to `consume`, and again if they break off or it finds damage."""
        return self._retry(lambda: consume(self._pieces()))

    def download(self, path: Path) -> None:
        self.read(lambda pieces: write_atomically(path, pieces))

    def upload(self, path: Path) -> None:
        self._ask(lambda store: store.write(self.url, path))

    def delete(self) -> None:
        self._ask(lambda store: store.delete(self.url))

    def size(self) -> int | None:
        """None if there is no such file."""
        try:
            return self._ask(lambda store: store.stat(self.url))[0]
        except MissingDataError:
            return None

    def stamp(self) -> str | None:
        """Changes whenever the file's content does. None if the store has no way to tell."""
        size, version = self._ask(lambda store: store.stat(self.url))
        return None if version is None else f"{size} {version}"

    def holds(self, size: int) -> bool:
        """Whether the file is there now. A server that cannot be asked that is taken on trust."""
        try:
            return replace(self, retries=0).size() == size
        except UnreachableError as error:
            return _http_status(error) in (405, 501)

    def below(self) -> list[str]:
        """The files at any depth, without the empty `NAME/` that a console makes for a folder."""
        names = self._ask(lambda store: store.below(self.url))
        return sorted(filter(os.path.basename, names))

    def _pieces(self) -> Iterator[bytes]:
        with self._store() as store:
            yield from store.read(self.url)

    def _ask(self, question: Callable[[Store], T]) -> T:
        def attempt() -> T:
            with self._store() as store:
                return question(store)

        return self._retry(attempt)

    def _retry(self, attempt: Callable[[], T]) -> T:
        for failures in range(self.retries):
            try:
                return attempt()
            except (UnreachableError, CorruptDataError):
                time.sleep(min(FIRST_PAUSE * 2**failures, _LONGEST_PAUSE) * _jitter.uniform(1, 2))
        return attempt()

    @contextmanager
    def _store(self) -> Iterator[Store]:
        try:
            yield store_for(self.url, self.timeout)
        except TrainwrightError:
            raise
        except Exception as error:  # Each client has error classes of its own.
            raise self._explain(error) from None

    def _explain(self, error: BaseException) -> TrainwrightError:
        status, reason = _http_status(error), mask_secrets(" ".join(str(error).split())[:300])
        if status in (401, 403) or isinstance(error, PermissionError) or _is_about_keys(error):
            return TrainwrightError(
                f"access to {self} was refused: {reason}",
                cause="hub-access" if self.url.startswith("hf://") else "permission-denied",
                fix="check the path, and that this process has credentials that may use it and"
                " have not expired",
            )
        if status == 404 or isinstance(error, FileNotFoundError | NotADirectoryError):
            return missing(self, "check the path and the split, and that the upload has finished")
        return UnreachableError(
            f"{self} could not be reached in {self.retries + 1} attempts: {reason}",
            cause="remote-unreachable",
            fix="check the address and the network, or raise download_retry and download_timeout",
        )


def _is_about_keys(error: BaseException) -> bool:
    """S3 answers an expired token with 400, and only its code tells; to HEAD it sends no code."""
    kinds = f"{type(error).__name__} {' '.join(_S3_CODE.findall(str(error)))}"
    return _ABOUT_KEYS.search(kinds) is not None


def _http_status(error: BaseException) -> object:
    """Wherever urllib or the AWS, Google, Azure or Hugging Face client keeps it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    status = getattr(response, "status_code", None) or getattr(error, "code", None)
    return status or (error.__context__ and _http_status(error.__context__))
