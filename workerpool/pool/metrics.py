"""What operators see: Prometheus metrics, and one log line a request. Neither holds users' text."""

import logging
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from workerpool.errors import EngineError, LimitReached, TTSError, loggable
from workerpool.messages import Stats
from workerpool.options import Options
from workerpool.pool.request import Request, State
from workerpool.pool.worker import Worker
from workerpool.version import __version__

log = logging.getLogger("workerpool")

SECONDS = (0.005, 0.01, 0.02, 0.04, 0.07, 0.1, 0.133, 0.2, 0.3, 0.5, 1, 2, 5, 10, 30, 120, 600)
ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
FACTORS = (0.02, 0.05, 0.1, 0.2, 0.5, 0.8, 1, 1.5, 2, 5, 10, 30)
ENDINGS = (State.DONE.value, State.FAILED.value, State.CANCELLED.value)


class Metrics(Collector):
    def __init__(self, workers: list[Worker], queue_size: Callable[[], int], spool_used: Callable[[], int]) -> None:
        self._workers, self._queue_size, self._spool_used = workers, queue_size, spool_used
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...] = SECONDS) -> Histogram:
            return Histogram(f"workerpool_{name}", meaning, buckets=buckets, registry=registry)

        self._queue_wait = histogram("queue_wait_seconds", "From arrival to the start of work")
        self._first_audio = histogram("first_audio_seconds", "From arrival to the first audio made")
        self._frame = histogram("frame_seconds", "One step of a batch")
        self._batch = histogram("batch_size", "Jobs in a step", ROWS)
        self._factor = histogram("real_time_factor", "Seconds of work for a second of audio", FACTORS)
        self._outcomes = Counter("workerpool_requests", "Requests by outcome", ["outcome"], registry=registry)
        self._cache = Counter("workerpool_voice_cache", "Voice prefix look-ups", ["result"], registry=registry)
        self._retakes = Counter("workerpool_retakes", "Generations that failed and were made again", registry=registry)

        def by_key(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"workerpool_key_{name}", meaning, ["key", *labels], registry=registry)

        self._key_outcomes = by_key("requests", "Requests by key and outcome", "outcome")
        self._key_characters = by_key("characters", "Characters charged to a key")
        self._key_audio = by_key("audio_seconds", "Audio made for a key")
        # A counter that first appears at 1 shows no increase, so an alert would miss it.
        for outcome in *ENDINGS, *_refusal_codes(TTSError):
            self._outcomes.labels(outcome)
        self.stepped(Stats())

    def stepped(self, stats: Stats) -> None:
        if stats.rows:
            self._frame.observe(stats.frame_seconds)
            self._batch.observe(stats.rows)
        self._cache.labels("hit").inc(stats.cache_hits)
        self._cache.labels("miss").inc(stats.cache_misses)

    def add_key(self, name: str) -> None:
        """Start its counters at 0. Here and below, `name` is a key's name, or empty for a caller with no key."""
        if name:
            for outcome in *ENDINGS, LimitReached.code:
                self._key_outcomes.labels(name, outcome)
            self._key_characters.labels(name)
            self._key_audio.labels(name)

    def charged(self, name: str, characters: int) -> None:
        if name:
            self._key_characters.labels(name).inc(characters)

    def refused(self, request_id: str, error: TTSError, name: str) -> None:
        """Log and count a request that never reached the queue. The message stays out: it may quote the text."""
        self._count(error.code, name)
        details = (f" option={error.param}" if error.param in Options.__struct_fields__ else "") + _key_field(name)
        log.info("request=%s outcome=refused status=%d code=%s%s", request_id, error.status, error.code, details)

    def ended(self, request: Request) -> None:
        times = request.times
        self._count(request.state.value, request.owner)
        if request.owner:
            self._key_audio.labels(request.owner).inc(request.duration)
        self._retakes.inc(request.retakes)
        if times.admitted is not None:
            self._queue_wait.observe(times.admitted - times.arrived)
        if times.first_audio is not None:
            self._first_audio.observe(times.first_audio - times.arrived)
        if request.ending and request.samples and request.gen_time is not None:
            self._factor.observe(request.gen_time / request.duration)
        log.info(
            "request=%s outcome=%s bytes=%d seed=%d audio_s=%.2f ttfb_ms=%s gen_s=%.2f %s%s",
            *(request.request_id, request.state.value, request.text_bytes, request.seed, request.duration),
            *(request.ttfb_ms, request.gen_time or 0),
            f"error={loggable(request.error)!r}" if request.error else f"finish={request.finish_reason}",
            _key_field(request.owner),
        )

    def _count(self, outcome: str, name: str) -> None:
        self._outcomes.labels(outcome).inc()
        if name:
            self._key_outcomes.labels(name, outcome).inc()

    def collect(self) -> Iterator[Metric]:
        build = GaugeMetricFamily("workerpool_build_info", "Always 1; the label is the version", labels=["version"])
        build.add_metric([__version__], 1)
        yield build
        yield GaugeMetricFamily("workerpool_queue_size", "Accepted requests that are not running", self._queue_size())
        yield GaugeMetricFamily("workerpool_spool_bytes", "The part of the spool's quota in use", self._spool_used())
        held = GaugeMetricFamily("workerpool_held_requests", "Requests that hold at least one slot", labels=["worker"])
        used = GaugeMetricFamily("workerpool_kv_used_positions", "KV in the blocks that jobs hold", labels=["worker"])
        total = GaugeMetricFamily("workerpool_kv_total_positions", "KV that the budget allows", labels=["worker"])
        restarts = CounterMetricFamily("workerpool_restarts", "Workers replaced", labels=["worker"])
        for worker in self._workers:
            label = [str(worker.id)]
            held.add_metric(label, len(worker.requests))
            used.add_metric(label, worker.stats.kv_used)
            total.add_metric(label, worker.stats.kv_total)
            restarts.add_metric(label, worker.restarts)
        yield from (held, used, total, restarts)


def _key_field(name: str) -> str:
    return f" key={name}" if name else ""


def _refusal_codes(kind: type[TTSError]) -> Iterator[str]:
    """Every code with which a request can be refused. Walking the subclasses also finds the HTTP front's."""
    if kind is not EngineError:
        yield kind.code
        for subclass in kind.__subclasses__():
            yield from _refusal_codes(subclass)
