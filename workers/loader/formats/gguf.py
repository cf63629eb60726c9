"""The tensors of a GGUF file, under transformers' names and in its order of rows."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, dequantize
from gguf import GGMLQuantizationType as Type
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from tercet.checkpoints.gguf.file import GGUFTensor
from tercet.checkpoints.gguf.model import EXACT_TYPES, GGUFModel
from tercet.checkpoints.gguf.views import Indices, View
from tercet.ops.quantization import CHUNK_WEIGHTS, Quantized, QuantizedMatrix
from tercet.workers import progress
from tercet.workers.loader.formats.gguf_blocks import READERS
from tercet.workers.loader.tensors import AnyMatrix, Matrices, Tensors

log = logging.getLogger(__name__)

Bytes = NDArray[np.uint8]
FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}


class GGUFTensors(Tensors):
    def __init__(self, model: GGUFModel) -> None:
        self._model = model
        self._views = model.views | model.mtp_views
        self.names = self._views.keys()
        _report_widening(model)

    def read(self, name: str, *shape: int) -> Tensor:
        view = self._view(name)
        with self._checked(view, shape):
            values = view.floats(self._model.file.tensors)
            _require(values.shape == shape)
        return torch.from_numpy(values)

    def matrix(self, name: str, rows: int, columns: int, transposed: bool = False) -> AnyMatrix:
        """GGUF holds no matrix transposed."""
        return self._matrices(f"{name}.weight", (rows, columns))(0)

    def stacked(self, name: str, count: int, rows: int, columns: int, transposed: bool = False) -> Matrices:
        return self._matrices(name, (count, rows, columns))

    def under(self, prefix: str) -> dict[str, AnyMatrix]:
        """For a vision tower. Only its linear layers stay quantised, and the file calls the others embeddings."""
        found: dict[str, AnyMatrix] = {}
        for name, view in self._views.items():
            if not name.startswith(prefix):
                continue
            parts = [self._model.file.tensors[source] for source in view.sources]
            if len(parts[0].shape) == 2 and "_embd" not in view.sources[0]:
                shape = (sum(part.shape[0] for part in parts), parts[0].shape[1])
                found[name.removeprefix(prefix)] = self._matrices(name, shape)(0)
            else:
                with self._checked(view, ()):
                    found[name.removeprefix(prefix)] = torch.from_numpy(view.floats(self._model.file.tensors))
        return found

    def _matrices(self, name: str, shape: tuple[int, ...]) -> Matrices:
        view, (*count, rows, columns) = self._view(name), shape
        parts = [self._model.file.tensors[source] for source in view.sources]
        parts = [replace(part, shape=(1, *part.shape)) if len(part.shape) == 1 else part for part in parts]
        if len({part.type for part in parts}) > 1:
            raise ValueError(
                f"The tensors {' and '.join(view.sources)} of {self._model.file.path} differ in type, which is not "
                "supported. Load another quantisation of the model."
            )
        with self._checked(view, shape):
            _require(all([*part.shape[:-2], part.shape[-1]] == [*count, columns] for part in parts))
            row_order = np.arange(sum(part.shape[-2] for part in parts))
            row_order = view.rows(row_order) if view.rows else row_order
            _require(len(row_order) == rows)
            inputs = torch.from_numpy(view.columns(np.arange(columns)).argsort()).int() if view.columns else None
        if inputs is not None and torch.equal(inputs, torch.arange(columns).int()):
            inputs = None
        return partial(_matrix, parts, row_order, inputs)

    def _view(self, name: str) -> View:
        if name not in self.names:
            raise ValueError(f"{self._model.file.path} lacks the tensor {self._model.absent.get(name, name)}.")
        return self._views[name]

    @contextmanager
    def _checked(self, view: View, shape: tuple[int, ...]) -> Iterator[None]:
        """numpy raises these when a tensor has not the sides that its view rearranges."""
        try:
            yield
        except (ValueError, IndexError):
            stored = self._model.file.tensors[source := view.sources[0]]
            found, implied = [*stored.shape], [*shape] or "another"
            message = f"The tensor {source} of {stored.path} has the shape {found}, but its keys imply {implied}."
            raise ValueError(message) from None


def _require(has_shape: bool) -> None:
    if not has_shape:
        raise ValueError


def _matrix(parts: list[GGUFTensor], rows: Indices, inputs: Tensor | None, index: int) -> AnyMatrix:
    """The `rows` of each part's matrix `index`, one part below another. `inputs` is as `QuantizedMatrix.order`."""
    kind, shape = parts[0].type, (len(rows), parts[0].shape[-1])
    stored = partial(_stored_rows, parts, index)

    def read(first: int, end: int, device: torch.device) -> Quantized:
        blocks = torch.from_numpy(stored(rows[first:end])).to(device)
        return READERS[kind](blocks.view(end - first, -1, GGML_QUANT_SIZES[kind][1]))

    if kind in READERS:
        return QuantizedMatrix(shape, read, inputs)
    if kind in FLOATS:
        values = torch.from_numpy(stored(rows)).view(FLOATS[kind])
    else:
        values = _widened(stored, rows, kind, shape[1])
    return values if inputs is None else values[:, inputs.argsort()]


def _stored_rows(parts: list[GGUFTensor], index: int, rows: Indices) -> Bytes:
    """[rows, bytes in a row]. Rows that lie together in the file are not copied."""
    matrices = [part.map()[index] if len(part.shape) == 3 else part.map() for part in parts]
    if (np.diff(rows) == 1).all():
        first = rows[0]
        for matrix in matrices:
            if 0 <= first <= len(matrix) - len(rows):
                return matrix[first : first + len(rows)]
            first -= len(matrix)
    found = np.empty((len(rows), matrices[0].shape[1]), np.uint8)
    for matrix in matrices:
        own = (rows >= 0) & (rows < len(matrix))
        found[own] = matrix[rows[own]]
        rows = rows - len(matrix)
    return found


def _widened(stored: Callable[[Indices], Bytes], rows: Indices, kind: Type, columns: int) -> Tensor:
    values, step = torch.empty(len(rows), columns, dtype=torch.float16), max(CHUNK_WEIGHTS // columns, 1)
    for first in range(0, len(rows), step):
        values[first : first + step] = torch.from_numpy(dequantize(stored(rows[first : first + step]), kind))
        progress.tick()
    return values


def _report_widening(model: GGUFModel) -> None:
    """Says which types take more memory than they do on disk, and refuses those that nothing can read."""
    for kind in sorted(Type[name] for name in model.types - EXACT_TYPES):
        try:
            dequantize(np.zeros((1, GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
        except NotImplementedError:
            raise ValueError(
                f"{model.file.path} has tensors of the type {kind.name}, which is not supported."
            ) from None
        growth = _bytes_per_weight(Type.F16) / _bytes_per_weight(kind)
        stored = sum(tensor.nbytes for tensor in model.file.tensors.values() if tensor.type == kind)
        log.warning(
            f"{kind.name} has no kernel of its own, so it is held as F16. Those weights take "
            f"{growth:.1f} times their size on disk ({stored * growth / 1e9:.2f} GB), and decoding them is that much "
            "slower. A Q4_K_M or Q4_0 file runs as it is."
        )


def _bytes_per_weight(kind: Type) -> float:
    weights, size = GGML_QUANT_SIZES[kind]
    return size / weights
