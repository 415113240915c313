"""What every command shares: flags, logging, and a message in place of a traceback."""

import argparse
import contextlib
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TextIO

from ..errors import Fp8KitError, file_errors, printable
from .stopping import stoppable


class Parser(argparse.ArgumentParser):
    def __init__(self, module: str, description: str | None) -> None:
        # The `fp8kit` command leaves the words that were typed, such as "fp8kit check", in argv[0].
        self.is_subcommand = sys.argv[0].endswith(f"fp8kit {module.rpartition('.')[2]}")
        prog = sys.argv[0] if self.is_subcommand else f"python -m {module}"
        # An abbreviation that works today would break when a flag is added.
        super().__init__(prog=prog, description=description, allow_abbrev=False)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        """Every command takes its model either bare or after --model."""
        if names not in (("model",), ("--model",)):
            return super().add_argument(*names, **options)
        options.pop("required", None)
        about = options.pop("help", "a hub id or a folder")
        self.model_group = either = self.add_mutually_exclusive_group(required=True)
        flag = either.add_argument("--model", help="another way to name the model", **options)
        either.add_argument("model", nargs="?", default=argparse.SUPPRESS, help=about, **options)
        return flag

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        return super().parse_args(list(self._respelled(sys.argv[1:] if args is None else args)), namespace)

    def _respelled(self, given: list[str]) -> Iterator[str]:
        """As in vLLM, an underscore stands for a dash, and `--flag.key value` sets a key of a flag that takes JSON.

        An unknown flag is named here, since argparse would take its value for the model and blame that.
        """
        known, words = self._option_string_actions, iter(given)
        objects: dict[str, dict[str, Any]] = {}
        for word in words:
            if word == "--":
                yield from (word, *words)
                return
            found = re.fullmatch(r"(--?[A-Za-z][\w-]*)(?:\.([\w.-]+))?(=.*)?", word, re.DOTALL)
            if not found or (word[:2] in known and found[1] not in known):  # such as -oOUT
                yield word
                continue
            flag, key, value = found[1].replace("_", "-"), found[2], found[3] or ""
            if flag not in known or (key and known[flag].metavar != "JSON"):
                self.error(f"unrecognized arguments: {word.partition('=')[0]}")
            if key:
                text = value[1:] if value else next(words, "")
                objects.setdefault(flag, {})
                try:
                    objects[flag][key] = json.loads(text)
                except ValueError:
                    objects[flag][key] = text
                value = f"={json.dumps(objects[flag])}"  # the last one counts, and has every key
            yield flag + value

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {printable(message)} (see {self.prog} --help)\n")


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return level + printable(record.message)


@contextlib.contextmanager
def _standard_streams() -> Iterator[None]:
    """A reader may leave, or a disk fill. Lost output is an error of one line, and a lost log is none."""
    if sys.stdout:  # None if it is closed
        # A model's text may be beyond the terminal's encoding. What a buffer fails to write, it keeps for the flush.
        options: dict[str, Any] = {"encoding": sys.stdout.encoding, "errors": "backslashreplace", "closefd": False}
        sys.stdout = open(sys.stdout.fileno(), "w", buffering=1, **options)  # noqa: SIM115
    try:
        yield
    finally:
        _flush(sys.stderr)
        if reason := _flush(sys.stdout):
            raise Fp8KitError(f"cannot write to standard output: {reason}")


def _flush(stream: TextIO | None) -> str | None:
    """Returns why that failed, if it did."""
    if stream is None:
        return None
    try:
        stream.flush()
    except OSError as error:
        with open(os.devnull, "wb") as nowhere:  # or what is buffered would fail again at exit
            os.dup2(nowhere.fileno(), stream.fileno())
        return error.strerror
    return None


def run_command(main: Callable[[], int | None]) -> NoReturn:
    """Run a command's `main`: logs go to stderr, and a user's mistake ends in a message, not a traceback.

    Slow imports belong inside `main`, where Ctrl-C ends in one line too.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    for package in ("fp8kit", "fp8_format", "fp8_kernels", "quantize", "serve"):
        logging.getLogger(package).addHandler(handler)
        logging.getLogger(package).setLevel(logging.INFO)
        logging.getLogger(package).propagate = False
    try:
        with stoppable(), file_errors(), _standard_streams():
            sys.exit(main())
    except Fp8KitError as error:
        sys.exit("; ".join([f"error: {error}", *map(printable, getattr(error, "__notes__", []))]))
