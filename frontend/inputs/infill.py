"""Prompts that ask a model for the code between two texts: fill in the middle.

A model shows that it can by the tokens that it has for this. The texts are the caller's files, so
a control token that one of them spells stays text.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

from msgspec import Struct

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.inputs.tokenizer import TextEncoder


class InfillSyntax(NamedTuple):
    prefix: str
    suffix: str
    middle: str  # without one, the suffix comes first and the output continues the prefix


INFILL_SYNTAXES = (
    InfillSyntax("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    InfillSyntax("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    InfillSyntax("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    InfillSyntax("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    InfillSyntax("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    InfillSyntax("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    InfillSyntax("[PREFIX]", "[SUFFIX]", ""),  # Codestral
)
REPOSITORY_TOKENS = ("<|repo_name|>", "<repo_name>", "<reponame>")
FILE_TOKENS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
# A model that was tuned to chat ends its turns with another token than it ends a middle with.
END_TOKENS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>", *REPOSITORY_TOKENS, *FILE_TOKENS)
# Editors name neither. These are llama.cpp's stand-ins.
REPOSITORY_NAME = "myproject"
FILE_NAME = "filename"
SUFFIX_SHARE = 0.25  # of the room, where the prefix and the suffix do not both fit


class NearbyFile(Struct):
    text: str
    filename: str = "tmp"


class Gap(NamedTuple):
    prefix: str
    suffix: str
    files: Sequence[NearbyFile] = ()  # the most useful last


class InfillPrompt(NamedTuple):
    token_ids: list[int]
    end_token_ids: list[int]
    num_truncated_tokens: int  # at least


def infill_syntax(added_tokens: Container[str]) -> InfillSyntax | None:
    for syntax in INFILL_SYNTAXES:
        if all(token in added_tokens for token in syntax if token):
            return syntax
    return None


def infill_prompt(text: TextEncoder, gap: Gap, room: int) -> InfillPrompt:
    """A prompt of at most `room` tokens. What is farthest from the gap is cut, and other files first."""
    syntax = infill_syntax(text.added_tokens)
    if syntax is None:
        raise InvalidRequestError("This model has no tokens to fill in the middle with, so it takes no suffix.")
    ids_of = text.added_tokens
    as_text = text.markers.as_text
    prefix, _ = text.encode_up_to(as_text(_with_whole_indent(text, gap.prefix)), False, room, "left")
    # Behind its marker, or SentencePiece would begin it with a space.
    marked_suffix, _ = text.encode_up_to(syntax.suffix + as_text(gap.suffix), False, room, "right")
    suffix = marked_suffix[1:]
    context, _ = text.encode_up_to(_context(text, gap.files), False, room, "left")
    num_tokens = len(prefix) + len(suffix) + len(context)

    room = max(0, room - len(text.head) - len(list(filter(None, syntax))))
    suffix = suffix[: max(int(room * SUFFIX_SHARE), room - len(prefix))]
    prefix = _last(prefix, room - len(suffix))
    context = _last(context, room - len(suffix) - len(prefix))

    before = [ids_of[syntax.prefix], *prefix]
    after = [ids_of[syntax.suffix], *suffix]
    if syntax.middle:
        token_ids = [*text.head, *context, *before, *after, ids_of[syntax.middle]]
    else:
        token_ids = [*text.head, *context, *after, *before]
    end_ids = [ids_of[token] for token in (*END_TOKENS, *syntax) if token in ids_of]
    return InfillPrompt(token_ids, end_ids, num_tokens - len(prefix) - len(suffix) - len(context))


def _with_whole_indent(text: TextEncoder, prefix: str) -> str:
    """SentencePiece puts a space before every text. transformers takes a text's own first space for that one."""
    if prefix.startswith(" ") and text.tokenizer.tokenize("a") == text.tokenizer.tokenize(" a"):
        return " " + prefix
    return prefix


def _context(text: TextEncoder, files: Sequence[NearbyFile]) -> str:
    """The other files, laid out as a repository where the model has tokens for one."""
    if not files:
        return ""
    as_text = text.markers.as_text
    separator = _first_known(text, FILE_TOKENS)
    if not separator:
        return "".join(f"{as_text(file.text)}\n\n" for file in files)
    pieces = []
    if repository := _first_known(text, REPOSITORY_TOKENS):
        pieces.append(f"{repository}{REPOSITORY_NAME}\n")
    for file in files:
        pieces.append(separator + as_text(f"{file.filename}\n{file.text}"))
    pieces.append(f"{separator}{FILE_NAME}\n")
    return "".join(pieces)


def _first_known(text: TextEncoder, tokens: Sequence[str]) -> str:
    return next((token for token in tokens if token in text.added_tokens), "")


def _last(ids: list[int], count: int) -> list[int]:
    return ids[max(0, len(ids) - count) :]
