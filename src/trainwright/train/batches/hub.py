"""Records through Hugging Face's `datasets`: from the hub, or from one of its builders."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from trainwright.findings import TrainwrightError
from trainwright.findings.errors import require_extra
from trainwright.sources.records import Record
from trainwright.train.config.schema import Source

_BUILDERS = ("json", "csv", "parquet", "text", "arrow")


def dataset_records(source: Source) -> Iterator[Record]:
    name, split = source.path or "", source.split or "train"
    for number, fields in enumerate(_load(name, split, dict(source.options)), 1):
        yield Record(fields, f"{name}/{split}", number)


def _load(name: str, split: str, options: dict[str, Any]) -> Any:
    require_extra("prepare", f"the dataset {name}", "datasets")
    import datasets

    datasets.disable_progress_bars()  # Every rank would draw its own.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It calls home even for a local file.
    try:
        return datasets.load_dataset(name, split=split, **options)
    except Exception as error:  # The library raises some dozen types for a bad name or file.
        raise _unloadable(name, error) from None


def _unloadable(name: str, error: Exception) -> TrainwrightError:
    reason = " ".join(str(error.__cause__ or error).split()) or type(error).__name__
    message = f"cannot load the dataset {name}: {reason[:400]}"
    if name not in _BUILDERS and isinstance(error, OSError):
        return TrainwrightError(
            message,
            cause="hub-access",
            fix="check the name and the network (`hf auth login` opens a gated dataset), or name "
            "a file or folder that exists",
        )
    if isinstance(error, FileNotFoundError):
        fix = "check the path; a relative one starts from the working directory"
        return TrainwrightError(message, cause="file-not-found", fix=fix)
    return TrainwrightError(
        message, cause="input-invalid", fix="check its files, its split and its options"
    )
