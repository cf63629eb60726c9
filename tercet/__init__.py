"""Tercet: an inference engine for language models. Each name loads its module when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tercet.core.client import Client, TokenResult, Tokens
    from tercet.core.protocol.errors import (
        EngineError,
        GenerationError,
        InvalidRequestError,
        QueueFullError,
        TercetError,
    )
    from tercet.core.protocol.messages import Stats
    from tercet.core.protocol.params import SamplingParams
    from tercet.engine.arg_utils import AsyncEngineArgs, EngineArgs
    from tercet.engine.async_llm_engine import AsyncLLMEngine
    from tercet.engine.llm_engine import LLMEngine
    from tercet.frontend.inputs.adapters import LoRARequest
    from tercet.frontend.inputs.documents import DocumentPage, document_pages
    from tercet.frontend.inputs.vision.nemotron_parse import DocumentBlock, document_blocks
    from tercet.frontend.llm import LLM, AsyncLLM
    from tercet.frontend.outputs import (
        CompletionOutput,
        Logprob,
        PoolingRequestOutput,
        RequestOutput,
        Segment,
        Transcription,
    )
    from tercet.frontend.tasks.pooling.preparer import PoolingParams
    from tercet.inputs import TextPrompt, TokensPrompt

    __version__: str

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "Client",
    "CompletionOutput",
    "DocumentBlock",
    "DocumentPage",
    "EngineArgs",
    "EngineError",
    "GenerationError",
    "InvalidRequestError",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "PoolingRequestOutput",
    "QueueFullError",
    "RequestOutput",
    "SamplingParams",
    "Segment",
    "Stats",
    "TercetError",
    "TextPrompt",
    "TokenResult",
    "Tokens",
    "TokensPrompt",
    "Transcription",
    "document_blocks",
    "document_pages",
]

_MODULES = {
    "core.client": ["Client", "TokenResult", "Tokens"],
    "core.protocol.errors": ["EngineError", "GenerationError", "InvalidRequestError", "QueueFullError", "TercetError"],
    "core.protocol.messages": ["Stats"],
    "core.protocol.params": ["SamplingParams"],
    "engine.arg_utils": ["AsyncEngineArgs", "EngineArgs"],
    "engine.async_llm_engine": ["AsyncLLMEngine"],
    "engine.llm_engine": ["LLMEngine"],
    "frontend.llm": ["LLM", "AsyncLLM"],
    "frontend.inputs.adapters": ["LoRARequest"],
    "frontend.inputs.documents": ["DocumentPage", "document_pages"],
    "frontend.inputs.vision.nemotron_parse": ["DocumentBlock", "document_blocks"],
    "frontend.outputs": [
        "CompletionOutput",
        "Logprob",
        "PoolingRequestOutput",
        "RequestOutput",
        "Segment",
        "Transcription",
    ],
    "frontend.tasks.pooling.preparer": ["PoolingParams"],
    "inputs": ["TextPrompt", "TokensPrompt"],
}

if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"tercet.{module}"), name)
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("tercet")
        if not name[:1].isupper():  # such as a submodule that is about to be imported
            raise AttributeError(f"module 'tercet' has no attribute {name!r}")
        raise importlib.import_module("tercet.frontend.compat").missing_name("module 'tercet'", name, ImportError)


def __dir__() -> list[str]:
    return __all__
