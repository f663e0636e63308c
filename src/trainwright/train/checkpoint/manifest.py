"""The list of a checkpoint's files, with the size and checksum of each."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import xxhash

from trainwright.storage.versions import require_known

MANIFEST = "manifest.json"
FORMAT = "trainwright-checkpoint"
VERSION = 2

_READ_BYTES = 1 << 22


@dataclass(frozen=True)
class Seal:
    bytes: int
    xxh3_128: str

    @classmethod
    def of(cls, path: Path) -> Seal:
        digest = xxhash.xxh3_128()
        with path.open("rb", buffering=0) as file:
            while piece := file.read(_READ_BYTES):
                digest.update(piece)
            return cls(file.tell(), digest.hexdigest())


def encode_manifest(seals: Mapping[str, Seal]) -> bytes:
    files = {name: asdict(seal) for name, seal in sorted(seals.items())}
    return json.dumps({"format": FORMAT, "version": VERSION, "files": files}, indent=2).encode()


def find_damage(checkpoint: Path, choose: Callable[[list[str]], Iterable[str]] = list) -> list[str]:
    """What is wrong with the files, or with those that `choose` picks by name: a sentence each."""
    try:
        seals = _read_manifest(checkpoint)
    except FileNotFoundError:
        return [f"{MANIFEST} is missing"]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return [f"{MANIFEST} is not a valid manifest"]
    faults = {name: _fault(checkpoint / name, seals[name]) for name in choose(sorted(seals))}
    return [f"{name} {fault}" for name, fault in faults.items() if fault]


def _read_manifest(checkpoint: Path) -> dict[str, Seal]:
    manifest = json.loads((checkpoint / MANIFEST).read_bytes())
    require_known(
        f"the checkpoint {checkpoint}", manifest["version"], VERSION, "checkpoint-mismatch"
    )
    seals = {name: Seal(**seal) for name, seal in manifest["files"].items()}
    if manifest["format"] != FORMAT or not seals:
        raise ValueError
    return seals


def _fault(path: Path, seal: Seal) -> str | None:
    if not path.is_file():
        return "is missing"
    if (size := path.stat().st_size) != seal.bytes:
        return f"has {size:,} bytes instead of {seal.bytes:,}"
    return None if Seal.of(path) == seal else "does not match its checksum"
