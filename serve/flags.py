"""The settings as flags, which `serve`, `chat` and `tune` share. Where vLLM has a flag, ours takes the same words."""

import argparse
import logging
from collections.abc import Callable
from typing import Any

from fp8_format.process.command import Parser

from .settings import ALIASES, FLAGS, Settings
from .vllm_flags import add_vllm_flags, note_unused

logger = logging.getLogger(__name__)


def add_engine_flags(parser: Parser) -> None:
    add_flag(parser.add_argument, "model")
    engine = parser.add_argument_group("engine")
    for name in FLAGS:
        if name != "model":
            add_flag(engine.add_argument, name)
    add = parser.add_argument_group("accepted for vLLM's sake").add_argument
    add("--enable-auto-tool-choice", action="store_true", help="it is always on")
    add("--trust-remote-code", action="store_true", help="no remote code runs, even so")
    add_vllm_flags(parser)


def add_flag(add_argument: Callable[..., object], name: str) -> None:
    """One setting's. Its value is None unless it is given."""
    flag = FLAGS[name]
    default = getattr(Settings, name, None)
    options: dict[str, Any] = {"help": flag.help}
    if default is True:
        options |= {"action": argparse.BooleanOptionalAction}
    elif default is False:
        options |= {"action": "store_true", "default": None}
    elif flag.choices:
        options |= {"choices": flag.choices, "type": _named}
    else:
        options |= {"metavar": flag.metavar, "type": flag.parse}
        if flag.several:
            options["nargs"] = "+"
        if isinstance(default, int | float):
            options["help"] += f" (default: {default})"
    names = ["--" + name.replace("_", "-")]
    if flag.short:
        names.append(flag.short)
    add_argument(*names, **options)


def read_settings(args: argparse.Namespace, **defaults: Any) -> Settings:
    if getattr(args, "trust_remote_code", False):
        logger.warning("--trust-remote-code has no effect: fp8kit never runs a model's own code")
    note_unused(args)
    given = {name: value for name, value in vars(args).items() if name in FLAGS and value is not None}
    return Settings(**defaults | given)


def _named(value: str) -> str:
    return ALIASES.get(value, value)
