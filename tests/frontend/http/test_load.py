"""Callers that leave, lag or crowd, and what the server tells of them."""

import resource
import socket

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.frontend.http.processors import NAP
from tests.frontend.http.servers import ENDLESS, raw_request, read_all
from tests.helpers import wait_until

URL = "/v1/completions"
FULL_HOUSE = ENDLESS | {"n": 64, "logits_processors": [NAP]}  # takes every place, so that later requests wait


def metrics(server):
    families = text_string_to_metric_families(server.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if "le" not in sample.labels]
    samples = [sample for sample in samples if "engine" in sample.labels]  # the others are the whole server's
    assert {(sample.labels["model_name"], sample.labels["engine"]) for sample in samples} == {("tiny", "0")}
    return {s.name.removeprefix("tercet:") + s.labels.get("finished_reason", ""): s.value for s in samples}


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_that_leaves_takes_its_requests_along(server, stream):
    server.idle()
    before = metrics(server)
    for _ in range(3):
        with server.open(URL, **ENDLESS | {"prompt": ["a", "b"], "n": 3, "stream": stream}):
            server.until(running_sequences=6)
        server.idle()
    with server.open(URL, **FULL_HOUSE):
        server.until(running=1)
        with server.open(URL, **ENDLESS, stream=stream):
            server.until(waiting=1)
        server.until(waiting=0, running=1)
    server.idle()
    assert metrics(server)["request_success_totalabort"] - before["request_success_totalabort"] == 3 * 6 + 64 + 1


def test_priority_goes_first_and_a_queued_stream_gets_its_status(server):
    with server.open(URL, **FULL_HOUSE):
        server.until(running=1)
        early = server.open(URL, **FULL_HOUSE, stream=True)
        assert early.recv(1000).startswith(b"HTTP/1.1 200")
        urgent = server.open(URL, **FULL_HOUSE | {"max_tokens": 1}, priority=-1)
        wait_until(lambda: (stats := server.stats())["running"] + stats["waiting"] + stats["paused"] == 3)
    with early:
        assert b'"length"' in read_all(urgent)
        server.until(running=1, waiting=0)  # the earlier one runs only now


def test_a_caller_that_does_not_read_stalls_nobody_and_loses_nothing(server):
    body = {"prompt": ["a"] * 24, "max_tokens": 400, "ignore_eos": True, "logprobs": 20, "stream": True}
    before = server.idle()["total"]["generated_tokens"]
    with socket.socket() as lagging:
        lagging.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        lagging.connect(server.address)
        lagging.sendall(raw_request(URL, body | {"return_tokens_as_token_ids": True}))
        wait_until(lambda: server.stats()["total"]["generated_tokens"] == before + 24 * 400)
        assert server.events(URL, prompt="Hi")
        data = read_all(lagging)
    assert len(data) > 5_000_000  # more than the sockets hold
    assert data.count(b"token_id:") >= 24 * 400 * 21 and data.count(b'"length"') == 24


def test_a_thousand_streams_at_once(server):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    process = psutil.Process(server.process.pid)
    assert server.events(URL, prompt="Hi") and server.idle()  # for the files that a first request opens
    files = process.num_fds()
    with server.open(URL, **FULL_HOUSE):
        server.until(running=1)
        streams = [server.open(URL, prompt=f"{n}", max_tokens=8, ignore_eos=True, stream=True) for n in range(1000)]
        server.until(waiting=1000)
    for place, stream in enumerate(streams):
        data = read_all(stream)
        assert data.count(b'"length"') == 1 and b"[DONE]" in data
        assert place % 100 or server.get("/health").status_code == 200
    wait_until(lambda: process.num_fds() <= files)


def test_metrics_count_what_ran(server):
    server.idle()
    before = metrics(server)
    server.events(URL, **ENDLESS | {"prompt": [7, 8, 9], "max_tokens": 5})
    after = metrics(server)
    grown = {name: after[name] - before[name] for name in after}
    assert (grown["prompt_tokens_total"], grown["request_prompt_tokens_sum"]) == (3, 3)
    assert (grown["generation_tokens_total"], grown["request_generation_tokens_sum"]) == (5, 5)
    assert (grown["request_success_totallength"], grown["time_to_first_token_seconds_count"]) == (1, 1)
    assert grown["inter_token_latency_seconds_count"] >= 1
    phases = sum(grown[f"request_{phase}_time_seconds_sum"] for phase in ("queue", "prefill", "decode"))
    assert phases == pytest.approx(grown["e2e_request_latency_seconds_sum"])
    with server.open(URL, **ENDLESS):
        server.until(running=1)
        busy = metrics(server)
    assert busy["num_requests_running"] == 1 and 0 < busy["kv_cache_usage_perc"] < 1


def test_prompt_tokens_count_cached_ones_too(server):
    before = metrics(server)
    for _ in range(2):
        server.ok(URL, prompt=[11] * 40, max_tokens=1)
    wait_until(lambda: metrics(server)["prompt_tokens_total"] - before["prompt_tokens_total"] == 80)
    assert metrics(server)["prompt_tokens_computed_total"] - before["prompt_tokens_computed_total"] < 80
