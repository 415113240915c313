"""What transformers cannot load in FP8, and the config keys that make it load that rightly or else stop.

Left alone, it drops the scales that it has no place for, logs them as unexpected, and runs on wrong values.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..models.inventory import COMPRESSED_ONLY, CONV1D, ROW_SCALES_ONLY, Matrix
from ..numerics.scheme import BLOCK, Scheme
from .dialects import COMPRESSED_TENSORS, FP8_DIALECT

# transformers checks these keys and quotes a bad value, up to 48 characters. They mean nothing to vLLM.
STOP_KEYS = {COMPRESSED_TENSORS: "global_compression_ratio", FP8_DIALECT: "scale_fmt"}
STOP = "transformers would misread this FP8 checkpoint"


def steering(matrices: Sequence[Matrix], scheme: Scheme, dialect: str) -> dict[str, Any]:
    """Further keys for the quantization config of a checkpoint that has these matrices in FP8."""
    drops_every_scale = dialect == FP8_DIALECT and scheme.weights == "tensor"
    misread = (
        lacks_form(matrix, scheme, dialect, dequantize=True) or miscuts_blocks(matrix, scheme, dialect)
        for matrix in matrices
    )
    if drops_every_scale or any(misread):
        return {STOP_KEYS[dialect]: STOP}
    if any(matrix.caveat == CONV1D for matrix in matrices):
        return {"dequantize": True}
    return {}


def is_stopped(config: Mapping[str, Any]) -> bool:
    return any(config.get(key) == STOP for key in STOP_KEYS.values())


def lacks_form(matrix: Matrix, scheme: Scheme, dialect: str, dequantize: bool) -> bool:
    """With `dequantize` in the config it scales each weight as it is stored, whatever module holds it."""
    if matrix.caveat == ROW_SCALES_ONLY:
        return scheme.weights != "channel" or scheme.activations == "static"
    if matrix.caveat == COMPRESSED_ONLY:
        return dialect != COMPRESSED_TENSORS
    if matrix.caveat == CONV1D:  # it would want channel scales as [1, N], and vLLM wants them as [N, 1]
        return not (dequantize and dialect == COMPRESSED_TENSORS and scheme.weights == "tensor")
    return bool(matrix.caveat)


def miscuts_blocks(matrix: Matrix, scheme: Scheme, dialect: str) -> bool:
    """With no FP8 GPU it takes the blocks to be equal, and objects only if they cannot be: 192 becomes 96 and 96."""
    if dialect != FP8_DIALECT or scheme.weights != "block":
        return False
    sizes = (matrix.rows, matrix.columns)
    ragged = any(size > BLOCK and size % BLOCK for size in sizes)
    return ragged and all(size % math.ceil(size / BLOCK) == 0 for size in sizes)
