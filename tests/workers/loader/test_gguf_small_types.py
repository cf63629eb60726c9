"""GGUF's types of 1 to 3 bits stay small and exact, from their blocks to the kernels."""

import threading

import gguf
import numpy as np
import pytest
import torch

from tercet.ops import load_ops
from tercet.ops.quantization import QuantizedMatrix
from tercet.workers.loader.formats.gguf_blocks import READERS
from tests.gguf_files import convert
from tests.ops.quantized import random_matrix
from tests.ops.test_triton import ints, kernels
from tests.workers.loader.test_gguf import reference_logits
from tests.workers.model_driver import CPU, assert_close, load, run

Type = gguf.GGMLQuantizationType
SMALL = [Type[name] for name in ["Q2_K", "Q3_K", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]]


@pytest.fixture
def cpu_ops():
    threads = torch.get_num_threads()
    yield load_ops("cpu", CPU, torch.float32)
    torch.set_num_threads(threads)


def random_blocks(kind, rows, columns):
    """[rows, bytes]. Of many random blocks, those whose weights are as large as a model's."""
    size, random = gguf.GGML_QUANT_SIZES[kind][1], np.random.default_rng(0)
    blocks = random.integers(256, size=(1000, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(1)
    return random.choice(blocks[(largest > 0.03) & (largest < 0.3)], rows * columns // 256).reshape(rows, -1)


def as_matrix(blocks, kind):
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    stored = torch.from_numpy(blocks).view(len(blocks), -1, size)
    shape = (len(blocks), stored.shape[1] * weights)
    return QuantizedMatrix(shape, lambda first, end, device: READERS[kind](stored[first:end].to(device)))


@pytest.mark.parametrize("kind", SMALL, ids=lambda kind: kind.name)
def test_both_back_ends_hold_the_exact_weights_in_little_more_than_their_size_on_disk(kind, cpu_ops):
    blocks, rows = random_blocks(kind, 128, 512), [0, 9, 63, 64, 127]
    expected = torch.from_numpy(gguf.dequantize(blocks[rows], kind))
    for ops, ids in [(cpu_ops, torch.tensor(rows, dtype=torch.int32)), (kernels(), ints(rows))]:
        packed = ops.pack(as_matrix(blocks, kind))
        assert packed.nbytes <= 1.3 * blocks.nbytes
        if ops is cpu_ops or kind == Type.IQ2_XS:  # the other layouts are among the interpreter's tests
            assert torch.equal(ops.embed(ids, packed).cpu(), expected)


def test_a_share_of_the_columns_that_cuts_blocks(cpu_ops):
    blocks = random_blocks(Type.IQ2_XS, 40, 1024)
    share = cpu_ops.pack(as_matrix(blocks, Type.IQ2_XS).columns(slice(300, 600)))
    expected = torch.from_numpy(gguf.dequantize(blocks, Type.IQ2_XS))[:, 300:600]
    assert torch.equal(cpu_ops.embed(torch.arange(40, dtype=torch.int32), share), expected)


def with_every_small_type(path):
    settings = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "tie_word_embeddings": False}
    convert(path, **settings)
    matrices = [tensor for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) == 2]
    tensors = {
        matrix.name: (random_blocks(kind, *matrix.data.shape), kind)
        for matrix, kind in zip(matrices, SMALL, strict=True)
    }
    del matrices  # they map the file
    convert(path, tensors=tensors, **settings)
    return path


def test_a_file_that_mixes_all_of_them_gives_the_logits_of_transformers(tmp_path, cpu_ops):
    path = with_every_small_type(tmp_path / "mixed.gguf")
    expected = reference_logits(path)
    assert_close(run(*load(path)), expected)
    for got, logits in zip(run(*load(path, "cpu")), expected, strict=True):  # these kernels round activations
        assert (got - logits).norm() < 0.05 * logits.norm()


def test_the_chunks_of_several_experts_are_read_at_the_same_time(cpu_ops):
    matrix, all_reading = random_matrix("q2_k", 64, 256), threading.Barrier(3, timeout=60)

    def read(first, end, device):
        if end == len(matrix):
            all_reading.wait()
        return matrix.read(first, end, device)

    cpu_ops.threads = 3
    cpu_ops.pack_groups(3, lambda _: (QuantizedMatrix(matrix.shape, read), None))


def test_a_chunk_that_cannot_be_read_fails_the_packing(cpu_ops):
    matrix = random_matrix("q2_k", 64, 256)

    def read(first, end, device):
        if end == len(matrix):
            raise OSError("The disk is gone.")
        return matrix.read(first, end, device)

    with pytest.raises(OSError, match="The disk is gone"):
        cpu_ops.pack(QuantizedMatrix(matrix.shape, read))
