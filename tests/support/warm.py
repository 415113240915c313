"""Runs a command in a fork of a process that has imported torch and transformers, which takes seconds each time.

The command still has its own process, streams and exit status, and imports fp8kit's modules afresh.
"""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["torch", "accelerate", "transformers.modeling_utils", "transformers.models.auto.tokenization_auto", "fastapi"]
)


def _read_at_import():
    return {name: value for name, value in os.environ.items() if name.startswith(("HF_", "OMP_NUM", "PYTHON"))}


_AT_START = _read_at_import()


def can_fork():
    """Not once a test has set a variable that the libraries have read already."""
    return _read_at_import() == _AT_START


def _main(module, arguments, folder, environment, streams):
    gc.freeze()
    for number, stream in enumerate(streams, 1):
        os.dup2(stream.fileno(), number)
        stream.close()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _read(pipe):
    with pipe, open(pipe.fileno(), closefd=False) as stream:
        return stream.read()


def run_forked(module, arguments, folder, timeout):
    """As `subprocess.run` of `python -m module`, with the output captured as text."""
    readers, writers = zip(*(_FORKS.Pipe(duplex=False) for _ in range(2)), strict=True)
    process = _FORKS.Process(target=_main, args=(module, arguments, folder, dict(os.environ), writers))
    process.start()
    for writer in writers:
        writer.close()
    with ThreadPoolExecutor(2) as pool:
        try:
            stdout, stderr = pool.map(_read, readers, timeout=timeout)
            process.join(timeout)
        finally:
            process.kill()
            process.join()
    return subprocess.CompletedProcess([module, *arguments], process.exitcode, stdout, stderr)
