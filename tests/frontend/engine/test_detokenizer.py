import itertools
import random

import pytest

from tercet.core.protocol.params import TokenParams
from tercet.frontend.engine.detokenizer import StopStrings
from tests.frontend.scripted import play, scripted_engine, tokenizer_named

SMOL, FLAN = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"
T5 = {"encoder": "text", "max_encoder_len": 512, "decoder_prompt": [0]}


def ids(text, tokenizer="tiny"):
    return tokenizer_named(tokenizer).encode(text, add_special_tokens=False)


def named(*names):
    return tokenizer_named("llama2").convert_tokens_to_ids(list(names))


def in_bytes(data):
    return named(*(f"<0x{byte:02X}>" for byte in data))


@pytest.mark.parametrize("tokenizer", ["tiny", "llama2", SMOL])
def test_a_character_split_over_tokens_is_held_back(tokenizer):
    tokens = ids("a 鬱 🦩 é", tokenizer)
    assert len(tokens) > 7
    chunks, whole = play(tokens, tokenizer, prompt=[1])
    assert whole.text == "a 鬱 🦩 é"
    assert "" in chunks[1:-1]


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ("語".encode() + "🦩".encode()[:3], "語\ufffd"),
        ("語".encode() + b"\xff" + "語".encode(), "語\ufffd語"),
        (b"\xe8\xaaz", "\ufffdz"),
        ("\ufffd".encode(), "\ufffd"),
    ],
)
def test_only_invalid_bytes_are_replaced(data, text):
    assert play(in_bytes(data), "llama2")[1].text == text


def test_a_prompt_of_ids_may_end_inside_a_character():
    first, *rest = in_bytes("語".encode())
    assert play(rest, "llama2", prompt=[1, first])[1].text == "語"


def test_the_first_word_keeps_its_space_only_after_a_prompt():
    words = named("▁hello", "▁a")
    assert play(words, "llama2", prompt="abcd")[1].text == " hello a"
    assert play(words, "llama2", prompt="")[1].text == "hello a"
    assert play(words, "llama2", prompt="abcd", info=T5)[1].text == "hello a"


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("name", ["tiny", "llama2", SMOL, FLAN])
def test_random_tokens_give_the_text_of_transformers(name, skip):
    tokenizer, rng = tokenizer_named(name), random.Random(0)
    # That decoder replaces a whole run of bytes if one is invalid, valid characters included.
    pool = [*range(3), *range(3 + 32, 3 + 127), *range(259, len(tokenizer))] if name == "llama2" else None
    for _ in range(10):
        tokens = rng.choices(pool or [*range(len(tokenizer) + 8), *range(5)], k=40)
        info, prompt = (T5, []) if name == FLAN else ({}, tokenizer.encode("hello"))
        _, whole = play(tokens, name, "hello", info=info, ignore_eos=True, skip_special_tokens=skip)
        before, after = (tokenizer.decode(part, skip_special_tokens=skip) for part in (prompt, prompt + tokens))
        assert before + whole.text == after


@pytest.mark.parametrize("tokenizer", ["tiny", "llama2", SMOL])
def test_the_bytes_of_tokens_join_to_their_text(tokenizer):
    engine, _ = scripted_engine(tokenizer)
    assert b"".join(map(engine.token_bytes, ids("a🦩 é", tokenizer))).decode().lstrip() == "a🦩 é"


def test_a_stop_string_is_held_back_only_while_it_may_still_match():
    def run(text):
        return play(in_bytes(text), "llama2", stop="XYZ")

    chunks, whole = run(b"qXYZq")
    assert (chunks, whole.finish_reason, whole.stop_reason) == (["q", "", "", ""], "stop", "XYZ")
    assert whole.token_ids == in_bytes(b"qXYZ")
    assert run(b"XYq")[0] == ["", "", "XYq", ""]
    assert run(b"XYXY")[0] == ["", "", "XY", "", "XY"]


@pytest.mark.parametrize(("include", "text"), [(False, "h"), (True, "hell")])
def test_a_stop_string_inside_a_token(include, text):
    _, whole = play(named("hello"), "llama2", stop="ell", include_stop_str_in_output=include)
    assert (whole.text, whole.finish_reason) == (text, "stop")


@pytest.mark.parametrize("stop", [["d", "b"], ["b", "d"]])
def test_the_first_stop_in_the_text_wins(stop):
    _, whole = play(named("abcd"), "llama2", stop=stop)
    assert (whole.text, whole.stop_reason) == ("a", "b")


@pytest.mark.parametrize(
    ("params", "text", "reason"),
    [
        ({"stop": "<s>"}, "a", "<s>"),
        ({"stop": ["b<unk>c", "zz"]}, "a", "b<unk>c"),
        ({"stop": "a<s>b<unk>"}, "", "a<s>b<unk>"),
        ({"stop": "<unk>", "include_stop_str_in_output": True}, "ab<unk>", "<unk>"),
        ({"stop": "<unk>", "skip_special_tokens": False}, "a<s>b", "<unk>"),
        ({"stop": "</s>", "ignore_eos": True}, "abc", "</s>"),
        ({"stop": "<s>", "min_tokens": 3}, "abc", None),
        ({"stop": ["<s>c", "c</s>d"], "ignore_eos": True}, "abc", None),  # named, but never completed
        ({"stop": ["s", "<", "unk"]}, "abc", None),  # a part of a token that is not in the text
        ({"stop": "ab"}, "", "ab"),
    ],
)
def test_a_stop_string_may_name_special_tokens_that_are_skipped(params, text, reason):
    _, whole = play(named("a", "<s>", "b", "<unk>", "c", "</s>"), "llama2", **params)
    assert (whole.text, whole.stop_reason) == (text, reason)


def test_a_stop_string_before_min_tokens_stays_and_never_cuts():
    text = b"q\n" + b"q" * 20 + b"\nq"
    _, whole = play(in_bytes(text), "llama2", stop=["\n", "\nqqqqqqqqqqqqqqqqqqqqqq"], min_tokens=20)
    assert (whole.text, len(whole.token_ids)) == (text[:22].decode(), 23)


def test_stop_strings_do_not_depend_on_how_the_text_is_split():
    rng = random.Random(0)
    for _ in range(2000):
        text, *stops = ("".join(rng.choices("abc", k=k)) for k in (14, *rng.choices(range(1, 6), k=3)))
        ends = [(end, -len(stop)) for end in range(15) for stop in stops if text[:end].endswith(stop)]
        cuts = [0, *sorted(rng.sample(range(14), 5)), 14]
        finder, shown = StopStrings(stops, include=False), ""
        for start, end in itertools.pairwise(cuts):
            shown += finder.add(text[start:end], armed=True)
            if finder.match:
                break
            held = max(k for stop in stops for k in range(len(stop)) if text[:end].endswith(stop[:k]))
            assert shown == text[: end - held]
        assert shown + finder.flush() == (text[: sum(min(ends))] if ends else text)


def test_an_id_that_ends_the_output_is_not_in_its_text():
    tokens = named("▁hello", ".")
    second_eos = {"defaults": TokenParams(eos_token_ids=[2, tokens[1]])}
    assert play(tokens, "llama2", reason="stop", info=second_eos)[1].text == " hello"
    assert play(tokens, "llama2", info=second_eos, ignore_eos=True)[1].text == " hello."
    stop = {"reason": "stop", "stop_token_ids": tokens[1:], "ignore_eos": True}
    assert play(tokens, "llama2", **stop)[1].text == " hello"
    assert play(tokens, "llama2", **stop, include_stop_str_in_output=True)[1].text == " hello."
