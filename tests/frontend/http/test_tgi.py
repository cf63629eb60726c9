import json

import pytest
import text_generation
from huggingface_hub import InferenceClient
from text_generation.errors import ValidationError
from text_generation.types import Grammar

from tests.checkpoints import CONTEXT
from tests.frontend.http.servers import user

PROMPT = "Once upon a time"
pytestmark = pytest.mark.filterwarnings("ignore:The `dict` method is deprecated")  # in the client


@pytest.fixture(scope="module")
def client(server):
    return text_generation.Client(server.url)


def test_the_client_gets_the_same_whole_streamed_and_from_openai(server, client):
    whole = client.generate(PROMPT, top_n_tokens=2, decoder_input_details=True)
    details = whole.details
    body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 20, "logprobs": 0}
    assert whole.generated_text == server.ok("/v1/completions", **body)["choices"][0]["text"]
    scores = server.ok("/v1/completions", **body, echo=True)["choices"][0]["logprobs"]["token_logprobs"]
    assert [token.logprob for token in details.prefill + details.tokens] == scores
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("length", 20, None)
    assert [len(top) for top in details.top_tokens] == [2] * 20
    *events, last = client.generate_stream(PROMPT, top_n_tokens=2)
    assert [event.token.id for event in (*events, last)] == [token.id for token in details.tokens]
    assert [event.top_tokens for event in (*events, last)] == details.top_tokens
    assert {(event.generated_text, event.details) for event in events} == {(None, None)}
    assert (last.generated_text, last.details.generated_tokens) == (whole.generated_text, 20)


def test_finish_reasons_and_grammars(client):
    grammar = Grammar(type="regex", value="猫 and dog")
    *events, last = client.generate_stream(PROMPT, grammar=grammar, return_full_text=True)
    assert (last.generated_text, last.details.finish_reason) == (PROMPT + "猫 and dog", "eos_token")
    assert "".join(event.token.text for event in events) == "猫 and dog" and last.token.special
    *_, last = client.generate_stream(PROMPT, grammar=grammar, stop_sequences=["and"])
    assert (last.generated_text, last.details.finish_reason) == ("猫 and", "stop_sequence")
    reply = client.generate(PROMPT, grammar=Grammar(type="json", value={"enum": ["a", "b"]}))
    assert json.loads(reply.generated_text) in ("a", "b")


def test_sampling_reports_a_seed_that_repeats_it(client):
    first = client.generate(PROMPT, temperature=2)
    assert client.generate(PROMPT, temperature=2, seed=first.details.seed) == first
    assert client.generate(PROMPT, do_sample=True, seed=2**64 - 1).details.seed == 2**64 - 1
    details = client.generate(PROMPT, do_sample=True, best_of=3).details
    means = [sum(t.logprob for t in each.tokens) / len(each.tokens) for each in (details, *details.best_of_sequences)]
    assert len(means) == 3 and means == sorted(means, reverse=True)


def test_the_named_routes(server, client):
    text = client.generate(PROMPT, max_new_tokens=100).generated_text
    assert server.ok("/generate", inputs=PROMPT) == {"generated_text": text}
    events = server.events("/generate_stream", inputs=PROMPT, parameters={"details": True, "truncate": 3})
    assert [event["index"] for event in events] == list(range(1, len(events) + 1))
    assert events[-1]["details"]["input_length"] == 3
    info = InferenceClient(server.url, provider="hf-inference").get_endpoint_info()
    assert info.items() >= {"model_id": "tiny", "max_total_tokens": CONTEXT}.items()
    required = "concurrent_requests best_of stop_sequences input_tokens client_batch_size"
    assert all(info[name] > 0 for name in ["validation_workers", *(f"max_{name}" for name in required.split())])


def test_the_default_length_is_100_or_what_fits(server):
    def length(inputs):
        parameters = {"details": True, "grammar": {"type": "regex", "value": "1{600}"}}
        return server.ok("/generate", inputs=inputs, parameters=parameters)["details"]["generated_tokens"]

    assert (length("1"), length("1" * 500)) == (100, CONTEXT - 501)


def test_top_p_of_zero_and_an_empty_stop_are_taken_as_on_the_other_routes(server):
    greedy = server.events("/generate_stream", inputs=PROMPT, parameters={"max_new_tokens": 5})
    assert (
        server.events("/generate_stream", inputs=PROMPT, parameters={"max_tokens": 5, "top_p": 0, "stop": [""]})
        == greedy
    )


def test_both_clients_chat_without_naming_the_model(server, client):
    options = {"max_tokens": 8, "temperature": 0}
    text = server.ok("/v1/chat/completions", messages=[user("Hi")], **options)["choices"][0]["message"]["content"]
    for chat in (client.chat, InferenceClient(base_url=server.url).chat_completion):
        assert chat([user("Hi")], **options).choices[0].message.content == text
        assert "".join(chunk.choices[0].delta.content for chunk in chat([user("Hi")], stream=True, **options)) == text
    assert server.events("/v1/chat/completions", model="tgi", messages=[user("Hi")], **options)  # ends with [DONE]


def test_inference_client_gets_its_constraints(server):
    hub, schema = InferenceClient(server.url), {"enum": ["cat"]}
    wanted = {"type": "json_schema", "json_schema": {"name": "pet", "schema": schema}}
    assert hub.chat_completion([user("Hi")], response_format=wanted).choices[0].message.content == '"cat"'
    assert hub.text_generation(PROMPT, grammar={"type": "json", "value": schema}) == '"cat"'
    events = hub.text_generation(PROMPT, grammar={"type": "regex", "value": "dog"}, stream=True, details=True)
    assert list(events)[-1].generated_text == "dog"


def test_tokens_come_with_their_places(server):
    tokens = server.ok("/tokenize", inputs="é hello")
    assert [token["id"] for token in tokens] == server.ok("/tokenize", prompt="é hello")["tokens"]
    assert [(token["text"], token["start"], token["stop"]) for token in tokens[:3]] == [("", 0, 0), *[("é", 0, 1)] * 2]
    messages = [user("word " * CONTEXT)]  # a chat that is too long can still be counted
    chat, ids = server.ok("/chat_tokenize", messages=messages), server.ok("/tokenize", messages=messages)["tokens"]
    assert [token["id"] for token in chat["tokenize_response"]] == ids
    assert chat["templated_text"] == server.ok("/detokenize", tokens=ids)["prompt"]
    assert server.post("/tokenize", json={"inputs": 1}).json()["error_type"] == "validation"


def test_refusals(server, client):
    with pytest.raises(ValidationError, match="watermark is not supported"):
        client.generate(PROMPT, watermark=True)
    with pytest.raises(ValidationError, match="max_new_tokens is 512, but this model takes 512"):
        list(client.generate_stream(PROMPT, max_new_tokens=CONTEXT))
    assert "inputs" in server.refusal("/generate", 422, inputs="")
    assert "parameters.top_k" in server.refusal("/generate", 422, inputs="a", parameters={"top_k": 0.5})
    assert "parameters.min_p is not" in server.refusal("/generate", 422, inputs="a", parameters={"min_p": 0.5})
    assert "grammar is not" in server.refusal("/generate", 422, inputs="a", grammar={"type": "regex", "value": "a"})
    assert "needs sampling" in server.refusal("/generate", 422, inputs="a", parameters={"best_of": 2})
