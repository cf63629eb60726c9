"""What the worker knows of the sequence in a slot."""

from msgspec import Struct

from tercet.core.protocol.params import TokenParams


class Sequence(Struct):
    slot: int
    token_ids: list[int]  # prompt and output; past the length being sampled it may hold drafts
    prompt_length: int
    params: TokenParams  # with defaults and a seed filled in
    index: int  # which of its request's samples
    score_from: int  # prompt logprobs are owed for the logits from this position on
