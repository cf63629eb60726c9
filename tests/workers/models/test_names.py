"""Checkpoints whose tensors have other names than a plain model's, or that hold more than it uses."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tercet.frontend.tools.verify.pooling import PoolingReference
from tests.checkpoints import tiny_checkpoint
from tests.vision_checkpoints import vision_checkpoint
from tests.workers.model_driver import assert_close, causal_logits, load, run
from tests.workers.step.test_pooling import Pooled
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


@pytest.mark.parametrize("place", ["model.layers.2.", "mtp.layers.0.", "model.mtp_layers.0."])
def test_transformers_code_passes_over_layers_that_predict_further_tokens(tmp_path, place):
    def add_layer(tensors):
        return tensors | {name.replace("model.layers.1.", place): tensor for name, tensor in tensors.items()}

    source = tiny_checkpoint("olmoe")
    assert_close(run(*load(rewritten(source, tmp_path, add_layer))), causal_logits(source))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"is_original_qwen3_reranker": True}, lambda n, y: [y - n]),
        ({"method": "no_post_processing"}, lambda n, y: [n, y]),
        ({"method": "no_post_processing", "classifier_from_token": ["y"]}, lambda n, y: [y]),
    ],
)
def test_vllms_overrides_make_a_classifier_of_a_models_logits(settings, expected):
    folder = tiny_checkpoint("qwen3")
    overrides = {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["n", "y"]} | settings
    worker, pair = Pooled(folder, hf_overrides=overrides), ("When?\n", "At six.")
    (request,) = worker.requests([pair], use_activation=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    logits = model(torch.tensor([request.prompt_token_ids])).logits[0, -1].detach()
    answers = expected(*logits[transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(["n", "y"])])
    np.testing.assert_allclose(worker.vectors([request])[0], answers, atol=1e-4)
    np.testing.assert_allclose(PoolingReference(worker.runner.config, 512).run(pair)[1], answers, atol=1e-4)
    assert worker.info.pooling.activation == ("sigmoid" if len(answers) == 1 else "softmax")


def test_a_classifiers_token_must_be_one():
    with pytest.raises(ValueError, match="classifier_from_token names 'perhaps so'"):
        load(tiny_checkpoint("qwen3"), hf_overrides={"classifier_from_token": ["n", "perhaps so"]})
