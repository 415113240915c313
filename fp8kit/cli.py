"""Quantize a Hugging Face language model to FP8, and serve it."""

import argparse
import sys
from typing import NoReturn

from fp8_format.process.command import Parser, run_command
from fp8_format.process.packages import load

from . import __version__

COMMANDS = {
    "quantize": ("quantize.cli", "write an FP8 checkpoint of a model"),
    "serve": ("serve.cli", "serve a model over the OpenAI API, or answer one prompt"),
    "chat": ("serve.tools.chat", "chat with a model in the terminal"),
    "check": ("quantize.check.examine", "explain a checkpoint, and say which engines would misread it"),
    "convert": ("quantize.convert.rewrite", "rewrite an FP8 checkpoint in the form that most engines load"),
    "evaluate": ("quantize.quality.evaluate", "measure how far a checkpoint is from its original"),
    "tune": ("serve.tools.tune", "find the fastest kernel tiles for a model on this GPU"),
}


def dispatch() -> int | None:
    parser = Parser("fp8kit", __doc__)
    parser.prog = "python -m fp8kit" if sys.argv[0].endswith(".py") else "fp8kit"
    parser.add_argument("--version", action="version", version=f"fp8kit {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", parser_class=argparse.ArgumentParser)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(sys.argv[1:2]).command  # the command parses the rest itself
    if name is None:
        parser.error(f"name a command: {', '.join(COMMANDS)}")
    sys.argv[:2] = [f"{parser.prog} {name}"]
    return load(COMMANDS[name][0]).main()


def main() -> NoReturn:
    run_command(dispatch)
