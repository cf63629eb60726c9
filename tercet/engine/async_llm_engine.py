"""vLLM's older name for `AsyncLLM`."""

from tercet.frontend.llm import AsyncLLM

__all__ = ["AsyncLLMEngine"]

AsyncLLMEngine = AsyncLLM
