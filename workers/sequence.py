"""What the worker knows of a running sequence."""

from msgspec import Struct

from tercet.core.protocol.params import TokenParams


class WorkerSequence(Struct):
    seq_id: int
    token_ids: list[int]  # prompt and output, and then `num_drafts` tokens that are being checked
    prompt_length: int
    params: TokenParams  # with defaults and a seed filled in
    index: int  # which of its request's samples
    score_from: int  # the first position whose logits are still needed for prompt logprobs
    num_drafts: int = 0
