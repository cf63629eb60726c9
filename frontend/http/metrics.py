"""Prometheus metrics, under vLLM's names."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tercet.core.protocol.messages import Stats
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
    "prompt_tokens": ("prompt_tokens", "Prompt tokens computed."),
    "generated_tokens": ("generation_tokens", "Tokens generated."),
    "preemptions": ("num_preemptions", "Requests paused for want of KV blocks."),
    "cache_queries": ("prefix_cache_queries", "Tokens looked up in the prefix cache."),
    "cache_hits": ("prefix_cache_hits", "Tokens found in the prefix cache."),
    "encoder_runs": ("encoder_runs", "Inputs that an encoder has read."),
    "draft_tokens": ("spec_decode_num_draft_tokens", "Tokens guessed."),
    "accepted_draft_tokens": ("spec_decode_num_accepted_tokens", "Guessed tokens that were right."),
}


class Metrics:
    def __init__(self, model: str) -> None:
        self._labels = labels = {"model_name": model, "engine": "0"}
        self._registry = registry = CollectorRegistry()
        self._histograms = {
            name: Histogram(
                f"tercet:{name}", text, labels, registry=registry, buckets=TOKENS if "tokens" in name else SECONDS
            ).labels(**labels)
            for name, text in HISTOGRAMS.items()
        }
        ended = Counter("tercet:request_success", "Outputs ended.", [*labels, "finished_reason"], registry=registry)
        self._ended = {reason: ended.labels(*labels.values(), reason) for reason in ("stop", "length", "abort")}
        self.observe_gap = self._histograms["inter_token_latency_seconds"].observe

    def observe(self, stream: Stream) -> None:
        """Count a request that has ended."""
        if stream.error is not None:
            return
        result = stream.snapshot()
        for output in result.outputs:
            self._ended[output.finish_reason or "abort"].inc()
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
            self._histograms[name].observe(value)

    def render(self, stats: Stats) -> bytes:
        return generate_latest(_EngineCollector(stats, self._labels)) + generate_latest(self._registry)


class _EngineCollector:
    def __init__(self, stats: Stats, labels: dict[str, str]) -> None:
        self._stats, self._labels = stats, labels

    def collect(self) -> Iterator[Metric]:
        stats = self._stats
        usage = stats.used_blocks / (stats.used_blocks + stats.free_blocks)
        rows: list[tuple[type[GaugeMetricFamily | CounterMetricFamily], str, str, float]] = [
            (GaugeMetricFamily, "num_requests_running", "Requests that run.", stats.running),
            (GaugeMetricFamily, "num_requests_waiting", "Requests queued or paused.", stats.waiting + stats.paused),
            (GaugeMetricFamily, "kv_cache_usage_perc", "The share of KV blocks in use, from 0 to 1.", usage),
            (CounterMetricFamily, "worker_restarts", "Times that the workers were replaced.", stats.worker_restarts),
            *((CounterMetricFamily, *names, getattr(stats.total, field)) for field, names in COUNTERS.items()),
        ]
        for kind, name, text, value in rows:
            family = kind(f"tercet:{name}", text, labels=list(self._labels))
            family.add_metric(list(self._labels.values()), value)
            yield family
