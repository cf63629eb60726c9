"""A constraint as llguidance's matcher."""

import json
import re
import secrets
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from, regex_to_lark

from tercet.core.protocol.params import Constraint
from tercet.workers.constraints.schema import LARK_PARTS, simplify_lark_schemas, simplify_schema

WHITESPACE = r"[\x20\x0A\x0D\x09]{1,20}"  # between JSON tokens: room to indent, but not to run on for ever


class GrammarTokenizer:
    """llguidance's tables for a tokenizer. They take a fraction of a second to build, and serve every constraint."""

    def __init__(self, tokenizer_json: bytes, vocab_size: int, eos_id: int | None, unknown_id: int | None) -> None:
        spec = json.loads(tokenizer_json) | {"padding": None, "truncation": None}
        # T5 and mBART begin a text with a space, which decoding drops. llguidance knows their marks in Llama's form.
        self.opens_with_space = (spec["decoder"] or {}).get("type") == "Metaspace"
        if self.opens_with_space:
            unmark = {"type": "Replace", "pattern": {"String": spec["decoder"]["replacement"]}, "content": " "}
            spec["normalizer"], spec["pre_tokenizer"] = None, spec["decoder"] | {"prepend_scheme": "never"}
            spec["decoder"] = {"type": "Sequence", "decoders": [unmark, {"type": "ByteFallback"}]}
        self._special_ids = _rename_special_tokens(spec)
        self.tables = LLTokenizer(json.dumps(spec), vocab_size, eos_id)
        self.unknown_id = unknown_id

    def with_token_ids(self, lark: str) -> str:
        """A Lark grammar in which each special token goes by its id, as the tables lack its name."""

        def by_id(part: re.Match[str]) -> str:
            token_id = self._special_ids.get(part["token"])
            return part[0] if token_id is None else f"<[{token_id}]>"

        return LARK_PARTS.sub(by_id, lark)


def _rename_special_tokens(spec: dict[str, Any]) -> dict[str, int]:
    """Give the special tokens names that no text has. Returns their ids, by their true names.

    llguidance has the tokenizer encode the text that a constraint forces. If that spelled a special token, it would
    get that token, which matches no text.
    """
    secret = secrets.token_hex(8)
    ids, names = {}, {}
    for token in spec["added_tokens"]:
        name = token["content"]
        if token["special"] or (name.startswith("<") and name.endswith(">")):  # llguidance's rule
            ids[name] = token["id"]
            names[name] = token["content"] = f"<{secret}{token['id']}>"
    model = spec["model"]
    if isinstance(model["vocab"], list):  # Unigram's pieces, with their scores
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        for name in names.keys() & model["vocab"].keys():
            model["vocab"][names[name]] = model["vocab"].pop(name)
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [
            (left, right) for left, right in pairs if not (left in names or right in names or left + right in names)
        ]
    return ids


def compile_constraint(constraint: Constraint, tokenizer: GrammarTokenizer) -> LLMatcher:
    """A matcher at the start of the text. Raises `ValueError` for a bad constraint."""
    text = _grammar_text(constraint, tokenizer)
    if constraint.prefix is not None:
        text = _after(tokenizer.with_token_ids(constraint.prefix), text, "prefix")
    if tokenizer.opens_with_space:
        text = _after('start: " "', text, "space")
    matcher = LLMatcher(tokenizer.tables, text, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # some faults show only now
    if matcher.is_error():
        raise ValueError(matcher_error(matcher))
    return matcher


def matcher_error(matcher: LLMatcher) -> str:
    lines = (line.strip()[:120] for line in matcher.get_error().splitlines())  # some quote the whole grammar
    return " ".join(lines)[:350]


def _grammar_text(constraint: Constraint, tokenizer: GrammarTokenizer) -> str:
    if constraint.regex is not None:  # \d is 0 to 9, not the digits of every script
        return grammar_from("lark", f"start: /{regex_to_lark(constraint.regex, 'd')}/")
    if constraint.grammar is not None:
        lark = grammar_from("grammar", constraint.grammar.removeprefix("\ufeff"))  # converts GBNF
        return tokenizer.with_token_ids(simplify_lark_schemas(lark, lenient=constraint.lenient))
    if constraint.choice is not None:  # as one terminal, since a rule takes only so many alternatives
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in constraint.choice)
        choices = choices.replace("\x7f", r"\u007f")  # the one character that JSON leaves bare and Lark does not
        return grammar_from("lark", f"start: CHOICE\nCHOICE: {choices}")

    schema = {"type": "object"} if constraint.json is None else constraint.json
    schema = json.loads(schema) if isinstance(schema, str) else schema
    text = json.dumps(simplify_schema(schema, lenient=constraint.lenient))
    if constraint.disable_any_whitespace:
        return LLMatcher.grammar_from_json_schema(
            text, defaults={"lenient": constraint.lenient}, overrides={"whitespace_flexible": False}
        )
    pattern = WHITESPACE if constraint.whitespace_pattern is None else constraint.whitespace_pattern
    return LLMatcher.grammar_from_json_schema(
        text, defaults={"lenient": constraint.lenient, "whitespace_pattern": pattern}
    )


def _after(prefix: str, text: str, name: str) -> str:
    """The grammar `text`, behind one in Lark."""
    first, *others = json.loads(text)["grammars"] if text.lstrip().startswith("{") else [{"lark_grammar": text}]
    joined = [{"lark_grammar": f"start: @{name} @after_{name}"}, {"name": name, "lark_grammar": prefix}]
    return json.dumps({"grammars": [*joined, first | {"name": f"after_{name}"}, *others]})
