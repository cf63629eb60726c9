"""Constraints on scripted logits."""

import datetime
import json
import re
from pathlib import Path
from typing import Literal

import jsonschema
import pydantic
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tercet.ops import load_ops
from tests.checkpoints import BOS, EOS, UNK, VOCAB, tiny_tokenizer
from tests.workers.sampling.test_sampler import INF, Batch, pickled, random_logits

WIDTH = VOCAB + 11  # an output layer with padding, and no whole number of mask bytes
TOKENIZER = tiny_tokenizer()
NAME = {"type": "string", "maxLength": 6}
PERSON = {
    "type": "object",
    "properties": {"name": NAME, "age": {"type": "integer", "minimum": 0, "maximum": 150}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
SCHEMAS = [
    PERSON,
    {"enum": ["red", "grün", 3, None, {"a": [1]}]},
    {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 4},
    {"type": "array", "items": {"$ref": "#/$defs/person"}, "minItems": 1, "maxItems": 2, "$defs": {"person": PERSON}},
    {
        "type": "object",
        "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}, "id": {"const": 7}},
        "required": ["next"],
        "additionalProperties": False,
    },
    {
        "type": "object",
        "properties": {"owner": PERSON, "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{2}$"}},
        "required": ["owner", "code"],
        "additionalProperties": False,
    },
]


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


@pytest.fixture(scope="module")
def shared_batch():
    batch = Batch(load_ops("cpu", torch.device("cpu"), torch.float32), WIDTH, TOKENIZER)
    yield batch
    batch.sampler.constraints.close()


@pytest.fixture
def batch(shared_batch):
    shared_batch.sequences.clear()
    return shared_batch


def join(batch, constraint, *tokens, **settings):
    return batch.join(*tokens, structured_outputs=constraint, **{"eos_token_ids": [EOS]} | settings)


def finish(batch, bias=0.0, steps=300, tokenizer=TOKENIZER):
    """The text of every sequence, each of which must end by itself. Those that have ended go on being sampled."""
    ends = {}
    for step in range(steps):
        assert not batch.step(random_logits(step, len(batch.sequences), WIDTH) + bias).failures
        for seq_id, sequence in batch.sequences.items():
            if sequence.token_ids[-1] in sequence.params.end_token_ids:
                ends.setdefault(seq_id, sequence.token_ids[sequence.prompt_length : -1])
        if len(ends) == len(batch.sequences):
            return [tokenizer.decode(ends[seq_id]) for seq_id in batch.sequences]
    raise AssertionError(f"Only {len(ends)} sequences ended.")


def allowed(batch, sequence):
    return set(torch.nonzero(batch.drawn_from(torch.zeros(WIDTH), [sequence.seq_id])[0] > -INF).view(-1).tolist())


def test_random_outputs_validate(batch):
    for schema in SCHEMAS:
        for seed in range(8):
            join(batch, {"json": json.dumps(schema)}, temperature=1, seed=seed)
    for number, text in enumerate(finish(batch)):
        jsonschema.validate(json.loads(text), SCHEMAS[number // 8])


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"^\d{2}/[a-c]+é$"}, "[0-9]{2}/[a-c]+é"),
        ({"choice": ["yes", "yes.", 'a"\\\n\x7f😀', ""]}, 'yes|yes\\.|a"\\\\\n\x7f😀|'),
        ({"choice": [f"item {number}" for number in range(5000)]}, r"item \d+"),
        ({"grammar": 'start: "(" NUMBER ("+" NUMBER)? ")"\nNUMBER: /[0-9]/'}, r"\(\d(\+\d)?\)"),
        ({"grammar": '\ufeff# GBNF\r\nroot ::= "a" b{1,3}\r\nb ::= [xy]\r\n'}, "a[xy]{1,3}"),
        ({"json": PERSON, "disable_any_whitespace": True}, r'{"name":".*","age":\d+}'),
        ({"json": SCHEMAS[2], "whitespace_pattern": r"\t"}, r"\[\t?\w+\t?(,\t?\w+\t?)+\]"),
    ],
)
def test_each_kind_of_constraint(batch, constraint, pattern):
    for seed in range(8):
        join(batch, constraint, temperature=1, seed=seed)
    texts = finish(batch)
    assert len(set(texts)) > 1
    assert [text for text in texts if not re.fullmatch(pattern, text)] == []


class Upload(pydantic.BaseModel):
    path: Path
    id: pydantic.UUID4
    content: bytes
    encoded: pydantic.Base64Str
    settings: pydantic.Json[list[int]]
    format: Literal["path"]
    day: datetime.date


ZOD_RECORD = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "integer"}}
UPLOAD = {"path": "/a", "id": "b", "content": "c", "encoded": "d", "settings": "e", "format": "path"}
UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}


def accepts(batch, constraint, value):
    sequence = join(batch, constraint, [1], ids(json.dumps(value)))
    return EOS in allowed(batch, sequence)


@pytest.mark.parametrize("in_lark", [False, True])
@pytest.mark.parametrize(
    ("schema", "lenient", "good", "bad"),
    [
        (Upload.model_json_schema(), False, UPLOAD | {"day": "2020-01-31"}, UPLOAD | {"day": "2020-13-01"}),
        (ZOD_RECORD, False, {"a": 1}, {"a": "b"}),
        (UNIQUE | {"uniqueItems": False}, False, [1, 1], ["a"]),
        ({"const": {"format": "path"}}, False, {"format": "path"}, {}),
        (UNIQUE, True, [1, 2], ["a"]),
        ({"type": "string", "pattern": "^(?!a)", "maxLength": 2}, True, "bc", "bcd"),
        ({"type": "string", "pattern": "^b+$"}, True, "bb", "bc"),
    ],
)
def test_keywords_that_are_passed_over_leave_the_rest_enforced(batch, in_lark, schema, lenient, good, bad):
    constraint = {"json": schema, "lenient": lenient}
    if in_lark:
        block = json.dumps(schema | {"x-guidance": {"lenient": lenient}})
        constraint = {"grammar": f'start: value | "%json {{" | /%json {{2}}/ // %json {{\nvalue: %json {block}'}
    assert batch.compile(constraint).error is None
    assert accepts(batch, constraint, good)
    assert not accepts(batch, constraint, bad)


def test_json_object_takes_any_object_and_nothing_else(batch):
    assert ids("[")[0] not in allowed(batch, join(batch, {"json_object": True}))
    assert allowed(batch, join(batch, {"json_object": True}, [1], ids('{"a": [1, {"b": null}]}'))) == {EOS}


def test_keys_keep_their_order(batch):
    for keys in ("za", "az"):
        schema = {"properties": {key: {"const": 1} for key in keys}, "required": ["a", "z"]}
        join(batch, {"json": schema | {"type": "object", "additionalProperties": False}})
    assert ["".join(json.loads(text)) for text in finish(batch)] == ["za", "az"]


def test_whitespace_is_bounded(batch):
    join(batch, {"json": PERSON}, logit_bias={ids("\n")[0]: 100, ids(" ")[0]: 100})
    (text,) = finish(batch)
    jsonschema.validate(json.loads(text), PERSON)
    assert max(map(len, re.findall(r"\s+", text))) == 20


def test_end_ids_and_padding_are_masked_until_the_output_is_complete(batch):
    stop = ids("x")[0]  # which a string could otherwise hold
    join(batch, {"json": PERSON}, eos_token_ids=[EOS, UNK], stop_token_ids=[stop], logit_bias={UNK: 100, stop: 90})
    sequence = batch.sequences[0]
    (text,) = finish(batch, bias=(torch.arange(WIDTH) >= VOCAB) * 1000.0)
    jsonschema.validate(json.loads(text), PERSON)
    assert sequence.token_ids[-1] == UNK
    assert max(sequence.token_ids) < VOCAB


def test_only_the_requests_own_end_ids_end_it(batch):
    assert allowed(batch, join(batch, {"regex": "a"}, [1], ids("a"), ignore_eos=True, stop_token_ids=[UNK])) == {UNK}


def test_min_tokens_holds_while_the_constraint_can_go_on(batch):
    for regex in ("[0-9]+", "[0-9]{1,3}"):
        join(batch, {"regex": regex}, min_tokens=5, logit_bias={EOS: 100})
    assert list(map(len, finish(batch))) == [5, 3]


def test_forced_tokens_leave_the_constraint_intact(batch):
    sequence = join(batch, {"regex": "[0-9]+x"}, forced_bos_token_id=BOS, forced_eos_token_id=EOS, max_tokens=3)
    for _ in range(3):
        assert not batch.step(torch.zeros(WIDTH)).failures
    assert TOKENIZER.decode(sequence.token_ids[1:]) == "<s>00"


def test_a_processor_cannot_break_the_constraint(batch):
    join(batch, {"regex": "[0-9]{3}"}, **pickled(lambda output, logits: torch.arange(len(logits))))
    assert finish(batch) == ["999"]


def test_resumed_and_forked_sequences_have_their_own_place(batch):
    parent = join(batch, {"regex": "(1+a|2+b)!"}, ids("prompt"))
    allowed(batch, parent)
    child = batch.fork(parent)
    for sequence, text, following in ((parent, "11", "1a"), (child, "2", "2b")):
        sequence.token_ids += ids(text)
        resumed = join(batch, {"regex": "(1+a|2+b)!"}, ids("prompt"), ids(text))
        assert allowed(batch, sequence) == allowed(batch, resumed) == {ids(letter)[0] for letter in following}


def test_a_tokenizer_that_opens_a_text_with_a_space():
    pieces = ["<unk>", "<pad>", "</s>", "▁", "▁yes", "▁no", "▁sir", *"yesnoir,"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>", eos_token="</s>"
    )
    batch = Batch(load_ops("cpu", torch.device("cpu"), torch.float32), WIDTH, tokenizer)
    constraint = {"choice": ["yes, sir", "no"]}
    fresh, begun = (join(batch, constraint, prompt, logit_bias={4: 100, 7: 50}) for prompt in ([1], [1, 5]))
    assert finish(batch, tokenizer=tokenizer) == ["yes, sir"] * 2
    assert (pieces[fresh.token_ids[1]], pieces[begun.token_ids[2]]) == ("▁yes", "y")
    unspellable = join(batch, {"regex": "no!"})
    failures = [batch.step(torch.zeros(WIDTH)).failures for _ in range(4)]
    assert "cannot write" in next(filter(None, failures))[unspellable.seq_id]
    batch.sampler.constraints.close()


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"json": '{"type": "strng"}'}, "strng"),
        ({"json": '{"$ref": "#/$defs/missing"}'}, "missing"),
        ({"json": '{"type": "string", "pattern": "("}'}, "unclosed group"),
        ({"json": '{"type": "array", "uniqueItems": true}'}, "uniqueItems"),
        ({"json": '{"type": "integer", "minimum": 5, "maximum": 2}'}, "Unsatisfiable"),
        ({"json": {"type": "string", "pattern": "^(?!a)"}}, "look-around"),
        ({"json": {"type": "object", "propertyNames": {"maxLength": 2}}}, "propertyNames"),
        ({"grammar": 'start: %json {"type": "array", "uniqueItems": true}'}, "uniqueItems"),
        ({"regex": "[a"}, "unclosed character class"),
        ({"regex": "a" * 5000 + "("}, "unclosed group"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "start: missing"}, "missing"),
    ],
)
def test_a_bad_constraint_is_refused_alone_with_its_cause(batch, constraint, cause):
    error = batch.compile(constraint).error
    assert cause in error and len(error) < 400
    join(batch, constraint)
    join(batch, {"regex": "a"})
    result = batch.sample(torch.zeros(WIDTH))
    assert list(result.failures) == [0]
    assert result.token_ids == [0, *ids("a")]


def test_a_matcher_that_fails_midway_fails_its_row_only(batch):
    join(batch, {"regex": "ab"}, [1], ids("x"))
    join(batch, {"regex": "ab"}, [1], ids("a"))
    for _ in range(2):
        assert list(batch.step(torch.zeros(WIDTH)).failures) == [0]
    assert batch.sequences[1].token_ids[2:] == [*ids("b"), EOS]
