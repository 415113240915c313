"""Runs a job in a process of its own, so that a crash, a hang or a ruined CUDA context ends that job alone."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from fp8_format.errors import Fp8KitError, first_line

_GRACE = 5  # seconds to print its stack and end


class Failure(Exception):
    """What a job found wrong. It needs no traceback."""


def isolated(job: Callable[[], object], seconds: float, start_method: str) -> str | None:
    """Why it failed, if it did. Its temporary files are removed however it ends."""
    context: Any = multiprocessing.get_context(start_method)
    reader, writer = context.Pipe(duplex=False)
    with reader, writer, tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        process = context.Process(target=_run, args=(job, scratch, writer))
        process.start()
        try:
            process.join(seconds)
            hung = process.is_alive()
        finally:
            process.terminate()
            process.join(_GRACE)
            process.kill()
            process.join()
        if reader.poll():
            return str(reader.recv())
    if hung:
        return f"it was stopped after {seconds:g} s"
    if process.exitcode < 0:
        return f"its process died of {signal.Signals(-process.exitcode).name}"
    return f"its process exited with status {process.exitcode}" if process.exitcode else None


def _run(job: Callable[[], object], scratch: str, faults: Connection) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # shows where it hung
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # a crash flushes nothing
    tempfile.tempdir = os.environ["TMPDIR"] = scratch
    try:
        job()
    except Exception as error:
        if not isinstance(error, Failure | Fp8KitError):
            traceback.print_exc()
        faults.send(first_line(error)[:500])
