"""The server's lines about its work. They hold counts and times, and never a prompt or an output."""

import contextlib
import logging
import time
from collections.abc import MutableMapping
from typing import Any
from urllib.parse import quote

from tercet.core.protocol.errors import TercetError
from tercet.core.protocol.messages import Stats
from tercet.core.transport.contexts import every
from tercet.frontend.engine.handle import Engine
from tercet.frontend.engine.stream import Stream
from tercet.frontend.http.server_config import ServerConfig

log = logging.getLogger(__name__)

STREAMS = "tercet.streams"  # in a request's scope: a list of what it has submitted to the engine
COUNTS = "tercet.counts"  # there in its place, for a task that keeps its own counts
MODEL_NAME = "tercet.model"  # there too, once the request has chosen a model: the operator's name for it
LATE_ERROR = "tercet.late_error"  # and the exception that ended its reply after the status was sent
CALLER_LEFT = 499  # nginx's status for a request that got no reply
STATS_SECONDS = 1.0  # the longest wait for the core's statistics
MAX_LOGGED_PATH = 200


def work_counts(scope: MutableMapping[str, Any]) -> dict[str, Any]:
    """The tokens of a request, or whatever its task counts."""
    streams: list[Stream] = scope[STREAMS]
    counts = dict(scope.get(COUNTS, {}))
    if streams:
        prepared = [stream.prepared for stream in streams]
        counts["prompt_tokens"] = sum(
            len(it.prompt_token_ids) + len(it.encoder_prompt_token_ids or ()) for it in prepared
        )
        counts["cached_tokens"] = sum(stream.num_cached_tokens for stream in streams)
        counts["output_tokens"] = sum(stream.num_generated_tokens for stream in streams)
    return counts


def log_request(scope: MutableMapping[str, Any], request_id: str, status: int, began: float) -> None:
    streams: list[Stream] = scope[STREAMS]
    details: dict[str, Any] = {"request_id": request_id, **work_counts(scope)}
    if firsts := [stream.first_token_at for stream in streams if stream.first_token_at]:
        details["first_token_seconds"] = round(min(firsts) - began, 3)
    if errors := [stream.error for stream in streams if stream.error]:  # a stream may fail after its status was sent
        details["error"] = errors[0].code
    details["seconds"] = round(time.monotonic() - began, 3)
    if MODEL_NAME in scope:
        details["model"] = scope[MODEL_NAME]
    caller, method, path = (scope.get("client") or "-")[0], scope["method"], quote(scope["path"][:MAX_LOGGED_PATH])
    summary = " ".join(f"{name}={value}" for name, value in details.items())
    fields = {"caller": caller, "method": method, "path": path, "status": status} | details
    log.info(
        '%s "%s %s HTTP/%s" %d %s',
        caller,
        method,
        path,
        scope["http_version"],
        status,
        summary,
        extra={"fields": fields},
    )


def logging_stats(engine: Engine, config: ServerConfig, model: str | None) -> contextlib.AbstractContextManager[None]:
    """Meanwhile, log a line now and then, if the engine has worked since the last. It names `model`, if given."""
    if config.disable_log_stats:
        return contextlib.nullcontext()
    before = engine.stats().result(), time.monotonic()

    def report() -> None:
        nonlocal before
        with contextlib.suppress(TercetError, TimeoutError):  # the server says so, if the engine has ended
            now = engine.stats().result(STATS_SECONDS), time.monotonic()
            _log_stats(before[0], now[0], now[1] - before[1], model)
            before = now

    return every(config.log_stats_interval, report)


def _log_stats(before: Stats, now: Stats, seconds: float, model: str | None) -> None:
    if now.total == before.total and not now.running + now.waiting + now.paused:
        return
    queries = now.total.cache_queries - before.total.cache_queries
    fields = {
        "prompt_tokens_per_second": round((now.total.prompt_tokens - before.total.prompt_tokens) / seconds, 1),
        "output_tokens_per_second": round((now.total.generated_tokens - before.total.generated_tokens) / seconds, 1),
        "running": now.running,
        "waiting": now.waiting + now.paused,
        "kv_cache_percent": round(100 * now.used_blocks / max(1, now.used_blocks + now.free_blocks), 1),
        "prefix_hit_percent": round(100 * (now.total.cache_hits - before.total.cache_hits) / max(1, queries), 1),
    }
    template = "Tokens/s: %s prompt, %s output. Requests: %s running, %s waiting. "
    template += "KV cache: %s%% used, %s%% of prompts found."
    if model is None:
        log.info(template, *fields.values(), extra={"fields": fields})
    else:
        log.info(f"%s: {template}", model, *fields.values(), extra={"fields": {"model": model} | fields})
