"""Generated requests at and around every limit, through a real engine, beside a stream that must not notice them."""

import json
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tercet import GenerationError, InvalidRequestError, SamplingParams
from tests.checkpoints import CONTEXT, EOS, VOCAB

LOGITS = VOCAB + 8  # the tiny Llama pads its output layer
INNOCENT = [
    SamplingParams(temperature=1, seed=1, max_tokens=60, min_tokens=60),
    SamplingParams(temperature=1, seed=2, max_tokens=60, structured_outputs={"regex": "[a-z ]{400}"}),
]


@pytest.fixture
def llm(tiny_llm):
    """Streams the innocent requests over and over while a test runs, and checks them afterwards."""

    def stream():
        deltas = (delta for params in INNOCENT for delta in tiny_llm.stream("Hello", params))
        return [token for delta in deltas for token in delta.outputs[0].token_ids]

    def keep_streaming():
        while not done.wait(0.02):
            assert stream() == usual

    usual, restarts, done = stream(), tiny_llm.stats().worker_restarts, threading.Event()
    with ThreadPoolExecutor() as pool:
        streaming = pool.submit(keep_streaming)
        yield tiny_llm
        done.set()
        streaming.result()
    assert tiny_llm.stats().worker_restarts == restarts


def generate(llm, prompt=(5, 6), **settings):
    return llm.generate([list(prompt)], SamplingParams(**{"max_tokens": 3, "seed": 0} | settings))[0]


def some_ids(rng, count):
    return rng.choices(range(10, VOCAB // 2), k=count)


def words(rng, count):
    return [f"{rng.choice('abc')}{number}" for number in range(count)]


def nested_schema(levels):
    return '{"items":' * (levels - 1) + "{}" + "}" * (levels - 1)


def padded_schema(size):
    """A constraint of `size` bytes, as the limit counts them."""
    empty = len(json.dumps({"json": '{"title":""}'}, separators=(",", ":")))
    return {"json": f'{{"title":"{"x" * (size - empty)}"}}'}


def unchanged(output_ids, logits):
    return logits


# What an error must name, the limit, and the settings that reach a given size.
LIMITS = [
    ("maximum context length", CONTEXT - 1, lambda rng, size: {"prompt": some_ids(rng, size)}),
    ("`n`", 128, lambda rng, size: {"n": size}),
    ("best_of", 128, lambda rng, size: {"best_of": size, "use_beam_search": rng.random() < 0.5}),
    ("best_of", 128, lambda rng, size: {"best_of": size, "use_beam_search": True, "logprobs": 20}),
    ("logprobs", 20, lambda rng, size: {"logprobs": size}),
    ("prompt_logprobs", 20, lambda rng, size: {"prompt_logprobs": size}),
    ("stop", 64, lambda rng, size: {"stop": words(rng, size)}),
    ("stop", 1024, lambda rng, size: {"stop": "x" * size}),
    ("stop_token_ids", 4096, lambda rng, size: {"stop_token_ids": some_ids(rng, size), "min_tokens": 2}),
    ("eos_token_ids", 4096, lambda rng, size: {"eos_token_ids": some_ids(rng, size)}),
    ("Beam search", 64, lambda rng, size: {"eos_token_ids": some_ids(rng, size), "use_beam_search": True, "n": 4}),
    ("bad_words", 4096, lambda rng, size: {"bad_words": words(rng, size)}),
    ("bad_words", 63, lambda rng, size: {"bad_words": ["~" * size]}),  # and a space
    ("bad_token_ids", 4096, lambda rng, size: {"bad_token_ids": [some_ids(rng, 64) for _ in range(size)], "n": 32}),
    ("bad_token_ids", 64, lambda rng, size: {"bad_token_ids": [some_ids(rng, size)]}),
    ("dry_sequence_breakers", 4096, lambda rng, size: {"dry_sequence_breakers": words(rng, size), "dry_multiplier": 1}),
    ("dry_sequence_breaker_ids", 4096, lambda rng, size: {"dry_sequence_breaker_ids": some_ids(rng, size)}),
    ("logit_bias", LOGITS, lambda rng, size: {"logit_bias": dict.fromkeys(range(size), 1), "n": 128}),
    ("allowed_token_ids", LOGITS, lambda rng, size: {"allowed_token_ids": some_ids(rng, size), "n": 128}),
    ("logits_processors", 32, lambda rng, size: {"logits_processors": [unchanged] * size}),
    ("structured_outputs", 1 << 20, lambda rng, size: {"structured_outputs": padded_schema(size)}),
    ("structured_outputs", 100, lambda rng, size: {"structured_outputs": {"json": nested_schema(size)}}),
]


def test_a_request_at_each_limit_runs_and_one_past_it_is_refused_by_name(llm):
    rng = random.Random(0)
    for name, limit, settings in LIMITS:
        for size in (rng.randrange(limit // 2, limit), limit):
            assert generate(llm, **settings(rng, size)).outputs[0].token_ids, name
        for size in (limit + 1, limit + rng.randint(2, 50)):
            with pytest.raises(InvalidRequestError, match=name):
                generate(llm, **settings(rng, size))


def test_every_list_at_its_limit_at_once_still_holds(llm):
    rng = random.Random(0)
    result = generate(
        llm,
        some_ids(rng, 400),
        n=128,
        bad_words=words(rng, 4096),
        bad_token_ids=[[200], [201, 202], *(some_ids(rng, 64) for _ in range(4094))],
        dry_multiplier=0.1,
        dry_sequence_breakers=words(rng, 4096),
        dry_sequence_breaker_ids=some_ids(rng, 4096),
        stop_token_ids=some_ids(rng, 4096),
        allowed_token_ids=[200, 201, 202],
        logit_bias=dict.fromkeys(range(VOCAB), 1) | {200: 100, 201: 30, 202: 70},
    )
    assert [output.token_ids for output in result.outputs] == [[202] * 3] * 128


def random_schema(rng, depth):
    kind = rng.choice(["object", "array", "union"] if depth else ["string", "integer", "enum", "boolean"])
    inner = [random_schema(rng, rng.randrange(depth)) for _ in range(rng.randint(1, 3))] if depth else []
    properties = {f"k{number}": schema for number, schema in enumerate(inner)}
    return {
        "object": {
            "type": "object",
            "properties": properties,
            "required": [*properties],
            "additionalProperties": False,
        },
        "array": {"type": "array", "items": {"anyOf": inner}, "maxItems": 2},
        "union": {"anyOf": inner},
        "string": {"type": "string", "maxLength": 4, "format": rng.choice(["path", "binary", "uuid4"])},
        "integer": {"type": "integer", "minimum": -rng.randrange(99), "maximum": rng.randrange(99)},
        "enum": {"enum": ["a", 1, None, {"b": [2]}]},
        "boolean": {"type": "boolean"},
    }[kind]


def random_expression(rng, depth):
    """The same language as a regex and in Lark."""
    if not depth:
        return rng.choice([("ab", '"ab"'), ("[x-z]", "/[x-z]/"), ("é", '"é"')])
    shape = rng.choice(["({0}{2}{1})", "({0}|{1})", "({0})?", "({0}){{1,3}}"])
    (regex_a, lark_a), (regex_b, lark_b) = (random_expression(rng, depth - 1) for _ in range(2))
    return shape.format(regex_a, regex_b, ""), shape.format(lark_a, lark_b, " ")


def test_generated_constraints_are_followed(llm):
    rng = random.Random(0)
    schemas = [random_schema(rng, 3) for _ in range(20)]
    expressions = [random_expression(rng, 3) for _ in range(15)]
    constraints = [{"json": schema, "disable_any_whitespace": True} for schema in schemas]
    constraints += [{"regex": regex} for regex, _ in expressions]
    constraints += [{"grammar": f"start: {lark}"} for _, lark in expressions]
    styles = [{"n": 2}, {"n": 9}, {"use_beam_search": True, "n": 2}]
    params = [SamplingParams(seed=0, structured_outputs=each, **rng.choice(styles)) for each in constraints]
    results = llm.generate(["Hello"] * len(params), params)
    assert {output.token_ids[-1] for result in results for output in result.outputs} == {EOS}
    for schema, result in zip(schemas, results, strict=False):
        for output in result.outputs:
            jsonschema.validate(json.loads(output.text), schema)
    for (regex, _), result in zip(expressions * 2, results[len(schemas) :], strict=True):
        assert all(re.fullmatch(regex, output.text) for output in result.outputs)


def chained_schema(count):
    links = {f"d{n}": {"type": "object", "properties": {"next": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(count)}
    return {"json": {"$ref": "#/$defs/d0", "$defs": links | {f"d{count}": {"type": "null"}}}}


def chained_rules(count):
    rules = "".join(f'r{n}: "a" r{n + 1}\n' for n in range(count))
    return {"grammar": f'start: r0\n{rules}r{count}: "b"'}


def doubling_terminals(count):
    terminals = "".join(f"T{n}: T{n + 1} T{n + 1}\n" for n in range(count))
    return {"grammar": f'start: T0\n{terminals}T{count}: "a" | "b"'}


def test_deep_wide_and_runaway_constraints_cost_only_their_own_requests(llm):
    rng = random.Random(0)
    names = words(rng, 1000)
    constraints = [
        *(chained_schema(count) for count in (rng.randint(5, 50), 1000, 11_000)),
        *(chained_rules(count) for count in (rng.randint(5, 50), 20_000)),
        *(doubling_terminals(count) for count in (rng.randint(2, 9), rng.randint(10, 16))),
        *({"regex": "(" * count + "a" + ")" * count} for count in (rng.randint(5, 50), 100_000)),
        {"regex": "a?" * 50_000},
        {"regex": f"[a-z ]*[a-m][a-z ]{{{rng.randint(30, 60)}}}"},
        {"grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000},
        {"grammar": "root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000},
        {"grammar": "start: text\ntext: text text | /[a-z ]/"},
        {"json": {"type": "object", "properties": dict.fromkeys(names, True), "required": names}},
        {"choice": words(rng, 20_000)},
    ]

    def outcome(constraint):
        try:
            return generate(llm, structured_outputs=constraint, max_tokens=40, min_tokens=40).outputs[0].finish_reason
        except (InvalidRequestError, GenerationError) as error:
            assert "structured_outputs" in str(error)
            return str(error)

    with ThreadPoolExecutor(len(constraints) + 40) as pool:
        outcomes = list(pool.map(outcome, constraints + [{"regex": "a?" * 50_000}] * 40))
    assert all("too complex" in each for each in outcomes[len(constraints) :])
    assert {outcomes[place] for place in (0, 1, 3, 5, 7, 14, 15)} <= {"stop", "length"}
