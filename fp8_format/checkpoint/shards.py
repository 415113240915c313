"""Writes safetensors shards in place: the headers first, then each tensor whenever it is ready.

The safetensors library wants a whole shard in memory. Here the list of tensors is known before
any is computed, so memory holds one tensor, threads write side by side, and a run can resume.
"""

import json
import os
import struct
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ..files.storage import DTYPES, Entry, torch_dtype
from ..files.text_files import write_json

SHARD_BYTES = 5_000_000_000


class Shards:
    def __init__(self, folder: Path, tensors: list[Entry]) -> None:
        """Creates the files, or reopens those of an interrupted run with the same list."""
        groups: list[list[Entry]] = [[]]
        filled = 0
        for entry in tensors:
            if filled and filled + entry.nbytes > SHARD_BYTES:
                groups, filled = [*groups, []], 0
            groups[-1].append(entry)
            filled += entry.nbytes
        self._entries: dict[str, Entry] = {}
        self.unwritten = {entry.name: entry.nbytes for entry in tensors}  # bytes still to come
        paths = [folder / f"model-{number + 1:05}-of-{len(groups):05}.safetensors" for number in range(len(groups))]
        sizes = [path.exists() and path.stat().st_size for path in paths]
        for path, group in zip(paths, groups, strict=True):
            self._create(path, group)
        self.reopened = sizes == [path.stat().st_size for path in paths]
        self.paths = [*paths, folder / "model.safetensors.index.json"]
        files = {name: entry.path.name for name, entry in sorted(self._entries.items()) if entry.path}
        index = {"metadata": {"total_size": sum(self.unwritten.values())}, "weight_map": files}
        write_json(self.paths[-1], index)

    def write(self, name: str, tensor: Tensor, first_row: int | None = None) -> None:
        """The whole tensor, or some of its rows, converted to the listed dtype."""
        entry = self._entries[name]
        if first_row is not None:
            entry = entry.rows(first_row, first_row + len(tensor))
        assert entry.path is not None
        data = tensor.to("cpu", torch_dtype(entry.dtype)).reshape(entry.shape).contiguous()
        with entry.path.open("r+b") as file:
            file.seek(entry.offset)
            file.write(data.reshape(-1).view(torch.uint8).numpy().data)
        self.unwritten[name] -= entry.nbytes

    def move(self, folder: Path) -> dict[str, Entry]:
        """Takes the files elsewhere, and says where each tensor now lies. Nothing more can be written."""
        for path in self.paths:
            path.rename(folder / path.name)
        return {
            name: replace(entry, path=folder / entry.path.name) for name, entry in self._entries.items() if entry.path
        }

    def _create(self, path: Path, group: list[Entry]) -> None:
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        offsets, end = {}, 0
        for entry in sorted(group, key=lambda entry: -DTYPES[entry.dtype][1]):  # keeps every tensor aligned
            offsets[entry.name] = end
            header[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [end, end + entry.nbytes]}
            end += entry.nbytes
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(8 + len(text) + end)
        for entry in group:
            self._entries[entry.name] = replace(entry, path=path, offset=8 + len(text) + offsets[entry.name])
