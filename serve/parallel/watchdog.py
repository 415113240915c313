"""Notices a rank that has died or stalled, even while this one is blocked in a collective."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Sequence

import torch.distributed as dist

from fp8_format.errors import Fp8KitError

_FAILURE_KEY = "failure"


def stall_seconds() -> float:
    """How long a rank may be silent. A step may take ten times as long."""
    try:
        return max(float(os.environ.get("FP8KIT_STALL_SECONDS", 30)), 1)
    except ValueError:
        raise Fp8KitError("FP8KIT_STALL_SECONDS must be a number") from None


class Watchdog:
    """Each rank counts up in the store. One thread talks to the store, which can block; another watches the clock."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        peers: Sequence[int],
        exited: Callable[[], str | None],
        alarm: Callable[[str], None],
    ) -> None:
        self._store, self._rank, self._exited, self._alarm = store, rank, exited, alarm
        self._limit = stall_seconds()
        self._heard = dict.fromkeys(peers, time.monotonic())
        self._news: str | None = None
        self._stopped = threading.Event()
        self.step_started = math.inf
        self._threads = [threading.Thread(target=loop, daemon=True) for loop in (self._exchange, self._watch)]
        for thread in self._threads:
            thread.start()

    def report(self, reason: str) -> None:
        """Tell the other ranks why this one is about to exit."""
        with contextlib.suppress(RuntimeError):
            self._store.compare_set(_FAILURE_KEY, "", f"rank {self._rank}: {reason}")

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(1)

    def _exchange(self) -> None:
        counts: dict[int, int] = {}
        while not self._stopped.wait(0.2):
            try:
                self._store.add(f"beat {self._rank}", 1)
                for peer in self._heard:
                    if (count := self._store.add(f"beat {peer}", 0)) != counts.get(peer):
                        counts[peer], self._heard[peer] = count, time.monotonic()
                if self._store.check([_FAILURE_KEY]):
                    self._news = self._store.get(_FAILURE_KEY).decode()
            except RuntimeError:
                self._news = "the connection to the other ranks was lost"
                return

    def _watch(self) -> None:
        exited = None
        while not self._stopped.wait(0.5):
            if reason := self._news or exited or self._overdue():
                return self._alarm(reason)
            exited = self._exited()  # acted on a turn later, so that the rank's own report can arrive first

    def _overdue(self) -> str | None:
        now = time.monotonic()
        for peer, heard in self._heard.items():
            if now - heard > self._limit:
                return f"rank {peer} was silent for {self._limit:g} s"
        return f"a step took over {10 * self._limit:g} s" if now - self.step_started > 10 * self._limit else None
