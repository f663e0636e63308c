"""What `train` asks of the layout."""

from trainwright.launch.layout import resolve_nproc

__all__ = ["resolve_nproc"]
