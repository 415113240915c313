"""Errors that a user can mend, and how the commands show them."""

import argparse
import logging
import re
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn


class Fp8KitError(ValueError):
    """Bad input. The message names the cause and, where there is one, the remedy."""


class FormatError(Fp8KitError):
    """Everything that is wrong with one checkpoint."""

    def __init__(self, model: str, faults: Sequence[str]) -> None:
        self.faults = [printable(fault) for fault in faults]
        if len(faults) == 1:
            super().__init__(f"{model}: {self.faults[0]}")
        else:
            super().__init__("\n  ".join([f"{model} has {len(faults)} faults:", *self.faults]))


def printable(text: object) -> str:
    """One line with no control characters, so that a file's text cannot drive the terminal or forge a log."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: repr(found[0])[1:-1], str(text))


def first_line(error: BaseException) -> str:
    """A library's error, cut down to be quoted in ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]


def some(names: Sequence[str], shown: int = 3) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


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
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    for package in ("fp8_format", "fp8_kernels", "quantize", "serve", "__main__"):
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
