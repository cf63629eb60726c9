"""vLLM's place for `LoRARequest`."""
