"""The one definition of an FP8 checkpoint, shared by the writer and the reader.

Headers are read and checked without importing torch or transformers.
"""

from .errors import Fp8KitError

__all__ = ["Fp8KitError"]
