"""Chat with a model in the terminal. Ctrl-D leaves, and /clear starts a new conversation."""

import sys
from typing import TYPE_CHECKING, Any

from fp8_format.errors import Fp8KitError, printable
from fp8_format.process.command import Parser

from ..cli import print_answer
from ..flags import add_engine_flags, read_settings
from ..params import SamplingParams

if TYPE_CHECKING:
    from ..engine.core import Engine


def main() -> None:
    parser = Parser("fp8kit chat", __doc__)
    parser.prog = sys.argv[0]
    add_engine_flags(parser)
    parser.add_argument("--system-prompt", metavar="TEXT")
    parser.add_argument("--temperature", type=float, help="default: the model's")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="of an answer (default: the rest of the context)")
    args = parser.parse_args()
    settings, params = read_settings(args), SamplingParams(temperature=args.temperature, max_tokens=args.max_tokens)
    from ..engine.core import Engine

    converse(Engine(settings), [{"role": "system", "content": args.system_prompt}] * bool(args.system_prompt), params)


def converse(engine: "Engine", start: list[dict[str, Any]], params: SamplingParams) -> None:
    engine.prompts.tokenizer.render_chat([*start, {"role": "user", "content": "Hello"}])  # raises if it cannot chat
    messages = start
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip() in ("", "/clear"):
            messages = start if line.strip() else messages
            continue
        asked = [*messages, {"role": "user", "content": line.strip()}]
        try:
            (generation,) = engine.prompts.chat(asked, params)
        except Fp8KitError as error:
            print(f"error: {printable(str(error))}; /clear starts again", file=sys.stderr)
        else:
            messages = [*asked, {"role": "assistant", "content": print_answer(engine, generation)}]
