"""A table of scripted engines, by itself and behind a real server. The last test has real ones."""

import contextlib
import gc
import json
import math
import threading
import weakref
from array import array
from functools import partial
from unittest import mock

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tercet.core.config import EngineConfig
from tercet.core.protocol.errors import EngineError
from tercet.core.protocol.messages import Adapter, PoolingInfo
from tercet.frontend.api.config import ApiConfig
from tercet.frontend.http.models import engines, room, table
from tercet.frontend.http.models.offers import ModelOffer, keep_alive_seconds, models_in
from tercet.frontend.http.models.table import ModelTable
from tercet.frontend.http.models.traits import ModelTraits
from tercet.frontend.http.server_config import ServerConfig
from tercet.workers.models import fit
from tests.checkpoints import CHAT_TEMPLATE, tiny_checkpoint, tiny_tokenizer
from tests.frontend.http.servers import read_all, table_server, user
from tests.frontend.scripted import scripted_engine
from tests.helpers import cores, wait_until

URL = "/v1/completions"
POOLING = {
    "embedder": PoolingInfo(task="embed", size=2),
    "reranker": PoolingInfo(task="classify", size=1, labels=["relevant"]),
}
TASKS = {"embedder": ("embed", "score"), "reranker": ("classify", "score")}


class Shelf:
    """Stands for the processes. A model answers at once unless it is `silent`, and loads at once unless `slow`."""

    def __init__(self):
        self.loads, self.running, self.cores, self.shares = [], set(), {}, {}
        self.faults, self.silent, self.slow = {}, set(), {}
        self.tokenizers = {}  # each serves one load

    @contextlib.contextmanager
    def open(self, offer, share):
        name = offer.engine.model
        self.loads.append(name)
        self.shares[name] = share
        if name in self.slow:
            self.slow[name].wait(30)
        if fault := self.faults.get(name, lambda: None)():
            raise EngineError(fault)
        adapters = [Adapter(*each) for each in offer.engine.named_adapters.items()]
        fields = {"pooling": POOLING.get(name), "adapters": adapters if offer.engine.takes_adapters else None}
        engine, core = scripted_engine(self.tokenizers.pop(name, "tiny"), model=name, **fields)
        core.on_submit = lambda request: name in self.silent or self.answer(name, request)
        self.cores[name] = core
        self.running.add(name)
        try:
            with engine:
                yield engine
        finally:
            self.running.discard(name)

    def answer(self, name, request):
        core = self.cores[name]
        if request.pooling:
            core.open[request.id].on_vector(array("f", [1] * POOLING[name].size).tobytes())
        else:
            core.emit([7], request=request.id)
            core.end(request=request.id)
        core.finish(request=request.id)

    def table(self, *offers, max_loaded=0):
        self.models = ModelTable([offer(it) if isinstance(it, str) else it for it in offers], self.open, max_loaded)
        self.models.start()
        return self.models

    def server(self, *offers, max_loaded=0, **options):
        return table_server(self.table(*offers, max_loaded=max_loaded), ServerConfig(port=0, **options))

    def lease(self, name, keep_alive=None):
        return self.models.lease(self.models.find(name), keep_alive)

    def hold(self, name, keep_alive=None):
        lease = self.lease(name, keep_alive)
        lease.granted.result(30)
        return lease

    def use(self, name, keep_alive=None):
        self.hold(name, keep_alive).release()

    def until_running(self, *names):
        wait_until(lambda: self.running == set(names))


def offer(name, keep_alive=300, **options):
    return ModelOffer(EngineConfig(model=name, device=options.pop("device", "cpu"), **options), ApiConfig(), keep_alive)


@pytest.fixture
def shelf(monkeypatch):
    monkeypatch.setattr(table, "read_traits", lambda it: ModelTraits(TASKS.get(it.model, ("generate",)), "", 10**9))
    monkeypatch.setattr(table, "REVIEW_SECONDS", 0.01)
    monkeypatch.setattr(room, "available_memory", lambda: 10**12)
    made = Shelf()
    yield made
    made.models.close()
    assert not made.running


def statuses(server):
    return {card["id"]: card["status"]["value"] for card in server.get("/models").json()["data"]}


def test_a_name_or_else_the_task_chooses_and_only_that_model_loads(shelf):
    with shelf.server("chat", "embedder", "reranker", api_key=["key"]) as server:
        assert server.post("/models/load", json={"model": "chat"}).status_code == 401
        server.headers["Authorization"] = "Bearer key"
        for path in ("/health", "/ready", "/metrics", "/stats", "/v1/models/chat", "/health?model=chat", "/"):
            assert server.get(path).status_code == 200, path
        assert server.get("/stats?model=chat").status_code == 409
        for name in ("gpt2", "/etc", "../chat", "chat:latest"):
            assert "These are: 'chat', 'embedder', 'reranker'" in server.refusal(URL, 404, model=name, prompt="a")
            server.refusal("/models/load", 404, model=name)
        assert "must be a string" in server.refusal(URL, model=["chat"], prompt="a")
        assert shelf.loads == []

        assert server.ok("/rerank", query="a", documents=["b"])["model"] == "reranker"
        assert statuses(server) == {"chat": "unloaded", "embedder": "unloaded", "reranker": "loaded"}
        assert server.ok("/v1/embeddings", input="a")["model"] == "embedder"
        assert server.ok("/rerank?model=embedder", query="a", documents=["b"])["model"] == "embedder"
        assert server.ok("/generate", inputs="a")["generated_text"]
        assert server.ok(URL, model="tgi", prompt="a")["model"] == "chat"
        assert "lacks the task generate" in server.refusal(URL, model="embedder", prompt="a")
        assert server.get("/info?model=embedder").json()["model_id"] == "embedder"
        assert server.get("/stats?model=embedder").json()["total"]["generated_tokens"] == 3
        assert server.get("/stats").json()["models"].keys() == {"chat", "embedder", "reranker"}
        assert 'tercet:num_requests_running{engine="0",model_name="reranker"}' in server.get("/metrics").text
        assert shelf.loads == ["reranker", "embedder", "chat"]


def test_adapters_and_stored_responses_find_their_model(shelf):
    with shelf.server("a", offer("b", lora_modules=["poet=x"]), allow_runtime_lora_updating=True) as server:
        assert "Several models here can generate" in server.refusal(URL, prompt="a")
        assert server.get("/v1/models/poet").json()["parent"] == "b"
        assert server.ok(URL + "?model=poet", prompt="a")["model"] == "poet"
        assert shelf.cores["b"].requests[0].adapter.name == "poet"
        assert "belongs to the model 'a'" in server.refusal("/v1/load_lora_adapter", lora_name="a", lora_path="x")

        first = server.ok("/v1/responses", model="a", input="Hi")
        server.ok("/models/unload", model="a")
        shelf.until_running("b")
        assert server.get(f"/v1/responses/{first['id']}").json() == first
        second = server.ok("/v1/responses", model="b", input="Go on", previous_response_id=first["id"])
        assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"] and shelf.loads == ["b", "a"]

        server.ok("/v1/unload_lora_adapter", lora_name="poet")
        server.ok("/models/load", model="b", keep_alive=0)  # which would bring the adapter back
        assert statuses(server) == {"a": "unloaded", "b": "loaded"}


def test_a_model_is_never_unloaded_under_an_open_request(shelf):
    shelf.silent.add("a")
    with shelf.server(offer("a", keep_alive=0), "b", max_loaded=1) as server:
        stream = server.open("/v1/chat/completions", model="a", messages=[user("Hi")], stream=True)
        wait_until(lambda: "a" in shelf.cores and shelf.cores["a"].requests)
        waiting, leaving = server.open(URL, model="b", prompt="a"), server.open(URL, model="b", prompt="a")
        wait_until(lambda: len(shelf.models.find("b").waiters) == 2)
        leaving.close()
        wait_until(lambda: len(shelf.models.find("b").waiters) == 1)
        server.ok("/models/unload", model="a")
        assert statuses(server) == {"a": "loaded", "b": "loading"} and shelf.running == {"a"}
        shelf.answer("a", shelf.cores["a"].requests[0])
        assert b'"finish_reason":"length"' in read_all(stream) and b'"model":"b"' in read_all(waiting)
        assert shelf.running == {"b"}


def test_an_unloaded_model_leaves_no_tokenizer_behind(shelf):
    shelf.tokenizers["a"] = tiny_tokenizer(chat_template=CHAT_TEMPLATE)
    tokenizer = weakref.ref(shelf.tokenizers["a"])
    settings = {"bad_words": ["cat"], "dry_multiplier": 1, "dry_sequence_breakers": ["."]}
    with shelf.server("a", "b", max_loaded=1) as server:
        server.ok("/v1/chat/completions", model="a", messages=[user("Hi<|im_end|>")], **settings)
        server.ok("/api/show", model="a")
        server.ok(URL, model="b", prompt="a")
        del shelf.cores["a"]

        def is_freed():
            gc.collect()
            return tokenizer() is None

        wait_until(is_freed)


def test_one_models_failure_touches_no_other(shelf, monkeypatch):
    monkeypatch.setattr(table, "FIRST_RETRY_SECONDS", 100)
    shelf.faults["broken"] = lambda: "Its file is damaged."
    shelf.slow["slow"] = threading.Event()
    with shelf.server("a", "b", "broken", "slow") as server:
        waiting = server.open(URL, model="slow", prompt="a")
        for _ in range(2):
            assert "'broken' cannot be loaded. Its file" in server.refusal(URL, 503, model="broken", prompt="a")
        assert shelf.loads.count("broken") == 1
        assert server.get("/v1/models/broken").json()["status"]["failed"]
        server.ok(URL, model="a", prompt="a"), server.ok(URL, model="b", prompt="a")

        shelf.cores["a"].die()
        shelf.until_running("b")
        health = {"a": "failed", "b": "ready", "broken": "failed", "slow": "loading"}
        assert server.get("/health").json() == {"status": "ready", "models": health}
        assert [server.get(path).status_code for path in ("/ready", "/health?model=a")] == [200, 503]
        server.ok(URL, model="a", prompt="a")
        shelf.slow["slow"].set()
        assert read_all(waiting).startswith(b"HTTP/1.1 200") and shelf.loads.count("b") == 1


def test_idle_models_expire_and_the_least_recent_makes_room(shelf):
    models = shelf.table("a", "b", "c", max_loaded=2)
    for name in "abac":
        shelf.use(name)
    assert shelf.running == {"a", "c"}
    shelf.use("a", math.inf)
    assert models.find("a").expires_at is None and models.find("c").expires_at is not None
    shelf.use("c")
    shelf.use("b", 0.05)
    shelf.until_running("a")


def test_no_model_leaves_for_one_that_cannot_be_read_until_it_can(shelf, monkeypatch):
    monkeypatch.setattr(table, "FIRST_RETRY_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(table, "read_traits", mock.Mock(side_effect=OSError("It is not there.")))
        shelf.table("a", "b", max_loaded=1)
        shelf.use("a")
        with pytest.raises(EngineError, match="not there"):
            shelf.use("b")
        assert shelf.running == {"a"}
    shelf.use("b")
    assert shelf.running == {"b"}


def test_the_workers_words_for_a_lack_of_memory_are_understood(shelf, monkeypatch):
    monkeypatch.setattr(fit, "free_memory", lambda _: 10**9)
    entry, *residents = shelf.table("b", "a")
    for gigabytes, might_fit in ((2, True), (2000, False)):
        sizes = mock.Mock(total=gigabytes * 10**9, on_host=0)
        with pytest.raises(ValueError) as failure:
            fit.check_fit(mock.Mock(device=fit.HOST), EngineConfig(model="b"), sizes, quantized=True)
        assert room.might_fit_without(entry, residents, failure.value) == might_fit
    assert not room.might_fit_without(entry, residents, ValueError("Its file is damaged."))


def test_steady_traffic_starves_no_model(shelf, monkeypatch):
    models = shelf.table("a", "b", max_loaded=1)
    first, newcomer = shelf.hold("a"), shelf.lease("b")
    second = shelf.hold("a")
    monkeypatch.setattr(table, "PATIENCE_SECONDS", 0)
    wait_until(lambda: models.find("a").is_yielding)
    third = shelf.lease("a")
    first.release(), second.release()
    newcomer.granted.result(30)
    assert not third.granted.done()
    newcomer.release()
    third.granted.result(30)
    assert shelf.loads == ["a", "b", "a"]


def test_a_model_that_lacks_memory_takes_anothers_unless_it_could_never_fit(shelf, monkeypatch):
    shelf.table("a", "b", "large", "huge")
    shelf.use("a"), shelf.use("b")
    assert (shelf.shares["a"], shelf.shares["b"]) == (1 / 4, 1 / 3)
    shelf.faults["huge"] = lambda: "The weights need 1,400.0 GB but cuda:0 has 1.0 GB free."
    with pytest.raises(EngineError, match=r"1,400\.0 GB"):
        shelf.use("huge")
    assert shelf.running == {"a", "b"}
    shelf.faults["large"] = lambda: "a" in shelf.running and "The weights need 2.0 GB but cuda:0 has 1.0 GB free."
    shelf.use("large")
    assert shelf.running == {"b", "large"}
    monkeypatch.setattr(room, "available_memory", lambda: (3 - len(shelf.running)) * 10**9)
    shelf.use("a")
    assert shelf.running == {"large", "a"}


def test_no_model_leaves_for_memory_that_it_does_not_hold(shelf):
    on_cards = [offer("far", device="cuda:1"), offer("near", device="cuda:0"), offer("new", device="cuda")]
    shelf.table("host", *on_cards, offer("pinned", num_kv_blocks=2))
    shelf.use("host"), shelf.use("far"), shelf.use("near")
    shelf.faults["new"] = lambda: "near" in shelf.running and "cuda:0 ran out of memory while the weights loaded."
    shelf.use("new")
    shelf.faults["pinned"] = lambda: "max_model_len is 200 but the KV pool holds 32 tokens."
    with pytest.raises(EngineError, match="KV pool holds"):
        shelf.use("pinned")
    assert shelf.running == {"host", "far", "new"}


def test_models_on_a_card_load_one_at_a_time(shelf):
    shelf.slow["a"] = threading.Event()
    shelf.table(offer("a", device="cuda"), offer("b", device="cuda"), "c")
    shelf.lease("a")
    second = shelf.lease("b")
    shelf.use("c")
    assert sorted(shelf.loads) == ["a", "c"]
    shelf.slow["a"].set()
    second.granted.result(30)
    assert shelf.shares["b"] == 1


def test_keep_alive_is_read_as_ollama_reads_it():
    good = {0: 0, "0": 0, "-0s": 0, 1.5: 1.5, "90": 90, "10m": 600, "1h30m": 5400, "500ms": 0.5}
    good |= dict.fromkeys((-1, "-1", "-5m", 10**400, "9999999h"), math.inf)
    assert {given: keep_alive_seconds(given) for given in good} == good
    for bad in ("", "soon", "5 days", "m", "1m2", True, None, math.nan, [1], "1s" * 1000):
        with pytest.raises(ValueError, match="keep_alive takes"):
            keep_alive_seconds(bad)


def test_a_folder_offers_its_checkpoints_and_gguf_files(tmp_path):
    files = ["a/config.json", "b.gguf", "c-00001-of-00002.gguf", "c-00002-of-00002.gguf", "d/x.GGUF", "e/notes.txt"]
    files += ["a.gguf", "f/f-Q4_0.gguf", "f/f-Q8_0.gguf"]
    for name in (*files, "mmproj-b.gguf", "imatrix.gguf", ".cache/config.json", "README.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({}))
    paths = {"a": "a", "a.gguf": "a.gguf", "b": "b.gguf", "c": files[2], "d": "d"}
    paths |= {"f-Q4_0": "f/f-Q4_0.gguf", "f-Q8_0": "f/f-Q8_0.gguf"}
    assert models_in(str(tmp_path)) == [(name, str(tmp_path / path)) for name, path in paths.items()]


def test_metrics_count_replies_by_model_and_status_and_outlast_an_engine(shelf):
    def samples():
        families = text_string_to_metric_families(server.get("/metrics").text)
        return {(it.name, *it.labels.values()): it.value for family in families for it in family.samples}

    with shelf.server("a", 'b"\n', metrics_prefix="vllm") as server:
        assert samples()["vllm:http_requests_total", 'b"\n', "503"] == 0
        for _ in range(2):
            server.ok(URL, model="a", prompt="a")
            server.ok("/models/unload", model="a")
            shelf.until_running()
        assert ("vllm:replica_ready", "0", "a") not in samples()
        server.refusal(URL, model="a", prompt="a", top_p=2)
        server.refusal(URL, 404, model="typo", prompt="a")
        shelf.silent.add("a")
        stream = server.open(URL, model="a", prompt="a", stream=True)
        wait_until(lambda: shelf.cores["a"].requests)
        shelf.cores["a"].emit([7] * 20)
        assert stream.recv(12) == b"HTTP/1.1 200"
        assert samples()["vllm:generation_tokens_total", "0", "a"] == 3
        shelf.cores["a"].die()
        read_all(stream), shelf.until_running()
        found = samples()
    assert all(name.startswith("vllm:") and "typo" not in labels for name, *labels in found)
    replies = {key[1:]: count for key, count in found.items() if key[0] == "vllm:http_requests_total" and count}
    assert replies == {("a", "200"): 2, ("a", "400"): 1, ("a", "503"): 1, ("", "200"): 2, ("", "404"): 1}
    assert [found[f"vllm:model_{name}", "a"] for name in ("loaded", "loads_total", "failures_total")] == [0, 3, 1]
    assert found["vllm:request_max_num_generation_tokens_sum", "0", "a"] == 2


def test_real_engines_take_turns_and_leave_no_process(monkeypatch):
    monkeypatch.setattr(engines, "gc", mock.Mock())  # freezing would reach the objects of other tests
    monkeypatch.setattr(engines, "_collect_frozen", mock.Mock())
    options, config = EngineConfig(model=tiny_checkpoint("llama"), skip_tokenizer_init=True), ServerConfig(port=0)
    offers = [ModelOffer(options, ApiConfig(served_model_name=[name])) for name in "ab"]
    models = ModelTable(offers, partial(engines.open_engine, config), max_loaded=1)
    before = set(cores())
    models.start()
    with table_server(models, config) as server:
        for name in "ab":
            assert server.ok(URL, model=name, prompt=[7], max_tokens=2, ignore_eos=True)["model"] == name
            assert len(set(cores()) - before) == 1
    assert not set(cores()) - before
