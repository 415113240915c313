"""A pytest plugin: the C core as built with AddressSanitizer, on buffers that end exactly where their data does."""

import os

import torch

from fp8_kernels.cpu import backend, library

library.FOLDER = library.Path(os.environ["SANITIZED_CORE"])
backend.Arena.empty = lambda _, shape, dtype: torch.empty(shape, dtype=dtype)
backend.lazy_zeros = lambda shape, dtype: torch.zeros(shape, dtype=dtype)
backend.CpuBackend._empty = lambda _, shape, dtype=torch.float32: torch.empty(shape, dtype=dtype)
