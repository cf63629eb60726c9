import contextlib
import http.server
import json
import threading
import time

import pytest
import transformers

from tercet.core.config import EngineConfig
from tercet.frontend.tools.bench import run as bench
from tercet.frontend.tools.bench.workloads import COMMON, PRESETS, Workload
from tests.checkpoints import DECODER_ONLY, TEXT_TO_TEXT, tiny_checkpoint
from tests.gguf_files import convert
from tests.helpers import free_port

SMALL = "--num-prompts", 4, "--input-len", 8, "--output-len", 3


@contextlib.contextmanager
def other_server(events):
    """Answers each completion with `events(body)`, and notes the bodies and the most that were open at once."""
    open_now = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b'HTTP/1.0 200 OK\r\n\r\n{"data": [{"id": "theirs"}]}')

        def do_POST(self):
            server.bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            open_now.append(body)
            server.most_open = max(server.most_open, len(open_now))
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
            for event in events(body):
                self.wfile.write(b": comment\r\n\r\ndata: %s\r\n\r\n" % json.dumps(event).encode())
            open_now.remove(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.most_open, server.url = [], 0, f"http://127.0.0.1:{server.server_port}/v1/"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def test_a_seed_changes_the_ids_and_not_the_lengths():
    first, again, other = (Workload(**COMMON | PRESETS["prefix"][1], seed=seed).requests() for seed in (1, 1, 2))
    assert first == again != other
    assert [len(prompt) for prompt, _ in first] == [len(prompt) for prompt, _ in other]
    assert len({tuple(prompt[:768]) for prompt, _ in first}) == 1
    assert all(784 <= len(prompt) <= 816 and max(prompt) < 30_000 and count == 32 for prompt, count in first)


def test_percentiles_are_times_that_occurred():
    assert bench._percentiles([n / 1000 for n in range(200, 0, -1)]) == pytest.approx({"p50": 100, "p99": 198})


@pytest.mark.parametrize("family", [*DECODER_ONLY, *TEXT_TO_TEXT])
def test_the_shape_counts_the_weights_of_every_linear_layer(family):
    model = transformers.AutoModel.from_pretrained(tiny_checkpoint(family))
    layers = [m for m in model.modules() if type(m).__name__ in ("Linear", "Conv1D")]
    shape = bench.count_weights(EngineConfig(model=tiny_checkpoint(family)))
    assert shape.encoder + shape.decoder == sum(layer.weight.numel() for layer in layers)
    assert shape.output == model.get_input_embeddings().weight.numel()


def test_a_gguf_file_has_the_shape_of_its_checkpoint(tmp_path):
    folder = convert(tmp_path / "model.gguf")
    of_file, of_folder = (bench.count_weights(EngineConfig(model=str(it))) for it in (tmp_path / "model.gguf", folder))
    assert of_file == of_folder


def test_a_model_is_measured_with_its_work(tercet):
    assert tercet("bench", tercet.model, *SMALL, "--prefix-len", 32, "--max-concurrency", 1, "--json") == 0
    report = json.loads(tercet.out)
    assert [report[name] for name in ("prompt_tokens", "cached_tokens", "output_tokens", "steps")] == [160, 96, 12, 12]
    layers, output = 2 * 64 * (2 * 64 + 2 * 32 + 3 * 160), 64 * 392
    assert report["gflop_per_second"] * report["seconds"] == pytest.approx(2e-9 * ((64 + 12) * layers + 12 * output))
    assert report["gb_per_second"] * report["seconds"] == pytest.approx(12e-9 * tercet.engine.info.weight_bytes)
    assert tercet("bench", tercet.model, *SMALL, "--beams", 3) == 0
    assert "Output tokens        12\n" in tercet.out and "GFLOP/s" in tercet.out and "first token" not in tercet.out


def test_any_server_is_measured(no_model):
    def events(body):
        for _ in range(body["max_tokens"]):
            time.sleep(0.02)
            yield {"choices": [{"text": "a"}], "usage": None}
        yield {"choices": [], "usage": {"completion_tokens": body["max_tokens"]}}

    with other_server(events) as server:
        assert no_model("bench", "--url", server.url, *SMALL, "--max-concurrency", 2, "--json") == 0
    report = json.loads(no_model.out)
    assert (report["model"], report["output_tokens"], "gb_per_second" in report) == ("theirs", 12, False)
    assert report["time_to_first_token_ms"]["p50"] >= 20 and report["request_latency_ms"]["p50"] >= 60
    assert server.most_open == 2


def test_no_warm_up_fills_the_cache_for_its_own_run_or_for_a_later_seed(no_model):
    with other_server(lambda body: [{"choices": [{}], "usage": {"completion_tokens": 3}}]) as server:
        for seed in range(3):
            assert no_model("bench", "--url", server.url, *SMALL, "--seed", seed) == 0
    assert len({tuple(body["prompt"]) for body in server.bodies}) == len(server.bodies) == 3 * (1 + 4)


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        ({"choices": [{}], "usage": {"completion_tokens": 1}}, "4 tokens came, not 12"),
        ({"choices": [{}]}, "no usage"),
        ({"error": "\x1b[2J"}, "failed a request: \\x1b[2J"),
        (7, "does not answer as OpenAI's API does"),
    ],
)
def test_a_server_that_does_other_work_gives_no_figure(no_model, event, cause):
    with other_server(lambda body: [event]) as server:
        assert cause in no_model.refusal("bench", "--url", server.url, *SMALL)


def test_a_server_that_is_not_there_gets_one_line(no_model):
    assert "Cannot reach" in no_model.refusal("bench", "--url", f"http://127.0.0.1:{free_port()}")
    assert "not a URL" in no_model.refusal("bench", "--url", "localhost:8000")
    assert "Cannot reach" in no_model.refusal("bench", "--url", "http://127.0.0.1:port")


@pytest.mark.parametrize(
    ("name", "prompt_tokens", "output_tokens"),
    [("large-single", 16, 64), ("large-prompt", 512, 1), ("large-mixed", 580, 352)],
)
def test_the_large_workloads_have_their_lengths(name, prompt_tokens, output_tokens):
    prompts, counts = zip(*Workload(**COMMON | PRESETS[name][1], seed=0).requests(), strict=True)
    assert (sum(map(len, prompts)), sum(counts)) == (prompt_tokens, output_tokens)
