"""What every command shares: flags, logging, and a message in place of a traceback."""

import argparse
import importlib
import importlib.util
import io
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TextIO

from ..errors import Fp8KitError, file_errors, printable
from .stopping import stoppable


class Parser(argparse.ArgumentParser):
    def __init__(self, module: str, description: str | None) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(prog=f"python -m {module}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {printable(message)} (see --help)\n")


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return level + printable(record.message)


class _Stream(io.FileIO):
    """A standard stream whose reader may leave, or whose disk may fill. Losing the log is no reason to stop."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            with open(os.devnull, "wb") as nowhere:  # or what is buffered would fail again at exit
                os.dup2(nowhere.fileno(), self.fileno())
            if self.fileno() == 1:
                raise Fp8KitError(f"cannot write to standard output: {error.strerror}") from None
            return len(data)


def _guarded(stream: TextIO) -> TextIO:
    raw = io.BufferedWriter(_Stream(stream.fileno(), "w", closefd=False))
    # A model's text may be beyond the terminal's encoding.
    return io.TextIOWrapper(raw, stream.encoding, "backslashreplace", line_buffering=True)


def run_command(main: Callable[[], int | None]) -> NoReturn:
    """Run a command's `main`: logs go to stderr, and a user's mistake ends in a message, not a traceback."""
    sys.stdout, sys.stderr = (stream and _guarded(stream) for stream in (sys.stdout, sys.stderr))  # None if closed
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    for package in ("fp8_format", "fp8_kernels", "quantize", "serve"):
        logging.getLogger(package).addHandler(handler)
        logging.getLogger(package).setLevel(logging.INFO)
        logging.getLogger(package).propagate = False
    try:
        with stoppable(), file_errors():
            sys.exit(main())
    except Fp8KitError as error:
        sys.exit("; ".join([f"error: {error}", *map(printable, getattr(error, "__notes__", []))]))


def run_module(module: str) -> NoReturn:
    """Run a module's `main`. Ctrl-C is handled during its imports too, which take seconds."""
    run_command(lambda: importlib.import_module(module).main())


def launch(package: str) -> NoReturn:
    """Run a package's `cli.main`. In a checkout, it works without activating the .venv that make built."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "safetensors"))):
        venv = Path(__file__).resolve().parents[2] / ".venv"
        python = str(venv / "bin/python")
        if not os.path.exists(python) or Path(sys.prefix).resolve() == venv.resolve():
            sys.exit("error: fp8kit is not installed for this Python: run `make setup`, or `pip install .`")
        print(f"using {printable(venv)}", file=sys.stderr, flush=True)
        os.execv(python, [python, "-m", package, *sys.argv[1:]])
    if importlib.util.find_spec("fp8_kernels") is None:  # a checkout that is not installed
        sys.path.append(str(Path(__file__).resolve().parents[2] / "kernels"))
    run_module(f"{package}.cli")
