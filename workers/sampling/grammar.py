"""Constrained output, through llguidance."""

import json
import math
import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from tercet.core.protocol.params import Constraint, TokenParams
from tercet.workers.sampling.rows import Rows
from tercet.workers.sequence import Sequence
from tercet.workers.transfer import Array, upload

if TYPE_CHECKING:
    from llguidance import LLMatcher

CACHED_GRAMMARS = 256
COMPILER_THREADS = 8
WHITESPACE = r"[\x20\x0A\x0D\x09]{1,20}"  # between JSON tokens: room to indent, but not to run on for ever


def _grammar_text(constraint: Constraint) -> str:
    from llguidance import LLMatcher, grammar_from, regex_to_lark

    if constraint.regex is not None:  # \d is 0 to 9, not the digits of every script
        return grammar_from("lark", f"start: /{regex_to_lark(constraint.regex, 'd')}/")
    if constraint.grammar is not None:
        return grammar_from("grammar", constraint.grammar.removeprefix("\ufeff"))
    if constraint.choice is not None:  # as one terminal, since a rule takes only so many alternatives
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in constraint.choice)
        choices = choices.replace("\x7f", r"\u007f")  # the one character that JSON leaves bare and Lark does not
        return grammar_from("lark", f"start: CHOICE\nCHOICE: {choices}")
    schema = {"type": "object"} if constraint.json is None else constraint.json
    if constraint.disable_any_whitespace:
        return LLMatcher.grammar_from_json_schema(schema, overrides={"whitespace_flexible": False})
    pattern = WHITESPACE if constraint.whitespace_pattern is None else constraint.whitespace_pattern
    return LLMatcher.grammar_from_json_schema(schema, defaults={"whitespace_pattern": pattern})


def _after_a_space(text: str) -> str:
    first, *others = json.loads(text)["grammars"] if text.lstrip().startswith("{") else [{"lark_grammar": text}]
    return json.dumps({"grammars": [{"lark_grammar": 'start: " " @body'}, first | {"name": "body"}, *others]})


class Vocabulary:
    """A tokenizer's tables for llguidance, which holds the GIL while it builds them."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        from llguidance import LLTokenizer

        if not tokenizer.is_fast:
            raise ValueError(f"it needs a fast tokenizer, which {type(tokenizer).__name__} is not.")
        spec = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
        # T5 and mBART begin a text with a space, which decoding drops. llguidance knows their marks in Llama's form.
        self.opens_with_space = (spec["decoder"] or {}).get("type") == "Metaspace"
        if self.opens_with_space:
            unmark = {"type": "Replace", "pattern": {"String": spec["decoder"]["replacement"]}, "content": " "}
            spec["normalizer"], spec["pre_tokenizer"] = None, spec["decoder"] | {"prepend_scheme": "never"}
            spec["decoder"] = {"type": "Sequence", "decoders": [unmark, {"type": "ByteFallback"}]}
        self.tables = LLTokenizer(json.dumps(spec), max(vocab_size, len(tokenizer)), tokenizer.eos_token_id)


def _check(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        lines = (line.strip()[:120] for line in matcher.get_error().splitlines())  # some quote the whole grammar
        raise ValueError(" ".join(lines)[:350])


class Compiler:
    """Compiles constraints on other threads, and keeps the latest ones. Only the step loop calls it."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._vocabulary: Vocabulary | None = None
        self._vocabulary_lock = threading.Lock()
        self._threads = ThreadPoolExecutor(COMPILER_THREADS, "grammar")  # none starts before it is needed
        self._cache: OrderedDict[bytes, Future[LLMatcher]] = OrderedDict()

    def compile(self, params: TokenParams, *, here: bool = False) -> "Future[LLMatcher]":
        """A matcher at its start, to be copied, or a ValueError. A miss is compiled `here`, or in the background."""
        key = msgspec.msgpack.encode(params.structured_outputs)  # keeps the order of a schema's keys
        if key not in self._cache:
            future = self._cache[key] = Future()
            if here:
                self._resolve(future, params)
            else:
                self._threads.submit(self._resolve, future, params)
            if len(self._cache) > CACHED_GRAMMARS:
                self._cache.popitem(last=False)
        self._cache.move_to_end(key)
        return self._cache[key]

    @property
    def vocabulary(self) -> Vocabulary:
        with self._vocabulary_lock:
            if self._vocabulary is None:
                self._vocabulary = Vocabulary(self._tokenizer, self._vocab_size)
            return self._vocabulary

    def _resolve(self, future: "Future[LLMatcher]", params: TokenParams) -> None:
        try:
            from llguidance import LLMatcher, LLParserLimits

            text = _grammar_text(msgspec.convert(params.structured_outputs, Constraint))
            text = _after_a_space(text) if self.vocabulary.opens_with_space else text
            matcher = LLMatcher(self.vocabulary.tables, text, log_level=0, limits=LLParserLimits(verbose_errors=False))
            matcher.compute_bitmask()  # some faults show only now
            _check(matcher)
            future.set_result(matcher)
        except BaseException as error:  # a panic in Rust is no Exception
            future.set_exception(ValueError(f"Bad structured_outputs: {str(error)[:350]}"))


class Cursor:
    """Where one sequence stands in its grammar. It catches up with the tokens before each mask."""

    def __init__(self, compiler: Compiler, params: TokenParams) -> None:
        self._compiler = compiler
        self._end_ids = params.end_token_ids
        self._matcher: LLMatcher | None = None
        self._position = 2 if params.forced_bos_token_id not in (None, -1) else 0  # a forced token is not text

    def __copy__(self) -> "Cursor":
        twin = object.__new__(Cursor)
        twin.__dict__ = self.__dict__ | {"_matcher": self._matcher and self._matcher.deep_copy()}
        return twin

    def write_mask(self, mask: Array, sequence: Sequence, length: int) -> None:
        """Set the bits, in an array of zero bytes, of the ids that may stand at position `length`."""
        if length < self._position:
            mask[:] = 0xFF
            return
        if self._matcher is None:
            self._matcher = self._compiler.compile(sequence.params, here=True).result().deep_copy()
            if self._compiler.vocabulary.opens_with_space and sequence.prompt_length > 1:  # the text has begun
                self._matcher.consume_tokens(self._compiler.vocabulary.tables.greedy_tokenize(" "))
        matcher = self._matcher
        tokens = sequence.token_ids[max(self._position, sequence.prompt_length) : length]
        self._position = length
        may_end = bool(tokens) and tokens[-1] in self._end_ids  # a step planned before the end was known
        if not may_end:
            matcher.consume_tokens(tokens)
            mask[:] = np.frombuffer(matcher.compute_bitmask(), np.uint8, len(mask))
            _check(matcher)
            for token in (*self._end_ids, *self._compiler.vocabulary.tables.eos_tokens):
                mask[token >> 3] &= 0xFF ^ 1 << (token & 7)
            # min_tokens holds only while the constraint has something left to say.
            early = length - sequence.prompt_length < (sequence.params.min_tokens or 0)
            may_end = matcher.is_accepting() and not (early and mask.any())
        for token in self._end_ids if may_end else ():
            mask[token >> 3] |= 1 << (token & 7)


@cache
def _byte_biases(device: torch.device) -> Tensor:
    """[256, 8]: what each byte of a mask adds to its eight logits."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return upload(np.where(bits, 0, -math.inf).astype(np.float32), device)


def constrain(logits: Tensor, rows: Rows) -> None:
    count, vocab = logits.shape
    masks = np.zeros((count, math.ceil(vocab / 8)), np.uint8)
    failed = rows.each("structured_outputs", lambda row, cursor, *place: cursor.write_mask(masks[row], *place))
    masks[failed] = 0
    biases = _byte_biases(logits.device).index_select(0, rows.upload(masks, np.uint8).view(-1).int())
    logits += biases.view(count, -1)[:, :vocab]
