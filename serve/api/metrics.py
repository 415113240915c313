"""Prometheus metrics. The names follow vLLM's, under the prefix fp8kit."""

import logging
import time
from collections.abc import Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from ..engine.core import Engine

logger = logging.getLogger(__name__)

REPORT_SECONDS = 10
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_LONG = (*_SECONDS, 240, 480, 960, 1920, 7680)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="fp8kit", registry=registry)
        histogram = partial(Histogram, namespace="fp8kit", registry=registry, buckets=_SECONDS)
        self.first_token = histogram("time_to_first_token_seconds", "From arrival to the first token")
        self.next_token = histogram("inter_token_latency_seconds", "From one token to the next")
        self.latency = histogram("e2e_request_latency_seconds", "From arrival to the last token", buckets=_LONG)
        self.succeeded = counter("request_success", "Sequences that were answered", ["finished_reason"])
        for reason in ("stop", "length"):  # a series that starts at 1 loses its first from every rate
            self.succeeded.labels(reason)
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens admitted")
        self.generation_tokens = counter("generation_tokens", "Tokens generated")
        # Anyone may read these, so they count only what clients are told: a stranger's hit would confirm a guess.
        self.cache_queries = counter("prefix_cache_queries", "Prompt tokens of clients that are told of cached ones")
        self.cache_hits = counter("prefix_cache_hits", "Those that the prefix cache supplied")
        self.ended = counter("sequences_ended", "Sequences, by how they ended", ["reason"])
        self.rejected = counter("requests_rejected", "Requests refused because the queue was full")
        self.http_errors = counter(
            "http_errors", "Responses with a status of 400 or more; 499 is a client that left", ["status"]
        )
        self._scheduler = scheduler = engine.scheduler
        self._reported = time.monotonic(), 0.0, 0.0
        registry.register(_Totals(engine))
        for name, meaning, read in (
            ("num_requests_running", "Sequences in the batch", lambda: len(scheduler.running)),
            ("num_requests_waiting", "Sequences in the queue", lambda: len(scheduler.waiting)),
            (
                "kv_cache_usage_perc",
                "Share of the KV cache in use, 0 to 1",
                lambda: scheduler.cache.used / scheduler.cache.total,
            ),
        ):
            Gauge(name, meaning, namespace="fp8kit", registry=registry).set_function(read)

    def report(self) -> None:
        """Logs the throughput, at most once in a while, and not while idle."""
        (then, *before), now, scheduler = self._reported, time.monotonic(), self._scheduler
        if now - then < REPORT_SECONDS:
            return
        prompt, generated = (
            self.registry.get_sample_value(f"fp8kit_{kind}_tokens_total") or 0.0 for kind in ("prompt", "generation")
        )
        self._reported = now, prompt, generated
        if [prompt, generated] != before or scheduler.running:
            rates = (prompt - before[0]) / (now - then), (generated - before[1]) / (now - then)
            state = len(scheduler.running), len(scheduler.waiting), 100 * scheduler.cache.used / scheduler.cache.total
            reused = 100 * scheduler.reused_tokens / max(scheduler.admitted_tokens, 1)
            line = "prompts %.1f tokens/s, answers %.1f tokens/s, %d running, %d waiting, cache %.1f%%, reused %.1f%%"
            logger.info(line, *rates, *state, reused)


class _Totals(Collector):
    """The engine's counts."""

    def __init__(self, engine: Engine) -> None:
        self._scheduler, self._speculator = engine.scheduler, engine.speculator

    def collect(self) -> Iterator[CounterMetricFamily]:
        yield CounterMetricFamily("fp8kit_num_preemptions", "Preemptions", self._scheduler.preemptions)
        if speculator := self._speculator:
            for name, meaning, count in (
                ("drafts", "Times that a sequence's next tokens were guessed", speculator.drafts),
                ("draft_tokens", "Tokens guessed", speculator.guessed),
                ("accepted_tokens", "Guessed tokens that were right", speculator.accepted),
            ):
                yield CounterMetricFamily(f"fp8kit_spec_decode_num_{name}", meaning, count)
