"""Files that a crash cannot leave half-written or locked."""

from __future__ import annotations

import errno
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from trainwright.findings import TrainwrightError
from trainwright.findings.errors import from_os_error
from trainwright.storage.lease import leased

PARTIAL = ".part"
LEASE = ".lease"
PIECE_BYTES = 1 << 18  # Stays in the processor's cache, and in memory that malloc has already.
_ENOTSUPP = 524  # The kernel's own, which some network file systems let out.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL, _ENOTSUPP)


@contextmanager
def explained(doing: str, path: Path | str) -> Iterator[None]:
    """Turn what the system refuses into an error with the file's name, the cause and the fix."""
    try:
        yield
    except OSError as error:
        if isinstance(error, TrainwrightError):
            raise
        error.filename = error.filename or path
        raise from_os_error(error, doing) from None


@contextmanager
def locked(path: Path, wait: bool = True, *, among_hosts: bool = False) -> Iterator[BinaryIO]:
    """`path`, created if need be, and held by this caller alone, who may rename or delete it.

    A process that dies loses the lock. Without `wait`, one that another holds raises
    BlockingIOError. A lease stands in where the file system has no locks. `among_hosts` takes one
    regardless, since some mounts (NFS's nolock, Lustre's localflock) lock within a host alone.
    """
    import fcntl  # Windows lacks it, and `explain` runs there.

    while True:
        with ExitStack() as stack:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            file = stack.enter_context(open(descriptor, "r+b"))
            if has_lock := _flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB)):
                # Closing is not enough once this process has forked.
                stack.callback(_flock, file, fcntl.LOCK_UN)
            if among_hosts or not has_lock:
                lease = path.with_name(path.name + LEASE)
                stack.enter_context(leased(lease, wait=wait, is_alone_here=has_lock))
            if _is_at(file, path):
                yield file
                file.flush()
                return


def _flock(file: BinaryIO, operation: int) -> bool:
    import fcntl

    try:
        fcntl.flock(file, operation)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


@contextmanager
def draft_of(path: Path) -> Iterator[BinaryIO]:
    """The one draft of `path`, which is deleted unless it is published.

    A killed process's draft has the same name as the next one, so nothing piles up.
    """
    draft = path.with_name(path.name + PARTIAL)
    with explained("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(draft) as file:
            try:
                yield file
            finally:
                if _is_at(file, draft):
                    draft.unlink()


def publish(path: Path) -> None:
    path.with_name(path.name + PARTIAL).replace(path)


def write_atomically(path: Path, pieces: Iterable[bytes]) -> None:
    with draft_of(path) as draft:
        draft.writelines(pieces)
        draft.truncate()
        publish(path)


def replace_file(path: Path, content: bytes, *, durable: bool = False) -> None:
    """For a small file. It takes no lock, so a writer that hangs holds no other up."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            if durable:
                sync(file)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def pieces_of(file: Any) -> Iterator[bytes]:
    return iter(lambda: file.read(PIECE_BYTES), b"")


def sync(file: BinaryIO) -> None:
    """Put it on the disk, so that saved progress cannot outlive it in a power cut."""
    file.flush()
    os.fsync(file.fileno())


def scratch_path(*parts: str) -> Path:
    try:
        return Path(tempfile.gettempdir(), f"trainwright-{os.getuid()}", *parts)
    except FileNotFoundError:
        raise TrainwrightError(
            "no temporary folder can be written: all are read-only or full",
            cause="permission-denied",
            fix="set TMPDIR to a folder that can be",
        ) from None


def scratch_folder(*parts: str) -> Path:
    """A folder under the temporary one that belongs to this user alone."""
    root = scratch_path()
    with explained("create", root):
        root.mkdir(mode=0o700, exist_ok=True)
        if root.lstat().st_uid != os.getuid():
            raise TrainwrightError(
                f"{root} belongs to another user",
                cause="permission-denied",
                fix="set TMPDIR to a folder of your own",
            )
        folder = root.joinpath(*parts)
        folder.mkdir(parents=True, exist_ok=True)
    return folder
