"""Prometheus metrics. Workers report their timings with their results; only the gateway records."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from meanvc_core.errors import MeanVCError
from meanvc_service.problems import KINDS, kind_of

# Edges lie on the chunk deadlines (20 and 40 ms) and on a real-time factor of 1.
CHUNK_SECONDS = (0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.04, 0.07, 0.2, 1)
REQUEST_SECONDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)
FACTORS = (0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 2)
BATCHES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, about: str, buckets: Sequence[float]) -> Histogram:
            return Histogram(name, about, namespace="meanvc", registry=registry, buckets=buckets)

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(name, about, labels, namespace="meanvc", registry=registry)

        def gauge(name: str, about: str) -> Gauge:
            return Gauge(name, about, namespace="meanvc", registry=registry)

        self.chunk_latency = histogram(
            "chunk_latency_seconds", "Live audio, from its arrival to its sending.", CHUNK_SECONDS
        )
        self.queue_wait = histogram(
            "queue_wait_seconds", "The longest that a live step's audio waited.", CHUNK_SECONDS
        )
        self.step_time = histogram("step_seconds", "Time of a live engine step.", CHUNK_SECONDS)
        self.real_time_factor = histogram(
            "real_time_factor", "A live step's time over the length of its chunks.", FACTORS
        )
        self.batch_size = histogram("batch_size", "Streams in a live step.", BATCHES)
        self.first_audio = histogram(
            "first_audio_seconds",
            "From a stream's first audio in to its first out.",
            REQUEST_SECONDS,
        )
        self.enrolment_time = histogram(
            "enrolment_seconds", "From a complete upload to a stored voice.", REQUEST_SECONDS
        )
        self.open_streams = gauge("open_streams", "Streams open now.")
        self.load = gauge("load_streams", "What open streams cost, in default streams.")
        self.capacity = gauge("capacity_streams", "The load at which streams are refused.")
        self.refusals = counter("refusals", "Streams and jobs turned away.", "reason")
        self.gaps = counter("gaps", "Stretches of audio sent as silence.")
        self.cache_hits = counter("voice_cache_hits", "Voices found ready for this model.")
        self.cache_misses = counter("voice_cache_misses", "Voices made from their reference.")
        self.worker_restarts = counter(
            "worker_restarts", "Workers replaced after dying or hanging."
        )
        self.store_up = gauge("store_up", "1 while the voice store answers, and can keep voices.")
        self.store_losses = counter("store_losses", "Times that the voice store came back empty.")
        self.keys_stale = gauge("keys_stale", "1 while the file of keys cannot be read.")
        self._errors = counter("errors", "Errors told to clients.", "code")
        for kind in KINDS.values():
            self._errors.labels(kind.code)
        for reason in ("full", "draining", "busy"):
            self.refusals.labels(reason)

    def count_error(self, error: MeanVCError) -> None:
        self._errors.labels(kind_of(error).code).inc()
