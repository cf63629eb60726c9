"""Prompts and chats to the token ids and pixels of a request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tercet.core.protocol.messages import Request
from tercet.core.protocol.params import SamplingParams, TokenParams

# Text, ids, or a dict with prompt or prompt_token_ids, multi_modal_data, or encoder_prompt and decoder_prompt.
Prompt = str | list[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]


@dataclass(slots=True, frozen=True)
class Prepared:
    """A request that has passed validation. It may be submitted any number of times."""

    request: Request  # as asked, and without its id
    params: SamplingParams  # as asked
    resolved: TokenParams  # with the model's defaults, max_tokens and best_of filled in
    prompt: str | None  # the text, after the chat template if there is one
    prompt_token_ids: list[int]  # the decoder's
    encoder_prompt_token_ids: list[int] | None = None
    num_truncated_tokens: int = 0
    image_size: tuple[int, int] | None = None
    model_image_size: tuple[int, int] | None = None

    @property
    def num_bytes(self) -> int:
        """About the memory that it holds."""
        tokens = len(self.prompt_token_ids) + len(self.request.encoder_token_ids)
        return 40 * tokens + sum(map(len, self.request.images))
