"""The tokens, passwords and signatures in a config. No file holds them, only ranks' environment."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from trainwright.findings.secrets import is_secret
from trainwright.findings.text import MASK, mask_secrets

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
