"""Joins the event loop to the engine's thread. Each side owns its state, and they only pass messages."""

import asyncio
import contextlib
import logging
import queue
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fp8_format.errors import first_line
from fp8_format.process.heap import release_heap

from ..engine.core import Engine
from ..engine.generation import Generation, Update
from .errors import ApiError
from .metrics import Metrics

logger = logging.getLogger(__name__)

# Tokens that follow faster than this share a chunk: waking the event loop takes a core from the kernels.
_GATHER_SECONDS = 0.025

Inbox = asyncio.Queue[Update]


@dataclass
class _Open:
    inbox: Inbox
    arrival: float
    since: float  # its arrival, then its latest token
    count_cached: bool  # its cached tokens may show in the metrics, and do not yet
    begun: bool = False


class Bridge:
    def __init__(self, engine: Engine, max_queued: int) -> None:
        self.engine, self.metrics = engine, Metrics(engine)
        self.capacity = engine.scheduler.max_sequences + max_queued
        self.failure: str | None = None  # why no more work is taken
        # Not SimpleQueue: on Python 3.11 its timed wait never ends if a signal interrupts it past its deadline.
        self._commands: queue.Queue[tuple[Callable[[Generation], None], list[Generation]]] = queue.Queue()
        self._open: dict[Generation, _Open] = {}
        self._loop: asyncio.AbstractEventLoop | None = None

    def check_room(self, count: int) -> None:
        if self.failure:
            raise ApiError(503, self.failure)
        if count > self.capacity:
            raise ApiError(400, f"this server holds {self.capacity} sequences at once, and the request has {count}")
        if len(self._open) + count > self.capacity:
            self.metrics.rejected.inc()
            raise ApiError(429, "the queue is full: try again shortly", code="rate_limit_exceeded")

    # On the event loop.

    @contextlib.contextmanager
    def submit(self, generations: list[Generation], count_cached: bool = False) -> Iterator[Inbox]:
        """However the block is left, whatever is unfinished is aborted."""
        self.check_room(len(generations))
        self._loop = asyncio.get_running_loop()
        inbox: Inbox = asyncio.Queue()
        now = time.monotonic()
        self._open |= {generation: _Open(inbox, now, now, count_cached) for generation in generations}
        self.metrics.prompt_tokens.inc(sum(len(generation.prompt) for generation in generations))
        self._commands.put((self.engine.add, generations))
        try:
            yield inbox
        finally:
            if unfinished := [generation for generation in generations if self._open.pop(generation, None)]:
                self.metrics.ended.labels("abort").inc(len(unfinished))
                self._commands.put((self.engine.abort, unfinished))

    def _deliver(self, updates: list[tuple[float, Update]]) -> None:
        metrics = self.metrics
        # A step's tokens share its time.
        in_step = Counter((now, update.generation) for now, update in updates if update.token is not None)
        for now, update in updates:
            if (entry := self._open.get(update.generation)) is None:
                continue
            entry.inbox.put_nowait(update)
            if entry.count_cached and not update.error:
                entry.count_cached = False
                metrics.cache_queries.inc(len(update.generation.prompt))
                metrics.cache_hits.inc(update.generation.cached_tokens or 0)
            if update.token is not None:
                count = in_step.pop((now, update.generation), 0)
                if not entry.begun:
                    metrics.first_token.observe(now - entry.since)
                for _ in range(count - (not entry.begun)):
                    metrics.next_token.observe((now - entry.since) / count)
                metrics.generation_tokens.inc()
                entry.since, entry.begun = now, True
            if update.finish_reason:
                metrics.succeeded.labels(update.finish_reason).inc()
                metrics.latency.observe(now - entry.arrival)
            if update.last:
                del self._open[update.generation]
                metrics.ended.labels(update.finish_reason or "error").inc()

    # On the engine's thread.

    def run(self, keep_going: Callable[[], bool]) -> None:
        """Step the engine until `keep_going` says no, or until it fails."""
        held: list[tuple[float, Update]] = []  # with the time of their step
        due, worked = 0.0, False
        try:
            while keep_going():
                with contextlib.suppress(queue.Empty):
                    while True:
                        command, generations = self._commands.get(block=not self.engine.busy, timeout=0.1)
                        for generation in generations:
                            command(generation)
                        due = 0.0  # a first token goes at once
                if worked and not self.engine.busy:  # nothing has come for a whole timeout
                    release_heap()  # a batch's logits leave holes in the heap, tens of megabytes each
                worked = self.engine.busy
                updates, now = self.engine.step(), time.monotonic()
                held += [(now, update) for update in updates]
                if held and (now >= due or any(update.last for update in updates)):
                    self._on_loop(self._deliver, held)
                    held, due = [], now + _GATHER_SECONDS
        except Exception as error:
            if not self.failure:  # otherwise the cause has been told already
                logger.exception("the engine has died")
                self.fail(f"the engine has died: {first_line(error)}")

    def fail(self, reason: str) -> None:
        """Tell every open request, and refuse new ones."""
        self.failure = reason
        self._on_loop(lambda: self._deliver([(0.0, Update(generation, error=reason)) for generation in self._open]))

    def _on_loop(self, function: Callable[..., None], *arguments: object) -> None:
        if self._loop:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(function, *arguments)
