"""MDSWriter: samples in, a dataset out, and nothing that opens until it is complete."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from trainwright.data.arguments import whole_number
from trainwright.data.formats.index import INDEX, dump_index
from trainwright.data.formats.mds import DEFAULT_SIZE_LIMIT, ShardFormat, ShardSeries
from trainwright.storage.errors import OutputExistsError, invalid
from trainwright.storage.files import PARTIAL, explained, locked, scratch_folder
from trainwright.storage.hashing import fingerprint
from trainwright.storage.location import Location
from trainwright.storage.remote import Remote, local_and_remote

_UNFINISHED = ".unfinished"  # Locked by the writer, and in the end renamed to be the index.
_DATASET_FILE = re.compile(rf"(index\.json|shard\.\d+\.\w+(\.\w+)*)({PARTIAL})?")
_DEFAULT_WORKERS = 2


class MDSWriter:
    """Writes MDS shards to a folder, a URL, or `(folder, URL)`.

    Full shards are compressed, hashed and uploaded on `max_workers` threads while the next one
    fills. The index comes last, so a writer that is killed, or left by an exception, leaves no
    dataset, and the next writer of that folder starts over.
    """

    def __init__(
        self,
        *,
        columns: Mapping[str, str],
        out: Location | tuple[Location, Location],
        keep_local: bool = False,
        compression: str | None = None,
        hashes: Iterable[str] | None = None,
        size_limit: int | str | None = DEFAULT_SIZE_LIMIT,
        progress_bar: bool = False,
        max_workers: int | None = None,
        retry: int = 2,
        exist_ok: bool = False,
    ) -> None:
        layout = ShardFormat(columns, compression, hashes, size_limit)
        workers = whole_number("max_workers", max_workers or _DEFAULT_WORKERS)
        local, url = local_and_remote(out)
        self._remote = Remote(url, whole_number("retry", retry, least=0)) if url else None
        self._folder = local or scratch_folder("uploads", fingerprint(url))
        self._keep_local = not url or (keep_local and local is not None)
        self._progress_bar = progress_bar
        self._is_open = True
        with ExitStack() as resources, explained("write to", self._folder):
            self._claim(resources, exist_ok)
            pool = resources.enter_context(ThreadPoolExecutor(workers))
            self._shards = ShardSeries(layout, self._folder, pool, workers, self._upload)
            self._resources = resources.pop_all()

    def write(self, sample: Mapping[str, Any]) -> None:
        if not self._is_open:
            raise invalid(f"the writer of {self._folder} is closed", "write before `finish()`")
        self._shards.add(sample)

    def finish(self) -> None:
        """Write what is left, and then the index."""
        if not self._is_open:
            return
        try:
            entries = self._shards.finish()
            with explained("write", marker := self._folder / _UNFINISHED):
                marker.write_bytes(dump_index(entries))
                self._upload(marker, INDEX)
                if self._keep_local:
                    marker.replace(self._folder / INDEX)
        finally:
            self._close()
        if not self._keep_local:
            with suppress(OSError):
                self._folder.rmdir()

    def __enter__(self) -> MDSWriter:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.finish()
        self._close()

    def _close(self) -> None:
        self._is_open = False
        self._resources.close()

    def _claim(self, resources: ExitStack, exist_ok: bool) -> None:
        """Become the folder's one writer, and clear away the dataset or the attempt before."""
        self._folder.mkdir(parents=True, exist_ok=True)
        names = {path.name for path in self._folder.iterdir()}
        was_cut_short = _UNFINISHED in names and INDEX not in names
        if names and not was_cut_short and not exist_ok:
            raise _exists(f"{self._folder} is not empty")
        remote_index = self._remote / INDEX if self._remote else None
        replaces_remote = remote_index and remote_index.exists()
        if replaces_remote and not exist_ok:
            raise _exists(f"{self._remote} already holds a dataset")
        try:
            resources.enter_context(locked(self._folder / _UNFINISHED, wait=False))
        except BlockingIOError:
            raise _exists(
                f"{self._folder} has another writer", "give each its own folder"
            ) from None
        if remote_index and replaces_remote:
            remote_index.delete()
        for name in sorted(filter(_DATASET_FILE.fullmatch, names)):  # The index goes first.
            (self._folder / name).unlink()

    def _upload(self, path: Path, name: str | None = None) -> None:
        if self._remote is None:
            return
        (target := self._remote / (name or path.name)).upload(path)
        if self._progress_bar:
            print(f"uploaded {target}", file=sys.stderr)
        if not self._keep_local:
            path.unlink()


def _exists(
    message: str, fix: str = "choose another place, or pass exist_ok=True to replace its dataset"
) -> OutputExistsError:
    return OutputExistsError(message, cause="output-exists", fix=fix)
