"""The working memory of a tower, which works while steps run and so needs its own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp8_format.models.processor import Prepared, Processor

_LARGEST_SIDE, _LEAST_SIDE = 4096, 64  # pixels. Processors scale a larger picture down
_USUAL_VALUES = 3 * 2048 * 2048  # that a processor makes of a large picture, where there is none to ask
# Rows that are alive at once for each patch, with the allocator's rounding: of the MLP's width, and of the tower's.
_WIDE_COPIES, _NARROW_COPIES = 4, 12


def largest_image(processor: Processor, length: int) -> Prepared:
    """That a context of this length can hold."""
    from PIL import Image

    side = _LARGEST_SIDE
    while True:
        prepared = processor.prepare(Image.new("RGB", (side, side)))
        if len(prepared.ids) <= length or side <= _LEAST_SIDE:
            return prepared
        side = side * 3 // 4


def estimated_bytes(config: Mapping[str, Any], image: Prepared | None, dtype: torch.dtype) -> int:
    """From the tower's widths. A trial on a CPU would take minutes."""
    values = _USUAL_VALUES
    if image:
        values = max(value.numel() for value in image.inputs.values() if isinstance(value, Tensor))
    vision = config.get("vision_config") or {}
    patch = _size(vision, "patch_size", 14)
    narrow = _size(vision, "hidden_size", 1024)
    wide = _size(vision, "intermediate_size", 4 * narrow)
    patches = values // (3 * patch**2)
    return (2 * values + patches * (_WIDE_COPIES * wide + _NARROW_COPIES * narrow)) * dtype.itemsize


def _size(config: Mapping[str, Any], key: str, usual: int) -> int:
    value = config.get(key)
    return value if isinstance(value, int) else usual
