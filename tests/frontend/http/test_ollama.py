"""Ollama's routes, through the real clients, on models whose replies are scripted."""

import json
import time

import ollama
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_ollama import ChatOllama, OllamaLLM

from tercet.core.protocol.errors import GenerationError
from tercet.frontend.api.ollama.generation import OllamaMessage, _chat_messages
from tercet.frontend.http import ollama_handlers
from tests.frontend.http.servers import user
from tests.frontend.http.test_agents import BUSY_REPLY, CITY, CLOCK, WEATHER, scripted_server
from tests.frontend.http.test_several_models import shelf  # noqa: F401
from tests.frontend.scripted import tokenizer_named

TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock", "parameters": {"type": "object", "properties": {}}}},
]
CLIENT_OPTIONS = {"headers": {"authorization": "Bearer key"}, "trust_env": False, "verify": False}


@pytest.fixture(scope="module")
def model():
    with scripted_server() as caller:
        caller.ollama = ollama.Client(caller.url, **CLIENT_OPTIONS)
        yield caller


def calls_of(messages):
    return [(call.function.name, call.function.arguments) for each in messages for call in each.tool_calls or ()]


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_has_thinking_content_and_whole_calls(model, stream):
    model.replies = [BUSY_REPLY]
    reply = model.ollama.chat("local:latest", [user("Hi")], tools=TOOLS, think=True, stream=stream)
    lines = list(reply) if stream else [reply]
    messages = [line.message for line in lines]
    assert "".join(message.thinking or "" for message in messages) == "Hm."
    assert "".join(message.content for message in messages) == "Wait."
    assert calls_of(messages) == [("weather", {"city": "Nîmes"}), ("clock", {})]
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
    last = lines[-1]
    assert (last.done_reason, last.prompt_eval_count) == ("stop", len(model.sent.prompt_token_ids))
    assert last.eval_count > 10 and last.total_duration > last.eval_duration > 0


def test_results_without_ids_are_matched_to_calls_by_name(model):
    model.replies = [BUSY_REPLY, "Done."]
    history = [user("Hi"), model.ollama.chat("local", [user("Hi")], tools=TOOLS).message]
    history += [{"role": "tool", "tool_name": name, "content": name.upper()} for name in ("clock", "weather")]
    model.ollama.chat("local", history, tools=TOOLS, think=False)
    assert model.prompt.endswith(f"(Hm.)Wait.{WEATHER}{CLOCK}<tool>WEATHER<tool>CLOCK<think></think>")


def test_an_answer_that_is_last_is_continued(model):
    model.replies = [" Paris."]
    reply = model.ollama.chat("local", [user("Hi"), {"role": "assistant", "content": "It is"}])
    assert model.prompt.endswith("It is") and reply.message.content == " Paris."


def test_a_body_is_read_as_leniently_as_ollama_reads_it(model):
    asked = {"role": "assistant", "tool_calls": [{"function": {"name": "clock", "arguments": None}}]}
    messages = [user("Hi"), asked, {"role": "tool", "content": "Noon"}]
    model.ok("/api/chat", messages=messages, stream=False, options={"top_k": 40.0, "penalize_newline": True})
    assert CLOCK in model.prompt and model.sent.params.top_k == 40


def test_langchain_runs_a_tool_and_reads_a_schema(model):
    options = {"base_url": model.url, "client_kwargs": CLIENT_OPTIONS, "validate_model_on_init": True}
    chat = ChatOllama(model="local", num_ctx=8192, temperature=0.5, **options)
    model.replies = [WEATHER, "Sunny.", '{"city": "Oslo"}', "Once."]
    asked = chat.bind_tools(TOOLS).invoke("Hi")
    (call,) = asked.tool_calls
    assert (call["name"], call["args"]) == ("weather", {"city": "Nîmes"})
    answer = chat.bind_tools(TOOLS).invoke([HumanMessage("Hi"), asked, ToolMessage("Sun", tool_call_id=call["id"])])
    assert answer.content == "Sunny." and answer.usage_metadata["input_tokens"] == len(model.sent.prompt_token_ids)
    assert model.prompt.endswith(f"{WEATHER}<tool>Sun") and model.sent.params.temperature == 0.5
    assert chat.with_structured_output(CITY | {"title": "City"}).invoke("Where?") == {"city": "Oslo"}
    assert json.loads(model.sent.params.structured_outputs["json"])["required"] == ["city"]
    assert OllamaLLM(model="local", **options).invoke("Tell") == "Once."


def test_generate_takes_options_and_uses_the_template_unless_raw(model):
    model.replies = ["One two"]
    options = {"num_predict": 3, "repeat_penalty": 1.2, "seed": 7, "top_k": 5, "num_gpu": 0}
    reply = model.ollama.generate("local", "Count", system="Be brief.", options=options, logprobs=True, top_logprobs=1)
    params = model.sent.params
    assert (params.max_tokens, params.repetition_penalty, params.repeat_last_n, params.seed) == (3, 1.2, 64, 7)
    assert model.prompt == "<system>Be brief.<user>Count"
    assert reply.done_reason == "length" and "".join(entry.token for entry in reply.logprobs) == reply.response
    assert model.ollama.generate("local", "Count", raw=True, format="json").response == "One two"
    assert model.prompt == "<s>Count" and model.sent.params.structured_outputs == {"json_object": True}


def test_a_stream_is_json_lines_by_default_and_ends_with_its_error(model):
    model.replies = [("So far", GenerationError("It broke."))]
    reply = model.post("/api/generate", json={"model": "local", "prompt": "Go"})
    assert reply.headers["content-type"] == "application/x-ndjson"
    *lines, last = map(json.loads, reply.text.splitlines())
    assert "".join(line["response"] for line in lines) == "So far" and last == {"error": "It broke."}


def test_images_become_data_urls_and_are_never_fetched():
    (message,) = _chat_messages([OllamaMessage("User", "What?", images=["aGk=", "http://localhost/a.png"])])
    urls = [part["image_url"]["url"] for part in message["content"][:2]]
    assert urls == ["data:;base64,aGk=", "data:;base64,http://localhost/a.png"] and message["role"] == "user"


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"model": "absent"}, 404, "no model 'absent'"),
        ({"options": {"temprature": 1}}, 400, "Did you mean 'temperature'"),
        ({"options": {"n": 2}}, 400, "n is not supported"),
        ({"temperature": 0.5}, 400, "temperature is not supported"),
        ({"template": "{{ .Prompt }}"}, 400, "template is not supported"),
        ({"context": [1, 2]}, 400, "Use /api/chat"),
        ({"truncate": True}, 400, "truncate is not supported"),
        ({"keep_alive": "soon"}, 400, "keep_alive takes"),
        ({"raw": True, "system": "Be brief."}, 400, "cannot go with raw"),
        ({"suffix": "end"}, 400, "takes no suffix"),
        ({"images": ["aGk="]}, 400, "no images"),
        ({"prompt": "word " * 600}, 400, "this model takes 512"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(model, body, status, message):
    assert message in model.refusal("/api/generate", status, **{"model": "local", "prompt": "Hi"} | body)


def test_one_model_is_listed_described_and_stays_loaded(model):
    assert [each.model for each in model.ollama.list().models] == ["local"]
    shown = model.ollama.show("local")
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo["scripted.context_length"] == 512
    assert model.ollama.generate("local", keep_alive=0).done_reason == "load"
    (running,) = model.ollama.ps().models
    assert (running.context_length, running.size_vram, running.expires_at.year) == (512, 0, 2242)
    assert model.get("/api/version").json()["version"].count(".") == 2
    with pytest.raises(ollama.ResponseError, match="API key"):
        ollama.Client(model.url, trust_env=False, verify=False).list()


def test_keep_alive_loads_keeps_and_unloads_one_of_several_models(shelf, monkeypatch):  # noqa: F811
    monkeypatch.setattr(ollama_handlers, "tokenizer_of", lambda config: tokenizer_named("tiny"))
    with shelf.server("chat:latest", "embedder") as server:
        client = ollama.Client(server.url, **CLIENT_OPTIONS)
        assert [each.model for each in client.list().models] == ["chat:latest", "embedder"]
        assert client.pull("chat").status == "success"
        with pytest.raises(ollama.ResponseError, match="no model 'llama3'"):
            list(client.pull("llama3", stream=True))
        assert client.show("chat").capabilities == ["completion", "tools"] and shelf.loads == []
        assert client.chat("chat", keep_alive="1h").done_reason == "load"
        (running,) = client.ps().models
        assert running.model == "chat:latest" and 3500 < running.expires_at.timestamp() - time.time() <= 3600
        assert len(client.embed("embedder:latest", "a", keep_alive=0).embeddings) == 1
        shelf.until_running("chat:latest")
        assert client.generate("chat", keep_alive=0).done_reason == "unload"
        shelf.until_running()
        assert client.generate("chat", "Hi").load_duration > 0
        assert shelf.loads == ["chat:latest", "embedder", "chat:latest"]
