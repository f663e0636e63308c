"""The transformers model that a config describes. It knows nothing of ranks."""

from trainwright.models.architecture import count_parameters, model_config

__all__ = ["count_parameters", "model_config"]
