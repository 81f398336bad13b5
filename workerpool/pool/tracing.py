"""A span for each request, with its stages, in the caller's trace. It needs the extra `otel`."""

import logging
import os
import threading
import time

from workerpool.errors import loggable
from workerpool.pool.request import Request, State

log = logging.getLogger("workerpool")

FLUSH_SECONDS = 2  # A collector that is down must not hold up a stop.


class Tracer:
    """Spans are made when a request ends, from the times that it kept, so tracing costs its audio nothing."""

    def __init__(self) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        resource = Resource.create({"service.name": "workerpool"}).merge(OTELResourceDetector().detect())
        # Not the global provider, which belongs to the program that uses the Python API.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("workerpool")
        self._closing = threading.Thread(target=self._provider.shutdown, name="span-flusher", daemon=True)
        self._first_to_close = threading.Lock()

    def ended(self, request: Request) -> None:
        from opentelemetry import context, trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        epoch, times = time.time_ns() - time.monotonic_ns(), request.times

        def stamp(moment: float | None) -> int | None:
            return None if moment is None else epoch + round(moment * 1e9)

        headers = {"traceparent": request.traceparent or ""}
        caller = TraceContextTextMapPropagator().extract(headers, context.Context())
        span = self._tracer.start_span(
            "speech", caller, trace.SpanKind.SERVER, _attributes(request), start_time=stamp(times.arrived)
        )
        within = trace.set_span_in_context(span, caller)
        for stage, start, end in (
            ("queue", times.arrived, times.admitted),
            ("prefill", times.admitted, times.prefilled),
            ("generation", times.prefilled, times.ended),
        ):
            if start is not None:
                self._tracer.start_span(stage, within, start_time=stamp(start)).end(stamp(end or times.ended))
        if times.first_audio is not None:
            span.add_event("first_audio", timestamp=stamp(times.first_audio))
        if request.error and request.state is State.FAILED:
            span.set_attribute("error.type", request.error.code)
            span.set_status(trace.StatusCode.ERROR, loggable(request.error))
        span.end(stamp(times.ended))

    def close(self) -> None:
        """Send what is left."""
        with self._first_to_close:
            if self._closing.ident is None:
                self._closing.start()
        self._closing.join(FLUSH_SECONDS)


def configured_tracer() -> Tracer | None:
    """None unless OpenTelemetry's own variables name a collector."""

    def variable(name: str) -> str | None:
        return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")

    if not variable("ENDPOINT") or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    # A cluster may set these variables for every program, so warn of a bad one and serve anyway.
    if variable("PROTOCOL") not in (None, "", "http/protobuf"):
        log.warning("No spans are sent: set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, with the collector's HTTP port")
        return None
    try:
        return Tracer()
    except ImportError:
        log.warning("No spans are sent: run pip install '.[otel]' in workerpool's clone")
    except ValueError as error:
        log.warning("No spans are sent: check the OTEL_ variables (%s)", error)
    return None


def _attributes(request: Request) -> dict[str, str | int | float]:
    figures: dict[str, str | int | float] = {
        "request_id": request.request_id,
        "outcome": request.state.value,
        "stream": request.is_stream,
        "seed": request.seed,
        "text_bytes": request.text_bytes,
        "audio_seconds": request.duration,
        "crashes": request.crashes,
    }
    if request.owner:
        figures["key"] = request.owner
    return {f"workerpool.{name}": value for name, value in figures.items()}
