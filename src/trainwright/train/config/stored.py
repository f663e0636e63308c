"""A resolved config as plain data and as a file: how ranks and checkpoints receive it."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from trainwright.findings import TrainwrightError
from trainwright.storage.versions import require_known
from trainwright.train.config.codec import Invalid, decode, encode
from trainwright.train.config.schema import Config
from trainwright.train.config.secrets import secrets_of, without_secrets

VERSION = 2
_SECRET = "TRAINWRIGHT_SECRET_"


def to_dict(config: Config) -> dict[str, Any]:
    """Every field but secrets. Defaults are included, so that no later one can alter it."""
    return {"version": VERSION, **without_secrets(encode(config))}


def from_dict(fields: Mapping[str, Any]) -> Config:
    fields = dict(fields)
    check_version(fields.pop("version", VERSION))
    try:
        config: Config = decode(Config, fields)
    except Invalid as error:
        raise TrainwrightError(str(error), cause="config-invalid", fix="mend the config") from None
    return config


def check_version(version: int) -> None:
    require_known("the config", version, VERSION, "config-invalid")


def save(config: Config, path: Path) -> dict[str, str]:
    """Returns the secrets, which the file lacks, as the environment that `load` takes them from."""
    # Several nodes may write the same file while ranks read it.
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    partial.write_text(json.dumps(to_dict(config), indent=2) + "\n", encoding="utf-8")
    partial.replace(path)
    # Under its own key, the guard knows a value for a secret, and masks it in what ranks print.
    return {
        f"{_SECRET}{number}": json.dumps([place, {place[-1]: value}])
        for number, (place, value) in enumerate(secrets_of(encode(config)))
    }


def load(path: Path) -> Config:
    fields = json.loads(path.read_text(encoding="utf-8"))
    for name in [name for name in os.environ if name.startswith(_SECRET)]:
        (*sections, key), labelled = json.loads(os.environ.pop(name))
        reduce(getitem, sections, fields)[key] = labelled[str(key)]
    return from_dict(fields)
