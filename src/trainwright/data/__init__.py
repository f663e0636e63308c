"""MDS datasets with mosaicml-streaming's interface, and none of its shared memory.

The modules here are that interface. Below them, `sampling` says which sample comes next, `samples`
and `shard` bring it to hand, and `formats` decodes it.

Names are imported when first used, so that only the loader ever imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainwright.findings.errors import require_extra

if TYPE_CHECKING:
    from trainwright.data.dataset import StreamingDataset
    from trainwright.data.indexed import LocalDataset
    from trainwright.data.loader import StreamingDataLoader
    from trainwright.data.stream import Stream
    from trainwright.data.writer import MDSWriter, merge_index

__all__ = [
    "LocalDataset",
    "MDSWriter",
    "Stream",
    "StreamingDataLoader",
    "StreamingDataset",
    "clean_stale_shared_memory",
    "merge_index",
]

_MODULES = {
    "LocalDataset": "indexed",
    "MDSWriter": "writer",
    "Stream": "stream",
    "StreamingDataLoader": "loader",
    "StreamingDataset": "dataset",
    "merge_index": "writer",
}


def clean_stale_shared_memory() -> None:
    """Does nothing, since nothing here uses shared memory. `trainwright clean` removes others'."""


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_extra("data", "trainwright.data", "numpy")
    if name == "StreamingDataLoader":
        require_extra("train", name, "torch")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
