"""Ends a command on Ctrl-C or SIGTERM: promptly, and in one line."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from ..errors import printable

GRACE_SECONDS = 3.0  # for tidying up; whatever a command writes also survives a kill


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """Either signal raises KeyboardInterrupt, unless the body has put its own handler in place, as a server does."""
    received: list[int] = []
    leaving = threading.Lock()

    def interrupt(number: int, _frame: object) -> None:
        received.append(number)
        if len(received) == 1:  # make passes on a signal that we also get, which must not cut the tidying short
            raise KeyboardInterrupt

    def leave(number: int, notes: list[str]) -> NoReturn:
        line = printable(": ".join(["interrupted" if number == signal.SIGINT else "terminated", *notes]))
        leaving.acquire()
        with contextlib.suppress(OSError):
            os.write(2, os.fsencode(f"\n{line}\n" if os.isatty(2) else f"{line}\n"))
        os._exit(128 + number)  # an ordinary exit would wait for threads that download or compute

    def enforce() -> None:
        """Python runs a handler only between bytecodes, and a library may swallow the exception or wait on threads."""
        while signal.getsignal(number := os.read(reader, 1)[0]) is not interrupt:
            pass
        time.sleep(GRACE_SECONDS)
        leave(number, [])

    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    threading.Thread(target=enforce, name="stopping", daemon=True).start()
    try:
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) is not signal.SIG_IGN:  # a shell's background job ignores Ctrl-C
                signal.signal(number, interrupt)
        yield
    except BaseException as error:  # an interrupted import comes out as any kind of error
        if received or isinstance(error, KeyboardInterrupt):
            leave(received[0] if received else signal.SIGINT, getattr(error, "__notes__", []))
        raise
    finally:
        received.append(0)  # the work is over, and an exception in an exit handler would print a traceback
