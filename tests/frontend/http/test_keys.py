"""Callers with different API keys learn nothing of each other's prompts."""

import pytest

from tercet.core.protocol.errors import GenerationError
from tercet.core.protocol.pooling import PoolingInfo
from tercet.frontend.inputs.tokenizer import SegmentCache
from tests.frontend.http.servers import server_thread, user
from tests.frontend.scripted import scripted_engine

GENERATION = {
    "/v1/completions": {"prompt": ["a", "b"]},
    "/v1/chat/completions": {"messages": [user("a")]},
    "/v1/responses": {"input": "a"},
    "/v1/messages": {"messages": [user("a")], "max_tokens": 1},
    **{path: {"inputs": "a"} for path in ("/", "/generate", "/generate_stream")},
}
EMBEDDING = {"/v1/embeddings": {"input": ["a", "b"]}}
RANKING = {"/rerank": {"query": "a", "documents": ["b"]}, "/score": {"queries": "a", "documents": "b"}}
RANKING["/classify"] = {"input": "a"}


def test_a_key_finds_only_its_own_prompts_cached(server_with):
    with server_with(api_key=["alice", "bob"]) as caller:

        def cached(key, header="x-api-key"):
            body = {"prompt": list(range(110, 150)), "max_tokens": 1}
            usage = caller.post("/v1/completions", json=body, headers={header: key}).json()["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        assert [cached("alice"), cached("bob"), cached("Bearer alice", "authorization"), cached("bob")] == [
            0,
            0,
            32,
            32,
        ]


@pytest.mark.parametrize(
    ("pooling", "bodies"),
    [
        (None, GENERATION),
        (PoolingInfo(task="embed", size=8), EMBEDDING),
        (PoolingInfo(task="classify", size=1, labels=["yes"]), RANKING),
    ],
)
def test_every_route_salts_its_requests_with_the_key(pooling, bodies):
    engine, core = scripted_engine(**{"pooling": pooling} if pooling else {})
    core.on_submit = lambda request: core.finish(GenerationError("It has arrived."), request.id)

    def salt(path, key, **own):
        core.requests.clear()
        assert "It has arrived." in caller.post(path, json=bodies[path] | own, headers={"x-api-key": key}).text
        (only,) = {request.cache_salt for request in core.requests}
        return only

    with server_thread(engine, api_key=["alice", "bob"]) as caller:
        for path, body in bodies.items():
            alices = salt(path, "alice")
            assert alices == salt(path, "alice") != salt(path, "bob")
            assert salt(path, "bob", cache_salt=alices) != alices
            if "inputs" not in body:  # TGI has no such field
                salts = [salt(path, key, cache_salt="team") for key in ("alice", "bob")]
                assert len({alices, *salts}) == 3


def test_a_key_finds_only_its_own_texts_tokenised(monkeypatch):
    hits, get = [], SegmentCache.get
    monkeypatch.setattr(SegmentCache, "get", lambda cache, text: hits.append(get(cache, text)) or hits[-1])
    body = {"messages": [user("word " * 100), {"role": "assistant", "content": "word " * 101}, user("a")]}

    def has_hits(key):
        hits.clear()
        assert caller.post("/tokenize", json=body, headers={"x-api-key": key}).status_code == 200
        return any(hits)

    with server_thread(scripted_engine()[0], api_key=["alice", "bob"]) as caller:
        assert [has_hits(key) for key in ("alice", "bob", "alice", "bob")] == [False, False, True, True]
