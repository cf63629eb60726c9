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
