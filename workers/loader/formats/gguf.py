"""The tensors of a GGUF file, under transformers' names and in its order of rows."""

import logging

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, dequantize
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from torch import Tensor

from tercet.checkpoints.gguf.file import GGUFTensor
from tercet.checkpoints.gguf.model import EXACT_TYPES, GGUFModel
from tercet.ops.quantization import CHUNK_WEIGHTS, Quantized, QuantizedMatrix
from tercet.workers import progress
from tercet.workers.loader.formats.gguf_blocks import READERS
from tercet.workers.loader.tensors import Tensors

log = logging.getLogger(__name__)

FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}


class GGUFTensors(Tensors):
    def __init__(self, model: GGUFModel) -> None:
        self._model = model
        self.names = model.tensors.keys()
        _report_widening(model)

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = self._find(name, shape)
        stored = tensor.map()
        if tensor.type in FLOATS:
            values = torch.from_numpy(stored).view(FLOATS[tensor.type])
        else:
            values = torch.empty(shape, dtype=torch.float16)
            rows, step = values.view(-1, shape[-1]), max(CHUNK_WEIGHTS // shape[-1], 1)
            for first in range(0, len(rows), step):
                chunk = stored.reshape(len(rows), -1)[first : first + step]
                rows[first : first + step] = torch.from_numpy(dequantize(chunk, tensor.type))
                progress.tick()
        order = self._row_order(name, shape[0])
        return values if order is None else values[order]

    def matrix(self, name: str, rows: int, columns: int) -> Tensor | QuantizedMatrix:
        tensor = self._find(f"{name}.weight", (rows, columns))
        if tensor.type not in READERS:
            return super().matrix(name, rows, columns)
        order = self._row_order(f"{name}.weight", rows)

        def read(first: int, end: int) -> Quantized:
            blocks = tensor.map().reshape(rows, -1, GGML_QUANT_SIZES[tensor.type][1])
            return READERS[tensor.type](blocks[first:end] if order is None else blocks[order[first:end]])

        return QuantizedMatrix((rows, columns), read)

    def _find(self, name: str, shape: tuple[int, ...]) -> GGUFTensor:
        """The file agrees with its own metadata, so only hf_overrides can ask for what it does not have."""
        tensor = self._model.tensors.get(name)
        if tensor is None or tensor.shape != shape:
            raise ValueError(f"{self._model.file.path} has no tensor {name} of the shape {[*shape]}.")
        return tensor

    def _row_order(self, name: str, rows: int) -> NDArray[np.intp] | None:
        """Where each of transformers' rows is in the file, if not in the same place."""
        if (head_size := self._model.interleaved_head_size(name)) is None:
            return None
        return np.arange(rows).reshape(-1, head_size // 2, 2).swapaxes(1, 2).reshape(-1)


def _report_widening(model: GGUFModel) -> None:
    """Says which types take more memory than they do on disk, and refuses those that nothing can read."""
    for kind in sorted(Type[name] for name in model.types - (EXACT_TYPES - {"Q3_K"})):
        try:
            dequantize(np.zeros((1, GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
        except NotImplementedError:
            raise ValueError(
                f"{model.file.path} has tensors of the type {kind.name}, which is not supported."
            ) from None
        wider = Type.Q6_K if kind == Type.Q3_K else Type.F16
        growth = _bytes_per_weight(wider) / _bytes_per_weight(kind)
        stored = sum(tensor.nbytes for tensor in model.tensors.values() if tensor.type == kind)
        log.warning(
            f"{kind.name} has no kernel of its own, so it is held as {wider.name}. Those weights take "
            f"{growth:.1f} times their size on disk ({stored * growth / 1e9:.2f} GB), and decoding them is that much "
            "slower. A Q4_K_M or Q4_0 file runs as it is."
        )


def _bytes_per_weight(kind: Type) -> float:
    weights, size = GGML_QUANT_SIZES[kind]
    return size / weights
