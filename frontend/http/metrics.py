"""Prometheus metrics, under vLLM's names."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tercet.core.protocol.messages import ReplicaStats, Stats
from tercet.frontend.api.served import ServedModel
from tercet.frontend.engine.stream import Stream

SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5, 7.5)]
TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's submission to its first token.",
    "inter_token_latency_seconds": "Between the tokens of streamed replies.",
    "request_time_per_output_token_seconds": "A request's mean time for each token after the first.",
    "e2e_request_latency_seconds": "From a request's submission to its end.",
    "request_queue_time_seconds": "From a request's submission to its first step.",
    "request_prefill_time_seconds": "From a request's first step to its first token.",
    "request_decode_time_seconds": "From a request's first token to its end.",
    "request_prompt_tokens": "The tokens in a request's prompt.",
    "request_generation_tokens": "The tokens that a request generated.",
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

    def of(self, model: ServedModel) -> "Metrics":
        return Metrics(self, model.names[0], model.engine.num_replicas)

    def render(self, stats: Mapping[str, Stats]) -> bytes:
        """`stats` are those of the loaded models, by name."""
        return generate_latest(_EngineCollector(self.prefix, stats)) + generate_latest(self._registry)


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
            ("request_prefill_time_seconds", stream.started_at, first),
            ("request_decode_time_seconds", first, end),
        ):
            if start and stop:
                values[name] = stop - start
        steps = max((len(output.token_ids) for output in result.outputs), default=0) - 1
        if first and end and steps > 0:
            values["request_time_per_output_token_seconds"] = (end - first) / steps
        for name, value in values.items():
            self._histograms[name][stream.replica].observe(value)


class _EngineCollector:
    def __init__(self, prefix: str, stats: Mapping[str, Stats]) -> None:
        self._prefix = prefix
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
        for model, stats in self._stats.items():
            for number, replica in enumerate(stats.replicas):
                for kind, name, text, value in _rows(replica):
                    family = families.setdefault(name, kind(f"{self._prefix}:{name}", text, labels=LABELS))
                    family.add_metric([model, str(number)], value)
        yield from families.values()


def _rows(stats: ReplicaStats) -> list[tuple[type[GaugeMetricFamily | CounterMetricFamily], str, str, float]]:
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
