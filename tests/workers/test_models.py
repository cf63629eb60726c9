"""Every family against transformers, through hand-built batches."""

import pytest
import torch
import transformers

from tests.checkpoints import DECODER_ONLY, tiny_checkpoint
from tests.workers.model_driver import PROMPTS, load, run

BACK_ENDS = ["reference", "cpu"]


def assert_close(ours, theirs):
    for got, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def causal_logits(folder, prompts=PROMPTS):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return [model(torch.tensor([prompt])).logits[0] for prompt in prompts]


@pytest.mark.parametrize("backend", BACK_ENDS)
@pytest.mark.parametrize("family", DECODER_ONLY)
def test_decoder_only(family, backend):
    folder = tiny_checkpoint(family)
    assert_close(run(*load(folder, backend)), causal_logits(folder))
