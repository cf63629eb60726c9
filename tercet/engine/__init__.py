"""vLLM's place for `EngineArgs` and its engines."""
