"""A checkpoint whose values are never read: by its files' headers if it has them, and otherwise by config.json."""

import copy
import logging
import zlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fp8_format.checkpoint.dialects import read_quant_config
from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.discovery.conversions import as_saved
from fp8_format.discovery.structure import structure_of
from fp8_format.errors import Fp8KitError, first_line
from fp8_format.files.source import Source, open_source
from fp8_format.files.storage import DTYPE_NAMES, E4M3, FLOATS, Entry, holds_weights, torch_dtype
from fp8_format.models.config import tensor_prefix, text_config
from fp8_format.models.inventory import Group, Matrix
from fp8_format.numerics.scheme import Scheme

logger = logging.getLogger(__name__)


class Unread(Entry):
    def tensor(self) -> Tensor:
        return torch.empty(self.shape, dtype=torch_dtype(self.dtype), device="meta")

    def scales(self) -> np.ndarray:
        """They differ within a tensor and between two, since a backend may keep equal ones once."""
        random = np.random.default_rng([zlib.crc32(self.name.encode()), self.offset])
        return 1 + random.random(self.size, dtype=np.float32)


def open_unread(model: str, revision: str | None) -> tuple[Checkpoint, bool]:
    """Also returns whether it rests on headers."""
    source = open_source(model, revision, headers_only=True)
    quant = read_quant_config(source)  # a format that cannot be served is refused at once
    headers = _headers(source)
    source.entries = headers or _as_transformers_saves(source)
    checkpoint = Checkpoint(source)
    if headers or not quant:
        return checkpoint, bool(headers)
    declared = in_fp8(checkpoint, lambda matrix, group: checkpoint.declared(matrix.name, group.name))
    if quant.kv_cache:
        scale = Unread("kv_scale", "F32", ())
        declared.kv_scales = {attention.name: (scale, scale) for attention in checkpoint.inventory.attentions}
    return declared, False


def in_fp8(checkpoint: Checkpoint, scheme_for: Callable[[Matrix, Group], Scheme | None]) -> Checkpoint:
    """A copy of a 16-bit one, in which each projection that is given a scheme is stored by it."""
    quantized = copy.copy(checkpoint)
    quantized.stored = stored = dict(checkpoint.stored)
    for group in (group for layer in checkpoint.inventory.layers for group in layer.groups):
        for matrix in group.members:
            scheme = scheme_for(matrix, group)
            if scheme is None:
                continue
            held = stored[matrix.name]
            scale = Unread(f"{matrix.name}.weight_scale", "F32", scheme.grid(matrix.rows, matrix.columns))
            held = replace(held, weight=replace(held.weight, dtype=E4M3), scheme=scheme, scale=scale)
            if scheme.activations == "static":
                held = replace(held, input_scale=Unread(f"{matrix.name}.input_scale", "F32", ()))
            stored[matrix.name] = held
    return quantized


def _headers(source: Source) -> dict[str, Entry]:
    if not holds_weights(source.names) and source.named_weights is None:
        return {}
    try:
        return {name: Unread(entry.name, entry.dtype, entry.shape) for name, entry in source.entries.items()}
    except Fp8KitError as error:
        logger.warning("config.json alone is used, since the weights' headers cannot be read: %s", first_line(error))
        return {}


def _as_transformers_saves(source: Source) -> dict[str, Entry]:
    """In the config's dtype. One that names none is taken to be bfloat16, as it is when served."""
    config = source.config | text_config(source.config)
    stated = DTYPE_NAMES.get(str(config.get("dtype") or config.get("torch_dtype")), "")
    floats = stated if stated in FLOATS else "BF16"
    prefix = tensor_prefix(source.config)
    entries: dict[str, Entry] = {}
    for name, tensor in as_saved(structure_of(source.config).model).items():
        dtype = floats if tensor.is_floating_point() else DTYPE_NAMES[str(tensor.dtype).removeprefix("torch.")]
        entries[prefix + name] = Unread(prefix + name, dtype, tuple(tensor.shape))
    return entries
