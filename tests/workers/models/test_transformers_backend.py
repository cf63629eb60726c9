"""Families that are not Tercet's own: transformers' code, a checkpoint's, and other packages'."""

import json
import logging
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.olmo2 import modeling_olmo2

from tests.checkpoints import DECODER, TOWER, randomize, tiny_checkpoint
from tests.workers.model_driver import assert_close, causal_logits, load, run

LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}


@pytest.mark.parametrize(("family", "origin"), [("llama", "Tercet's native code"), ("olmo2", "transformers' code")])
def test_the_log_says_whose_code_runs(caplog, family, origin):
    with caplog.at_level(logging.INFO, "tercet"):
        load(tiny_checkpoint(family))
    assert f"{family} runs on {origin}" in caplog.text


@pytest.mark.parametrize(
    ("model_type", "feature"),
    [
        ("mamba", "state-space"),
        ("falcon_h1", "state-space"),
        ("vaultgemma", "soft-capped attention"),
        ("llama4_text", "chunked"),
        ("bloom", "attention interface"),
    ],
)
def test_what_paged_attention_lacks_is_refused_from_the_config(tmp_path, model_type, feature):
    transformers.AutoConfig.for_model(model_type, num_hidden_layers=2).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"'{model_type}' is not supported: it has .*{feature}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "settings", "feature"),
    [
        ("bert", {}, "not causal"),
        ("deepseek_v2", LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 2}, "different sizes"),
    ],
)
def test_what_only_a_run_shows_is_refused_too(model_type, settings, feature):
    with pytest.raises(ValueError, match=feature):
        load(tiny_checkpoint(model_type, **settings))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_whose_tokens_meet_outside_attention_is_refused(monkeypatch, dtype):
    load(tiny_checkpoint("olmo2"), dtype=dtype)
    plain = modeling_olmo2.Olmo2MLP.forward
    monkeypatch.setattr(modeling_olmo2.Olmo2MLP, "forward", lambda self, x: plain(self, x.cumsum(1)))
    with pytest.raises(ValueError, match="results that change under paged attention"):
        load(tiny_checkpoint("olmo2"), dtype=dtype)


def test_the_text_of_a_model_with_a_vision_tower(tmp_path):
    text = DECODER | {"head_dim": 16, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=TOWER | {"image_size": 32}, mm_tokens_per_image=4
    )
    randomize(transformers.Gemma3ForConditionalGeneration(config)).save_pretrained(tmp_path)
    assert_close(run(*load(tmp_path, "cpu")), causal_logits(tmp_path))


def test_a_checkpoints_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(tiny_checkpoint("olmo2"), tmp_path / "model")
    (folder / "own.py").write_text(
        "from transformers import Olmo2Config, Olmo2ForCausalLM\n"
        "class Config(Olmo2Config):\n    model_type = 'own_code'\n"
        "class Model(Olmo2ForCausalLM):\n    config_class = Config\n"
    )
    own = {"model_type": "own_code", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    with pytest.raises(ValueError, match="trust_remote_code"):
        load(folder)
    assert not (tmp_path / "modules").exists()
    assert_close(run(*load(folder, trust_remote_code=True)), causal_logits(tiny_checkpoint("olmo2")))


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
