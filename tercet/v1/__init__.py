"""Where programs for vLLM's V1 engine import it from."""
