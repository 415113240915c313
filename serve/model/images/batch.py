"""A step that has images in it. Such a step is never replayed, so one without them pays nothing for them."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from fp8_kernels.operands import Batch


@dataclass(frozen=True, kw_only=True)
class ImageBatch(Batch):
    replaced: Tensor  # [k] int64 tokens
    rows: Tensor  # [1 + inner layers, k, width]
    image_horizons: Tensor | None  # the `horizons` of the layers that look both ways
    places: Tensor | None  # [axes, T] int64 positions of the rotation, if it has several
    rotations: Mapping[int, Tensor]  # by the id of a rotary table: a row for each token, in that table's place
