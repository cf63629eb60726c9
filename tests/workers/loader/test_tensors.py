"""The names that a model gets while it is trained."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tercet.frontend.tools.verify.dequantize import dequantized_weights
from tests.checkpoints import tiny_checkpoint
from tests.workers.loader.formats.make_samples import SAMPLES
from tests.workers.model_driver import assert_close, load, run

RENAMINGS = {
    "compiled": lambda name: f"_orig_mod.{name}",
    "distributed": lambda name: f"module.{name}",
    "both": lambda name: f"module._orig_mod.{name}",
    "each layer compiled": lambda name: name.replace(".0.", ".0._orig_mod.").replace(".1.", ".1.module._orig_mod."),
}


@pytest.mark.parametrize("model", ["llama", "helium", "awq"])
@pytest.mark.parametrize("renaming", RENAMINGS)
def test_the_names_of_wrappers_are_ignored(model, renaming, tmp_path):
    source = SAMPLES / model if model == "awq" else tiny_checkpoint(model)
    shutil.copy(f"{source}/config.json", tmp_path)
    tensors = load_file(f"{source}/model.safetensors")
    save_file({RENAMINGS[renaming](name): tensor for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    assert_close(run(*load(tmp_path)), run(*load(source)), 0)
    for_verify = dequantized_weights(str(tmp_path), None, transformers.AutoConfig.from_pretrained(tmp_path))
    assert "model.layers.1.mlp.up_proj.weight" in for_verify


def test_two_tensors_that_differ_only_in_a_wrapper_are_refused(tmp_path):
    shutil.copy(f"{tiny_checkpoint('llama')}/config.json", tmp_path)
    save_file({"a.weight": torch.ones(1), "module.a.weight": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"has both a\.weight and module\.a\.weight"):
        load(tmp_path)
