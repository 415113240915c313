"""Chat with a model in the terminal. /image PATH adds a picture, /clear starts again, and Ctrl-D leaves."""

import sys

from fp8_format.process.command import Parser

from ..flags import add_engine_flags, read_settings
from ..params import SamplingParams


def main() -> None:
    parser = Parser("fp8kit chat", __doc__)
    parser.prog = sys.argv[0]
    add_engine_flags(parser)
    parser.add_argument("--system-prompt", metavar="TEXT")
    parser.add_argument("--temperature", type=float, help="default: the model's")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="of an answer (default: the rest of the context)")
    args = parser.parse_args()
    settings, params = read_settings(args), SamplingParams(temperature=args.temperature, max_tokens=args.max_tokens)
    from ..chat.frontend import open_model
    from ..chat.terminal import converse

    converse(*open_model(settings), args.system_prompt, params)
