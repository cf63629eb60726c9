"""Prometheus metrics, under vLLM's names."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tercet.core.protocol.messages import ReplicaStats
from tercet.frontend.api.served import ServedModel
from tercet.frontend.engine.stream import Stream
from tercet.frontend.http.models.entry import ModelEntry

SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5, 7.5)]
TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's submission to its first token.",
    "inter_token_latency_seconds": "Between the tokens of streamed replies.",
    "request_time_per_output_token_seconds": "A request's mean time for each token after the first.",
    "e2e_request_latency_seconds": "From a request's submission to its end.",
    "request_queue_time_seconds": "From a request's submission to its first step.",
    "request_inference_time_seconds": "From a request's first step to its end.",
    "request_prefill_time_seconds": "From a request's first step to its first token.",
    "request_decode_time_seconds": "From a request's first token to its end.",
    "request_prompt_tokens": "The tokens in a request's prompt.",
    "request_generation_tokens": "The tokens that a request generated.",
    "request_max_num_generation_tokens": "The tokens in a request's longest output.",
}
COUNTERS = {  # by their fields in `Counts`
    "prompt_tokens": ("prompt_tokens_computed", "Prompt tokens computed, also again after a pause."),
    "generated_tokens": ("generation_tokens", "Tokens generated."),
    "preemptions": ("num_preemptions", "Requests paused for want of KV blocks."),
    "cache_queries": ("prefix_cache_queries", "Tokens looked up in the prefix cache."),
    "cache_hits": ("prefix_cache_hits", "Tokens found in the prefix cache."),
    "encoder_runs": ("encoder_runs", "Inputs that an encoder has read."),
    "draft_tokens": ("spec_decode_num_draft_tokens", "Tokens guessed."),
    "accepted_draft_tokens": ("spec_decode_num_accepted_tokens", "Guessed tokens that were right."),
    "offload_queries": ("external_prefix_cache_queries", "Tokens that the KV cache lacked, while KV is offloaded."),
    "offload_hits": ("external_prefix_cache_hits", "Tokens whose offloaded KV was loaded back."),
    "offload_saved_bytes": ("kv_offload_saved_bytes", "Bytes of KV and states offloaded."),
    "offload_loaded_bytes": ("kv_offload_loaded_bytes", "Bytes of KV and states loaded back."),
    "offload_failures": ("kv_offload_failures", "Blocks and states that could not be saved or loaded."),
}
LABELS = ["model_name", "engine"]  # the second is a replica's number
# These begin at zero, because Prometheus sees no increase in a series that begins at one.
USUAL_STATUSES = (200, 400, 401, 404, 424, 429, 499, 500, 503)

Row = tuple[type[GaugeMetricFamily | CounterMetricFamily], str, str, float]  # with a name, a help text and a value


class ServerMetrics:
    """A model's series outlast its engine, so that they go on when it is loaded again."""

    def __init__(self, prefix: str = "tercet") -> None:
        self.prefix = prefix
        self._registry = registry = CollectorRegistry()
        self.histograms = {}
        for name, text in HISTOGRAMS.items():
            buckets = TOKENS if "tokens" in name else SECONDS
            self.histograms[name] = Histogram(f"{prefix}:{name}", text, LABELS, registry=registry, buckets=buckets)
        text = "Prompt tokens, cached or not."
        self.prompt_tokens = Counter(f"{prefix}:prompt_tokens", text, LABELS, registry=registry)
        labels = [*LABELS, "finished_reason"]
        self.ended = Counter(f"{prefix}:request_success", "Outputs ended.", labels, registry=registry)
        text = "HTTP requests that have ended, by the status of their reply."
        self._replies = Counter(f"{prefix}:http_requests", text, ["model_name", "status"], registry=registry)
        self._reply_series = functools.cache(self._replies.labels)

    def begin(self, models: Iterable[str]) -> None:
        for model in ("", *models):
            for status in USUAL_STATUSES:
                self._reply_series(model, status)

    def count_reply(self, model: str, status: int) -> None:
        """`model` is empty for a request that chose none."""
        self._reply_series(model, status).inc()

    def of(self, model: ServedModel) -> "Metrics":
        return Metrics(self, model.names[0], model.engine.num_replicas)

    def render(self, replicas: Mapping[str, list[ReplicaStats]], entries: Sequence[ModelEntry] = ()) -> bytes:
        """`replicas` are by their model's name."""
        return generate_latest(_EngineCollector(self.prefix, replicas, entries)) + generate_latest(self._registry)


class Metrics:
    """One model's series."""

    def __init__(self, server: ServerMetrics, model: str, num_replicas: int) -> None:
        replicas = range(num_replicas)
        self._histograms = {}  # by name, and then by replica
        for name, histogram in server.histograms.items():
            self._histograms[name] = [histogram.labels(model, replica) for replica in replicas]
        self._prompt_tokens = [server.prompt_tokens.labels(model, replica) for replica in replicas]
        self._ended = {}
        for reason in ("stop", "length", "abort"):
            self._ended[reason] = [server.ended.labels(model, replica, reason) for replica in replicas]

    def observe_gap(self, stream: Stream, seconds: float) -> None:
        self._histograms["inter_token_latency_seconds"][stream.replica].observe(seconds)

    def observe(self, stream: Stream) -> None:
        """Count a request that has ended."""
        if stream.error is not None:
            return
        result = stream.snapshot()
        self._prompt_tokens[stream.replica].inc(result.num_prompt_tokens)
        for output in result.outputs:
            self._ended[output.finish_reason or "abort"][stream.replica].inc()
        values: dict[str, float] = {
            "request_prompt_tokens": result.num_prompt_tokens,
            "request_generation_tokens": result.num_generated_tokens,
        }
        first, end = stream.first_token_at, stream.finished_at
        for name, start, stop in (
            ("time_to_first_token_seconds", stream.submitted_at, first),
            ("e2e_request_latency_seconds", stream.submitted_at, end),
            ("request_queue_time_seconds", stream.submitted_at, stream.started_at),
            ("request_inference_time_seconds", stream.started_at, end),
            ("request_prefill_time_seconds", stream.started_at, first),
            ("request_decode_time_seconds", first, end),
        ):
            if start and stop:
                values[name] = stop - start
        longest = max((len(output.token_ids) for output in result.outputs), default=0)
        values["request_max_num_generation_tokens"] = longest
        steps = longest - 1
        if first and end and steps > 0:
            values["request_time_per_output_token_seconds"] = (end - first) / steps
        for name, value in values.items():
            self._histograms[name][stream.replica].observe(value)


class _EngineCollector:
    def __init__(self, prefix: str, replicas: Mapping[str, list[ReplicaStats]], entries: Sequence[ModelEntry]) -> None:
        self._prefix = prefix
        self._replicas = replicas
        self._entries = entries

    def collect(self) -> Iterator[Metric]:
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}

        def add(row: Row, *labels: str) -> None:
            kind, name, text, value = row
            if name not in families:
                families[name] = kind(f"{self._prefix}:{name}", text, labels=LABELS[: len(labels)])
            families[name].add_metric(labels, value)

        unloaded = {entry.name for entry in self._entries if entry.model is None}
        for model, replicas in self._replicas.items():
            for number, replica in enumerate(replicas):
                for row in _replica_rows(replica):
                    if row[1] != "replica_ready" or model not in unloaded:  # or idling would raise alerts
                        add(row, model, str(number))
        for entry in self._entries:
            for row in _model_rows(entry):
                add(row, entry.name)
        yield from families.values()


def _model_rows(entry: ModelEntry) -> list[Row]:
    return [
        (GaugeMetricFamily, "model_loaded", "1 if the model is loaded.", entry.model is not None),
        (GaugeMetricFamily, "model_requests_waiting", "Requests that wait for the model to load.", len(entry.waiters)),
        (CounterMetricFamily, "model_loads", "Times that the model was loaded.", entry.num_loads),
        (
            CounterMetricFamily,
            "model_failures",
            "Its failed loads and lost engines.",
            entry.num_failures,
        ),
    ]


def _replica_rows(stats: ReplicaStats) -> list[Row]:
    usage = stats.used_blocks / max(1, stats.used_blocks + stats.free_blocks)
    return [
        (GaugeMetricFamily, "replica_ready", "1 if the replica is ready for requests.", stats.state == "ready"),
        (GaugeMetricFamily, "num_requests_running", "Requests that run.", stats.running),
        (GaugeMetricFamily, "num_requests_waiting", "Requests queued or paused.", stats.waiting + stats.paused),
        (GaugeMetricFamily, "kv_cache_usage_perc", "The share of KV blocks in use, from 0 to 1.", usage),
        (CounterMetricFamily, "replica_losses", "Times that the replica died or was cut off.", stats.losses),
        (CounterMetricFamily, "worker_restarts", "Times that the workers were replaced.", stats.worker_restarts),
        *((CounterMetricFamily, *names, getattr(stats.total, field)) for field, names in COUNTERS.items()),
    ]
