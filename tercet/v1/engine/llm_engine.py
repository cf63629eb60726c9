"""`LLMEngine`, at the place where vLLM has it."""

from tercet.engine.llm_engine import LLMEngine

__all__ = ["LLMEngine"]
