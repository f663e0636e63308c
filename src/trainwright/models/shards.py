"""Write a model's weights as safetensors files, with one tensor in memory at a time."""

from __future__ import annotations

import json
import re
import shutil
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from trainwright.checkpoints.pickles import Read, Stored
from trainwright.checkpoints.stock import Tensors
from trainwright.findings import TrainwrightError
from trainwright.findings.text import counted, format_bytes

SHARD_BYTES = 5 * 10**9
_ROUNDED_AT_ONCE = 1 << 18
_HEADER_BYTES = 1 << 16  # Room that is left for a file's index, which is known only at its end.
_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class Conversion:
    """Of a checkpoint's tensors for `model`, which is a skeleton. Refuses any that do not fit.

    `tensors` names them as the model does, in its files or in memory.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tensors: Callable[[Read], Tensors],
        source: object,
        *,
        lacks_biases: bool = False,
    ) -> None:
        self._model, self._tensors = model, tensors
        try:
            given = dict(tensors(Stored.outline))
        except (RuntimeError, KeyError, ValueError) as error:
            raise _misfit(source, f"its tensors cannot be joined ({error})") from None
        every = model.state_dict(keep_vars=True)
        once = dict({id(t): (name, t) for name, t in reversed(every.items())}.values())
        in_files = self._as_in_files(once)
        self._is_renamed = _matches(once, given) > _matches(in_files, given)
        self._is_regrouped = self._is_renamed and _shapes(once) != _shapes(in_files)
        every, wanted = (every, once) if self._is_renamed else (self._as_in_files(every), in_files)
        self._zeros = {
            name: tensor.shape
            for name, tensor in wanted.items()
            if lacks_biases and name.endswith(".bias") and name not in given
        }
        self._tied = every.keys() - wanted.keys()
        _require_fit(
            source, {n: t for n, t in given.items() if n not in self._tied}, wanted, self._zeros
        )
        self._elements = sum(tensor.numel() for tensor in wanted.values())
        self.dtype = max(given.values(), key=torch.Tensor.numel).dtype

    def write(self, folder: Path, dtype: torch.dtype) -> None:
        require_space(folder, self._elements * dtype.itemsize)
        own = self._tensors(lambda stored: stored.read())
        zeros = ((name, torch.zeros(shape)) for name, shape in self._zeros.items())
        tensors: Iterable[tuple[str, torch.Tensor]] = (
            (name, rounded(name, tensor, dtype))
            for name, tensor in chain(own, zeros)
            if name not in self._tied
        )
        if self._is_renamed:  # Where files fuse what the model keeps apart, it lies in one block.
            cut = r"(?<=\.\d\.).*|(?<=\.\d\d\.).*|(?<=\.\d\d\d\.).*" if self._is_regrouped else "^$"
            groups = groupby(tensors, lambda item: re.sub(cut, "", item[0]))
            tensors = (
                item for _, group in groups for item in self._as_in_files(dict(group)).items()
            )
        write_shards(tensors, folder)

    def _as_in_files(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        with torch.no_grad():
            return dict(revert_weight_conversion(self._model, dict(tensors)))


def rounded(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """From fp32, up or down at random, the likelier the nearer. The name decides the draws.

    A model that began in 16 bits lies on their grid, so rounding to the nearest would undo every
    change of less than half a step. This keeps them on average, and moves nothing that is exact.
    """
    if not tensor.is_floating_point():
        return tensor
    result = tensor.to(dtype).contiguous()
    if tensor.dtype != torch.float32 or dtype.itemsize != 2:
        return result
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    pieces = (torch.split(each.flatten(), _ROUNDED_AT_ONCE) for each in (tensor, result))
    for exact, near in zip(*pieces, strict=True):
        if (error := exact - near).any():
            outward = (error * exact.sign()).sign().to(torch.int16)
            far = (near.view(torch.int16) + outward).view(dtype)
            draws = torch.rand(len(exact), generator=generator)
            near.copy_(far.where(draws < error / (far.float() - near), near))
    return result


def write_shards(tensors: Iterable[tuple[str, torch.Tensor]], folder: Path) -> None:
    """safetensors' own writer needs all of a file's tensors in memory at once."""
    shards = [_Shard(folder / "0")]
    for name, tensor in tensors:
        if not shards[-1].add(name, tensor):
            shards.append(_Shard(folder / str(len(shards))))
            shards[-1].add(name, tensor)
        del tensor  # Before the next is read.
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        shard.close(file := f"model{part}.safetensors")
        files |= dict.fromkeys(shard.entries, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(s.size for s in shards)}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


class _Shard:
    def __init__(self, path: Path) -> None:
        self.entries: dict[str, Any] = {}
        self.size = 0
        self._path = path
        self._room = _HEADER_BYTES - 64
        path.write_bytes(bytes(_HEADER_BYTES))

    def add(self, name: str, tensor: torch.Tensor) -> bool:
        """False if the tensor belongs in the next file. The format allows no gap to align it."""
        end = self.size + tensor.nbytes
        entry = {
            "dtype": _CODES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [self.size, end],
        }
        self._room -= len(json.dumps({name: entry}))
        if self.entries and (end > SHARD_BYTES or self._room < 0 or self.size % tensor.itemsize):
            return False
        with self._path.open("ab") as file:
            file.write(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)
        self.entries[name], self.size = entry, end
        return True

    def close(self, name: str) -> None:
        length = _HEADER_BYTES - 8
        header = json.dumps({"__metadata__": {"format": "pt"}, **self.entries}).encode()
        with self._path.open("r+b") as file:
            file.write(length.to_bytes(8, "little") + header.ljust(length))
        self._path.rename(self._path.with_name(name))


def require_space(folder: Path, needed: int) -> None:
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < needed:
        raise TrainwrightError(
            f"the model takes {format_bytes(needed)}, and {format_bytes(usage.free)} is free "
            f"in {folder.parent.parent}",
            cause="disk-full",
            fix="free some space, or export to another disk; TRAINWRIGHT_CACHE moves the cache",
        )


def _shapes(tensors: Mapping[str, torch.Tensor]) -> Counter[torch.Size]:
    return Counter(tensor.shape for tensor in tensors.values())


def _matches(wanted: Mapping[str, torch.Tensor], given: Mapping[str, torch.Tensor]) -> int:
    return sum(name in given and given[name].shape == t.shape for name, t in wanted.items())


def _require_fit(
    source: object,
    given: Mapping[str, torch.Tensor],
    wanted: Mapping[str, torch.Tensor],
    optional: Iterable[str],
) -> None:
    def shape(tensors: Mapping[str, torch.Tensor], name: str) -> object:
        return list(tensors[name].shape) if name in tensors else "absent"

    names = sorted({*given, *wanted}.difference(optional))
    if wrong := [name for name in names if shape(given, name) != shape(wanted, name)]:
        name, others = wrong[0], len(wrong) - 1
        raise _misfit(
            source,
            f"{name} is {shape(given, name)} there and {shape(wanted, name)} in the model"
            + (f", and so with {counted(others, 'other tensor')}" if others else ""),
        )


def _misfit(source: object, problem: str) -> TrainwrightError:
    return TrainwrightError(
        f"{source} does not fit the model that its config describes: {problem}",
        cause="checkpoint-mismatch",
        fix="see that all of its files are there, and give the config that it was trained with",
    )
