"""How long each store's client waits for a server that is busy: about five minutes."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

BUSY = (408, 429, 500, 502, 503, 504)
FIRST_PAUSE, LONGEST_PAUSE, PAUSES = 0.5, 30, 15  # Each pause is twice the one before.
SECONDS = 300


def wait_as_asked(status: object, headers: Mapping[str, str]) -> None:
    """Wait out `Retry-After`, before the client's own pause.

    The cloud clients ignore it, and urllib3 would spend all its attempts on a few short ones.
    """
    from urllib3 import Retry
    from urllib3.exceptions import InvalidHeader

    if status in BUSY and (asked := headers.get("Retry-After")):
        with suppress(InvalidHeader):
            time.sleep(min(Retry().parse_retry_after(asked), SECONDS))


def http_retry(is_patient: bool) -> Any:
    from urllib3 import Retry

    class Patient(Retry):
        def sleep_for_retry(self, response: Any) -> bool:
            wait_as_asked(response.status, response.headers)
            return False

    return Patient(
        total=PAUSES * is_patient,
        connect=0,
        read=False,
        other=0,
        status_forcelist=BUSY,
        backoff_factor=FIRST_PAUSE,
        backoff_max=LONGEST_PAUSE,
        raise_on_status=False,
    )


def http_status(error: BaseException) -> object:
    """Wherever requests or the AWS, Google, Azure or Hugging Face client keeps it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    status = getattr(response, "status_code", None) or getattr(error, "code", None)
    earlier = error.__cause__ or error.__context__
    return status or (earlier and http_status(earlier))
