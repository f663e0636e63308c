"""The exception through which trainwright's own code reports a user's problem."""

from __future__ import annotations

import errno
import os
import re
import shlex
import sys
from importlib.util import find_spec

from trainwright.findings.report import Finding, Fix
from trainwright.findings.text import did_you_mean

TRAIN_MODULES = ("torch", "transformers", "peft", "omegaconf", "yaml")  # Of the `train` extra.

_MESSAGE = re.compile(
    r"^(?:[\w.]+: )?\[(?P<cause>[a-z0-9]+(?:-[a-z0-9]+)+)\] (?P<summary>.*)"
    r"(?:\nFix: (?P<fix>.*)(?:\n    (?P<command>.*))?)?",
    re.MULTILINE,
)


class TrainwrightError(Exception):
    """A problem that the user can mend, with its cause from the catalogue and its fix.

    It reads `[cause] summary`, then `Fix: ...`. A DataLoader rebuilds a worker's exception from
    that text alone, so a plain string that holds such a message gives the same finding again.
    """

    def __init__(
        self, message: str, *, cause: str | None = None, fix: str = "", command: str | None = None
    ) -> None:
        if cause is None and (quoted := list(_MESSAGE.finditer(message))):
            cause, message, fix, command = quoted[-1].group("cause", "summary", "fix", "command")
        fixes = (Fix(fix, command),) if fix else ()
        self.finding = Finding(cause or "unknown-failure", message, fixes=fixes)
        text = f"[{self.finding.cause}] {message}"
        if fix:
            text += f"\nFix: {fix}" + (f"\n    {command}" if command else "")
        super().__init__(text)


_OS_CAUSES = {
    errno.ENOENT: ("file-not-found", "check the path"),
    errno.ENOTDIR: ("file-not-found", "check the path: a part of it is a file, not a folder"),
    errno.EISDIR: ("file-not-found", "name a file, not a folder"),
    errno.EEXIST: ("output-exists", "choose another path, or move what is there"),
    errno.EACCES: ("permission-denied", "choose a path that this user may use, or grant access"),
    errno.EPERM: ("permission-denied", "choose a path that this user may use, or grant access"),
    errno.EROFS: ("permission-denied", "choose a path on a writable file system"),
    errno.ENOSPC: ("disk-full", "free some space there, or choose a path on another disk"),
    errno.EDQUOT: ("disk-full", "free some of your quota, or choose a path on another disk"),
    errno.EMFILE: ("open-files-limit", "raise the limit; `trainwright check` shows how"),
}


def from_os_error(error: OSError, doing: str = "use") -> TrainwrightError:
    """Name the file and the cause. `doing` is the verb for what failed, such as `write`."""
    if isinstance(error, TrainwrightError):  # Some of ours are both.
        return error
    cause, fix = _OS_CAUSES.get(error.errno or 0, ("unknown-failure", ""))
    if not isinstance(error.filename, str | bytes | os.PathLike):
        return TrainwrightError(error.strerror or str(error), cause=cause, fix=fix)
    message = f"cannot {doing} {os.fsdecode(error.filename)}: {error.strerror}"
    return TrainwrightError(message, cause=cause, fix=fix)


def missing_file(path: str | os.PathLike[str], what: str = "the file") -> TrainwrightError:
    """The error for a path that does not exist, with the neighbour that was probably meant."""
    folder, name = os.path.split(os.fspath(path).rstrip(os.sep))
    try:
        neighbours = os.listdir(folder or os.curdir)
    except OSError:
        neighbours = []
    return TrainwrightError(
        f"{what} {os.fspath(path)} does not exist{did_you_mean(name, neighbours)}",
        cause="file-not-found",
        fix="check the path" + ("" if os.path.isabs(path) else f"; it starts from {os.getcwd()}"),
    )


def wrong_usage(message: str, fix: str = "") -> TrainwrightError:
    """With no `fix`, the command line offers the help of the command that was typed."""
    return TrainwrightError(message, cause="wrong-usage", fix=fix)


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Stop with the `pip install` line unless all `modules` are installed, importing none."""
    if missing := [module for module in modules if not _is_installed(module)]:
        raise missing_extra(extra, purpose, *missing)


def missing_extra(extra: str, purpose: str, *packages: str) -> TrainwrightError:
    return TrainwrightError(
        f"{purpose} needs packages that are not installed: {', '.join(packages)}",
        cause="missing-module",
        fix=f"install the packages of trainwright's `{extra}` extra:",
        command=_install_line(extra),
    )


def _install_line(extra: str) -> str:
    """It names the extra's own requirements, because no index has trainwright."""
    from importlib import metadata

    pip = [sys.executable, "-m", "pip", "install"]
    try:
        installed = metadata.distribution("trainwright")
    except metadata.PackageNotFoundError:  # It runs from a clone's `src`.
        return shlex.join([*pip, f"{os.path.abspath(f'{__file__}/../../../..')}[{extra}]"])
    if (installed.read_text("INSTALLER") or "").strip() == "uv":  # Whose environments have no pip.
        pip = ["uv", "pip", "install", "--python", sys.executable]
    requirements = (line.partition(";") for line in installed.requires or ())
    return shlex.join([*pip, *(name for name, _, marker in requirements if repr(extra) in marker)])


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # The package above a dotted name.
        return False
