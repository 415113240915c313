"""Any rank but the first: it computes its share of each step that the leader announces."""

import ctypes
import json
import logging
import os
import signal
import sys
import threading
from typing import TYPE_CHECKING, NoReturn

from fp8_format.errors import printable

from ..settings import Settings

if TYPE_CHECKING:
    from ..parallel.ranks import Ranks

_PR_SET_PDEATHSIG = 1


def follow(settings: Settings, ranks: "Ranks", quiet: bool) -> None:
    """`quiet` leaves the reason for a failure to the leader, whose log this process shares."""
    from fp8_format.checkpoint.validation import open_checkpoint

    from .model_runner import ModelRunner

    def leave(reason: str) -> NoReturn:
        if not quiet:
            print(f"error: {printable(reason)}", file=sys.stderr, flush=True)
        os._exit(1)  # the main thread may be blocked in a collective

    ranks.on_failure = leave
    logging.disable(logging.WARNING)  # the leader gives the same warnings
    with ranks.together(timed=False):
        runner = ModelRunner(open_checkpoint(settings.model, settings.revision), settings, ranks)
        while step := ranks.next_step():
            runner.compute(step)
    runner.close()


def main() -> None:
    def exit_with_the_leader() -> None:
        while os.read(0, 1):
            pass
        os._exit(1)

    for number in (signal.SIGTERM, signal.SIGINT):  # a supervisor may signal every process, and the leader must drain
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":  # a stopped worker is woken by the leader's death, and so sees its stdin close
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)
    line = sys.stdin.readline()
    if not line:  # the leader is gone already
        sys.exit(1)
    rank, port, values = json.loads(line)
    threading.Thread(target=exit_with_the_leader, daemon=True).start()
    from ..parallel.launch import join_leader

    settings = Settings(**values)
    follow(settings, join_leader(settings, rank, port), quiet=True)


if __name__ == "__main__":
    main()
