"""The dicts that a prompt may be, under vLLM's names for them."""

from typing import Any, NotRequired, TypedDict

__all__ = ["TextPrompt", "TokensPrompt"]


class _Prompt(TypedDict):
    multi_modal_data: NotRequired[dict[str, Any]]
    cache_salt: NotRequired[str]


class TextPrompt(_Prompt):
    prompt: str


class TokensPrompt(_Prompt):
    prompt_token_ids: list[int]
