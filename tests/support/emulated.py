"""A pytest plugin: the portable build's calls go to $EMULATED_CORE, a command that runs emulated_core.c."""

import ctypes
import os
import shlex
import struct
import subprocess

import torch

from fp8_kernels.cpu import backend

WORDS = 32
core = subprocess.Popen(shlex.split(os.environ["EMULATED_CORE"]), stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def call(self, op, **arguments):
    assert self.library.isa == "portable"
    words = list(struct.unpack(f"{WORDS}q", self.library.encoders[op].encode(arguments)))
    buffer_of, sizes = [-1] * WORDS, {}
    for index, value in enumerate(arguments.values(), 1):
        if isinstance(value, torch.Tensor) and words[index]:
            start = value.untyped_storage().data_ptr()
            sizes[start] = value.untyped_storage().nbytes()
            words[index], buffer_of[index] = words[index] - start, list(sizes).index(start)
    padded = [*sizes.values(), *[0] * WORDS][:WORDS]
    core.stdin.write(
        struct.pack(f"32s{1 + 3 * WORDS}q", op.encode(), torch.get_num_threads(), *words, *buffer_of, *padded)
    )
    buffers = [(ctypes.c_char * size).from_address(start) for start, size in sizes.items()]
    core.stdin.writelines(buffers)
    core.stdin.flush()
    for buffer in buffers:
        assert core.stdout.readinto(buffer) == len(buffer), "the emulated core has died"


backend.CpuBackend._call = call
backend.CpuBackend.graphs = False
backend.Arena.empty = lambda _, shape, dtype: torch.empty(shape, dtype=dtype)  # or all of it would be sent
