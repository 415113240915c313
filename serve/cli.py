"""Serve a model over the OpenAI API, answer one prompt, or tell whether it will fit."""

import argparse
import errno
import json
import os
import signal
import socket
from typing import Any

from fp8_format.errors import Fp8KitError, require
from fp8_format.process.command import Parser
from fp8_format.process.heap import starting_up

from .flags import add_engine_flags, read_settings
from .params import SamplingParams
from .sizes import parse_size


def parse_arguments() -> argparse.Namespace:
    parser = Parser("serve", __doc__)
    add = parser.add_argument
    add_engine_flags(parser)
    add("--prompt", metavar="TEXT", help="print one greedy answer instead of serving")
    add("--max-tokens", type=int, metavar="N", help="of that answer (default: 256)")
    add = parser.add_argument_group("will it fit?").add_argument
    add("--dry-run", action="store_true", help="count the memory from config.json, and load nothing")
    add(
        "--device-memory",
        type=parse_size,
        metavar="SIZE",
        help="plan for GPUs of this size, such as 80G, or with --backend cpu for so much RAM (default: this machine)",
    )
    add("--json", action="store_true", help="print the figures as JSON")
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1")
    add("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    several: dict[str, Any] = {"nargs": "+", "action": "append", "default": []}
    add("--api-key", metavar="KEY", help="any one opens /v1 (default: $FP8KIT_API_KEY and $VLLM_API_KEY)", **several)
    add("--served-model-name", metavar="NAME", help="one or more (default: the model as typed)", **several)
    add("--max-queued", type=int, default=2048, metavar="N", help="waiting sequences, beyond which 429 (default: 2048)")
    add(
        "--allowed-origins",
        type=_origins,
        default=[],
        metavar="LIST",
        help="for CORS: a JSON list, or with commas (default: none)",
    )
    add("--enable-log-requests", action=argparse.BooleanOptionalAction, default=True, help="a line for each request")
    add("--disable-log-requests", action="store_false", dest="enable_log_requests", help="log none")
    parser.model_group.required = False  # a list may have swallowed it
    args = parser.parse_args()
    if args.model is None:
        args.model = _take_model(parser, [*args.api_key, *args.served_model_name, args.allowed_media_domains or []])
    args.api_key = args.api_key[-1] if args.api_key else _keys_from_environment()
    args.served_model_name = args.served_model_name[-1] if args.served_model_name else [args.model]
    if args.max_tokens is not None and args.prompt is None:
        parser.error("--max-tokens goes with --prompt; a request to the server gives its own")
    _check_dry_run_flags(parser, args)
    if args.max_queued < 0 or not 0 <= args.port <= 65535:
        parser.error("--max-queued cannot be negative, and --port must be from 0 to 65535")
    if not all(key.strip() for key in args.api_key):
        parser.error("the API key is empty, which would leave the API unguarded")
    return args


def _check_dry_run_flags(parser: Parser, args: argparse.Namespace) -> None:
    if not args.dry_run and (args.json or args.device_memory is not None):
        parser.error("--json and --device-memory go with --dry-run")
    if args.dry_run and args.prompt is not None:
        parser.error("--dry-run loads no weights, so it cannot answer a --prompt")
    if args.device_memory is not None and args.device_memory < 1024:  # gigabytes were meant
        parser.error(f"--device-memory is in bytes, and cannot be {args.device_memory}: give a unit, as in 80G")


def _take_model(parser: Parser, lists: list[list[str]]) -> str:
    """A bare model that follows a flag's values is the last of them."""
    longer = [words for words in lists if len(words) > 1]
    if not longer:
        parser.error("one of the arguments --model model is required")
    if len(longer) > 1:
        parser.error("the model cannot be told from the keys, names and hosts: put it first, or after --model")
    return longer[0].pop()


def _keys_from_environment() -> list[str]:
    keys = [os.environ["FP8KIT_API_KEY"]] if "FP8KIT_API_KEY" in os.environ else []
    if os.environ.get("VLLM_API_KEY"):  # to vLLM, an empty one is none
        keys.append(os.environ["VLLM_API_KEY"])
    return keys


def _origins(text: str) -> list[str]:
    return [*map(str, json.loads(text))] if text.startswith("[") else text.replace(" ", "").split(",")


def reserve_port(host: str, port: int) -> socket.socket:
    """Done first, so that a busy port does not cost a model load."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        remedy = "choose another with --port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "check --host"
        raise Fp8KitError(f"cannot listen on {host} port {port}: {error.strerror}; {remedy}") from None
    return listener


def main() -> int:
    args = parse_arguments()
    world = int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1
    if world > 1 and args.tensor_parallel_size not in (None, world):
        raise Fp8KitError(f"torchrun started {world} ranks, and --tensor-parallel-size is {args.tensor_parallel_size}")
    settings = read_settings(args, tensor_parallel_size=world)
    if args.dry_run:
        with starting_up():
            from .tools.dry_run import dry_run

            report = dry_run(settings, args.device_memory)
        print(report.as_json() if args.json else report)
        return 0
    params = SamplingParams(temperature=0, max_tokens=256 if args.max_tokens is None else args.max_tokens)
    ranks = None
    if world > 1:  # before anything that can fail, so that the other ranks notice if it does
        from .parallel.launch import join_torchrun
        from .runtime.worker import follow

        ranks = join_torchrun(settings)
        if ranks.rank:
            # torchrun signals every rank, and the leader needs this one while it drains.
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda *_: signal.alarm(30))
            follow(settings, ranks, quiet=False)
            return 0
    listener = None
    if args.prompt is None:
        require("the HTTP server (but not --prompt)", "fastapi", "pydantic", "uvicorn", "prometheus_client")
        listener = reserve_port(args.host, args.port)

    with starting_up():
        from .chat.frontend import open_model  # torch is imported only now that the flags are known to be sound

        frontend, engine = open_model(settings, ranks, streaming=listener is not None)
    if listener is None:
        from .chat.terminal import answer_once

        answer_once(frontend, engine, args.prompt, params)
        return 0
    with starting_up():
        from .api.server import Server

    names, keys, log = args.served_model_name, args.api_key, args.enable_log_requests
    return Server(frontend, engine, listener, names, args.max_queued, keys, args.allowed_origins, log).run()
