"""`AsyncLLM`, at the place where vLLM has it."""

from tercet.frontend.llm import AsyncLLM

__all__ = ["AsyncLLM"]
