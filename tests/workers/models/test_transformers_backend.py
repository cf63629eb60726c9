"""Families that are not Tercet's own: transformers' code, a checkpoint's, and other packages'."""

import json
import logging
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.helium import modeling_helium

from tests.checkpoints import DECODER, EXPERTS, LATENT, TOWER, WINDOWS, randomize, tiny_checkpoint
from tests.workers.model_driver import assert_close, causal_logits, load, run


@pytest.mark.parametrize(("family", "origin"), [("llama", "Tercet's native code"), ("helium", "transformers' code")])
def test_the_log_says_whose_code_runs(caplog, family, origin):
    with caplog.at_level(logging.INFO, "tercet"):
        load(tiny_checkpoint(family))
    assert f"{family} runs on {origin}" in caplog.text


@pytest.mark.parametrize(
    ("model_type", "feature"),
    [
        ("mamba", "state-space"),
        ("falcon_h1", "state-space"),
        ("electra", "not causal"),
        ("helium", "chunked"),
        ("bloom", "attention interface"),
    ],
)
def test_what_paged_attention_lacks_is_refused_from_the_config(tmp_path, model_type, feature):
    settings = {"attention_chunk_size": 8} if feature == "chunked" else {}
    transformers.AutoConfig.for_model(model_type, num_hidden_layers=2, **settings).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"'{model_type}' is not supported: it has .*{feature}"):
        load(tmp_path)


def test_a_config_on_which_transformers_code_fails_is_refused_with_the_cause(tmp_path):
    transformers.AutoConfig.for_model("hunyuan_v1_dense", head_dim=None).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"'hunyuan_v1_dense' cannot build a model from the config\.json .* TypeError"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "settings", "windows"),
    [
        ("vaultgemma", WINDOWS | {"attn_logit_softcapping": 2.0}, [24, None]),
        ("granite_swa", WINDOWS | {"attention_multiplier": 0.2}, [24, None]),  # with sinks
        ("deepseek_v2", LATENT | EXPERTS | {"num_key_value_heads": 4, "n_routed_experts": 6}, [None, None]),
    ],
)
def test_caps_sinks_windows_narrow_values_and_experts_run_on_the_kernels(model_type, settings, windows):
    folder = tiny_checkpoint(model_type, **settings)
    model, ops = load(folder, "cpu")
    assert_close(run(model, ops), causal_logits(folder))
    assert [layer.window for layer in model.spec.layer_kv] == windows
    assert not any(parameter.ndim == 3 for parameter in model.model.parameters())


def test_longrope_keeps_to_its_original_context():
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "factor": 4.0}
    folder = tiny_checkpoint("helium", rope_parameters=rope | {"original_max_position_embeddings": 128})
    assert_close(run(*load(folder)), causal_logits(folder))
    with pytest.raises(ValueError, match="takes at most 128 tokens"):
        load(folder, max_model_len=129)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_whose_tokens_meet_outside_attention_is_refused(monkeypatch, dtype):
    load(tiny_checkpoint("helium"), dtype=dtype)
    plain = modeling_helium.HeliumMLP.forward
    monkeypatch.setattr(modeling_helium.HeliumMLP, "forward", lambda self, x: plain(self, x.cumsum(1)))
    with pytest.raises(ValueError, match="results that change under paged attention"):
        load(tiny_checkpoint("helium"), dtype=dtype)


def test_the_text_of_a_model_with_a_vision_tower(tmp_path):
    text = DECODER | {"head_dim": 16, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=TOWER | {"image_size": 32}, mm_tokens_per_image=4
    )
    randomize(transformers.Gemma3ForConditionalGeneration(config)).save_pretrained(tmp_path)
    assert_close(run(*load(tmp_path, "cpu")), causal_logits(tmp_path))


def test_a_checkpoints_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(tiny_checkpoint("helium"), tmp_path / "model")
    (folder / "own.py").write_text(
        "from transformers import HeliumConfig, HeliumForCausalLM\n"
        "class Config(HeliumConfig):\n    model_type = 'own_code'\n"
        "class Model(HeliumForCausalLM):\n    config_class = Config\n"
    )
    own = {"model_type": "own_code", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    with pytest.raises(ValueError, match="trust_remote_code"):
        load(folder)
    assert not (tmp_path / "modules").exists()
    assert_close(run(*load(folder, trust_remote_code=True)), causal_logits(tiny_checkpoint("helium")))


def test_the_family_in_the_docs_registers_and_is_right(tmp_path, monkeypatch, caplog):
    page = (Path(__file__).parents[3] / "docs" / "models.md").read_text()
    (tmp_path / "tercet_starcoder2.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    metadata = tmp_path / "tercet_starcoder2-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: tercet_starcoder2\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[tercet.models]\nstarcoder2 = tercet_starcoder2:Starcoder2\n")
    monkeypatch.syspath_prepend(tmp_path)
    folder = tiny_checkpoint("starcoder2", sliding_window=24)
    with caplog.at_level(logging.INFO, "tercet"):
        assert_close(run(*load(folder, "cpu")), causal_logits(folder))
    assert "starcoder2 runs on the code of tercet_starcoder2:Starcoder2" in caplog.text
