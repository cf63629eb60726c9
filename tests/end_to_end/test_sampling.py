"""Samples, beams, processors, constraints and scores through the real processes, against transformers."""

import json
import math
import random
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import jsonschema
import msgspec
import pydantic
import pytest
import torch
from transformers import AutoModelForCausalLM

from tercet import LLM, SamplingParams
from tercet.core.protocol.errors import InvalidRequestError, TercetError
from tercet.testing import Reference, check_outputs_equal
from tests.checkpoints import EOS, UNK, VOCAB, tiny_checkpoint
from tests.conftest import GPT2, SMOLLM
from tests.workers.sampling.test_constraint import PERSON, SCHEMAS
from tests.workers.sampling.test_sampler import FILTERS, PENALTIES, mixture

CHUNK = 32
NAMED = "tests.end_to_end.named_processor:only_even_ids"
PLAYER = {
    "type": "object",
    "properties": {"last_name": {"type": "string"}, "year_of_birth": {"type": "integer"}},
    "required": ["last_name", "year_of_birth"],
    "additionalProperties": False,
}
ABOUT_A_PLAYER = f"Please give me information about Michael Jordan, in this JSON schema: {json.dumps(PLAYER)}\n"


def load(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def tiny_model():
    return load(tiny_checkpoint("llama"))


@pytest.fixture(scope="module")
def gpt2_model():
    return load(GPT2)


@pytest.fixture(scope="module")
def cramped_llm():
    """Small chunks, few slots, no prefix cache, and a pool that forces preemption."""
    options = {"max_num_batched_tokens": CHUNK, "max_num_seqs": 16, "num_kv_blocks": 20}
    options |= {"enable_prefix_caching": False, "logits_processors": [NAMED]}
    with LLM(tiny_checkpoint("llama"), device="cpu", **options) as llm:
        yield llm


def prompt(length, seed=0):
    rng = random.Random(seed)
    return {"prompt_token_ids": [rng.randrange(6, VOCAB) for _ in range(length)]}


def outputs(llm, given="Once upon a time", **settings):
    return llm.generate(given, SamplingParams(**settings))[0].outputs


def only(token):
    return lambda output, logits: torch.full_like(logits, -math.inf).index_fill(0, torch.tensor(token), 0)


def test_a_processor_may_return_infinity(tiny_llm):
    def count(output, logits):
        logits[len(output)] = math.inf
        return logits

    for settings in ({"temperature": 0}, {"temperature": 0.7, "top_p": 0.9}, {"use_beam_search": True, "best_of": 2}):
        (output,) = outputs(tiny_llm, max_tokens=12, ignore_eos=True, logprobs=2, logits_processors=[count], **settings)
        assert output.token_ids == list(range(12))
        assert all(math.isfinite(entry.logprob) for position in output.logprobs for entry in position.values())


def test_a_processor_leaves_its_neighbours_equal_to_transformers(tiny_llm):
    prompts = [f"The {noun} is" for noun in ("sky", "cat", "city", "answer", "game", "law", "road", "book")]
    greedy = SamplingParams(temperature=0, max_tokens=8, logprobs=2)
    forced = SamplingParams(max_tokens=8, logits_processors=[only(42)])
    first, *others = tiny_llm.generate(["Hello", *prompts], [forced] + [greedy] * 8)
    assert first.outputs[0].token_ids == [42] * 8
    check_outputs_equal(Reference(tiny_checkpoint("llama")).generate(prompts, greedy), others, tolerance=1e-3)


def test_a_request_that_fails_harms_no_other(tiny_llm):
    def late_fault(output, logits):
        return logits if len(output) < 3 else 1 / 0

    faults = {
        "ZeroDivisionError": {"logits_processors": [late_fault]},
        "No token is left": {"allowed_token_ids": [9], "no_repeat_ngram_size": 2},
        "strng": {"structured_outputs": {"json": {"type": "strng"}}},
        "missing": {"structured_outputs": {"json": {"$ref": "#/$defs/missing"}}},
        "unclosed group": {"structured_outputs": {"regex": "(a"}},
    }
    steady = {"max_tokens": 300, "ignore_eos": True, "seed": 1, "temperature": 1}
    with ThreadPoolExecutor(1) as thread:
        beside = thread.submit(outputs, tiny_llm, **steady)
        for cause, settings in faults.items():
            with pytest.raises(InvalidRequestError if "structured_outputs" in settings else TercetError, match=cause):
                outputs(tiny_llm, max_tokens=8, min_tokens=8, **settings)
    assert beside.result() == outputs(tiny_llm, **steady)


def test_named_processors(cramped_llm):
    (output,) = outputs(cramped_llm, max_tokens=20, ignore_eos=True, logits_processors=[NAMED])
    assert {token % 2 for token in output.token_ids} == {0}
    with pytest.raises(InvalidRequestError, match="only_even_ids"):
        outputs(cramped_llm, logits_processors=["math:floor"])


@pytest.mark.slow
def test_gpt2_follows_a_schema(gpt2):
    (output,) = outputs(gpt2, ABOUT_A_PLAYER, temperature=0, max_tokens=100, structured_outputs={"json": PLAYER})
    assert output.finish_reason == "stop"
    jsonschema.validate(json.loads(output.text), PLAYER)


@pytest.mark.slow
def test_gpt2_follows_lm_format_enforcer(gpt2):
    from lmformatenforcer import JsonSchemaParser, TokenEnforcer, TokenEnforcerTokenizerData

    tokenizer = gpt2.get_tokenizer()
    backend, eos = tokenizer.backend_tokenizer, tokenizer.eos_token_id
    texts = backend.decode_batch([[token] for token in range(eos)])
    tokens = [(token, text, text.startswith(" ")) for token, text in enumerate(texts)]
    data = TokenEnforcerTokenizerData(tokens, lambda ids: backend.decode(ids).rstrip("�"), eos, False, eos + 1)
    enforcer = TokenEnforcer(data, JsonSchemaParser(PLAYER))

    def enforce(output, logits):
        allowed = enforcer.get_allowed_tokens(output).allowed_tokens
        return logits + torch.full_like(logits, -math.inf).index_fill(0, torch.tensor(allowed), 0)

    (output,) = outputs(gpt2, ABOUT_A_PLAYER, temperature=0, max_tokens=100, logits_processors=[enforce])
    assert output.finish_reason == "stop"
    jsonschema.validate(json.loads(output.text), PLAYER)


def test_every_output_that_ends_by_itself_validates(tiny_llm):
    ways = [{"n": 6, "temperature": 1, "seed": 0}, {"n": 3, "use_beam_search": True, "repetition_penalty": 1.2}]
    cases = [(schema, way) for schema in SCHEMAS for way in ways]
    params = [SamplingParams(max_tokens=300, structured_outputs={"json": schema}, **way) for schema, way in cases]
    for (schema, _), result in zip(cases, tiny_llm.generate(["Hello"] * len(cases), params), strict=True):
        ended = [output.text for output in result.outputs if output.finish_reason == "stop"]
        assert ended
        for text in ended:
            jsonschema.validate(json.loads(text), schema)


def test_a_schema_may_be_text_or_a_class(tiny_llm):
    class Model(pydantic.BaseModel, extra="forbid"):
        size: Literal["small", "large"]
        count: int = pydantic.Field(ge=0, le=9)

    class Record(msgspec.Struct, forbid_unknown_fields=True):
        size: Literal["small", "large"]
        count: Annotated[int, msgspec.Meta(ge=0, le=9)]

    for schema in (Model, Record, json.dumps(Model.model_json_schema())):
        (output,) = outputs(tiny_llm, max_tokens=200, seed=0, structured_outputs={"json": schema})
        Model.model_validate_json(output.text)
        assert list(json.loads(output.text)) == ["size", "count"]


def test_a_schema_completes_against_biases_towards_whitespace_and_a_second_end_id(tiny_llm):
    newline, space = (tiny_llm.get_tokenizer().encode(text, add_special_tokens=False)[0] for text in "\n ")
    settings = {"eos_token_ids": [EOS, UNK], "logit_bias": {newline: 90, space: 90, UNK: 100}, "max_tokens": 400}
    (output,) = outputs(tiny_llm, temperature=0, structured_outputs={"json": PERSON}, **settings)
    assert output.token_ids[-1] == UNK
    jsonschema.validate(json.loads(output.text), PERSON)


def test_padding_ids_are_never_sampled(tiny_llm):
    for settings in ({}, {"structured_outputs": {"regex": "[a-z]{8}"}}):
        for output in outputs(tiny_llm, n=4, max_tokens=8, logit_bias={VOCAB + 1: 100}, **settings):
            assert max(output.token_ids) < VOCAB


def test_bad_words_are_never_completed(smollm):
    settings = {"given": "The capital of France is", "temperature": 0, "max_tokens": 4}
    assert "Paris" in outputs(smollm, **settings)[0].text
    assert "Paris" not in outputs(smollm, bad_words=["Paris"], **settings)[0].text


def test_tiny_temperatures_and_a_huge_top_k(tiny_llm):
    def tokens(**settings):
        return outputs(tiny_llm, max_tokens=16, seed=3, **settings)[0].token_ids

    assert tokens(temperature=0) == tokens(temperature=1e-4) == tokens(temperature=1e-40) == tokens(top_p=1e-9)
    assert tokens(temperature=1) == tokens(top_k=VOCAB + 9) == tokens(top_k=2**31) != tokens(temperature=0)
    for bad in ({"top_k": 0.5}, {"seed": 2**64}):
        with pytest.raises(InvalidRequestError, match=next(iter(bad))):
            outputs(tiny_llm, **bad)


def test_samples_share_their_prompt_and_best_of_keeps_the_likeliest(cramped_llm):
    settings = {"given": prompt(200), "max_tokens": 8, "temperature": 1, "seed": 5, "ignore_eos": True}
    before = cramped_llm.stats().total.prompt_tokens
    samples = outputs(cramped_llm, n=6, **settings)  # six prompts of their own would not fit the pool
    assert cramped_llm.stats().total.prompt_tokens - before == 199 + 6
    assert len({tuple(sample.token_ids) for sample in samples}) == 6
    assert outputs(cramped_llm, **settings) == samples[:1]
    samples.sort(key=lambda sample: -sample.cumulative_logprob)
    assert [o.token_ids for o in outputs(cramped_llm, n=2, best_of=6, **settings)] == [s.token_ids for s in samples[:2]]


def test_a_crowd_under_preemption_gives_what_each_gives_alone(tiny_llm, cramped_llm):
    def by_parity(prompt_ids, output_ids, logits):
        logits[(len(prompt_ids) + sum(output_ids)) % 2 :: 2] += 1
        return logits

    rng, params = random.Random(0), []
    for seed in range(12):  # each way of sampling with each kind of processing
        settings = {"seed": seed, "max_tokens": 40, "logprobs": seed % 3, "prompt_logprobs": rng.choice([None, 1])}
        settings |= [
            {"temperature": 0},
            {"temperature": 1, "n": 2} | mixture(rng, FILTERS, 0.25),
            {"temperature": 1, "mirostat_mode": 2},
            {"use_beam_search": True, "n": 3},
        ][seed % 4]
        settings |= [
            mixture(rng, PENALTIES, 0.3),
            {"structured_outputs": {"regex": "([a-m]{3}[0-9]{2}){9}"}, "frequency_penalty": 0.5},
            {"logits_processors": [by_parity]},
        ][seed % 3]
        params.append(SamplingParams(**settings))
    prompts = [prompt(rng.randint(2, 70), seed) for seed in range(len(params))]
    before = cramped_llm.stats().total.preemptions
    together = cramped_llm.generate(prompts, params)
    assert cramped_llm.stats().total.preemptions > before
    for result, *request in zip(together, prompts, params, strict=True):
        (alone,) = tiny_llm.generate(*request)
        assert (result.outputs, result.prompt_logprobs) == (alone.outputs, alone.prompt_logprobs), request[1]


def check_logprobs(model, ids, entries):
    """`entries` are those of the last of `ids`."""
    logits = model(torch.tensor([ids[:-1]]), logits_to_keep=len(entries)).logits[0]
    for row, token, entry in zip(logits.log_softmax(-1), ids[-len(entries) :], entries, strict=True):
        assert next(iter(entry)) == token
        assert max(reported.logprob for reported in entry.values()) == pytest.approx(row.max().item(), abs=1e-3)
        for named, reported in entry.items():
            assert reported.logprob == pytest.approx(row[named].item(), abs=1e-3)
            assert (row > row[named] + 1e-4).sum() < reported.rank <= (row >= row[named] - 1e-4).sum()


@pytest.mark.parametrize("length", [CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK])
def test_logprobs_are_raw_and_complete_however_the_prompt_is_computed(tiny_llm, cramped_llm, tiny_model, length):
    given, counts = prompt(length, length), {"logprobs": 5, "prompt_logprobs": 2}
    (result,) = cramped_llm.generate(given, SamplingParams(max_tokens=4, temperature=0.01, top_p=0.01, **counts))
    assert len(result.prompt_logprobs) == length
    assert result.prompt_logprobs[0] is None
    output = result.outputs[0]
    check_logprobs(tiny_model, result.prompt_token_ids + output.token_ids, result.prompt_logprobs[1:] + output.logprobs)
    for _ in range(2):  # in one chunk, and then with its blocks in the cache
        (scored,) = tiny_llm.generate(given, SamplingParams(max_tokens=0, **counts))
        assert scored.prompt_logprobs == result.prompt_logprobs
        assert scored.outputs[0].token_ids == []


@pytest.mark.slow
def test_the_longest_prompt_is_scored(gpt2, gpt2_model):
    (result,) = gpt2.generate(prompt(1024), SamplingParams(max_tokens=0, prompt_logprobs=1))
    assert len(result.prompt_logprobs) == 1024
    check_logprobs(gpt2_model, result.prompt_token_ids[:136], result.prompt_logprobs[120:136])  # over two slices


def check_beams(llm, model, ids, cases, max_tokens, ends):
    """Each case is a width and settings that have the same names in transformers. Returns the lengths seen."""
    common = {"use_beam_search": True, "max_tokens": max_tokens, "eos_token_ids": ends}
    params = [SamplingParams(n=width, **common, **settings) for width, settings in cases]
    results, lengths = llm.generate([{"prompt_token_ids": ids}] * len(cases), params), set()
    for (width, settings), result in zip(cases, results, strict=True):
        expected = model.generate(
            torch.tensor([ids]),
            attention_mask=torch.ones(1, len(ids)),
            do_sample=False,
            num_beams=width,
            num_return_sequences=width,
            max_new_tokens=max_tokens,
            eos_token_id=ends,
            suppress_tokens=list(range(len(llm.get_tokenizer()), model.config.vocab_size)) or None,
            output_scores=True,
            return_dict_in_generate=True,
            **settings,
        )
        rows = expected.sequences[:, len(ids) :].tolist()
        rows = [row[: next((place + 1 for place, token in enumerate(row) if token in ends), None)] for row in rows]
        assert [output.token_ids for output in result.outputs] == rows, (width, settings)
        scores = [output.score for output in result.outputs]
        assert scores == pytest.approx(expected.sequences_scores.tolist(), abs=1e-3), (width, settings)
        lengths.update(map(len, rows))
    return lengths


# The tiny model has every pair of a width and a penalty.
WIDTHS_AND_PENALTIES = [(width, {"length_penalty": penalty}) for width, penalty in ((2, 2.0), (4, 1.0), (8, 0.0))]


@pytest.mark.slow
def test_beams_on_gpt2_equal_transformers(gpt2, gpt2_model):
    tokenizer = gpt2.get_tokenizer()
    ends = [tokenizer.eos_token_id, *tokenizer.encode(".")]
    assert len(check_beams(gpt2, gpt2_model, tokenizer.encode("I like to play"), WIDTHS_AND_PENALTIES, 6, ends)) > 2


def test_beams_on_smollm_equal_transformers(smollm):
    tokenizer = smollm.get_tokenizer()
    ends = [tokenizer.eos_token_id, *tokenizer.encode(".")]
    ids = tokenizer.encode("The capital of France is")
    assert len(check_beams(smollm, load(SMOLLM), ids, WIDTHS_AND_PENALTIES, 6, ends)) > 2


def test_beams_with_penalties_and_every_stopping_rule_equal_transformers(tiny_llm, tiny_model):
    cases = [
        (width, {"length_penalty": penalty, "early_stopping": rule, **more})
        for width, more in ((2, {}), (5, {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2}))
        for penalty in (-1.0, 0.0, 1.0, 2.0)
        for rule in (False, True, "never")
    ]
    ids, ends = prompt(100)["prompt_token_ids"], list(range(2, VOCAB, 8))
    assert len(check_beams(tiny_llm, tiny_model, ids, [*cases, (16, {})], 12, ends)) > 4


def test_stop_ids_end_beams_and_stop_strings_cut_their_text(tiny_llm, tiny_model):
    settings = {"given": prompt(9), "use_beam_search": True, "n": 16, "max_tokens": 12, "logprobs": 1}
    ends = list(range(6, VOCAB, 16))
    beams = outputs(tiny_llm, stop_token_ids=ends, **settings)
    assert [b.token_ids for b in beams] == [
        b.token_ids for b in outputs(tiny_llm, eos_token_ids=[EOS, *ends], **settings)
    ]
    assert any(beam.stop_reason in ends for beam in beams)
    check_logprobs(tiny_model, prompt(9)["prompt_token_ids"] + beams[0].token_ids, beams[0].logprobs)
    stop = next(letter for letter in beams[0].text[1:] if letter.isalpha())
    cut = outputs(tiny_llm, stop_token_ids=ends, stop=stop, **settings)
    assert [beam.text for beam in cut] == [beam.text.partition(stop)[0] for beam in beams]


@pytest.mark.parametrize("settings", [{"n": 17}, {"best_of": 17}, {"best_of": 17, "use_beam_search": True}])
def test_a_width_above_the_running_limit_is_refused(cramped_llm, settings):
    with pytest.raises(InvalidRequestError, match="max_num_seqs is 16"):
        outputs(cramped_llm, max_tokens=2, **settings)
    assert len(outputs(cramped_llm, max_tokens=2, n=16, use_beam_search=settings.get("use_beam_search"))) == 16
