"""Embeddings and reranking on real weights, through every entry point."""

import asyncio
import base64
import math
import re
import runpy
from pathlib import Path
from unittest import mock

import cohere
import numpy as np
import ollama
import pytest
from huggingface_hub import InferenceClient
from langchain_ollama import OllamaEmbeddings

import tercet
from tercet import LLM, AsyncLLM, Client, InvalidRequestError, PoolingParams
from tercet.frontend.cli import commands
from tercet.frontend.engine.handle import Engine
from tests.frontend.command_line import InProcess, read_records, write_lines
from tests.frontend.http.servers import server_thread

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = ["Berlin is known for its museums.", "Berlin has 3.5 million inhabitants.", "The tide came in. " * 200]
# From sentence-transformers 6.3: the first values of each text's embedding, and its scores for the query.
EMBEDDINGS = [
    [0.029561, 0.082175, -0.05948, 0.071527],
    [0.142765, -0.036985, -0.011838, 0.043354],
    [-0.061326, -0.00905, 0.018184, -0.058448],
]
COSINES, SCORES = [0.553905, 0.85674, 0.091734], [-4.295442, 8.642252, -10.577946]


def started(model, folder):
    endpoint = f"ipc://{folder}/core"
    with LLM(model, device="cpu", zmq=endpoint) as llm, server_thread(Engine.connect(endpoint)) as llm.http:
        llm.endpoint = endpoint
        yield llm


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    yield from started(EMBEDDER, tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    yield from started(RERANKER, tmp_path_factory.mktemp("reranker"))


@pytest.fixture
def command(capfd, monkeypatch, tmp_path):
    def run(llm, name, *words):
        tercet.engine = llm._engine
        return tercet(name, llm._engine.info.model, *words), tercet.out + tercet.err

    tercet = InProcess(capfd)
    monkeypatch.setattr(commands, "start_engine", tercet.start)
    monkeypatch.setattr("tercet.frontend.tools.verify.run.start_engine", tercet.start)
    monkeypatch.chdir(tmp_path)
    return run


def embeddings(results):
    return [result.outputs.embedding for result in results]


def scores(results):
    return [result.outputs.score for result in results]


def test_results_equal_sentence_transformers_and_their_solo_runs(embedder, reranker):
    results = embedder.embed(TEXTS, truncate=True)
    np.testing.assert_allclose(np.array(embeddings(results))[:, :4], EMBEDDINGS, atol=1e-5)
    assert embeddings(results) == [embedder.embed(text, truncate=True)[0].outputs.embedding for text in TEXTS]
    assert [(len(each.prompt_token_ids), each.num_truncated_tokens) for each in results[1:]] == [(10, 0), (256, 746)]
    np.testing.assert_allclose(scores(embedder.score(QUERY, TEXTS, truncate=True)), COSINES, atol=1e-5)
    np.testing.assert_allclose(ranked := scores(reranker.score(QUERY, TEXTS, truncate=True)), SCORES, atol=1e-4)
    assert scores(reranker.score([QUERY] * 2, TEXTS[:2])) == ranked[:2]
    assert reranker.classify([(QUERY, TEXTS[0])])[0].outputs.probs == ranked[:1]


def test_python_takes_settings_and_names_a_bad_input(embedder):
    (whole,) = embedder.embed(TEXTS[0])
    assert embeddings(embedder.embed(whole.prompt_token_ids)) == embeddings([whole])
    (short,) = embeddings(embedder.embed(TEXTS[0], PoolingParams(dimensions=16)))
    np.testing.assert_allclose(short, (start := np.array(whole.outputs.embedding[:16])) / np.linalg.norm(start), 1e-5)
    left = embedder.embed("one two three four", truncate_prompt_tokens=4, truncation_side="left")
    assert embeddings(left) == embeddings(embedder.embed("three four")) and embedder.embed([]) == []
    for call, message in [
        (lambda: embedder.embed(TEXTS), r"input\[2\]: The prompt has 1,002 tokens but .* takes 256.* truncate set to"),
        (lambda: embedder.embed([101] * 257), "has 257 tokens"),
        (lambda: embedder.embed("a" * 30_000_000), "over 528,384 characters.* truncate set to"),
        (lambda: embedder.score(QUERY, TEXTS), r"documents\[2\]: .* takes 256"),
        (lambda: embedder.embed(["a", "\ud800"]), r"input\[1\]: .*surrogate"),
        (lambda: embedder.embed([("a", "b")]), "Only a classifier takes a pair"),
        (lambda: embedder.embed("a", prompt_name="title"), "It has document, query."),
        (lambda: embedder.embed("a", temperature=0), "unknown field `temperature`"),
        (lambda: embedder.score(["a", "b"], ["c"]), "2 queries and 1 documents"),
        (lambda: embedder.classify("a"), "Its tasks are embed and score."),
        (lambda: embedder.generate("a"), "Its tasks are embed and score."),
        (lambda: embedder.chat([{"role": "user", "content": "a"}]), "Its tasks are embed and score."),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            call()


def test_asyncio_and_a_direct_client_get_the_same(embedder, reranker):
    async def main():
        one, other = (AsyncLLM._over(llm._engine) for llm in (embedder, reranker))
        return await asyncio.gather(one.embed(TEXTS[:2]), other.score(QUERY, TEXTS[:2]), other.classify(QUERY))

    embedded, scored, (classified,) = asyncio.run(main())
    assert embeddings(embedded) == embeddings(embedder.embed(TEXTS[:2]))
    assert scores(scored) == scores(reranker.score(QUERY, TEXTS[:2]))
    with Client(embedder.endpoint) as one, Client(reranker.endpoint) as other:
        assert one.pool(embedded[0].prompt_token_ids) == embedded[0].outputs.embedding
        assert asyncio.run(other.apool(classified.prompt_token_ids, "classify")) == classified.outputs.probs
        ids = scored[1].prompt_token_ids
        assert other.pool(ids, "classify", pair_start=ids.index(102) + 1) == [scored[1].outputs.score]
        with pytest.raises(InvalidRequestError, match="lacks the task generate"):
            one.generate([101])


def test_openais_client_gets_embeddings(embedder):
    expected = embeddings(embedder.embed(TEXTS, truncate=True))
    with embedder.http.sdk() as sdk:
        for options in ({}, {"encoding_format": "float"}):
            options["extra_body"] = {"truncate_prompt_tokens": -1}
            reply = sdk.embeddings.create(model=EMBEDDER, input=TEXTS, user="me", **options)
            assert [(each.index, each.embedding) for each in reply.data] == list(enumerate(expected))
            assert (reply.usage.total_tokens, reply.usage.truncated_tokens) == (275, 746)
        for ids in ([101, 7592, 102], [[101, 7592, 102]]):
            (short,) = sdk.embeddings.create(model=EMBEDDER, input=ids, dimensions=8).data
            assert short.embedding == embedder.embed("hello", dimensions=8)[0].outputs.embedding
    large = embedder.http.ok("/v1/embeddings", input=["a"] * 60, encoding_format="base64")["data"]
    assert np.frombuffer(base64.b64decode(large[59]["embedding"]), "<f4").tolist() == embeddings(embedder.embed("a"))[0]
    assert "/v2/rerank" in embedder.http.get("/openapi.json").json()["paths"]
    assert re.search(r'request_success_total\S*"stop"\S* [1-9]', embedder.http.get("/metrics").text)


def test_the_clients_of_ollama_tei_and_cohere_get_embeddings(embedder):
    url, texts = embedder.http.url, TEXTS[:2]
    expected = embeddings(embedder.embed(TEXTS, truncate=True))
    local = {"trust_env": False, "verify": False}
    assert OllamaEmbeddings(model=EMBEDDER, base_url=url, client_kwargs=local).embed_documents(TEXTS) == expected
    client = ollama.Client(url, **local)
    assert client.embeddings(EMBEDDER, texts[0]).embedding == expected[0]
    assert client.embed(EMBEDDER).embeddings == [] and client.show(EMBEDDER).capabilities == ["embedding"]
    assert np.linalg.norm(client.embed(EMBEDDER, "a", dimensions=8).embeddings, axis=1) == pytest.approx([1])
    with pytest.raises(ollama.ResponseError, match="this model takes 256"):
        client.embed(EMBEDDER, TEXTS, truncate=False)

    for address in (url, f"{url}/embed"):
        assert InferenceClient(address, token="none").feature_extraction(texts[0]).tolist() == expected[:1]
    assert embedder.http.ok("/embed", inputs=TEXTS, truncate=True, truncation_direction="Right") == expected
    assert np.linalg.norm(embedder.http.ok("/embed", inputs="a", normalize=False)) > 2

    options = {"api_key": "none", "base_url": url, "httpx_client": embedder.http}
    assert cohere.Client(**options).embed(texts=TEXTS, model=EMBEDDER, batching=False).embeddings == expected
    types = ["float", "ubinary", "binary"]
    reply = cohere.ClientV2(**options).embed(
        model=EMBEDDER, texts=TEXTS, input_type="clustering", embedding_types=types
    )
    vectors = reply.embeddings
    assert vectors.float_ == expected and reply.meta.billed_units.input_tokens == 275
    assert (np.unpackbits(np.uint8(vectors.ubinary), axis=1) == (np.array(expected) > 0)).all()
    assert (np.array(vectors.ubinary) - vectors.binary == 128).all()
    assert "int8" in embedder.http.refusal("/v2/embed", texts=texts, embedding_types=["int8"])
    assert "takes 256" in embedder.http.refusal("/v2/embed", texts=TEXTS, truncate="NONE")


@pytest.mark.parametrize("name", ["embedder", "reranker"])
def test_documents_are_ranked_and_scored(name, request):
    llm, texts = request.getfixturevalue(name), TEXTS[:2]
    first, second = scores(llm.score(QUERY, texts))
    best = {"index": 1, "relevance_score": second}
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        reply = llm.http.ok(path, query=QUERY, documents=[texts[0], {"text": texts[1]}])
        assert reply["results"][0] == best | {"document": {"text": texts[1]}} and len(reply["results"]) == 2
    assert llm.http.ok("/rerank", query=QUERY, documents=texts, top_n=1, return_documents=False)["results"] == [best]
    tei = [{"index": 1, "score": second, "text": texts[1]}, {"index": 0, "score": first, "text": texts[0]}]
    assert llm.http.ok("/rerank", query=QUERY, texts=texts, return_text=True, raw_scores=name == "reranker") == tei
    if name == "reranker":
        best_share = llm.http.ok("/rerank", query=QUERY, texts=texts)[0]["score"]
        assert best_share == pytest.approx(1 / (1 + math.exp(-second)))
    for body in ({"queries": QUERY, "documents": texts}, {"text_1": [QUERY] * 2, "text_2": texts}):
        assert [each["score"] for each in llm.http.ok("/score", **body)["data"]] == [first, second]


def test_only_the_routes_of_jina_and_cohere_cut_a_text_unasked(embedder, reranker):
    for llm, path, body in [
        (embedder, "/v1/embeddings", {"input": TEXTS[2]}),
        (reranker, "/score", {"queries": QUERY, "documents": TEXTS[2]}),
        (reranker, "/classify", {"input": TEXTS[2]}),
    ]:
        assert "truncate_prompt_tokens" in llm.http.refusal(path, **body)
        assert llm.http.ok(path, **body, truncate=True)["usage"]["truncated_tokens"] > 0
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        assert reranker.http.ok(path, query=QUERY, documents=TEXTS)["usage"]["truncated_tokens"] > 0
        assert "takes 512" in reranker.http.refusal(path, query=QUERY, documents=TEXTS, truncation=False)


def test_one_endless_word_is_read_only_in_part(embedder):
    tokenizer = embedder.get_tokenizer()
    for text in ("a" * 30_000_000, " " * 30_000_000 + "a"):
        with mock.patch.object(tokenizer, "encode", wraps=tokenizer.encode) as encode:
            (result,) = embedder.embed(text, truncate=True)
        assert result.num_truncated_tokens > 0
        assert 0 < sum(len(call.args[0]) for call in encode.call_args_list) < len(text) / 20


def test_a_servers_chat_template_writes_a_rerankers_prompt(reranker):
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }} {% endfor %}"
    with server_thread(Engine.connect(reranker.endpoint), chat_template=template) as http:
        (result,) = http.ok("/rerank", query=QUERY, documents=TEXTS[:1])["results"]
    (expected,) = reranker.classify(f"query: {QUERY} document: {TEXTS[0]}", add_special_tokens=False)
    assert [result["relevance_score"]] == expected.outputs.probs


def test_a_pair_is_classified(reranker):
    (entry,) = reranker.http.ok("/classify", input=[[QUERY, TEXTS[1]]], use_activation=True)["data"]
    probability = pytest.approx(1 / (1 + np.exp(-SCORES[1])))
    assert entry == {"index": 0, "label": "LABEL_0", "probs": [probability], "num_classes": 1}


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/completions", {"prompt": "a"}, "lacks the task generate. Its tasks are embed and score."),
        ("/classify", {"input": "a"}, "lacks the task classify"),
        ("/v1/embeddings", {"input": []}, "1 to 2,048 entries"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "1 to 2,048 entries"),
        ("/v1/embeddings", {"input": ["a", 1.5]}, r"input\[1\]"),
        ("/v1/embeddings", {"input": [[40000]]}, "ids run from 0 to 30521"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "this model gives 384"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype is not supported"),
        ("/v1/embeddings", {"input": "a", "max_tokens": 5}, "max_tokens is not supported"),
        ("/rerank", {"query": "a", "documents": []}, "documents"),
        ("/score", {"text_1": "a" * 20_000, "text_2": ["b"] * 2000}, "Shorten the query"),
        ("/v2/rerank", {"query": "a", "documents": ["b"], "max_tokens_per_doc": 5}, "max_tokens_per_doc is not"),
    ],
)
def test_a_bad_body_is_refused_by_name(embedder, path, body, message):
    assert re.search(message, embedder.http.refusal(path, **body))


def test_a_batch_embeds_ranks_and_resumes(embedder, command):
    rows = [
        {"custom_id": "openai", "url": "/v1/embeddings", "body": {"input": TEXTS[:2], "dimensions": 8}},
        {"id": "plain", "input": TEXTS[2], "truncate": True},
        {"id": "long", "input": TEXTS[2]},
        {"id": "long document", "query": QUERY, "documents": TEXTS},
        {"id": "ranked", "query": QUERY, "documents": TEXTS[:2], "top_n": 1},
        {"id": "scored", "text_1": QUERY, "text_2": TEXTS[1]},
        {"id": "chat", "url": "/v1/completions", "body": {"prompt": "a"}},
        {"id": "columns", "text": "a"},
    ]
    write_lines("in", *rows)
    status, said = command(embedder, "batch", "-i", "in", "-o", "out", "--format", "flat")
    assert status == 3 and "4 finished, 4 failed. Truncated inputs: 1." in said
    records, score = read_records(), embedder.score(QUERY, TEXTS[1])[0].outputs.score
    assert [each["embedding"] for each in records["openai"]["data"]] == embeddings(
        embedder.embed(TEXTS[:2], dimensions=8)
    )
    assert records["plain"]["embedding"] == embeddings(embedder.embed(TEXTS[2], truncate=True))[0]
    assert all("truncate set to true" in records[name]["error"]["message"] for name in ("long", "long document"))
    assert records["ranked"]["results"][0]["relevance_score"] == records["scored"]["score"] == score
    assert "lacks the task generate" in records["chat"]["error"]["message"]
    assert "a table's columns, add --prompt" in records["columns"]["error"]["message"]
    write_lines("in", rows[0], rows[1] | {"input": "other"})
    assert "its prompt changed" in command(embedder, "batch", "-i", "in", "-o", "out", "--format", "flat")[1]

    write_lines("in", *rows[2:4])
    status, said = command(embedder, "batch", "-i", "in", "-o", "cut", "--truncate-prompt-tokens", "-1")
    assert status == 0 and "Truncated inputs: 2." in said

    Path("table.csv").write_text(f"id,text\n7,{TEXTS[0]}\n")
    assert command(embedder, "batch", "-i", "table.csv", "-o", "rows", "--format", "flat", "--prompt", "{text}")[0] == 0
    assert read_records("rows")["7"]["embedding"] == embeddings(embedder.embed(TEXTS[0]))[0]

    Path("folder").mkdir()
    Path("folder/a.txt").write_text(TEXTS[0])
    assert command(embedder, "batch", "-i", "folder", "-o", "files")[0] == 0
    (entry,) = read_records("files")["a.txt"]["response"]["body"]["data"]
    assert entry["embedding"] == embeddings(embedder.embed(TEXTS[0]))[0]


def test_verify_agrees_and_notices_a_difference(embedder, reranker, command, monkeypatch):
    for llm in (embedder, reranker):
        status, said = command(llm, "verify")
        assert status == 0 and "agrees with transformers in 4 of 4 cases" in said, said
    monkeypatch.setattr("tercet.frontend.tools.verify.pooling._pooled", lambda states, *_: states[0])
    status, said = command(embedder, "verify")
    assert status == 1 and "DISAGREES with transformers in 4 of 4" in said


def test_the_example_finds_the_answer(embedder, reranker, capsys, monkeypatch):
    endpoints = {EMBEDDER: embedder.endpoint, RERANKER: reranker.endpoint}
    monkeypatch.setattr(tercet, "LLM", lambda model: LLM.connect(endpoints[model]), raising=False)
    monkeypatch.setattr("sys.argv", ["search"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/search.py"), run_name="__main__")
    assert "ferry leaves" in capsys.readouterr().out.splitlines()[0]
