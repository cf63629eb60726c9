"""The number type that dtype="auto" takes.

A CPU takes bfloat16 only where that is faster and rounds no weight: the processor multiplies that
type, and the checkpoint is stored in it. Beside quantised weights, which are multiplied as integers, it
halves the KV cache. An embedder's vectors are stored and compared with those of other machines, so they stay exact.
"""

import torch

from tercet.core.config import EngineConfig
from tercet.core.protocol.provenance import DTYPES_BY_CAUTION
from tercet.ops import cpu_multiplies_bfloat16
from tercet.workers.loader.checkpoint import Checkpoint
from tercet.workers.parallel import Parallel

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")  # families whose activations are too large for it


def choose_dtype(config: EngineConfig, device: torch.device, checkpoint: Checkpoint, parallel: Parallel) -> torch.dtype:
    """The workers that share a model choose together, as their machines may differ."""
    if config.dtype != "auto":
        return DTYPES[config.dtype]
    own = _on_cpu(config, checkpoint) if device.type == "cpu" else _on_gpu(checkpoint)
    agreed = parallel.least(DTYPES_BY_CAUTION.index(own), device)
    return DTYPES[DTYPES_BY_CAUTION[agreed]]


def _on_cpu(config: EngineConfig, checkpoint: Checkpoint) -> str:
    if config.ops_backend not in ("auto", "cpu") or not cpu_multiplies_bfloat16():
        return "float32"
    if checkpoint.dtype != torch.bfloat16 or checkpoint.recipe is not None:
        return "float32"
    if checkpoint.adapter is not None:  # merged in, much of its small change would be rounded away
        return "float32"
    return "bfloat16"


def _on_gpu(checkpoint: Checkpoint) -> str:
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if checkpoint.model_type in OVERFLOW_FLOAT16:
        return "bfloat16" if has_bfloat16 else "float32"
    if has_bfloat16 and not checkpoint.prefers_float16:
        return "bfloat16"
    return "float16"
