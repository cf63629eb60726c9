"""The option kv_cache_dtype, through the real scheduler and runner on tiny checkpoints."""

import math
import re
import shutil

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from tercet.core.config import EngineConfig
from tercet.frontend.batch.fingerprint import model_digest
from tercet.ops import UNSCALED, KVScales
from tercet.workers.process import pool_sizes
from tests.checkpoints import tiny_checkpoint
from tests.pooling_checkpoints import CHECKPOINTS
from tests.rounding import cache_rounded_to
from tests.workers.loader.formats.make_samples import SAMPLES
from tests.workers.model_driver import SOURCES, causal_logits, load, run, seq2seq_logits
from tests.workers.step.test_drafts import STYLES, cramped_run, requests
from tests.workers.step.test_runner import Worker, restore_torch  # noqa: F401

E4M3 = torch.float8_e4m3fn


def scales_of(layer):
    """Small enough that some keys and values are clipped, so that a wrong one shows."""
    return KVScales(keys=0.003 * (1 + layer), values=0.002 * (1 + layer))


def copy_with(source, folder, more_tensors):
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | more_tensors(tensors), folder / "model.safetensors")
    return folder


def calibrated(source, folder):
    def scales(tensors):
        found = filter(None, (re.fullmatch(r"(.*\.layers\.(\d+)\.\w+)\.k_proj\.weight", name) for name in tensors))
        return {
            f"{match[1]}.{part}_scale": torch.tensor(scale)
            for match in found
            for part, scale in zip("kv", scales_of(int(match[2])), strict=True)
        }

    return copy_with(source, folder, scales)


def typical_difference(ours, theirs):
    return (torch.cat(ours) - torch.cat(theirs)).abs().median()


@pytest.mark.parametrize(
    ("family", "backend"), [("llama", "reference"), *((name, "cpu") for name in ("llama", "gemma4", "bart", "helium"))]
)
def test_logits_equal_those_of_transformers_with_a_cache_that_rounds(family, backend, tmp_path):
    """Medians are compared, as a key that lies near a tie may be rounded either way."""
    source = tiny_checkpoint(family)
    oracle = seq2seq_logits if family == "bart" else causal_logits
    exact = oracle(source)
    ours = run(*load(calibrated(source, tmp_path / "model"), backend, kv_dtype=E4M3), sources=SOURCES)
    with cache_rounded_to(E4M3, scales_of):
        rounded = oracle(source)
    assert typical_difference(ours, rounded) < 0.02 * typical_difference(ours, exact)


def first_scales(folder, kv_dtype=E4M3):
    model, _ = load(folder, kv_dtype=kv_dtype)
    return model.stack.caching[0].kv_scales


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({}, UNSCALED),
        ({"k_proj.k_scale": 0.5, "v_proj.v_scale": 0.25}, (0.5, 0.25)),
        ({"k_proj.output_scale": [0.5], "v_proj.output_scale": [0.25]}, (0.5, 0.25)),
        ({"kv_scale": 0.5}, (0.5, 0.5)),
        ({"k_scale": [[[0.5]], [[2.0]]]}, (2.0, 1.0)),
    ],
)
def test_each_tools_scales_are_found(stored, expected, tmp_path):
    tensors = {f"model.layers.0.self_attn.{name}": torch.tensor(value) for name, value in stored.items()}
    assert first_scales(copy_with(tiny_checkpoint("llama"), tmp_path / "model", lambda _: tensors)) == expected


def test_the_scales_that_llmcompressor_wrote_serve_e4m3_alone():
    folder = SAMPLES / "ct-fp8"
    tensors = load_file(folder / "model.safetensors")
    expected = tuple(tensors[f"model.layers.0.self_attn.{part}_scale"].item() for part in "kv")
    assert first_scales(folder) == expected != UNSCALED
    assert first_scales(folder, torch.float8_e5m2) == first_scales(folder, None) == UNSCALED


@pytest.mark.parametrize("scale", [0.0, -1.0, math.nan, math.inf, []])
def test_a_damaged_scale_is_named_if_it_is_needed(scale, tmp_path):
    name = "model.layers.1.self_attn.v_scale"
    folder = copy_with(tiny_checkpoint("llama"), tmp_path / "model", lambda _: {name: torch.tensor(scale)})
    with pytest.raises(ValueError, match=name):
        first_scales(folder)
    assert first_scales(folder, None) == UNSCALED


@pytest.mark.parametrize(
    ("family", "name"), [("llama", "fp8"), ("gemma4", "fp8"), ("deepseek_v3", "fp8_e5m2"), ("qwen3_5", "bfloat16")]
)
def test_no_bit_depends_on_neighbours_chunks_hits_drafts_or_preemption(family, name, tmp_path):
    folder = str(calibrated(tiny_checkpoint(family), tmp_path / "model"))
    options = {"ops_backend": "cpu", "max_num_seqs": 16, "speculative_config": {"model": folder}}
    worker, asked = Worker(folder=folder, kv_cache_dtype=name, **options), requests(STYLES[:4])
    alone = {each.id: worker.simulation().run(each)[each.id] for each in asked}

    together = worker.simulation()
    assert together.run(*asked) == alone
    again = together.run(*(replace(each, id=str(each.id)) for each in asked))
    assert {key: again[str(key)] for key in alone} == alone and together.cached["1"]
    assert cramped_run(worker, asked).run() == alone


def test_half_the_bits_hold_twice_the_tokens(monkeypatch):
    monkeypatch.setattr(pool_sizes, "free_memory", lambda _: 4 << 20)
    names = ("auto", "float16", "fp8")
    infos = [Worker("llama", ops_backend="cpu", kv_cache_dtype=name).info for name in names]
    assert [info.num_kv_blocks // infos[0].num_kv_blocks for info in infos] == [1, 2, 4]
    assert all(info.kv_bytes == pytest.approx(2 << 20, rel=0.02) for info in infos)
    assert [(info.dtype, info.kv_cache_dtype) for info in infos] == [("float32", each) for each in (None, *names[1:])]


def test_a_model_without_kv_refuses_the_option():
    with pytest.raises(ValueError, match="kv_cache_dtype would have no effect"):
        Worker(folder=str(CHECKPOINTS["every module"]()), kv_cache_dtype="fp8")


def test_a_batch_counts_another_type_as_another_model():
    config = EngineConfig(model=tiny_checkpoint("llama"))
    assert model_digest(config) != model_digest(replace(config, kv_cache_dtype="fp8"))
