"""GPT-NeoX's configs, from 2021 to today."""

from trainwright.config.neox.files import INERT, combine
from trainwright.config.neox.run import translate

__all__ = ["INERT", "combine", "translate"]
