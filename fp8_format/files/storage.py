"""Where each tensor lies in a model folder. Nothing is read until it is asked for."""

import json
import logging
import math
import mmap
import pickle
import struct
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import SafetensorError, safe_open

from ..errors import FormatError, Fp8KitError, first_line, some
from .text_files import read_json_object

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)

_INDEX = ".index.json"
# In transformers' order of preference.
_WEIGHT_FILES = ("model.safetensors", f"model.safetensors{_INDEX}", "pytorch_model.bin", f"pytorch_model.bin{_INDEX}")
E4M3 = "F8_E4M3"
FLOATS = ("BF16", "F16", "F32")
DTYPES = {  # safetensors' name: (torch's name, bytes)
    E4M3: ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "BF16": ("bfloat16", 2),
    "F16": ("float16", 2),
    "F32": ("float32", 4),
    "F64": ("float64", 8),
    "BOOL": ("bool", 1),
    "U8": ("uint8", 1),
    "I8": ("int8", 1),
    "I16": ("int16", 2),
    "I32": ("int32", 4),
    "I64": ("int64", 8),
}
DTYPE_NAMES = {torch_name: name for name, (torch_name, _) in DTYPES.items()}


def torch_dtype(name: str) -> "torch.dtype":
    import torch

    return getattr(torch, DTYPES[name][0])


@dataclass(frozen=True)
class Entry:
    """One stored tensor, or a part of one."""

    name: str  # as the file has it
    dtype: str
    shape: tuple[int, ...]
    path: Path | None = None  # None when only the header was fetched
    offset: int = 0  # bytes: from the start of a safetensors file, or of a pickled tensor
    strides: tuple[int, ...] = ()  # in elements, if it is not contiguous

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def itemsize(self) -> int:
        return DTYPES.get(self.dtype, ("", 1))[1]

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    def rows(self, start: int, stop: int) -> "Entry":
        stop = min(stop, self.shape[0])
        offset = self.offset + start * self.itemsize * (self.strides[0] if self.strides else self.size // self.shape[0])
        return replace(self, shape=(stop - start, *self.shape[1:]), offset=offset)

    def tensor(self) -> "torch.Tensor":
        """A private mapping: only the pages that are touched are read, and they go when it does."""
        import torch

        assert self.path is not None
        if not self.size:
            return torch.empty(self.shape, dtype=torch_dtype(self.dtype))
        if self.strides:
            span = 1 + sum((count - 1) * stride for count, stride in zip(self.shape, self.strides, strict=True))
            return replace(self, shape=(span,), strides=()).tensor().as_strided(self.shape, self.strides).contiguous()
        if self.path.suffix != ".safetensors":
            whole = _unpickle(self.path)[self.name].detach().reshape(-1)
            return whole[self.offset // whole.itemsize :][: self.size].view(self.shape)
        skip = self.offset % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            pages = mmap.mmap(file.fileno(), skip + self.nbytes, access=mmap.ACCESS_COPY, offset=self.offset - skip)
        return torch.frombuffer(pages, dtype=torch_dtype(self.dtype), offset=skip).view(self.shape)

    def scales(self) -> np.ndarray:
        """The values as flat float32, without torch. One byte is an exponent: 2^(byte - 127)."""
        assert self.path is not None
        if self.path.suffix != ".safetensors" or self.strides:
            raw = self.tensor().reshape(-1).view(torch_dtype("U8")).numpy()
        else:
            raw = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        if self.dtype == "BF16":
            return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        if self.dtype in FLOATS:
            return raw.view(DTYPES[self.dtype][0]).astype(np.float32)
        return (raw.astype(np.uint32) << 23).view(np.float32)


def holds_weights(names: Sequence[str]) -> bool:
    return any(name in names for name in _WEIGHT_FILES)


def choose_weights(model: str, names: Sequence[str], named: object) -> str:
    """The file or index that transformers would load, of a folder's `names`. `named` is the config's own choice."""
    if named is not None:
        if not (_inside(named) and str(named).endswith((".safetensors", f".safetensors{_INDEX}"))):
            raise Fp8KitError(f"{model}: transformers_weights is {named!r}, not a safetensors file inside the folder")
        return str(named)
    chosen = next((name for name in _WEIGHT_FILES if name in names), None)
    if chosen is None:
        others = sorted(name for name in names if name.endswith((".safetensors", ".gguf")) or "pytorch_model" in name)
        raise Fp8KitError(
            f"{model} holds no weights: expected model.safetensors or pytorch_model.bin, or an index of shards"
            + (f"; transformers does not load {some(others)} by default either" if others else "")
        )
    if chosen + _INDEX in names and any("-of-" in name for name in names):
        logger.warning("%s holds both %s and shards: as in transformers, the shards are not read", model, chosen)
    return chosen


def weight_files(folder: Path, chosen: str) -> list[str]:
    return sorted(set(_shard_names(folder / chosen).values())) if chosen.endswith(_INDEX) else [chosen]


def read_entries(folder: Path, chosen: str) -> dict[str, Entry]:
    path = folder / chosen
    return _read_shards(folder, _shard_names(path)) if chosen.endswith(_INDEX) else _read_file(path)


def _inside(name: object) -> bool:
    return isinstance(name, str) and not PurePosixPath(name).is_absolute() and ".." not in PurePosixPath(name).parts


def _shard_names(index: Path) -> dict[str, str]:
    """The index's map from tensor to file."""
    shards = read_json_object(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise Fp8KitError(f"{index} has no weight_map")
    for shard in shards.values():
        if not _inside(shard):
            raise Fp8KitError(f"{index} names the shard {shard!r}, which is not a file inside the folder")
    return shards


def _read_shards(folder: Path, shards: dict[str, str]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    faults = []
    for shard in sorted(set(shards.values())):
        try:
            held = _read_file(folder / shard)
        except Fp8KitError as error:
            faults.append(str(error))
            continue
        listed = [name for name, where in shards.items() if where == shard]
        faults += [f"{name}: the index puts it in {shard}, which lacks it" for name in listed if name not in held]
        faults += [
            f"{name}: stored in {shard}, but the index does not say so" for name in held if shards.get(name) != shard
        ]
        entries |= held
    if faults:
        raise FormatError(str(folder), faults)
    return entries


def _read_file(path: Path) -> dict[str, Entry]:
    if not path.is_file():
        raise Fp8KitError(f"{path} is missing: download or copy it again")
    with path.open("rb") as file:
        start = file.read(8)
        if start == b"version ":
            raise Fp8KitError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`")
        if path.suffix != ".safetensors":
            return {
                name: Entry(name, DTYPE_NAMES.get(str(value.dtype)[6:], str(value.dtype)), tuple(value.shape), path)
                for name, value in _unpickle(path).items()
            }
        try:
            safe_open(path, "numpy")  # checks the header against the file; it does not tell the offsets
        except SafetensorError as error:
            raise Fp8KitError(
                f"{path} is truncated or damaged ({first_line(error)}): download or copy it again"
            ) from None
        (length,) = struct.unpack("<Q", start)
        header = json.loads(file.read(length))
    return {
        name: Entry(name, info["dtype"], tuple(info["shape"]), path, 8 + length + info["data_offsets"][0])
        for name, info in header.items()
        if name != "__metadata__"
    }


def _unpickle(path: Path) -> dict[str, Any]:
    """A fresh mapping each time, so that its pages are released. Files from before torch 1.6 cannot be mapped."""
    import torch

    try:
        if zipfile.is_zipfile(path):
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        else:
            state = _load_unmappable(path, path.stat().st_mtime_ns)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, IndexError):
        state = None
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise Fp8KitError(f"{path} is truncated, or holds more than plain tensors: use a safetensors copy of the model")
    return state


@lru_cache(maxsize=1)
def _load_unmappable(path: Path, _modified: int) -> Any:
    import torch

    return torch.load(path, map_location="cpu", weights_only=True)
