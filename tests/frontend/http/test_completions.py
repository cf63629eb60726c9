import openai
import pytest
import torch
import transformers

from tests.checkpoints import BOS, CONTEXT, EOS, VOCAB, tiny_checkpoint
from tests.frontend.http.processors import FAIL
from tests.frontend.http.servers import saying, user

URL = "/v1/completions"
GREEDY = {"temperature": 0, "ignore_eos": True}
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on this route


@pytest.fixture(scope="module")
def oracle():
    folder = tiny_checkpoint("llama")
    return transformers.AutoModelForCausalLM.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


def text_of(events, index=0):
    return "".join(choice["text"] for event in events for choice in event["choices"] if choice["index"] == index)


def test_the_sdk_gets_what_transformers_generates(sdk, oracle):
    model, tokenizer = oracle
    ids = tokenizer.encode("Once upon a time")
    expected = model.generate(torch.tensor([ids]), max_new_tokens=16, suppress_tokens=list(range(VOCAB, VOCAB + 8)))
    request = {"model": "alias", "prompt": "Once upon a time", "temperature": 0}
    reply = sdk.completions.create(**request, extra_body={"return_token_ids": True})
    (choice,) = reply.choices
    assert choice.prompt_token_ids + choice.token_ids == expected[0].tolist()
    assert choice.text == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    assert (reply.object, reply.model, choice.finish_reason) == ("text_completion", "tiny", "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids), 16)
    assert "".join(chunk.choices[0].text for chunk in sdk.completions.create(**request, stream=True)) == choice.text


def test_models(sdk):
    assert [(model.id, model.max_model_len) for model in sdk.models.list()] == [("tiny", CONTEXT), ("alias", CONTEXT)]
    assert sdk.models.retrieve("alias").id == "alias"
    with pytest.raises(openai.NotFoundError, match="Ask for 'tiny'"):
        sdk.completions.create(model="gpt-4", prompt="Hi")


def test_lists_of_prompts_and_samples_are_numbered_in_order(server):
    body = {"prompt": ["Hello", [BOS, 70, 80]], "n": 2, "seed": 1, "ignore_eos": True}
    reply = server.ok(URL, **body)
    alone = [choice for prompt in body["prompt"] for choice in server.ok(URL, **body | {"prompt": prompt})["choices"]]
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(
        enumerate(c["text"] for c in alone)
    )
    *events, last = server.events(URL, **body, stream_options={"include_usage": True})
    assert [text_of(events, index) for index in range(4)] == [choice["text"] for choice in alone]
    assert {event["usage"] for event in events} == {None}
    assert (last["choices"], last["usage"]) == ([], reply["usage"])
    assert reply["usage"]["completion_tokens"] == 64


def test_usage_counts_cached_tokens_by_salt_and_can_run_on(server):
    def cached(salt):
        usage = server.ok(URL, prompt=list(range(10, 50)), cache_salt=salt, max_tokens=1)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("a"), cached("a"), cached("b")] == [0, 32, 0]
    events = server.events(URL, prompt="Hi", stream_options={"continuous_usage_stats": True}, **GREEDY)
    counts = [event["usage"]["completion_tokens"] for event in events]
    assert counts == sorted(counts) and counts[-1] == 16


def test_scores_as_an_evaluation_harness_asks_for_them(server, oracle):
    model, _ = oracle
    ids = list(range(100, 400 - 20))  # more than a step's budget, and many bytes that are no characters
    expected = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    for _ in range(2):  # the second time it is in the cache
        (choice,) = server.ok(URL, prompt=[ids], temperature=0, max_tokens=1, logprobs=1, echo=True)["choices"]
        scores, tops = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
        assert (len(scores), scores[0], tops[0]) == (len(ids) + 1, None, None)
        assert scores[1:-1] == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-3)
        assert [max(top.values()) for top in tops[1:]] == pytest.approx(expected.max(-1).values.tolist(), abs=1e-3)


def test_echo_with_no_output_scores_the_prompt_whatever_the_sampling(server):
    body = {"prompt": "Hello, 世界 world", "echo": True, "logprobs": 5, "max_tokens": 0}
    reply = server.ok(URL, **body)
    (choice,) = reply["choices"]
    logprobs = choice["logprobs"]
    assert (choice["text"], reply["usage"]["completion_tokens"]) == (body["prompt"], 0)
    assert {len(column) for column in logprobs.values()} == {reply["usage"]["prompt_tokens"]}
    for token, offset in list(zip(logprobs["tokens"], logprobs["text_offset"], strict=True))[1:]:
        assert token == "\ufffd" or choice["text"].startswith(token, offset)
    for sampling in ({"top_k": 1}, {"temperature": 1e-8, "top_p": 1e-9}):
        other = server.ok(URL, **body | sampling | {"max_tokens": 2})["choices"][0]["logprobs"]["token_logprobs"]
        assert other[: len(logprobs["tokens"])] == logprobs["token_logprobs"]


def test_streamed_logprobs_join_to_the_whole(server):
    body = saying("a 猫 and a 🙂\u2028") | {"echo": True, "logprobs": 2, "n": 2, "prompt_logprobs": 2}
    whole = server.ok(URL, **body)["choices"][1]
    parts = [event["choices"][0] for event in server.events(URL, **body) if event["choices"][0]["index"] == 1]
    assert "".join(part["text"] for part in parts) == whole["text"] == body["prompt"] + "a 猫 and a 🙂\u2028"
    for name, column in whole["logprobs"].items():
        assert [entry for part in parts for entry in part["logprobs"][name]] == column
    assert parts[0]["prompt_logprobs"] == whole["prompt_logprobs"]
    assert {entry["rank"] for entry in whole["prompt_logprobs"][1].values()} >= {1, 2}


@pytest.mark.parametrize(
    ("fields", "text", "stop_reason"),
    [
        ({}, "hello again", None),
        ({"stop": "ell"}, "h", "ell"),
        ({"stop": ["gain", "ell"], "include_stop_str_in_output": True}, "hell", "ell"),
        ({"stop": "again!"}, "hello again", None),
        ({"stop": ""}, "hello again", None),
        ({"stop": ["", "ell"]}, "h", "ell"),
        ({"stop_sequences": ["ell"]}, "h", "ell"),
    ],
)
def test_stops(server, fields, text, stop_reason):
    body = saying("hello again") | fields
    (choice,) = server.ok(URL, **body)["choices"]
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (text, "stop", stop_reason)
    assert text_of(server.events(URL, **body)) == text


def test_the_fields_of_vllm_and_the_samplers_take_effect(server):
    def choice(**fields):
        return server.ok(URL, **{"prompt": "Hi", "return_token_ids": True, "seed": 0} | fields)["choices"][0]

    greedy = choice(temperature=0)["token_ids"]
    for sharp in ({"top_a": 1e6}, {"min_p": 1}, {"epsilon_cutoff": 1}, {"temperature": 1e-40}, {"top_p": 0}):
        assert choice(**sharp)["token_ids"] == greedy != choice()["token_ids"]
    assert choice(do_sample=False)["token_ids"] == greedy
    assert choice(top_k=2**31)["token_ids"] == choice()["token_ids"]
    assert choice(logit_bias={"70": 100}, max_tokens=2)["token_ids"] == [70, 70]
    assert len(choice(logit_bias={str(EOS): 100}, min_tokens=20)["token_ids"]) == 20
    assert choice(guided_choice=["cat"])["text"] == choice(structured_outputs={"regex": "cat", "json": None})["text"]
    assert choice(prompt=[9, 8, 7], truncate_prompt_tokens=2)["prompt_token_ids"] == [8, 7]
    assert choice(add_special_tokens=False)["prompt_token_ids"] == choice()["prompt_token_ids"][1:]
    named = choice(temperature=0, logprobs=0, return_tokens_as_token_ids=True)["logprobs"]["tokens"]
    assert named == [f"token_id:{token}" for token in greedy]
    beams = server.ok(URL, prompt="Hi", use_beam_search=True, best_of=4, n=2, request_id="mine", **GREEDY)
    assert (beams["id"], [beam["index"] for beam in beams["choices"]]) == ("cmpl-mine", [0, 1])


def test_nulls_and_unknown_fields_are_as_if_absent(server):
    fields = server.get("/openapi.json").json()["components"]["schemas"]["CompletionBody"]["properties"]
    body = dict.fromkeys(fields) | {"prompt": "Hi", "user": "u", "novel": 1, "suffix": "", "skew": 0} | GREEDY
    assert server.ok(URL, **body)["choices"] == server.ok(URL, prompt="Hi", **GREEDY)["choices"]


def test_the_default_length_yields_to_the_context(server):
    assert server.ok(URL, prompt=[70] * (CONTEXT - 3), **GREEDY)["usage"]["completion_tokens"] == 3
    assert server.ok(URL, prompt="", **GREEDY)["usage"]["prompt_tokens"] == 1  # only BOS


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "empty"),
        ({"prompt": ["a", ""], "add_special_tokens": False}, "prompt[1]: The prompt is empty"),
        ({"prompt": [1, "a"]}, "list of token ids"),
        ({"prompt": [-1]}, "id -1"),
        ({"prompt": [70] * (CONTEXT + 1)}, "513 tokens but this model takes 512"),
        ({"prompt": [70] * (CONTEXT + 1)}, "maximum context length is 512"),
        ({"prompt": [70] * 500, "max_tokens": 13}, "500 tokens and max_tokens is 13"),
        ({"prompt": ["a"] * 2049}, "2,048"),
        ({"prompt": ["a"] * 16, "bad_words": ["a"] * 4096}, "takes 15 prompts"),
        ({"prompt": ["a"] * 65, "n": 64}, "4,096"),
        ({"logit_bias": {str(VOCAB + 8): 1}}, "logit_bias"),
        ({"stop_token_ids": [VOCAB + 8], "min_tokens": 1}, "stop_token_ids"),
        ({"top_k": 0.5}, "top_k"),
        ({"seed": 2**64}, "seed"),
        ({"n": 65}, "max_num_seqs"),
        ({"logprobs": 21}, "max_logprobs"),
        ({"suffix": "end"}, "takes no suffix"),
        ({"structured_outputs": {"structural_tag": "x"}}, "structural_tag"),
        ({"guided_json": {}, "structured_outputs": {"json": {}}}, "only one of structured_outputs and guided_json"),
        ({"guided_json": {"type": "nothing"}}, "nothing"),
        ({"guided_json": {"$ref": "#/lost"}}, "lost"),
        ({"guided_regex": "("}, "regex"),
        ({"logits_processors": ["os:getcwd"]}, "started with"),
    ],
)
def test_refusals_name_the_cause(server, fields, words, stream):
    assert words in server.refusal(URL, **{"prompt": "Hi", "stream": stream} | fields)


def test_a_request_that_fails_as_it_runs(server, sdk):
    fields = {"logits_processors": [FAIL], "ignore_eos": True}
    assert "no fourth token" in server.refusal(URL, 424, prompt="Hi", **fields)
    assert "No token is left" in server.refusal(URL, 424, prompt="Hi", guided_regex="a", allowed_token_ids=[7])
    stream = sdk.completions.create(model="tiny", prompt="Hi", stream=True, extra_body=fields)
    assert next(stream).choices
    with pytest.raises(openai.APIError, match="no fourth token"):
        list(stream)


def test_tokenize_and_detokenize(server, oracle):
    _, tokenizer = oracle
    ids = tokenizer.encode("Hello, 世界")
    reply = server.ok("/tokenize", prompt="Hello, 世界", return_token_strs=True)
    names = tokenizer.convert_ids_to_tokens(ids)
    assert reply == {"count": len(ids), "max_model_len": CONTEXT, "tokens": ids, "token_strs": names}
    assert server.ok("/detokenize", tokens=ids[1:]) == {"prompt": "Hello, 世界"}
    chat = tokenizer.apply_chat_template([user("Hi")], add_generation_prompt=True)["input_ids"]
    assert server.ok("/tokenize", messages=[user("Hi")])["tokens"] == chat
    assert "ids run from" in server.refusal("/detokenize", tokens=[10**30])
    assert "4,194,304 bytes" in server.refusal("/tokenize", 413, prompt="a" * 2**22)
    assert server.get("/tokenizer_info").json()["eos_token"] == "</s>"
