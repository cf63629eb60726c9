"""`LoRARequest`, where a program that was written for vLLM imports it from."""

from tercet.frontend.inputs.adapters import LoRARequest

__all__ = ["LoRARequest"]
