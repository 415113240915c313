"""Prometheus metrics. The names follow vLLM's, under the prefix fp8kit."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ..engine.core import Engine

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="fp8kit", registry=registry)
        histogram = partial(Histogram, namespace="fp8kit", registry=registry, buckets=_SECONDS)
        self.first_token = histogram("time_to_first_token_seconds", "From arrival to the first token")
        self.next_token = histogram("inter_token_latency_seconds", "From one token to the next")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens admitted")
        self.generation_tokens = counter("generation_tokens", "Tokens generated")
        self.ended = counter("sequences_ended", "Sequences, by how they ended", ["reason"])
        self.rejected = counter("requests_rejected", "Requests refused because the queue was full")
        scheduler = engine.scheduler
        for name, meaning, read in (
            ("num_requests_running", "Sequences in the batch", lambda: len(scheduler.running)),
            ("num_requests_waiting", "Sequences in the queue", lambda: len(scheduler.waiting)),
            (
                "kv_cache_usage_perc",
                "Share of the KV cache in use, 0 to 1",
                lambda: scheduler.blocks.used / scheduler.blocks.total,
            ),
            ("num_preemptions", "Preemptions so far", lambda: scheduler.preemptions),
            ("prefix_cache_hits", "Tokens so far that a cached prefix supplied", lambda: scheduler.reused_tokens),
        ):
            Gauge(name, meaning, namespace="fp8kit", registry=registry).set_function(read)
