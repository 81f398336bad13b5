"""Spans as a collector receives them."""

import http.server
import itertools
import os
import sys
import threading

import pytest

from tests.http.stage import Stage, ask
from workerpool.messages import Failed
from workerpool.pool.tracing import configured_tracer

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
def collected(monkeypatch):
    """The exports that reach a collector on loopback."""
    if os.environ.get("CI") != "true":
        pytest.importorskip("opentelemetry.exporter.otlp.proto.http")
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    exports = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            exports.extend(ExportTraceServiceRequest.FromString(body).resource_spans)
            self.send_response(200)
            self.end_headers()

    monkeypatch.setattr("workerpool.pool.tracing.FLUSH_SECONDS", 60)
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield exports
        server.shutdown()


def spans_of(exports):
    return {span.name: span for export in exports for scope in export.scope_spans for span in scope.spans}


def attributes(holder):
    return {pair.key: pair.value.string_value for pair in holder.attributes}


def test_a_request_and_its_stages_join_the_callers_trace(collected):
    with Stage(prompted=False) as stage:
        reply = stage.call("/tts", {"text": "Private."}, {"traceparent": f"00-{TRACE}-{PARENT}-01"})
    spans = spans_of(collected)
    whole, stages = spans["speech"], [spans[name] for name in ("queue", "prefill", "generation")]
    assert {span.trace_id.hex() for span in spans.values()} == {TRACE}
    assert whole.parent_span_id.hex() == PARENT
    assert {span.parent_span_id for span in stages} == {whole.span_id}
    assert stages[0].start_time_unix_nano == whole.start_time_unix_nano < whole.end_time_unix_nano
    assert all(a.end_time_unix_nano == b.start_time_unix_nano for a, b in itertools.pairwise(stages))
    assert stages[-1].end_time_unix_nano == whole.end_time_unix_nano
    assert attributes(whole)["workerpool.request_id"] == reply.headers["X-Request-Id"]
    assert attributes(collected[0].resource)["service.name"] == "workerpool"
    assert "Private" not in str(collected)


def test_a_span_has_the_keys_name_and_not_the_key(collected):
    with Stage(prompted=False, api_key="sesame") as stage:
        assert stage.call("/tts", {"text": "Hi."}, {"xi-api-key": "sesame"}).status == 200
    assert attributes(spans_of(collected)["speech"])["workerpool.key"] == "default"
    assert "sesame" not in str(collected)


def test_a_failure_with_a_malformed_traceparent_gets_a_trace_of_its_own(collected, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "voice")
    with Stage() as stage:
        connection = ask(stage, headers={"traceparent": "nonsense"}, text="Hi.")
        stage.say(Failed(stage.job().id, "It broke."))
        assert connection.getresponse().status == 500
    spans = spans_of(collected)
    assert spans.keys() == {"speech", "queue"}
    assert (spans["speech"].parent_span_id, spans["speech"].status.message) == (b"", "It broke.")
    assert attributes(collected[0].resource)["service.name"] == "voice"


def test_a_trace_that_the_caller_does_not_sample_is_not_sent(collected):
    with Stage(prompted=False) as stage:
        assert stage.call("/tts", {"text": "Hi."}, {"traceparent": f"00-{TRACE}-{PARENT}-00"}).status == 200
    assert collected == []


@pytest.mark.parametrize(
    ("name", "value"),
    [("OTEL_EXPORTER_OTLP_ENDPOINT", ""), ("OTEL_TRACES_EXPORTER", "none"), ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")],
)
def test_nothing_is_traced_unless_asked_for(collected, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert configured_tracer() is None


def test_without_the_extra_it_says_what_to_install(collected, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    assert configured_tracer() is None
    assert "[otel]" in caplog.text
