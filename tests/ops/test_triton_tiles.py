import pytest
import torch

from tests.ops.test_triton import kernels


@pytest.mark.parametrize("dtype, most", [(torch.float16, 512), (torch.float32, 256)])
def test_a_t4_refuses_heads_that_its_shared_memory_cannot_hold(dtype, most):
    kernels()  # first, since it chooses the interpreter before the back end is imported
    from tercet.ops.triton.tiles import Card, attention_tile

    t4 = Card(processors=40, capability=75)
    assert attention_tile(t4, dtype, "decode", most).columns == 16
    with pytest.raises(ValueError, match=f"heads of up to {most} elements"):
        attention_tile(t4, dtype, "decode", most + 64)


@pytest.mark.parametrize(
    ("rows", "inputs", "tokens", "splits"),
    [(28672, 4096, 8, 1), (4096, 14336, 64, 8), (4096, 4096, 256, 2), (4096, 4096, 512, 1), (64, 576, 1, 1)],
)
def test_a_quantised_product_is_split_until_it_fills_the_card(rows, inputs, tokens, splits):
    kernels()
    from tercet.ops.triton.tiles import Card, cdiv, matmul_splits, quantized_tile

    card = Card(processors=132, capability=90)
    tile = quantized_tile(card, torch.bfloat16, tokens, rows, step_bytes=68, may_split=True)
    assert matmul_splits(card, tile, cdiv(rows, tile.rows) * cdiv(tokens, tile.columns), inputs) == splits
