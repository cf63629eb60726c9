"""vLLM's place for `AsyncLLM` and `LLMEngine`."""
