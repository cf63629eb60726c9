"""The type that dtype="auto" takes on a card."""

import gguf
import pytest
import torch

from tercet.checkpoints.gguf.file import GGUFFile
from tercet.core.config import EngineConfig
from tercet.workers.loader.checkpoint import open_checkpoint
from tercet.workers.process.startup import _choose_dtype
from tests.checkpoints import tiny_checkpoint
from tests.gguf_files import FAMILIES, write


def chosen(monkeypatch, model, **options):
    """On a card with bfloat16, and on one without."""
    checkpoint = open_checkpoint(EngineConfig(model=model, skip_tokenizer_init=True, **options))
    found = []
    for answer in (True, False):
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda answer=answer, **_: answer)
        found.append(_choose_dtype("auto", torch.device("cuda"), checkpoint))
    return found


@pytest.mark.parametrize(("family", "without_bfloat16"), [("gemma3", torch.float32), ("mixtral", torch.float16)])
def test_a_gguf_files_float16_embedding_does_not_decide(monkeypatch, tmp_path, family, without_bfloat16):
    stored = GGUFFile([FAMILIES / f"{family}.gguf"])
    tensors = {name: tensor.floats() for name, tensor in stored.tensors.items()}
    tensors["token_embd.weight"] = gguf.quantize(tensors["token_embd.weight"], gguf.GGMLQuantizationType.F16)
    path = write(tmp_path / "tiny.gguf", stored.metadata, tensors)
    assert chosen(monkeypatch, path) == [torch.bfloat16, without_bfloat16]


@pytest.mark.parametrize(
    ("family", "stored", "expected"),
    [
        ("gemma3", "float16", [torch.bfloat16, torch.float32]),
        ("gemma2", "bfloat16", [torch.bfloat16, torch.float32]),
        ("llama", "float16", [torch.float16, torch.float16]),
        ("llama", "bfloat16", [torch.bfloat16, torch.float16]),
    ],
)
def test_a_family_that_overflows_never_takes_float16(monkeypatch, family, stored, expected):
    assert chosen(monkeypatch, tiny_checkpoint(family), hf_overrides={"dtype": stored}) == expected
