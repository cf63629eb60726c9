"""A span for each request, sent through OpenTelemetry's SDK. Only a server that sends traces imports this module.

A span is made after its reply has ended, from times that were kept anyway, and the SDK's thread exports it. So no
request waits for tracing, whatever becomes of the collector.

A span holds numbers, and names that the server or its operator chose. Errors' texts and URLs can quote a prompt or a
key, so it has an error's code and a route's pattern in their place. Only the request's id and its trace context are
the caller's.
"""

import logging
import os
import threading
import time
from importlib.metadata import version
from urllib.parse import urlsplit

from opentelemetry import propagate
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from starlette.datastructures import Headers
from starlette.routing import compile_path
from starlette.types import Scope

from tercet.frontend.engine.stream import Stream
from tercet.frontend.http.logs import CALLER_LEFT, LATE_ERROR, MODEL_NAME, STREAMS, work_counts
from tercet.frontend.http.route_table import ROUTES

log = logging.getLogger(__name__)

Attributes = dict[str, str | int | float]

FLUSH_SECONDS = 5.0  # the longest that a collector can delay the server's exit
UNTRACED_PATHS = ("/stats",)  # the page polls it
PLAIN_PATHS = {route.path for route in ROUTES if "{" not in route.path}
PATH_PATTERNS = {route.path: compile_path(route.path)[0] for route in ROUTES if "{" in route.path}
# vLLM's name for a count comes first, and then that of OpenTelemetry's present conventions.
COUNT_NAMES = {
    "prompt_tokens": ("gen_ai.usage.prompt_tokens", "gen_ai.usage.input_tokens"),
    "output_tokens": ("gen_ai.usage.completion_tokens", "gen_ai.usage.output_tokens"),
    "cached_tokens": ("gen_ai.usage.cache_read.input_tokens",),
}
SETTINGS = ("max_tokens", "temperature", "top_p", "n")


class RequestTracer:
    def __init__(self, endpoint: str) -> None:
        exporter = _exporter(endpoint)
        for name in ("opentelemetry.trace.span", "opentelemetry.baggage"):  # they would log callers' bad headers
            logging.getLogger(name).setLevel(logging.ERROR)
        self._provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("tercet", version("tercet"))

    def record(self, scope: Scope, path: str, request_id: str, status: int, began: float) -> None:
        """Queue the span of a request that has just ended. `began` is from `time.monotonic`."""
        if path in UNTRACED_PATHS:
            return
        seconds = time.monotonic() - began
        end_time = time.time_ns()
        route = _route_pattern(path)
        attributes: Attributes = {"http.request.method": scope["method"], "http.response.status_code": status}
        name = scope["method"]
        if route is not None:
            attributes["http.route"] = route
            name = f"{name} {route}"
        if MODEL_NAME in scope and scope["method"] == "POST":
            name = "llm_request"  # as in vLLM
        parent = propagate.extract(Headers(scope=scope), Context())
        start_time = end_time - round(seconds * 1e9)
        span = self._tracer.start_span(name, parent, SpanKind.SERVER, attributes, start_time=start_time)
        if span.is_recording():
            span.set_attributes({"gen_ai.request.id": request_id, "gen_ai.latency.e2e": seconds})
            span.set_attributes(_work(scope, began))
            if error_type := _error_type(scope, status):
                span.set_attribute("error.type", error_type)
                span.set_status(StatusCode.ERROR)
        span.end(end_time)

    def close(self) -> None:
        """Send the spans that are still queued. The SDK's own wait for that cannot be shortened."""
        flushing = threading.Thread(target=self._provider.shutdown, name="traces", daemon=True)
        flushing.start()
        flushing.join(FLUSH_SECONDS)
        if flushing.is_alive():
            log.warning("The collector did not take the last spans in %g seconds, so they are lost.", FLUSH_SECONDS)


def _exporter(endpoint: str) -> SpanExporter:
    """It reads its headers, certificates, compression and timeout from the environment."""
    protocol = _otlp_variable("PROTOCOL") or "grpc"
    url = urlsplit(endpoint)
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter

        if url.path.endswith("/v1/traces"):
            raise ValueError(
                "otlp_traces_endpoint ends in /v1/traces, which is for HTTP. "
                "Set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf, or give the collector's gRPC address."
            )
        if url.scheme == "grpc" and not _otlp_variable("INSECURE"):  # vLLM's form, which the SDK would encrypt
            return GrpcExporter(endpoint, insecure=True)
        return GrpcExporter(endpoint)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter

        if url.scheme not in ("http", "https") or not url.hostname:
            raise ValueError("With http/protobuf, otlp_traces_endpoint must be a URL like http://localhost:4318.")
        if url.path in ("", "/"):
            url = url._replace(path="/v1/traces")
        return HttpExporter(url.geturl())
    raise ValueError(f"The OTLP protocol in the environment must be grpc or http/protobuf, not {protocol!r}.")


def _otlp_variable(name: str) -> str:
    value = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    return value.strip().lower()


def _resource() -> Resource:
    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):  # the environment names none
        return resource.merge(Resource({"service.name": "tercet"}))
    return resource


def _route_pattern(path: str) -> str | None:
    if path in PLAIN_PATHS:
        return path
    for pattern, regex in PATH_PATTERNS.items():
        if regex.match(path):
            return pattern
    return None


def _error_type(scope: Scope, status: int) -> str | None:
    if LATE_ERROR in scope:
        return str(getattr(scope[LATE_ERROR], "code", "_OTHER"))
    if status >= 400 and status != CALLER_LEFT:
        return str(status)
    return None


def _work(scope: Scope, began: float) -> Attributes:
    attributes: Attributes = {}
    if MODEL_NAME in scope:
        attributes["gen_ai.response.model"] = attributes["gen_ai.request.model"] = scope[MODEL_NAME]
    for count, value in work_counts(scope).items():
        attributes |= dict.fromkeys(COUNT_NAMES.get(count, ()), value)
    if streams := scope[STREAMS]:
        attributes |= _latencies(streams, began)
        prepared = streams[0].prepared
        for name in SETTINGS:
            if not prepared.request.pooling and (value := getattr(prepared.resolved, name)) is not None:
                attributes[f"gen_ai.request.{name}"] = value
    return attributes


def _latencies(streams: list[Stream], began: float) -> Attributes:
    """In seconds. With several prompts, a stage begins with the first that reaches it."""
    started = min(filter(None, (stream.started_at for stream in streams)), default=None)
    first_token = min(filter(None, (stream.first_token_at for stream in streams)), default=None)
    now = time.monotonic()  # for one that its caller left, whose abort is still under way
    finished = max(stream.finished_at or now for stream in streams)
    stages = {
        "time_to_first_token": (began, first_token),
        "time_in_queue": (streams[0].submitted_at, started or finished),
        "time_in_model_prefill": (started, first_token),
        "time_in_model_decode": (first_token, finished),
        "time_in_model_inference": (started, finished),
    }
    return {f"gen_ai.latency.{name}": end - start for name, (start, end) in stages.items() if start and end}
