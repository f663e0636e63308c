"""Find out quickly whether the hub answers. Left to themselves, its clients retry for minutes."""

from __future__ import annotations

import os
import threading
from contextlib import suppress

from trainwright.tokens.tokenizer import BYTES
from trainwright.train.config import Config

OFFLINE = {"HF_HUB_OFFLINE": "1"}

_PATIENCE = 5.0  # Seconds, unless HF_HUB_ETAG_TIMEOUT gives the hub more.
_NEED_NO_HUB = (BYTES, "CharLevelTokenizer", "json", "csv", "parquet", "text")


def go_offline_unless_hub_answers(config: Config) -> bool:
    """True if it went offline, where whatever is cached still loads."""
    if not _may_need_hub(config):
        return False
    from huggingface_hub import constants, get_session

    if constants.HF_HUB_OFFLINE:
        return False
    patience = constants.HF_HUB_ETAG_TIMEOUT if "HF_HUB_ETAG_TIMEOUT" in os.environ else _PATIENCE
    session, answered = get_session(), threading.Event()

    def ask() -> None:
        with suppress(Exception):
            session.head(constants.ENDPOINT, timeout=patience, follow_redirects=False)
            answered.set()

    asking = threading.Thread(target=ask, daemon=True)  # No timeout covers a name's look-up.
    asking.start()
    asking.join(patience)
    if not answered.is_set():
        constants.HF_HUB_OFFLINE = True
        os.environ.update(OFFLINE)
    return not answered.is_set()


def _may_need_hub(config: Config) -> bool:
    sources = (*config.data.train, *config.data.eval)
    names = (
        config.model.name,
        config.model.lora and config.model.lora.adapter,
        config.tokenizer.options.get("vocab_file") or config.tokenizer.name,
        *(source.path for source in sources if source.format in ("auto", "datasets")),
    )
    return any(name and name not in _NEED_NO_HUB and not _is_local(str(name)) for name in names)


def _is_local(name: str) -> bool:
    return os.path.exists(name) or os.path.isdir(os.path.dirname(name)) or name[0] in "./~"
