"""Checkpoints whose tensors have other names than a plain model's, or that hold more than it uses."""

import shutil
from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints import tiny_checkpoint
from tests.vision_checkpoints import vision_checkpoint
from tests.workers.model_driver import assert_close, causal_logits, load, run
from tests.workers.step.test_runner import restore_torch  # noqa: F401


def rewritten(source, tmp_path, change):
    folder = Path(shutil.copytree(source, tmp_path / "model"))
    tensors = change(load_file(Path(source, "model.safetensors")))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def test_the_text_model_that_transformers_saves_of_a_multimodal_one(tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(vision_checkpoint("qwen3_5")).save_pretrained(tmp_path)
    assert "model.language_model.norm.weight" in load_file(tmp_path / "model.safetensors")
    assert_close(run(*load(tmp_path)), causal_logits(tmp_path))


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        ("qwen3_5_moe", "model.", "model.language_model."),
        ("gemma4", "model.", "model.language_model."),
        ("gemma3", "model.", "language_model."),
        ("mistral", "", "language_model."),
    ],
)
def test_a_text_model_may_keep_the_names_of_a_multimodal_one(tmp_path, family, old, new):
    def rename(tensors):
        return {new + name.removeprefix(old) if name.startswith(old) else name: x for name, x in tensors.items()}

    source = tiny_checkpoint(family)
    assert_close(run(*load(rewritten(source, tmp_path, rename))), run(*load(source)), 0)
