"""The one frozen, typed config, and the formats that translate into it."""

from trainwright.config.schema import Config, Duration
from trainwright.config.stored import from_dict, load, save, to_dict

__all__ = ["Config", "Duration", "from_dict", "load", "save", "to_dict"]
