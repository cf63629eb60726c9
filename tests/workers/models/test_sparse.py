"""The families with sparse attention, at contexts of several times their budget."""

import json
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tercet.ops import StateLayout
from tercet.workers.layers.modules import Context
from tests.checkpoints import EOS, SPARSE, tiny_checkpoint
from tests.ops.test_triton import kernels
from tests.workers import model_driver
from tests.workers.model_driver import PROMPTS, assert_close, causal_logits, load, run
from tests.workers.step.test_runner import Worker, restore_torch  # noqa: F401

BLOCK = 32  # in place of 128, so that these small matrices have several scales
FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128, "mscale": 1.0, "mscale_all_dim": 1.0}
LATENT_LAYERS = r"(_proj|_with_mqa|wq_b|wk)(?<!weights_proj)\.weight"
# The layers that the makers' files hold in FP8, and what their configs say in place of what transformers saves.
PUBLISHED = {
    "deepseek_v32": (
        LATENT_LAYERS,
        {"rope_scaling": YARN, "rope_theta": 10000, "quantization_config": FP8 | {"scale_fmt": "ue8m0"}},
    ),
    "glm5": (
        LATENT_LAYERS,
        {"index_topk_freq": 4, "index_skip_topk_offset": 2, "indexer_rope_interleave": True, "rope_interleave": True}
        | {"quantization_config": FP8 | {"modules_to_not_convert": ["model.layers.0.self_attn.indexers_proj"]}},
    ),
    "qwen4_exp": (
        r"experts\.\d+\.\w+_proj\.weight",
        {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "quantization_config": FP8},
    ),
}
DERIVED = ("layer_types", "mlp_layer_types", "indexer_types", "index_topk_pattern")


@pytest.fixture(autouse=True)
def ends_in_a_prompt(monkeypatch):
    """No n-gram reaches over one."""
    prompts = [[*PROMPTS[0][:30], EOS, 9, EOS, EOS, *PROMPTS[0][30:]], *PROMPTS[1:]]
    monkeypatch.setattr(model_driver, "PROMPTS", prompts)


def logits_of(folder, *arguments, **options):
    return run(*load(folder, *arguments, **options), model_driver.PROMPTS)


@pytest.mark.parametrize("family", SPARSE)
def test_they_equal_transformers(family):
    folder = tiny_checkpoint(family)
    assert_close(logits_of(folder, "cpu"), causal_logits(folder))


def in_fp8(tensors, pattern):
    """The tensors as they are published, and the floats that those stand for."""
    stored, floats = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if ".shard_" in name:
            stored[name] = (weight * 64).to(torch.float8_e4m3fn)
            stored[f"{name.partition('.shard_')[0]}.weight_scale"] = torch.tensor([1 / 64], dtype=torch.bfloat16)
            floats[name] = stored[name].float() / 64
        elif re.search(pattern, name):
            scales = F.max_pool2d(weight.abs()[None], BLOCK, ceil_mode=True)[0] / 448
            each = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: len(weight), : weight.shape[1]]
            stored[name], stored[f"{name}_scale_inv"] = (weight / each).to(torch.float8_e4m3fn), scales
            floats[name] = stored[name].float() * each
    return stored, floats


@pytest.mark.parametrize("family", PUBLISHED)
def test_so_do_their_published_forms_in_fp8(family, tmp_path):
    pattern, settings = PUBLISHED[family]
    ours, theirs = (shutil.copytree(tiny_checkpoint(family), tmp_path / name) for name in ("ours", "theirs"))
    config = json.loads((ours / "config.json").read_text())
    dropped = (*DERIVED, "rope_parameters") if "rope_scaling" in settings else DERIVED
    config = {name: value for name, value in config.items() if name not in dropped} | settings
    stored, floats = in_fp8(load_file(ours / "model.safetensors"), pattern)
    assert any(name.endswith(("indexer.wk.weight_scale_inv", "ngram_embedding.weight_scale")) for name in stored)
    for folder, tensors in ((ours, stored), (theirs, floats)):
        save_file({name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config))
        config.pop("quantization_config", None)

    expected = causal_logits(theirs)
    assert_close(logits_of(ours), expected)
    # The C kernels round a quantised layer's inputs, which changes some choices. This prompt is within the budget.
    rounded = logits_of(ours, "cpu")[1]
    assert ((rounded - expected[1]).norm(dim=1) / expected[1].norm(dim=1)).median() < 0.05


def test_an_indexer_keeps_one_key_for_each_run_and_a_layer_that_follows_keeps_none():
    sizes = {name: [layer.head_size for layer in load(tiny_checkpoint(name))[0].spec.layer_kv] for name in SPARSE}
    assert sizes["glm5"] == [40, 16, 40, 16, 40, 40]
    assert sizes["qwen4"] == [32, 4]


def test_an_input_that_an_indexer_reads_too_is_not_rounded_for_attention():
    attentions = [layer[0] for layer in load(tiny_checkpoint("glm5"))[0].stack.layers]
    assert [attention.reader is None for attention in attentions] == [True, True, False, False]


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("glm5", {"indexer_types": ["shared", "full"] * 2}, "gives the first layer no indexer"),
        ("glm5", {"indexer_types": ["full"]}, "must give layer 1 'full' or 'shared'"),
        ("deepseek_v32", {"index_head_dim": 4}, "from the 8 values that are rotated"),
        ("qwen4", {"indexer_compress_ratio": 3}, "one key for 3 tokens"),
        ("qwen4_exp", {"ple_embed_dim": 30}, "a multiple of the 4 heads"),
    ],
)
def test_a_wrong_config_is_refused(family, settings, message):
    with pytest.raises(ValueError, match=message):
        load(tiny_checkpoint(family), hf_overrides=settings)


def test_a_head_is_refused_for_several_streams():
    with pytest.raises(ValueError, match="several residual streams"):
        Worker("qwen4", speculative_config={"method": "mtp"})


def test_tables_of_ngrams_follow_their_layers_experts_to_the_host():
    kernels()
    streams = torch.randn(2, 3 * 64)
    rows = torch.randint(50, (8, 2), dtype=torch.int32)
    layout = StateLayout(torch.tensor([0, 2], dtype=torch.int32), torch.ones(1, dtype=torch.int32))
    results = []
    for backend, options in (("reference", {}), ("triton", {"n_cpu_moe": 1})):
        model, _ = load(tiny_checkpoint("qwen4_exp"), backend, **options)
        first, _, last = (layer[0] for layer in model.stack.layers)
        states = [torch.zeros(2, *first.state_shapes[0])]
        results.append(first(streams, Context(None, (), states=states, state_layout=layout, ngram_rows=rows)))
    assert first.host is not None and last.host is None
    assert model.expert_layers[0].nbytes > model.expert_layers[1].nbytes
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
