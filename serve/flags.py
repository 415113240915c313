"""The engine's flags, which `serve` and `chat` share. Where vLLM has a flag, ours takes the same words."""

import argparse
import logging
import re
from dataclasses import fields
from decimal import Decimal
from typing import Any

from fp8_format.process.command import Parser

from .settings import ALIASES, CHOICES, Settings
from .vllm_flags import add_vllm_flags, note_unused

logger = logging.getLogger(__name__)


def add_engine_flags(parser: Parser) -> None:
    parser.add_argument("--model", required=True, metavar="ID_OR_DIR", help="an FP8 or 16-bit checkpoint")
    parser.add_argument("--revision", help="of a hub model")
    add = parser.add_argument_group("engine").add_argument
    add("--backend", choices=CHOICES["backend"], help="auto is Triton on a GPU, and the native kernels on a CPU")
    add("--model-impl", choices=CHOICES["model_impl"], help="auto is the native decoder wherever it can run the model")
    add("--weight-only", action="store_true", help="leave activations unquantized")
    add(
        "--dtype",
        type=_named,
        choices=CHOICES["dtype"],
        help="of activations; auto is the model's on a GPU, and float32 on a CPU",
    )
    add(
        "--kv-cache-dtype",
        type=_named,
        choices=CHOICES["kv_cache_dtype"],
        help="auto is FP8 only if the checkpoint asks for it; a float type switches that off",
    )
    add(
        "--kv-cache-memory-bytes",
        type=_size,
        metavar="N",
        help="per rank, such as 4G (default: sized from free memory)",
    )
    add("--gpu-memory-utilization", type=float, metavar="SHARE", help="default: 0.9")
    add(
        "--max-model-len",
        type=_length,
        metavar="N",
        help="such as 32k; auto, the default, is the model's context, or what the cache holds",
    )
    add("--max-num-seqs", type=int, metavar="N", help="sequences in a step (default: 256)")
    add(
        "--max-num-batched-tokens",
        type=_size,
        metavar="N",
        help="tokens in a step (default: 512 on a CPU, 4096 on a GPU)",
    )
    add(
        "--tensor-parallel-size",
        "-tp",
        type=int,
        metavar="N",
        help="ranks to split the model over (default: 1, or torchrun's)",
    )
    add("--enforce-eager", action="store_true", help="do not replay steps as graphs")
    add("--chat-template", metavar="FILE_OR_TEXT", help="replaces the model's own")
    add("--default-chat-template-kwargs", metavar="JSON", help="the template's variables, unless a request sets them")
    add("--tool-call-parser", metavar="NAME", help="one of vLLM's names (default: found from the template)")
    add("--reasoning-parser", metavar="NAME", help="the same, or none")
    add(
        "--generation-config",
        metavar="FROM",
        help="of sampling defaults: auto is the model's (default), vllm is neutral ones, or a folder",
    )
    add("--override-generation-config", metavar="JSON", help='on top of those, such as {"temperature": 0.6}')
    add("--seed", type=int, help="for requests that have none")
    add("--enable-prefix-caching", action=argparse.BooleanOptionalAction, help="default: on")
    add(
        "--speculative-config",
        metavar="JSON",
        help='{"method": "ngram"} guesses tokens from the text so far, and null does not '
        "(default: on for the native decoder on one CPU rank)",
    )
    add = parser.add_argument_group("accepted for vLLM's sake").add_argument
    add("--quantization", "-q", choices=CHOICES["quantization"], help="only checks that the checkpoint is FP8")
    add("--enable-auto-tool-choice", action="store_true", help="it is always on")
    add("--trust-remote-code", action="store_true", help="no remote code runs, even so")
    add_vllm_flags(parser)


def read_settings(args: argparse.Namespace, **defaults: Any) -> Settings:
    if args.trust_remote_code:
        logger.warning("--trust-remote-code has no effect: fp8kit never runs a model's own code")
    note_unused(args)
    given = {field.name: value for field in fields(Settings) if (value := getattr(args, field.name)) is not None}
    return Settings(**defaults | given)


def _size(text: str) -> int:
    """As in vLLM, 1k is 1,000 and 1K is 1,024."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgt])|(\d+)([KMGT])", text.strip())
    if found:
        number, unit = found[1] or found[3], found[2] or found[4]
        base = 1000 if unit.islower() else 1024
        return int(Decimal(number) * base ** ("kmgt".index(unit.lower()) + 1))
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a size such as 4096, 25.6k (k, m, g: powers of 1000) or 32K (whole, in powers of 1024)"
        ) from None


def _length(text: str) -> int:
    return -1 if text.strip().lower() == "auto" else _size(text)


def _named(value: str) -> str:
    return ALIASES.get(value, value)
