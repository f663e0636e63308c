"""A folder or URL to fetch from and upload to, with retries, and errors that name the cause."""

from __future__ import annotations

import errno
import os
import random
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from trainwright.findings import TrainwrightError
from trainwright.storage import stores
from trainwright.storage.errors import CorruptDataError, MissingDataError, invalid, missing, shown
from trainwright.storage.files import write_atomically
from trainwright.storage.lease import BEAT_S, beating, holder_name, is_dead
from trainwright.storage.location import Location, is_url, is_web, normalize
from trainwright.storage.stores import Store, forget_credentials, http_status, store_for

T = TypeVar("T")

_S3_CODE = re.compile(r"An error occurred \((\w+)\)")
_ABOUT_KEYS = re.compile(r"Credential|Authentication|Profile|Token|Refresh|\b400\b")
_NO_SUCH_FILE = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_jitter = random.SystemRandom()  # The job's own seeded generator must not move.
_hosts_heard: set[str] = set()

_STORE_BEAT_S = 5 * BEAT_S


class UnreachableError(TrainwrightError, ConnectionError):
    """A failure that may pass."""


class _ConnectionFailedError(UnreachableError):
    """No whole answer came."""


class _NoCredentialsError(TrainwrightError):
    """Looking for them again may find them: a metadata service fails now and then."""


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
    raise invalid(f"out cannot be {shown(repr(out))}", "give a folder, a URL, or (folder, URL)")


@dataclass(frozen=True, repr=False)
class Remote:
    """A file or a folder. `remote / name` is what lies below it.

    A busy server is waited for, for minutes, and so is a host that has answered before. Damage,
    and a host that never has, get `retries` more attempts. With 0, nothing is tried again.
    """

    url: str
    retries: int = 2
    timeout: float = 60.0

    def __truediv__(self, name: str) -> Remote:
        if not is_web(self.url):
            return replace(self, url=f"{self.url.rstrip('/')}/{name}")
        path, mark, query = self.url.partition("?")
        return replace(self, url=f"{path.rstrip('/')}/{quote(name, '/:@+=,')}{mark}{query}")

    def __repr__(self) -> str:
        return shown(self.url) if is_url(self.url) else self.url

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        _hosts_heard.add(self._host)  # A spawned worker is as patient as a forked one.

    def read(self, consume: Callable[[Iterator[bytes]], T]) -> T:
        """Give the file's pieces to `consume`, and again if they break off or it finds damage."""
        return self._retry(lambda: consume(self._pieces()))

    def download(self, path: Path) -> None:
        self.read(lambda pieces: write_atomically(path, pieces))

    def upload(self, path: Path) -> None:
        self._ask(lambda store: store.write(self.url, path))

    def delete(self) -> None:
        self._ask(lambda store: store.delete(self.url))

    def exists(self, size: int | None = None) -> bool:
        """Whether the file is there now, and has that size as far as the store will say."""
        try:
            found, _ = self._ask(lambda store: store.stat(self.url))
        except MissingDataError:
            return False
        return size is None or found in (size, None)

    def stamp(self) -> str | None:
        """Changes whenever the file's content does. None if the store has no way to tell."""
        size, version = self._ask(lambda store: store.stat(self.url))
        return None if version is None else f"{size} {version}"

    def below(self) -> list[str]:
        """The files at any depth, without the empty `NAME/` that a console makes for a folder."""
        names = self._ask(lambda store: store.below(self.url))
        return sorted(filter(os.path.basename, names))

    @property
    def has_answered(self) -> bool:
        return self._host in _hosts_heard

    def _pieces(self) -> Iterator[bytes]:
        with self._store() as store:
            for piece in store.read(self.url):
                _hosts_heard.add(self._host)
                yield piece

    def _ask(self, question: Callable[[Store], T]) -> T:
        def attempt() -> T:
            with self._store() as store:
                answer = question(store)
            _hosts_heard.add(self._host)
            return answer

        return self._retry(attempt)

    @property
    def _host(self) -> str:
        return "/".join(self.url.partition("?")[0].split("/")[:3]) if is_url(self.url) else ""

    def _retry(self, attempt: Callable[[], T]) -> T:
        """For what no client tries again: a download that breaks off, or is damaged."""
        failures = 0
        while True:
            try:
                return attempt()
            except (_ConnectionFailedError, _NoCredentialsError, CorruptDataError) as error:
                is_outage = isinstance(error, UnreachableError) and self.has_answered
                patience = stores.PAUSES if is_outage and self._host and self.retries else 0
                if failures >= max(self.retries, patience):
                    raise
            pause = min(stores.FIRST_PAUSE * 2**failures, stores.LONGEST_PAUSE)
            time.sleep(pause * _jitter.uniform(0.75, 1.25))
            failures += 1

    @contextmanager
    def _store(self) -> Iterator[Store]:
        store = None
        try:
            yield (store := store_for(self.url, self.timeout, self.retries > 0))
        except TrainwrightError:
            raise
        except Exception as error:  # Each client has error classes of its own.
            raise self._explain(error, getattr(store, "why_anonymous", None)) from None

    def _explain(self, error: BaseException, why_anonymous: str | None) -> TrainwrightError:
        status, reason = http_status(error), shown(" ".join(str(error).split()))[:300]
        is_about_keys = _is_about_keys(error)
        if status in (401, 403) or isinstance(error, PermissionError) or is_about_keys:
            forget_credentials()
            found_none = why_anonymous or (is_about_keys and not status)
            return (_NoCredentialsError if found_none else TrainwrightError)(
                f"access to {self} was refused: {why_anonymous or reason}",
                cause="hub-access" if self.url.startswith("hf://") else "permission-denied",
                fix="check the path, and that this process has credentials that may use it and"
                " have not expired",
            )
        if status == 404 or isinstance(error, _NO_SUCH_FILE):
            return missing(self, "check the path and the split, and that the upload has finished")
        if status in stores.BUSY:
            return UnreachableError(
                f"the server of {self} stays busy or broken: {reason}",
                cause="remote-unreachable",
                fix="run again later, or from fewer machines, or use a copy in a local folder",
            )
        return (UnreachableError if status else _ConnectionFailedError)(
            f"{self} could not be reached: {reason}",
            cause="remote-unreachable",
            fix="check the address, the network and any proxy, from where the job runs",
        )


def _is_about_keys(error: BaseException) -> bool:
    """S3 answers an expired token with 400, and only its code tells; to HEAD it sends no code."""
    kinds = f"{type(error).__name__} {' '.join(_S3_CODE.findall(str(error)))}"
    return _ABOUT_KEYS.search(kinds) is not None


@contextmanager
def leased_in_store(file: Remote) -> Iterator[None]:
    """A file that names its holder, who keeps changing it. Raises BlockingIOError if another does.

    Stores share no atomic way to take one, so two who come at the same instant may both get it.
    """
    own = holder_name(os.getpid())
    taken = BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
    if (other := _holder(file)) and not is_dead(other, partial(_read, file), pause=BEAT_S):
        raise taken
    _write(file, own)
    if _holder(file) != own:
        raise taken
    hasty = replace(file, retries=0, timeout=_STORE_BEAT_S)
    try:
        with beating(partial(_write, hasty, own), _STORE_BEAT_S):
            yield
    finally:
        with suppress(TrainwrightError):
            hasty.delete()


def _read(file: Remote) -> bytes:
    with suppress(FileNotFoundError):
        return file.read(b"".join)
    return b""


def _holder(file: Remote) -> str:
    return _read(file).decode(errors="replace").partition(" ")[0]


def _write(file: Remote, holder: str) -> None:
    with tempfile.NamedTemporaryFile("w") as draft:
        print(holder, os.urandom(8).hex(), file=draft, flush=True)
        file.upload(Path(draft.name))
