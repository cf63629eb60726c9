"""Small files in the layout of Ollama's store."""

import hashlib
import json

import pytest

from tercet.core.config import GenerationOverrides
from tercet.frontend.cli.flags import UsageError
from tercet.frontend.cli.ollama_store import with_stored
from tercet.frontend.cli.serving import offers_of
from tests.frontend.http.servers import user
from tests.frontend.http.test_agents import scripted_server

LIBRARY = "manifests/registry.ollama.ai/library"
PARAMETERS = {"temperature": 0.6, "repeat_penalty": 1.1, "num_predict": -1, "num_ctx": 4096, "stop": ["<|end|>"]}


def blob(store, text):
    digest = hashlib.sha256(text.encode()).hexdigest()
    (store / "blobs").mkdir(exist_ok=True)
    (store / "blobs" / f"sha256-{digest}").write_text(text)
    return f"sha256:{digest}"


def manifest(store, **layers):
    kind = "application/vnd.ollama.image."
    return json.dumps({"layers": [{"mediaType": kind + name, "digest": blob(store, layers[name])} for name in layers]})


def put(store, place, text):
    (store / place).parent.mkdir(parents=True, exist_ok=True)
    (store / place).write_text(text)


def weights_of(values):
    with open(values["model"]) as file:
        return file.read()


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    layers = {"model": "poet", "system": "Rhyme.", "params": json.dumps(PARAMETERS), "template": "{{ .Prompt }}"}
    put(tmp_path, f"{LIBRARY}/poet/latest", manifest(tmp_path, **layers))
    put(tmp_path, f"{LIBRARY}/seer/4b", manifest(tmp_path, model="old"))
    runners = {"mlx": manifest(tmp_path, tensor="a"), "llamacpp": manifest(tmp_path, model="seer", projector="eye")}
    listed = [{"runner": runner, "digest": blob(tmp_path, text)} for runner, text in runners.items()]
    put(tmp_path, "manifests-v2/ollama.com/library/seer/4b", json.dumps({"manifests": listed}))
    put(tmp_path, "manifests/hf.co/owner/repo/Q8_0", manifest(tmp_path, model="hub"))
    put(tmp_path, "manifests/registry.ollama.ai/owner/repo/latest", manifest(tmp_path, model="own"))
    put(tmp_path, f"{LIBRARY}/tuned/latest", manifest(tmp_path, model="poet", adapter="lora"))
    put(tmp_path, f"{LIBRARY}/wild/latest", manifest(tmp_path, model="poet", params='{"top_p": 7}'))
    put(tmp_path, f"{LIBRARY}/cloud/latest", '{"layers": null}')
    put(tmp_path, f"{LIBRARY}/broken/latest", '{"layers": [{"mediaType": "model", "digest": "../../etc/hosts"}]}')
    return tmp_path


def test_a_name_finds_its_weights_and_what_its_modelfile_set(store):
    poet = with_stored({"model": "poet"})
    assert (weights_of(poet), poet["served_model_name"]) == ("poet", ["poet:latest", "poet"])
    overrides = poet["override_generation_config"]
    assert (overrides.temperature, overrides.repeat_last_n, overrides.max_tokens) == (0.6, 64, None)
    flags = {"model": "poet", "override_generation_config": GenerationOverrides(temperature=0, max_tokens=5)}
    joined = with_stored(flags)["override_generation_config"]
    assert (joined.temperature, joined.max_tokens, joined.stop_strings) == (0, 5, ["<|end|>"])
    assert poet["default_system_prompt"] == "Rhyme."
    assert with_stored({"model": "poet", "default_system_prompt": "Prose."})["default_system_prompt"] == "Prose."
    seer = with_stored({"model": "seer:4b"})
    assert weights_of(seer) == "seer" and weights_of({"model": seer["mmproj"]}) == "eye"
    assert weights_of(with_stored({"model": "owner/repo:latest"})) == "own"
    for name in ("owner/repo", "seer", "gpt2", "../poet"):
        assert with_stored({"model": name}) == {"model": name}


@pytest.mark.parametrize(
    ("name", "cause"), [("tuned", "an adapter"), ("cloud", "no weights"), ("broken", "damaged"), ("wild", "top_p")]
)
def test_a_model_that_cannot_be_served_says_why(store, name, cause):
    with pytest.raises(UsageError, match=cause):
        with_stored({"model": name})


def test_the_whole_store_is_offered_but_for_what_cannot_be_served(store, monkeypatch, caplog):
    monkeypatch.delenv("OLLAMA_MODELS")
    offers = offers_of({"model": "poet", "models_dir": str(store)})
    names = [offer.names[0] for offer in offers]
    assert names == ["poet:latest", "hf.co/owner/repo:Q8_0", "seer:4b", "owner/repo:latest"]
    assert offers[0].api.default_system_prompt == "Rhyme." and "tuned:latest is not offered" in caplog.text


def test_the_default_system_prompt_gives_way_to_a_chats_own():
    with scripted_server(default_system_prompt="Rhyme.") as server:
        server.ok("/v1/chat/completions", messages=[user("Hi")])
        assert server.prompt == "<system>Rhyme.<user>Hi"
        server.ok("/api/generate", system="Prose.", prompt="Hi", stream=False)
        assert server.prompt == "<system>Prose.<user>Hi"


def test_a_models_own_stop_string_ends_a_turn():
    with scripted_server({"stop_strings": ["END"]}) as server:
        server.replies = ["One END two"]
        reply = server.ok("/api/chat", messages=[user("Hi")], stream=False)
        assert (reply["message"]["content"].strip(), reply["done_reason"]) == ("One", "stop")
        reply = server.ok("/v1/messages", messages=[user("Hi")], max_tokens=99, stop_sequences=["two"])
        assert (reply["stop_reason"], reply["stop_sequence"]) == ("end_turn", None)
