"""`tercet bench`: the throughput and latency of an engine, or of any OpenAI-compatible server."""

import functools
import itertools
import math
import queue
import random
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import asdict, replace

from tercet.checkpoints.model_config import transformers_config
from tercet.core.config import EngineConfig
from tercet.core.protocol.errors import EngineError
from tercet.frontend.engine.handle import Engine
from tercet.frontend.tools.bench.workloads import Requests, Timing, Workload

COUNTED_TYPES = {"llama", "mistral", "qwen2", "qwen3", "gpt2", "t5", "mt5", "bart", "mbart"}

Report = dict[str, Any]
Run = Callable[[Workload, Requests], list[Timing]]


def bench_engine(engine: Engine, config: EngineConfig, workload: Workload) -> Report:
    info = engine.info
    workload = replace(workload, vocab_size=min(workload.vocab_size, info.image_token_id or info.vocab_size))
    run = functools.partial(_run_on_engine, engine)
    _warm_up(run, workload)
    before = engine.stats().result()
    report = _measure(run, workload)
    after = engine.stats().result()
    report = {"model": info.model, "device": info.device, "ops_backend": info.ops_backend} | report
    report["steps"] = after.iteration - before.iteration
    if info.model_type in COUNTED_TYPES:  # only weights count; attention reads and sums on top of this
        counts = count_weights(config)
        products = (after.total.prompt_tokens - before.total.prompt_tokens) * (counts.encoder or counts.decoder)
        products += report["output_tokens"] * workload.beams * (counts.decoder + counts.output)
        step_bytes = info.weight_bytes * (counts.decoder + counts.output) / sum(counts)
        report["gb_per_second"] = report["steps"] * step_bytes / report["seconds"] / 1e9
        report["gflop_per_second"] = 2 * products / report["seconds"] / 1e9
    return report


def bench_server(url: str, model: str | None, api_key: str | None, workload: Workload) -> Report:
    from tercet.frontend.tools.bench.remote import RemoteServer

    server = RemoteServer(url, model, api_key)
    _warm_up(server.run, workload)
    return {"model": server.model, "url": server.base} | _measure(server.run, workload)


def _run_on_engine(engine: Engine, workload: Workload, requests: Requests) -> list[Timing]:
    unsent = iter(requests)
    results: queue.SimpleQueue[Timing | Exception] = queue.SimpleQueue()

    def client() -> None:
        try:
            for prompt, max_tokens in unsent:
                start = time.perf_counter()
                stream = engine.submit(engine.prepare(prompt, workload.params(max_tokens)), wait_for_room=True)
                arrivals = [time.perf_counter() - start for _ in stream]
                results.put(Timing(arrivals, len(stream.result().outputs[0].token_ids), stream.num_cached_tokens))
        except Exception as error:
            results.put(error)

    for _ in range(min(workload.max_concurrency, len(requests))):
        threading.Thread(target=client, daemon=True).start()  # so that Ctrl-C need not wait for them
    timings: list[Timing] = []
    try:
        while len(timings) < len(requests):
            if isinstance(result := results.get(), Exception):
                raise result
            timings.append(result)
    finally:
        list(unsent)  # after a failure, no more are sent
    return timings


def _warm_up(run: Run, workload: Workload) -> None:
    """With a prompt of no run's seed, so that it leaves nothing in a cache for this run or a later one."""
    [(prompt, max_tokens)] = replace(workload, num_prompts=1, seed=random.getrandbits(128)).requests()
    run(workload, [(prompt, min(max_tokens, 4))])


def _measure(run: Run, workload: Workload) -> Report:
    requests = workload.requests()
    start = time.perf_counter()
    timings = run(workload, requests)
    seconds = time.perf_counter() - start
    generated, wanted = sum(timing.tokens for timing in timings), sum(count for _, count in requests)
    if generated != wanted:
        raise EngineError(f"{generated:,} tokens came, not {wanted:,}. Does the server honour ignore_eos?")
    streamed = timings if workload.beams == 1 else []  # beams arrive whole
    return {
        "workload": asdict(workload),
        "seconds": seconds,
        "prompt_tokens": sum(len(prompt) for prompt, _ in requests),
        "cached_tokens": sum(timing.cached_tokens for timing in timings),
        "output_tokens": generated,
        "output_tokens_per_second": generated / seconds,
        "requests_per_second": len(requests) / seconds,
        "time_to_first_token_ms": _percentiles([timing.arrivals[0] for timing in streamed]),
        "time_between_tokens_ms": _percentiles([b - a for t in streamed for a, b in itertools.pairwise(t.arrivals)]),
        "request_latency_ms": _percentiles([timing.arrivals[-1] for timing in timings]),
    }


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    """By nearest rank, so each is a time that occurred."""
    ordered = sorted(seconds)
    return {f"p{p}": 1000 * ordered[math.ceil(p * len(ordered) / 100) - 1] for p in (50, 99)} if ordered else None


class WeightCounts(NamedTuple):
    """A model's weights, by the tokens that are multiplied by them."""

    encoder: int  # with the cross-attention keys and values, which are computed once for each of its tokens
    decoder: int
    output: int
    embeddings: int  # which are only looked up; 0 if the output layer is the same table


def count_weights(engine: EngineConfig) -> WeightCounts:
    """Of a model whose type is among `COUNTED_TYPES`."""
    config = transformers_config(engine.model, engine.revision, engine.hf_overrides, engine.trust_remote_code)

    def first(*names: str, default: int = 0) -> int:
        return int(next((value for name in names if (value := getattr(config, name, None))), default))

    width, heads = config.hidden_size, config.num_attention_heads
    head_size = first("head_dim", "d_kv", default=width // heads)
    queries, keys = width * head_size * heads, width * head_size * first("num_key_value_heads", default=heads)
    gated = getattr(config, "is_gated_act", hasattr(config, "intermediate_size"))

    def layer(inner: str) -> int:
        size = first("intermediate_size", "d_ff", "n_inner", inner, default=4 * width)
        return int(2 * queries + 2 * keys + (2 + gated) * width * size)

    layers, output = first("num_decoder_layers", "decoder_layers", "num_hidden_layers"), width * config.vocab_size
    tied = config.tie_word_embeddings and not getattr(config, "is_gated_act", False)  # T5 v1.1 only says that it is
    if not config.is_encoder_decoder:
        return WeightCounts(0, layers * layer("decoder_ffn_dim"), output, 0 if tied else output)
    encoder = config.num_hidden_layers * layer("encoder_ffn_dim") + layers * 2 * keys
    return WeightCounts(encoder, layers * (layer("decoder_ffn_dim") + 2 * queries), output, 0 if tied else output)


def table(report: Report) -> str:
    rows = {
        "Requests": f"{report['workload']['num_prompts']:,} in {report['seconds']:.2f} s",
        "Prompt tokens": f"{report['prompt_tokens']:,}, of which {report['cached_tokens']:,} were cached",
        "Output tokens": f"{report['output_tokens']:,}",
        "Throughput": f"{report['output_tokens_per_second']:,.1f} output tokens/s",
    }
    for name, times in report.items():
        if name.endswith("_ms") and times:
            rows[name[:-3].replace("_", " ").capitalize()] = "p50 {p50:,.1f} ms, p99 {p99:,.1f} ms".format(**times)
    if "gb_per_second" in report:
        rows["Achieved"] = f"{report['gb_per_second']:,.1f} GB/s, {report['gflop_per_second']:,.1f} GFLOP/s"
    return "".join(f"{name:21}{value}\n" for name, value in rows.items())
