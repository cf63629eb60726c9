"""What the worker knows of a running sequence."""

from msgspec import Struct

from tercet.core.protocol.messages import Pooling
from tercet.core.protocol.params import TokenParams


class WorkerSequence(Struct):
    seq_id: int
    token_ids: list[int]  # prompt and output, and then `num_drafts` tokens that are being checked
    prompt_length: int
    params: TokenParams  # with defaults and a seed filled in
    index: int  # which of its request's samples
    score_from: int  # the first position whose logits are still needed for prompt logprobs
    sampler_state: float | None = None  # what a stage of the sampler remembers after its last token
    pooling: Pooling | None = None  # if its request asks for a vector
    num_drafts: int = 0
