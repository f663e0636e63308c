"""Clear errors for a model or adapter that cannot be had."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from glob import glob

from trainwright.findings import TrainwrightError
from trainwright.findings.errors import from_os_error, missing_file
from trainwright.findings.text import did_you_mean
from trainwright.storage.location import local_path

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@contextmanager
def fetching(name: str, what: str = "the model") -> Iterator[None]:
    """transformers, peft and safetensors raise exceptions of many types for one bad name."""
    local_path(name, what)
    if not os.path.exists(name) and not _HUB_NAME.fullmatch(name):
        raise missing_file(name, what)
    try:
        yield
    except (TrainwrightError, MemoryError):
        raise
    except Exception as error:
        raise _explained(error, name, f"{what} {name}") from error


def _explained(error: Exception, name: str, subject: str) -> TrainwrightError:
    if isinstance(error, OSError) and error.filename:
        return from_os_error(error)
    reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
    if "trust_remote_code" in str(error):
        return TrainwrightError(
            f"{subject} runs code of its own, which is done only on request",
            cause="config-invalid",
            fix="if you trust that code, add model.trust_remote_code=true",
        )
    if os.path.exists(name) or not _is_failed_download(error):
        return TrainwrightError(
            f"cannot load {subject}: {reason}",
            cause="config-invalid",
            fix="name a whole folder or repository that `save_pretrained` wrote",
        )
    neighbours = glob(os.path.join(os.path.dirname(name), "*"))
    return TrainwrightError(
        f"cannot get {subject} from the hub ({reason.rstrip('.')}), and no folder has that name"
        + did_you_mean(name, filter(os.path.isdir, neighbours)),
        cause="hub-access",
        fix="check the name and the network; `hf auth login` opens a gated one",
    )


def _is_failed_download(error: BaseException | None) -> bool:
    """peft wraps the failure in a ValueError, and the errors of httpx are no OSError."""
    if error is None:
        return False
    is_transport = isinstance(error, OSError) or type(error).__module__.startswith("httpx")
    return is_transport or _is_failed_download(error.__cause__ or error.__context__)
