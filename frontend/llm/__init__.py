"""The Python API: `LLM` blocks, and `AsyncLLM` runs on an event loop."""

from tercet.frontend.llm.asynchronous import AsyncLLM, Generation
from tercet.frontend.llm.base_llm import ChatOptions, Options
from tercet.frontend.llm.blocking import LLM

__all__ = ["LLM", "AsyncLLM", "ChatOptions", "Generation", "Options"]
