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
from typing import NoReturn

from .errors import FormatError, Fp8KitError, printable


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


def run_command(main: Callable[[], int | None]) -> NoReturn:
    """Run a command's `main`: logs go to stderr, and a user's mistake ends in a message, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's text may be beyond the terminal's encoding
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    for package in ("fp8_format", "fp8_kernels", "quantize", "serve"):
        logging.getLogger(package).addHandler(handler)
        logging.getLogger(package).setLevel(logging.INFO)
        logging.getLogger(package).propagate = False
    try:
        sys.exit(main())
    except FormatError as error:
        sys.exit(f"error: {error}")
    except (Fp8KitError, OSError) as error:
        sys.exit(f"error: {printable(error)}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)


def launch(package: str) -> NoReturn:
    """Run a package's `cli.main`. In a checkout, it works without activating the .venv that make built."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "safetensors"))):
        venv = Path(__file__).resolve().parents[1] / ".venv"
        python = str(venv / "bin/python")
        if not os.path.exists(python) or Path(sys.prefix).resolve() == venv.resolve():
            sys.exit("error: fp8kit is not installed for this Python: run `make setup`, or `pip install .`")
        print(f"using {venv}", file=sys.stderr, flush=True)
        os.execv(python, [python, "-m", package, *sys.argv[1:]])
    if importlib.util.find_spec("fp8_kernels") is None:  # a checkout that is not installed
        sys.path.append(str(Path(__file__).resolve().parents[1] / "kernels"))
    run_command(lambda: importlib.import_module(f"{package}.cli").main())
