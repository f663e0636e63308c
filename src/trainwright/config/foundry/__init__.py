"""llm-foundry's YAML, of 2023 and of its last release."""

from trainwright.config.foundry.run import translate
from trainwright.config.foundry.variables import combine

__all__ = ["combine", "translate"]
