"""Spans, sent by OpenTelemetry's real exporters to collectors on loopback."""

import contextlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tercet.core.protocol.errors import GenerationError
from tercet.frontend.http import tracing
from tercet.frontend.http.server_config import ServerConfig
from tercet.frontend.http.uvicorn_server import Server
from tests.frontend.http.test_several_models import shelf  # noqa: F401
from tests.helpers import wait_until

URL = "/v1/completions"
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"


class Collector(service.TraceServiceServicer):
    def __init__(self):
        self.exports, self.headers = [], {}
        self.may_answer = threading.Event()
        self.may_answer.set()

    def take(self, export, headers):
        self.exports.append(export)
        self.headers |= {name.lower(): value for name, value in headers}
        self.may_answer.wait(30)

    def Export(self, request, context):
        self.take(request, context.invocation_metadata())
        return messages.ExportTraceServiceResponse()

    @property
    def spans(self):
        """By their requests' ids."""
        groups = [group for export in self.exports for each in export.resource_spans for group in each.scope_spans]
        return {values(span)["gen_ai.request.id"]: span for group in groups for span in group.spans}

    @property
    def service_name(self):
        return values(self.exports[0].resource_spans[0].resource)["service.name"]


def values(owner):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in owner.attributes}


@contextlib.contextmanager
def over_grpc(collector):
    server = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(collector, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"grpc://127.0.0.1:{port}"
    server.stop(0).wait()


@contextlib.contextmanager
def over_http(collector):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                collector.take(messages.ExportTraceServiceRequest.FromString(body), self.headers.items())
            self.send_response_only(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def collector(request, monkeypatch):
    protocol = getattr(request, "param", "grpc")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")  # so only the server's end sends them
    if protocol != "grpc":
        monkeypatch.setenv(PROTOCOL, protocol)
    made = Collector()
    with (over_grpc if protocol == "grpc" else over_http)(made) as made.endpoint:
        yield made
        made.may_answer.set()


def send(server, request_id, path=URL, headers=None, **body):
    return server.post(path, json=body, headers={"x-request-id": request_id} | (headers or {}))


both_protocols = pytest.mark.parametrize("collector", ["grpc", "http/protobuf"], indirect=True)


@both_protocols
def test_each_models_requests_join_their_callers_traces(shelf, collector, monkeypatch):  # noqa: F811
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_HEADERS", "x-tenant=seven")
    with shelf.server("chat", "embedder", otlp_traces_endpoint=collector.endpoint) as server:
        context = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "vendor=1"}
        settings = {"max_tokens": 9, "temperature": 0.5, "top_p": 0.75}
        usage = send(server, "text", headers=context, prompt=["a b", "c"], **settings).json()["usage"]
        send(server, "vector", "/v1/embeddings", {"traceparent": "nonsense"}, input="a")
        send(server, "unsampled", headers={"traceparent": f"00-{TRACE}-{PARENT}-00"}, prompt="a")
        for path in ("/health", "/ready", "/metrics", "/stats"):
            server.get(path)
        assert not collector.exports
    assert collector.spans.keys() == {"text", "vector"}
    assert (collector.service_name, collector.headers["x-tenant"]) == ("tercet", "seven")
    span = collector.spans["text"]
    assert (span.trace_id.hex(), span.parent_span_id.hex(), span.trace_state) == (TRACE, PARENT, "vendor=1")
    assert (span.name, span.kind, span.status.code) == ("llm_request", Span.SPAN_KIND_SERVER, Status.STATUS_CODE_UNSET)
    found = values(span)
    expected = {f"gen_ai.request.{name}": value for name, value in (settings | {"n": 1}).items()}
    expected |= {f"gen_ai.usage.{name}": usage[name] for name in ("prompt_tokens", "completion_tokens")}
    expected |= {"gen_ai.response.model": "chat", "http.route": URL, "http.response.status_code": 200}
    assert found.items() >= expected.items()
    queue, prefill, decode, inference = (
        found[f"gen_ai.latency.time_in_{name}"]
        for name in ("queue", "model_prefill", "model_decode", "model_inference")
    )
    assert prefill + decode == pytest.approx(inference)
    assert 0 < queue + prefill < found["gen_ai.latency.time_to_first_token"] < found["gen_ai.latency.e2e"]
    assert (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9 == pytest.approx(found["gen_ai.latency.e2e"])
    vector = collector.spans["vector"]
    assert not vector.parent_span_id and values(vector)["gen_ai.response.model"] == "embedder"
    assert "gen_ai.request.n" not in values(vector)


def test_errors_are_marked_and_no_span_holds_a_callers_text(shelf, collector, monkeypatch, caplog):  # noqa: F811
    monkeypatch.setenv("OTEL_SERVICE_NAME", "mine")
    with shelf.server("chat", otlp_traces_endpoint=collector.endpoint, api_key=["secret"]) as server:
        send(server, "401", headers={"authorization": "Bearer secret2"}, prompt="secret")
        server.headers.update({"authorization": "Bearer secret", "baggage": "secret", "tracestate": "secret"})
        server.headers.update({"traceparent": f"00-{TRACE}-{PARENT}-01", "user-agent": "secret"})
        send(server, "good", f"{URL}?key=secret", prompt="secret", user="secret", stop="secret", cache_salt="secret")
        assert "secret" in send(server, "model", model="secret", prompt="a").text
        send(server, "400", prompt="a", truncation_side="secret")
        send(server, "path", "/secret")
        server.get("/v1/responses/secret", headers={"x-request-id": "pattern"})
        shelf.silent.add("chat")
        core = shelf.cores["chat"]

        def fail(request):
            core.emit([7], request=request.id)
            core.finish(GenerationError("secret"), request=request.id)

        core.on_submit = fail
        assert "secret" in send(server, "late", prompt="a", stream=True).text
    assert collector.service_name == "mine" and "secret" not in caplog.text
    assert not any(b"secret" in export.SerializeToString() for export in collector.exports)
    errors = {name: values(span).get("error.type") for name, span in collector.spans.items()}
    expected = {"401": "401", "400": "400", "late": "generation_failed", "good": None}
    assert errors == expected | dict.fromkeys(["model", "path", "pattern"], "404")
    for name, span in collector.spans.items():
        assert (span.status.code == Status.STATUS_CODE_ERROR) == (name != "good")
    assert collector.spans["path"].name == "POST" and collector.spans["pattern"].name.startswith("GET /v1/responses/{")


@both_protocols
def test_a_stuck_collector_holds_up_no_request_nor_the_exit(shelf, collector, monkeypatch, caplog):  # noqa: F811
    monkeypatch.setattr(tracing, "FLUSH_SECONDS", 0.05)
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "1")
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "2")
    collector.may_answer.clear()
    with shelf.server("chat", otlp_traces_endpoint=collector.endpoint) as server:
        server.ok(URL, prompt="a")
        wait_until(lambda: collector.exports)
        for _ in range(5):
            server.ok(URL, prompt="a")
    assert len(collector.exports) == 1 and "they are lost" in caplog.text
    collector.may_answer.set()
    wait_until(lambda: all(thread.name != "traces" for thread in threading.enumerate()))


@pytest.mark.parametrize(
    ("protocol", "endpoint", "cause"),
    [
        ("http/json", "http://127.0.0.1:1", "grpc or http/protobuf"),
        ("http/protobuf", "127.0.0.1:1", "must be a URL"),
        ("grpc", "http://127.0.0.1:1/v1/traces", "which is for HTTP"),
    ],
)
def test_an_endpoint_that_cannot_work_is_refused_at_the_start(protocol, endpoint, cause, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    with pytest.raises(ValueError, match=cause):
        Server(None, ServerConfig(otlp_traces_endpoint=endpoint))


def test_the_extra_is_needed_only_with_the_flag():
    program = """
import sys
sys.modules["opentelemetry"] = sys.modules["grpc"] = None
from tercet.frontend.http.uvicorn_server import Server, ServerConfig
Server(None, ServerConfig())
print("started")
Server(None, ServerConfig(otlp_traces_endpoint="http://127.0.0.1:1"))
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout == "started\n" and "pip install 'tercet[otel]'" in run.stderr
