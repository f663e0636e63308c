"""Read every byte of a dataset, and say which files are not what they should be."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trainwright.data.formats.index import ShardInfo, read_index
from trainwright.data.formats.mds import require_decoders, verify_shard
from trainwright.data.formats.megatron import MegatronDataset
from trainwright.findings import Evidence, Finding, Fix, TrainwrightError
from trainwright.findings.notices import progress
from trainwright.findings.text import counted
from trainwright.sources.stored import Stored, described
from trainwright.storage.errors import RESTORE, CorruptDataError, MissingDataError, corrupt
from trainwright.storage.remote import Remote
from trainwright.tokens.provenance import file_hash, read_provenance


@dataclass(frozen=True)
class Verdict:
    """`whole` says what was checked, when no error was found."""

    findings: Sequence[Finding] = ()
    whole: str | None = None


def verify(dataset: Stored) -> Verdict:
    try:
        return (_mds if dataset.format == "mds" else _megatron)(dataset.path)
    except TrainwrightError as error:
        return Verdict([_own(error)])


def _mds(path: str) -> Verdict:
    failures = []
    with described(path) as (folder, remote), progress("verify") as update:
        require_decoders(shards := read_index(folder))
        read_provenance(folder)
        for number, shard in enumerate(shards):
            update(number / len(shards), f"{number:,} of {counted(len(shards), 'shard')}")
            if failure := _check(shard, folder, remote):
                summary = failure.summary.replace(str(folder), path) if remote else failure.summary
                failures.append(replace(failure, summary=summary))
    if failures:
        return Verdict([_together(failures, path, len(shards))])
    samples = counted(sum(shard.samples for shard in shards), "sample")
    unhashed = [] if all(shard.raw.hashes for shard in shards) else [_unhashed(path)]
    return Verdict(unhashed, f"{path}: {counted(len(shards), 'shard')}, {samples}")


def _check(shard: ShardInfo, folder: Path, remote: Remote | None) -> Finding | None:
    name = shard.stored.name
    try:
        if remote:
            (remote / name).download(folder / name)
        verify_shard(folder, shard)
    except (CorruptDataError, MissingDataError) as error:
        return _own(error)
    finally:
        if remote:
            (folder / name).unlink(missing_ok=True)
    return None


def _own(error: TrainwrightError) -> Finding:
    """Without the advice to run `verify`."""
    if isinstance(error, CorruptDataError):
        return replace(error.finding, fixes=(Fix(RESTORE),))
    return error.finding


def _together(failures: list[Finding], path: str, shards: int) -> Finding:
    if len(failures) == 1:
        return failures[0]
    return replace(
        min(failures, key=lambda failure: failure.cause != "data-corrupt"),
        summary=f"{len(failures):,} of the {shards:,} shards of {path} are damaged or missing",
        evidence=tuple(Evidence(failure.summary) for failure in failures),
    )


def _megatron(prefix: str) -> Verdict:
    dataset = MegatronDataset(prefix)
    dataset.check_index()
    provenance = read_provenance(prefix)
    hashes = provenance.xxh64 if provenance else {}
    for suffix in (".idx", ".bin"):
        # The hash is taken even with none to compare: that shows the file can be read.
        if (found := file_hash(prefix + suffix)) != hashes.get(suffix, found):
            raise corrupt(prefix + suffix, f"its hash is not the one in {prefix}.meta")
    counts = f"{counted(len(dataset), 'sequence')}, {counted(dataset.num_tokens, 'token')}"
    return Verdict([] if hashes else [_unhashed(prefix)], f"{prefix}: {counts}")


def _unhashed(path: str) -> Finding:
    summary = f"{path} has no hashes: sizes and structure are right, but a changed value may hide"
    return Finding("not-checked", summary, "note")
