"""FP8 kernels, each three times behind one signature: Triton, native CPU and a torch reference."""

from .functional import PackedWeight, pack_weight, quantize_activations, scaled_mm

__all__ = ["PackedWeight", "pack_weight", "quantize_activations", "scaled_mm"]
