import pytest

from tercet import InvalidRequestError, SamplingParams
from tercet.core.protocol.params import TokenParams
from tercet.core.protocol.validation import resolve
from tests.core import scripted
from tests.core.scripted import VOCAB, make_info
from tests.core.simulation import request

SUMMARISER = make_info(
    **scripted.TEXT_ENCODER,
    defaults=TokenParams(
        temperature=0, use_beam_search=True, best_of=4, length_penalty=2, max_tokens=40, min_tokens=10, top_k=50
    ),
)


def resolved(info, *names, **params):
    _, filled = resolve(request(0, [1], source=[1] if info.encoder else [], **params), info)
    return tuple(getattr(filled, name) for name in names)


def test_the_checkpoints_beams_hold_until_the_request_asks_for_a_draw():
    names = "use_beam_search", "best_of", "temperature", "length_penalty", "top_k"
    assert resolved(SUMMARISER, *names) == (True, 4, 0, 2, None)
    assert resolved(SUMMARISER, *names, temperature=0, n=6) == (True, 6, 0, 2, None)
    assert resolved(SUMMARISER, *names, use_beam_search=False) == (False, 1, 0, None, 50)
    assert resolved(SUMMARISER, *names, temperature=0.5) == (False, 1, 0.5, None, 50)
    assert resolved(SUMMARISER, *names, top_p=0.5) == (False, 1, 1, None, 50)


def test_default_lengths_give_way_to_the_request_and_the_context():
    assert resolved(SUMMARISER, "min_tokens", "max_tokens") == (10, 40)
    assert resolved(SUMMARISER, "min_tokens", "max_tokens", max_tokens=5) == (5, 5)
    assert resolved(SUMMARISER, "min_tokens", "max_tokens", min_tokens=60) == (60, 60)
    assert resolved(make_info(), "max_tokens") == (95,)


def test_top_p_of_zero_is_greedy():
    assert resolved(make_info(), "temperature", top_p=0) == resolved(make_info(), "temperature", temperature=0) == (0,)
    assert resolved(make_info(), "temperature", top_p=0, temperature=0.7, top_k=5, mirostat_mode=0) == (0,)
    assert resolved(SUMMARISER, "use_beam_search", top_p=0, temperature=0.7) == (True,)


@pytest.mark.parametrize(("given", "meant"), [("", None), ([""], []), (["", "a"], ["a"]), ("a", "a")])
def test_an_empty_stop_string_is_no_stop(given, meant):
    assert SamplingParams(stop=given).checked().stop == meant


def test_a_requests_bans_add_to_the_checkpoints():
    info = make_info(defaults=TokenParams(bad_token_ids=[[3]]))
    for given, banned in [(None, [[3]]), ([[4, 5]], [[3], [4, 5]]), ([], [])]:
        assert resolved(info, "bad_token_ids", bad_token_ids=given) == (banned,)
    with pytest.raises(InvalidRequestError, match="bad_token_ids has over 16,384 runs"):
        resolved(info, bad_token_ids=[[1]] * 16384)


@pytest.mark.parametrize(("length", "max_tokens", "numbers"), [(97, 1, "97 tokens"), (90, 7, "90 tokens.*is 7")])
def test_an_error_about_the_context_has_the_words_that_clients_look_for(length, max_tokens, numbers):
    with pytest.raises(InvalidRequestError, match=f"{numbers}.*This model's maximum context length is 96 tokens"):
        resolve(request(0, [1] * length, max_tokens=max_tokens), make_info())


def test_a_decoder_prompt_gets_the_start_token_once():
    for given, expected in [([], [1]), ([5], [1, 5]), ([1, 5], [1, 5])]:
        assert resolve(request(0, given, source=[2]), SUMMARISER)[0].prompt_token_ids == expected


@pytest.mark.parametrize("bad", [-2, VOCAB])
def test_every_field_that_holds_ids_is_checked(bad):
    fields = {name: [bad] for name in ("stop_token_ids", "eos_token_ids", "allowed_token_ids")}
    fields |= {"logit_bias": {bad: 1}, "bad_token_ids": [[1, bad]], "dry_sequence_breaker_ids": [bad]}
    for name, value in (fields | {"forced_bos_token_id": bad, "forced_eos_token_id": bad}).items():
        with pytest.raises(InvalidRequestError, match=f"{name} holds the id {bad}"):
            resolved(make_info(), **{name: value})


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"max_tokens": 96}, "1 tokens and max_tokens is 96, but this model takes 96"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"n": 3, "best_of": 2}, "above best_of"),
        ({"n": 9, "max_tokens": 1}, "max_num_seqs is 8"),
        ({"logprobs": 6}, "max_logprobs is 5"),
        ({"use_beam_search": True, "temperature": 0.5, "top_p": 0.5}, "top_p, temperature"),
        ({"length_penalty": 2}, "only with use_beam_search"),
        ({"mirostat_mode": 2, "min_p": 0.1}, "cannot honour min_p"),
        ({"structured_outputs": {}}, "exactly one"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"structured_outputs": {"regexp": "a"}}, "regexp"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs"),
        ({"structured_outputs": {"json": "[" * 101 + "]" * 101}}, "nests over 100"),
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(params, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        resolved(make_info(), **params)


@pytest.mark.parametrize(
    "params", [{"top_k": 0.5}, {"seed": 2**64}, {"temperature": float("nan")}, {"top_p": -1}, {"n": 0}, {"stop": 1}]
)
def test_types_and_ranges_are_checked(params):
    with pytest.raises(InvalidRequestError, match=next(iter(params))):
        SamplingParams(**params).checked()
