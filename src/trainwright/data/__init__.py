"""MDS datasets with mosaicml-streaming's interface, and none of its shared memory.

The modules here are that interface. Below them, `sampling` says which sample comes next, `samples`
and `shard` bring it to hand, and `formats` decodes it.

Names are imported when first used, so that only the loader and LocalDataset ever import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainwright.findings.errors import require_extra

if TYPE_CHECKING:
    from trainwright.data.dataset import StreamingDataset as StreamingDataset
    from trainwright.data.formats.encodings import register_encoding as register_encoding
    from trainwright.data.helpers import *  # noqa: F403
    from trainwright.data.loader import StreamingDataLoader as StreamingDataLoader
    from trainwright.data.local import LocalDataset as LocalDataset
    from trainwright.data.merge import merge_index as merge_index
    from trainwright.data.stream import Stream as Stream
    from trainwright.data.writer import *  # noqa: F403

_NAMES = {
    "dataset": "StreamingDataset",
    "formats.encodings": "register_encoding",
    "helpers": """
        compress decompress get_compression_extension get_compressions is_compression
        get_hash get_hashes is_hash
        get_mds_encoded_size get_mds_encodings is_mds_encoding mds_decode mds_encode
        bytes_to_int number_abbrev_to_int clean_stale_shared_memory reader_from_json""",
    "loader": "StreamingDataLoader",
    "local": "LocalDataset",
    "merge": "merge_index",
    "stream": "Stream",
    "writer": "MDSWriter JSONWriter CSVWriter TSVWriter XSVWriter",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_extra("data", "trainwright.data", "numpy")
    if name == "StreamingDataLoader":
        require_extra("train", name, "torch")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
