"""A request's settings, at the place where vLLM has them."""

from typing import TYPE_CHECKING, Any

from tercet.core.protocol.params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from tercet.frontend.compat import missing_name

__all__ = ["RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise missing_name(f"module {__name__!r}", name, ImportError)
