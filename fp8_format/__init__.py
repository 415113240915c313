"""The one definition of an FP8 checkpoint, shared by the writer and the reader.

torch and transformers are imported on first use, so that a command can refuse its flags at once.
"""

from .errors import Fp8KitError

__version__ = "0.1.0"  # of the whole distribution, here since every package may import this one
__all__ = ["Fp8KitError"]
