"""A config as versioned JSON. No file holds its secrets, only the environment of the ranks."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from trainwright.config.codec import Invalid, decode, encode
from trainwright.config.schema import Config
from trainwright.findings.secrets import is_secret
from trainwright.findings.text import MASK, mask_secrets
from trainwright.storage.errors import invalid, require_known
from trainwright.storage.files import replace_file

VERSION = 2
_SECRET = "TRAINWRIGHT_SECRET_"

Place = tuple[str | int, ...]

# Whatever these hold. In a job's output, which the guard masks, they are ordinary words.
_SECRET_KEYS = ("token", "key", "auth", "headers", "cookie", "cookies", "credential", "credentials")
_URL = re.compile(r"[\w+:.-]+://\S+")
# A password may hold `@` and `/`, so it ends before the first sure host, or else at the last `@`.
# Without one, only HTTP's is a login: abfs://container@account and oci://bucket@namespace.
_LOGIN = re.compile(
    r"(?<=://)[^/:\[]*:(?!\d+[/?]|:\w+://)(.*?@(?=[\w-]+[.:][^/@]*(/|$))|.*@)"
    r"|((?<=http://)|(?<=https://))[^/?]*@"
)
_SIGNED_QUERY = re.compile(
    r"\?(.*&)?[^=&]*(sig|token|key|secret|pass|pwd|auth|credential|(?<![a-z])code|hmac|jwt)[^=&]*=.*",
    re.IGNORECASE,
)


def to_dict(config: Config) -> dict[str, Any]:
    """Every field but secrets. Defaults are included, so that no later one can alter it."""
    return {"version": VERSION, **without_secrets(encode(config))}


def from_dict(fields: Mapping[str, Any]) -> Config:
    fields = dict(fields)
    check_version(fields.pop("version", VERSION))
    try:
        config: Config = decode(Config, fields)
    except Invalid as error:
        raise invalid(str(error), "mend the config") from None
    return config


def check_version(version: int) -> None:
    require_known("the config", version, VERSION, "config-invalid")


def save(config: Config, path: Path) -> dict[str, str]:
    """Returns the secrets, which the file lacks, as the environment that `load` takes them from."""
    replace_file(path, (json.dumps(to_dict(config), indent=2) + "\n").encode())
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


def without_secrets(value: Any, place: Place = ()) -> Any:
    """A config's plain data, less the keys that hold a secret, and URLs' logins and signatures."""
    if isinstance(value, dict):
        return {
            name: without_secrets(item, (*place, name))
            for name, item in value.items()
            if not _is_secret(name, item)
        }
    if isinstance(value, list):
        return [without_secrets(item, place) for item in value]
    if not isinstance(value, str):
        return value
    if _URL.fullmatch(value):
        return _SIGNED_QUERY.sub("", _LOGIN.sub("", value))
    if "trackers" in place:
        return mask_secrets(value)
    # Elsewhere only a whole value: a prompt or a chat template may well hold `token: ...`.
    return MASK if "options" in place and mask_secrets(value) == MASK else value


def secrets_of(value: Any) -> list[tuple[Place, Any]]:
    """Each value that `without_secrets` drops or changes, with its place."""
    return list(_lost(value, without_secrets(value), ()))


def forget_secrets(arguments: dict[str, Any], options: Mapping[str, Any]) -> None:
    """Take the secrets of `options` out of the `arguments` that a library has kept."""
    kept = without_secrets(dict(options), ("options",))
    for (name, *_), _ in _lost(options, kept, ()):
        arguments.pop(str(name), None)


def _is_secret(name: object, value: Any) -> bool:
    is_switch = value is None or isinstance(value, bool)  # `token: true` asks for the login's.
    return not is_switch and (str(name).lower() in _SECRET_KEYS or is_secret(str(name), str(value)))


def _lost(whole: Any, kept: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    if isinstance(kept, dict):
        for name, item in whole.items():
            yield from _lost(item, kept.get(name), (*place, str(name)))
    elif isinstance(kept, list):
        for index, item in enumerate(whole):
            yield from _lost(item, kept[index], (*place, index))
    elif whole != kept:
        yield place, whole
