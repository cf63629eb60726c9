"""Constrained output, through llguidance."""

import json
import math
import os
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
from tercet.workers.sampling.rows import SamplingRows
from tercet.workers.sequence import WorkerSequence
from tercet.workers.transfer import Array, upload

if TYPE_CHECKING:
    from llguidance import LLMatcher

CACHED_GRAMMARS = 256
COMPILER_THREADS = 8
MASK_THREADS = 8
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


class GrammarTokenizer:
    """What the first constraint pays for: a tokenizer's tables, which llguidance builds holding the GIL."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        from llguidance import LLExecutor, LLTokenizer

        if not tokenizer.is_fast:
            raise ValueError(f"it needs a fast tokenizer, which {type(tokenizer).__name__} is not.")
        spec = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
        # T5 and mBART begin a text with a space, which decoding drops. llguidance knows their marks in Llama's form.
        self.opens_with_space = (spec["decoder"] or {}).get("type") == "Metaspace"
        if self.opens_with_space:
            unmark = {"type": "Replace", "pattern": {"String": spec["decoder"]["replacement"]}, "content": " "}
            spec["normalizer"], spec["pre_tokenizer"] = None, spec["decoder"] | {"prepend_scheme": "never"}
            spec["decoder"] = {"type": "Sequence", "decoders": [unmark, {"type": "ByteFallback"}]}
        self.tables = LLTokenizer(json.dumps(spec), vocab_size, tokenizer.eos_token_id)
        self.unknown_id = tokenizer.unk_token_id
        self.mask_threads = LLExecutor(min(MASK_THREADS, os.cpu_count() or 1))


def _check(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        lines = (line.strip()[:120] for line in matcher.get_error().splitlines())  # some quote the whole grammar
        raise ValueError(" ".join(lines)[:350])


class Compiler:
    """Compiles constraints on other threads, and keeps the latest ones. Only the step loop calls it."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._vocabulary: GrammarTokenizer | None = None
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
    def vocabulary(self) -> GrammarTokenizer:
        with self._vocabulary_lock:
            if self._vocabulary is None:
                self._vocabulary = GrammarTokenizer(self._tokenizer, self._vocab_size)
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
        self.compiler = compiler
        self._end_ids = params.end_token_ids
        self._matcher: LLMatcher | None = None
        self._position = 2 if params.forced_bos_token_id not in (None, -1) else 0  # a forced token is not text

    def __copy__(self) -> "Cursor":
        twin = object.__new__(Cursor)
        twin.__dict__ = self.__dict__ | {"_matcher": self._matcher and self._matcher.deep_copy()}
        return twin

    def catch_up(self, sequence: WorkerSequence, length: int) -> "LLMatcher":
        if self._matcher is None:
            self._matcher = self.compiler.compile(sequence.params, here=True).result().deep_copy()
            if self.compiler.vocabulary.opens_with_space and sequence.prompt_length > 1:  # the text has begun
                self._matcher.consume_tokens(self.compiler.vocabulary.tables.greedy_tokenize(" "))
        tokens = sequence.token_ids[max(self._position, sequence.prompt_length) : length]
        # A step may be planned before its sequence is known to have ended.
        tokens = [token for token in tokens if token not in self._end_ids]
        if not self._matcher.consume_tokens(tokens) and self.compiler.vocabulary.unknown_id in tokens:
            raise ValueError("the constraint needs a character that this model's tokenizer cannot write.")
        self._position = length
        return self._matcher

    def settle_ends(self, mask: Array, sequence: WorkerSequence, length: int) -> None:
        """In the matcher's mask, of bytes, allow the request's end ids if the text is complete, and no others."""
        assert self._matcher is not None
        _check(self._matcher)
        for token in (*self._end_ids, *self.compiler.vocabulary.tables.eos_tokens):
            mask[token >> 3] &= 0xFF ^ 1 << (token & 7)
        # min_tokens holds only while the constraint has something left to say.
        early = length - sequence.prompt_length < (sequence.params.min_tokens or 0)
        if self._matcher.is_accepting() and not (early and mask.any()):
            for token in self._end_ids:
                mask[token >> 3] |= 1 << (token & 7)


@cache
def _byte_biases(device: torch.device) -> Tensor:
    """[256, 8]: what each byte of a mask adds to its eight logits."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return upload(np.where(bits, 0, -math.inf).astype(np.float32), device)


def constrain(logits: Tensor, rows: SamplingRows) -> None:
    count, vocab = logits.shape
    masks = np.zeros((count, 4 * math.ceil(max(vocab, rows.num_tokens) / 32)), np.uint8)  # whole words of 32 bits
    matchers: list[tuple[LLMatcher, int]] = []
    rows.each("structured_outputs", lambda row, cursor, *place: matchers.append((cursor.catch_up(*place), row)))
    if matchers:
        threads = rows.prepared[0].compiler.vocabulary.mask_threads
        threads.unsafe_compute_mask_ptr(matchers, masks.ctypes.data, masks.shape[1], count)
    masks[rows.each("structured_outputs", lambda row, cursor, *place: cursor.settle_ends(masks[row], *place))] = 0
    biases = _byte_biases(logits.device).index_select(0, rows.upload(masks, np.uint8).view(-1).int())
    logits += biases.view(count, -1)[:, :vocab]
