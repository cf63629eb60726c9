from unittest import mock

import numpy as np
import pytest
from tokenizers import normalizers

from tercet import LLM, InvalidRequestError, SamplingParams
from tests.checkpoints import BOS, CHAT_TEMPLATE, EOS, tiny_tokenizer
from tests.frontend.scripted import scripted_engine, tokenizer_named

PLAIN = SamplingParams()
HELLO = [{"role": "user", "content": "Hello"}]
PICKY = "{% for m in messages if m.role in ['system', 'user', 'assistant'] %}{{ m.role }}:{{ m.content }};{% endfor %}"
STORY = "Once upon a time there was a little house at the end of the road. "


@pytest.fixture(scope="module")
def engine():
    return scripted_engine()[0]


@pytest.fixture(scope="module")
def seq2seq():
    return scripted_engine("tiny-encoder", encoder="text", max_encoder_len=32, decoder_prompt=[EOS])[0]


def test_a_chat_and_a_completion_each_have_one_bos(engine):
    chat = engine.prepare_chat(HELLO, PLAIN).prompt_token_ids
    assert chat == engine.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert chat == engine.tokenize_chat(HELLO)
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    assert engine.prepare_chat(parts, PLAIN).prompt_token_ids == chat
    assert chat.count(BOS) == engine.prepare("Hello", PLAIN).prompt_token_ids.count(BOS) == 1
    assert BOS not in engine.prepare("Hello", PLAIN, add_special_tokens=False).prompt_token_ids


def test_chat_options_reach_the_template(engine):
    call = {"function": {"name": "weather", "arguments": '{"city": "Paris"}'}}
    messages = [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]}]
    text = engine.prepare_chat(messages, PLAIN, tools=[{"name": "weather"}]).prompt
    assert 'Tools:\n{"name": "weather"}' in text
    assert '"arguments": {"city": "Paris"}' in text
    assert engine.prepare_chat(HELLO, PLAIN, continue_final_message=True).prompt.endswith("Hello")
    own = {"chat_template": "{{ mood }}{{ documents[0].text }}", "chat_template_kwargs": {"mood": "glad"}}
    assert engine.prepare_chat(HELLO, PLAIN, documents=[{"text": "{{ 1 }}"}], **own).prompt == "glad{{ 1 }}"
    unaware = engine.prepare_chat(HELLO, PLAIN, tools=[call], chat_template="{{ messages[0].content }}")
    assert unaware.prompt.startswith('You may call these functions:\n{"name": "weather"')


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], {}, "at least one message"),
        ("Hello", {}, "at least one message"),
        ([{"content": "Hello"}], {}, "with a role"),
        ([{"role": "user", "content": 5}], {}, r"content of messages\[0\]"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], {}, "part of type 'input_audio'"),
        ([HELLO[0] | {"images": ["aGk="]}], {}, r"messages\[0\].images is not supported"),
        ([*HELLO, {"role": "assistant", "content": "A", "prefix": True}], {}, "prefix .* continue_final_message"),
        ([*HELLO, {"role": "assistant", "function_call": {"name": "f"}}], {}, "function_call .* tool_calls"),
        ([{"role": "user", "content": [{"type": "image", "image": "x", "max_pixels": 9}]}], {}, "max_pixels is not"),
        ([*HELLO, {"role": "critic", "content": "No"}], {"chat_template": "Hi"}, r"messages\[1\].* 'critic'"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}], {}, "takes no images"),
        (HELLO, {"continue_final_message": True, "add_generation_prompt": True}, "Only one of"),
        (HELLO, {"documents": [{"text": "a"}]}, "no place for documents"),
        (HELLO, {"tools": [print], "chat_template": "{{ messages }}"}, "Each tool must be"),
        (HELLO, {"chat_template": "{{ raise_exception('Roles must alternate') }}"}, "Roles must alternate"),
        (HELLO, {"chat_template": "{% if"}, "chat template"),
        (HELLO, {"chat_template_kwargs": {"chat_template": "x"}}, "may not set chat_template"),
    ],
)
def test_bad_chats(engine, messages, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        engine.prepare_chat(messages, PLAIN, **options)


def test_what_a_template_would_skip_is_written_for_it(engine):
    def prompt(*messages, template=PICKY):
        return engine.prepare_chat(messages, PLAIN, chat_template=template).prompt

    assert prompt({"role": "developer", "content": "Be brief"}, *HELLO) == "system:Be brief;user:Hello;"
    assert prompt({"role": "assistant", "content": None, "refusal": "No"}) == "assistant:No;"
    call = {"role": "assistant", "tool_calls": ({"function": {"name": "f", "arguments": "{}"}},)}
    written = 'assistant:<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>;'
    assert prompt(call) == prompt(call, template="{{ tools or '' }}" + PICKY) == written
    echoed = HELLO[0] | {"audio": None, "function_call": None, "images": [], "name": "Ann"}  # as clients send them
    assert prompt(echoed) == "user:Hello;"
    assert prompt(HELLO[0] | {"prefix": "Hi"}, template="{{ messages[0].prefix }}") == "Hi"


def test_a_salt_may_stand_beside_both_prompts(seq2seq):
    both = {"encoder_prompt": "Hello", "decoder_prompt": "a", "cache_salt": "mine"}
    assert seq2seq.prepare(both, PLAIN).request.cache_salt == "mine"


def test_chat_without_a_template(seq2seq):
    assert seq2seq.prepare_chat(HELLO, PLAIN).request == seq2seq.prepare("Hello", PLAIN).request
    with pytest.raises(InvalidRequestError, match="one user message"):
        seq2seq.prepare_chat(HELLO * 2, PLAIN)
    with pytest.raises(InvalidRequestError, match="no chat template"):
        scripted_engine("llama2")[0].prepare_chat(HELLO, PLAIN)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {"add_special_tokens": False}, "empty"),
        ([], {}, "empty"),
        ({"prompt_token_ids": [-1]}, {}, "id -1"),
        ([2**70], {}, "ids run from"),
        ([1.5], {}, "list of token ids"),
        (b"Hello", {}, "must be a string"),
        (None, {}, "must be a string"),
        ({"promt": "Hello"}, {}, "no key 'promt'"),
        ({"prompt": "a", "multi_modal_data": {"audio": 1}}, {}, "multi_modal_data"),
        ({"encoder_prompt": "Hello"}, {}, "no encoder"),
        ("a\ud800", {}, "surrogate"),
        ("a", {"priority": 2**63}, "priority"),
        ("a", {"cache_salt": "x" * 2000}, "cache_salt"),
    ],
)
def test_bad_prompts(engine, prompt, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        engine.prepare(prompt, PLAIN, **options)


@pytest.mark.parametrize(
    "params",
    [{"top_k": 0.5}, {"seed": 2**64}, {"stop": [5]}, {"stop_token_ids": [10**6]}, {"max_tokens": 512}],
)
def test_bad_params_are_named(engine, params):
    with pytest.raises(InvalidRequestError, match=next(iter(params))):
        engine.prepare("Hello", SamplingParams(**params))


def test_ids_may_be_an_array(engine):
    assert engine.prepare({"prompt_token_ids": np.array([5, 6])}, PLAIN).prompt_token_ids == [5, 6]


def test_words_become_ids(engine):
    def encode(text):
        return engine.tokenize(text, add_special_tokens=False)

    params = SamplingParams(bad_words=["house"], bad_token_ids=[[9]], dry_sequence_breakers=["\n"])
    sent = engine.prepare("a", params).request.params
    assert sorted(sent.bad_token_ids) == sorted([[9], encode("house"), encode(" house")])
    assert sent.dry_sequence_breaker_ids == encode("\n")
    assert params.bad_token_ids == [[9]]


def test_a_completion_is_cut_at_its_start_and_keeps_its_bos(engine):
    whole = engine.tokenize(STORY * 40)
    cut = engine.prepare(STORY * 40, SamplingParams(truncate_prompt_tokens=-1, max_tokens=12))
    assert (cut.prompt_token_ids, cut.num_truncated_tokens) == ([BOS, *whole[-499:]], len(whole) - 500)
    start = engine.prepare(whole, SamplingParams(truncate_prompt_tokens=5, truncation_side="right"))
    assert start.prompt_token_ids == whole[:5]


def test_a_source_is_cut_at_its_end_and_keeps_its_eos(seq2seq):
    with pytest.raises(InvalidRequestError, match="takes 32"):
        seq2seq.prepare(STORY * 5, PLAIN)
    expected = tokenizer_named("tiny-encoder").encode(STORY * 5, truncation=True, max_length=32)
    for prompt in (STORY * 5, seq2seq.tokenize(STORY * 5)):
        assert seq2seq.prepare(prompt, SamplingParams(truncate_prompt_tokens=-1)).encoder_prompt_token_ids == expected
    assert expected[-1] == EOS


def test_a_decoder_prompt_follows_the_start_token(seq2seq):
    prepared = seq2seq.prepare({"encoder_prompt": "Hello", "decoder_prompt": "cat"}, PLAIN)
    assert prepared.encoder_prompt_token_ids == seq2seq.tokenize("Hello")
    assert prepared.prompt_token_ids == [EOS, *seq2seq.tokenize("cat", add_special_tokens=False)]


def test_a_huge_text_is_not_tokenised_whole(engine):
    huge = STORY * 500_000 + "The end."
    with mock.patch.object(engine.tokenizer, "encode", wraps=engine.tokenizer.encode) as encode:
        with pytest.raises(InvalidRequestError, match=r"(?s)(?=.*over [\d,]+ tokens).*maximum context length is 512"):
            engine.prepare(huge, PLAIN)
        cut = engine.prepare(huge, SamplingParams(truncate_prompt_tokens=100))
    assert sum(len(call.args[0]) for call in encode.call_args_list) < len(huge) / 50
    assert cut.prompt_token_ids[1:] == engine.tokenize(huge[-2000:])[-99:]


def test_a_text_that_turns_dense_is_tokenised_little_past_the_limit(engine):
    sparse = "<|im_start|>" * 100_000
    with mock.patch.object(engine.tokenizer, "encode", wraps=engine.tokenizer.encode) as encode:
        with mock.patch("tercet.frontend.inputs.prompts.MAX_TOKENIZED", 150_000):
            assert len(engine.tokenize(sparse + "~" * 50_000, False)) == 150_000
            for dense in (50_001, 3_000_000):
                with pytest.raises(InvalidRequestError, match="over 150,000 tokens"):
                    engine.tokenize(sparse + "~" * dense, False)
        with pytest.raises(InvalidRequestError, match="surrogate pair at character 1200000"):
            engine.tokenize(sparse + "\ud800" + sparse)
    assert max(len(call.args[0]) for call in encode.call_args_list) < len(sparse) + 150_000


def test_a_text_of_few_tokens_is_read_only_so_far():
    tokenizer = tiny_tokenizer(chat_template=CHAT_TEMPLATE)
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("~", "")
    engine, sparse = scripted_engine(tokenizer)[0], "~" * 30_000_000 + "Hello"
    with mock.patch.object(tokenizer, "encode", wraps=tokenizer.encode) as encode:
        with pytest.raises(InvalidRequestError, match=r"over 532,480 characters.* truncate_prompt_tokens"):
            engine.prepare_chat([{"role": "user", "content": sparse}], PLAIN)
        cut = engine.prepare(sparse, SamplingParams(truncate_prompt_tokens=-1))
    assert cut.prompt_token_ids == engine.tokenize("Hello") and cut.num_truncated_tokens > 0
    assert sum(len(call.args[0]) for call in encode.call_args_list) < len(sparse) / 10


def test_in_python_an_output_stops_at_the_end_of_the_context(engine, seq2seq):
    def lengths(engine, prompt, **params):
        prepared = LLM._over(engine)._preparation(prompt, SamplingParams(**params), {})()
        assert prepared.request.params.max_tokens == prepared.resolved.max_tokens
        return len(prepared.prompt_token_ids) + prepared.resolved.max_tokens

    for prompt in ("Hello", [5] * 511, HELLO):
        assert lengths(engine, prompt, max_tokens=10**6) == 512
    assert lengths(seq2seq, "Hello", max_tokens=512, min_tokens=512) == 512
    assert lengths(engine, [5] * 10, max_tokens=501) == 511
    for prompt, params in [([5] * 512, {}), ("Hello there", {"truncate_prompt_tokens": -1})]:
        with pytest.raises(InvalidRequestError, match="maximum context length is 512"):
            lengths(engine, prompt, max_tokens=512, **params)


def test_without_a_tokenizer_only_ids_are_taken():
    engine, core = scripted_engine(None)
    for prompt, params in [("Hello", PLAIN), ([5], SamplingParams(stop="x")), ([5], SamplingParams(bad_words=["x"]))]:
        with pytest.raises(InvalidRequestError, match="skip_tokenizer_init"):
            engine.prepare(prompt, params)
    stream = engine.submit(engine.prepare([5], SamplingParams(logprobs=1)))
    core.emit([9])
    core.finish()
    output = stream.result().outputs[0]
    assert (output.text, output.token_ids, output.logprobs[0][9].decoded_token) == ("", [9], None)
