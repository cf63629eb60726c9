"""Adapters in a real runner, against peft."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
from msgspec.structs import replace

from tercet.frontend.inputs.adapters import LoRARequest, read_adapter
from tercet.workers.layers.adapter_table import _without_format
from tercet.workers.step.graphs import Graphs
from tests.adapters import assert_greedy_as_peft, logits_of, save_adapter, with_adapter
from tests.checkpoints import VOCAB, tiny_checkpoint
from tests.core.simulation import request
from tests.pooling_checkpoints import CHECKPOINTS as POOLING
from tests.sweeps import slow
from tests.workers import model_driver
from tests.workers.loader.formats.make_samples import SAMPLES
from tests.workers.step.test_runner import Worker, prompts, restore_torch  # noqa: F401

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
PATTERNS = {"r": 5, "use_rslora": True, "rank_pattern": {"v_proj": 40}, "alpha_pattern": {r"layers\.1\..*_proj": 3}}
TARGETS = {
    "deepseek_v3": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"],
    "qwen3_next": ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj", "shared_expert_gate"],
    "qwen4_exp": ["index_qk_proj", "input_mix_weight_down", "input_mix_weight_up", "block_inject_weight", "key_proj"],
    "idefics3": r".*text_model.*_proj",
}


@cache
def adapter_for(family, seed=0, **settings):
    targets = {"target_modules": TARGETS.get(family, "all-linear")}
    return save_adapter(tiny_checkpoint(family), seed, **targets | settings)


def asking(worker, key, ids, path, **params):
    inputs = {"prompt": [], "source": ids} if worker.info.encoder else {"prompt": ids}
    adapter = path and read_adapter(LoRARequest("same name", 1, path))
    return replace(request(key, **inputs, **GREEDY | params), adapter=adapter)


def check_in_one_batch(worker, base, paths, **options):
    simulation, inputs = worker.simulation(**options), prompts([21, 40, 3, 17, 9][: len(paths)])
    heard = simulation.run(*(asking(worker, key, ids, paths[key]) for key, ids in enumerate(inputs)))
    for key, (ids, path) in enumerate(zip(inputs, paths, strict=True)):
        assert heard[key].error is None
        output = zip(*heard[key].tokens[0], strict=True)
        assert_greedy_as_peft(with_adapter(base, path), ids, *output, worker.info.decoder_prompt)
    return simulation


def refusal_of(worker, path):
    simulation = worker.simulation()
    heard = simulation.run(asking(worker, 0, [7, 8], path), asking(worker, 1, [7, 8], None))
    assert heard[1].error is None and heard[0].error.code == "invalid_request" and not heard[0].tokens
    return heard[0].error.message


def edited(path, folder, **changes):
    config = Path(shutil.copytree(path, folder / "edited"), "adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return str(config.parent)


@pytest.fixture(scope="module")
def llama():
    return Worker("llama", enable_lora=True, num_kv_blocks=64)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_adapters_of_any_rank_and_the_plain_model_share_steps(backend, monkeypatch):
    base, replayed, forward = tiny_checkpoint("llama"), [], Graphs.forward
    monkeypatch.setattr(Graphs, "forward", lambda *given: replayed.append(given[2]) or forward(*given))
    worker = Worker("llama", enable_lora=True, ops_backend=backend, max_num_batched_tokens=48)
    check_in_one_batch(worker, base, [adapter_for("llama"), None])  # steps are recorded before the room grows
    some = adapter_for("llama", 1, target_modules=("q_proj", "up_proj"), r=1)
    paths = [adapter_for("llama"), None, save_adapter(base, **PATTERNS), some, adapter_for("llama", use_dora=True)]
    simulation = check_in_one_batch(worker, base, paths)
    assert max(len(step.seq_ids) for step in simulation.steps) == 5
    assert backend == "reference" or any(shape.adapted and shape.rows >= 3 for shape in replayed)


@pytest.mark.parametrize(
    "family",
    [
        "gpt2",
        "phi3",
        "bart",
        "qwen3_next",
        *map(slow, ["flan-t5", "gemma4", "deepseek_v3", "qwen4_exp", "lfm2", "idefics3"]),
    ],
)
def test_a_family_equals_peft(family):
    paths = [adapter_for(family), None, adapter_for(family, 1, use_dora=True)]
    worker = Worker(family, enable_lora=True, num_kv_blocks=128)
    check_in_one_batch(worker, tiny_checkpoint(family), paths)


def test_bits_depend_on_no_neighbour_swap_draft_or_restart(llama):
    paths = [None, *(adapter_for("llama", seed) for seed in range(3)), adapter_for("llama", r=24)]
    requests = [asking(llama, key, ids * 2, paths[key % 5]) for key, ids in enumerate(prompts(range(5, 15)))]
    alone = [llama.simulation().run(each)[each.id].tokens for each in requests]
    assert alone[0] == Worker("llama", num_kv_blocks=64).simulation().run(requests[0])[0].tokens

    drafts = {"speculative_config": {"model": tiny_checkpoint("llama"), "num_speculative_tokens": 2}}
    worker = Worker("llama", enable_lora=True, max_loras=2, num_kv_blocks=64, max_num_batched_tokens=24, **drafts)
    simulation = worker.simulation(max_loras=2, **drafts)
    simulation.add(*requests)
    simulation.advance(9)
    simulation.crash()
    heard = simulation.run()
    assert [heard[key].tokens for key in range(len(requests))] == alone and simulation.counts["draft_tokens"]


def test_kv_is_shared_by_contents_and_never_by_name(llama, tmp_path):
    base, (ids,), simulation = tiny_checkpoint("llama"), prompts([40]), llama.simulation()
    path = shutil.copytree(adapter_for("llama"), tmp_path / "mine")
    for key, each in enumerate([None, path, adapter_for("llama")]):
        simulation.run(asking(llama, key, ids, each))
    stale = asking(llama, 4, ids, path)
    shutil.copytree(adapter_for("llama", 1), path, dirs_exist_ok=True)
    heard = simulation.run(asking(llama, 3, ids, path))
    assert simulation.cached == {0: 0, 1: 0, 2: 32, 3: 0}
    assert_greedy_as_peft(with_adapter(base, adapter_for("llama", 1)), ids, *zip(*heard[3].tokens[0], strict=True))
    assert "files have changed" in llama.simulation().run(stale)[4].error.message


def test_a_quantised_model_takes_adapters_in_floats():
    base, path = tiny_checkpoint("llama"), adapter_for("llama")
    worker, (ids,) = Worker("llama", lora_modules=[f"a={path}"], quantization="int8"), prompts([30])
    heard = worker.simulation().run(asking(worker, 0, ids, path, prompt_logprobs=0))
    ours = torch.tensor([entry.logprob for entry in heard[0].scores])
    adapted, plain = (logits_of(with_adapter(base, p), ids).log_softmax(-1)[range(29), ids[1:]] for p in (path, None))
    assert (ours - adapted).norm() < 0.1 * (plain - adapted).norm()


@pytest.mark.parametrize("sample", ["gptq-act-order", "awq"])
def test_on_a_quantised_checkpoint_an_adapter_beside_others_equals_a_merged_one(sample, tmp_path):
    """On the reference back end, since the C kernels round the inputs of quantised layers but not of merged ones."""
    options = {"ops_backend": "reference", "num_kv_blocks": 32, "skip_tokenizer_init": True}
    config = transformers.AutoConfig.from_pretrained(SAMPLES / sample)
    del config.quantization_config
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "f")
    path = save_adapter(str(tmp_path / "f"), use_dora=True)
    path = edited(path, tmp_path, base_model_name_or_path=str(SAMPLES / sample))
    beside, merged = Worker(folder=str(SAMPLES / sample), enable_lora=True, **options), Worker(folder=path, **options)
    scores = []
    for worker, adapter in [(beside, path), (merged, None), (beside, None)]:
        heard = worker.simulation().run(asking(worker, 0, range(6, 40), adapter, prompt_logprobs=0))
        scores.append([entry.logprob for entry in heard[0].scores])
    assert scores[0] == pytest.approx(scores[1], abs=1e-4) != scores[2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens is not supported"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters is not supported"),
        ({"init_lora_weights": "pissa"}, "pissa, changes the base model"),
        ({"lora_alpha": "many"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern has a bad"),
    ],
)
def test_a_setting_is_refused_by_name(llama, tmp_path, changes, message):
    assert message in refusal_of(llama, edited(adapter_for("llama"), tmp_path, **changes))


def test_other_bases_and_what_cannot_share_a_step_are_refused_by_name(llama, tmp_path):
    assert "another base model: this one has no layer" in refusal_of(llama, adapter_for("gpt2"))
    wider = save_adapter(tiny_checkpoint("llama", intermediate_size=48))
    assert "another base model: its model.layers." in refusal_of(llama, wider)
    retrained = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "retrained")
    for_it = edited(adapter_for("llama"), tmp_path, base_model_name_or_path=str(retrained))
    assert llama.simulation().run(asking(llama, 0, [7], for_it))[0].error is None  # so far it is only a copy
    with_adapter.__wrapped__(tiny_checkpoint("llama"), adapter_for("llama")).merge_and_unload().save_pretrained(
        retrained
    )
    assert llama.simulation().run(asking(llama, 0, [7], for_it))[0].error is None  # it has been accepted
    for_it = edited(for_it, tmp_path / "again", lora_dropout=0.5)
    assert f"another base model, {retrained}" in refusal_of(llama, for_it)
    assert "modules_to_save" in refusal_of(llama, adapter_for("llama", modules_to_save=("lm_head",)))
    assert "It changes lm_head" in refusal_of(llama, adapter_for("llama", target_modules=("lm_head",)))
    Path(for_it, "adapter_model.safetensors").write_bytes(b"half")
    assert "damaged" in refusal_of(llama, for_it)


def test_names_on_the_hub_differ_by_more_than_their_format():
    copies = ["meta-llama/Llama-3.1-8B-Instruct", "unsloth/Meta-Llama-3.1-8B-Instruct-bnb-4bit"]
    copies += ["bartowski/Meta-Llama-3.1-8B-Instruct-GGUF:Q4_K_M", "a/Llama-3.1-8B-Instruct-quantized.w4a16"]
    assert len({*map(_without_format, copies)}) == 1
    assert _without_format("meta-llama/Llama-3.1-8B") != _without_format(copies[0])


def test_faults_at_the_start():
    with pytest.raises(ValueError, match=r"'a' cannot be used\. Its rank is 24, and max_lora_rank allows 8"):
        Worker("llama", lora_modules=[f"a={adapter_for('llama', r=24)}"], max_lora_rank=8)
    for folder in (tiny_checkpoint("whisper"), tiny_checkpoint("olmoe"), POOLING["every module"]()):
        with pytest.raises(ValueError, match=r"enable_lora is for models that .* Give the adapter as the model"):
            Worker(folder=str(folder), enable_lora=True)


@pytest.mark.parametrize(
    ("family", "tied", "settings"),
    [
        ("llama", True, {"use_dora": True, "target_modules": ["q_proj", "down_proj", "embed_tokens"]}),
        ("llama", True, {"modules_to_save": ["lm_head", "norm"]}),
        ("llama", False, {"modules_to_save": ["lm_head", "embed_tokens"], "vocab_size": VOCAB + 8}),
        ("gpt2", None, {"use_dora": True, "bias": "all"}),
        ("flan-t5", None, {"use_dora": True}),
        ("deepseek_v3", None, {"target_modules": ["kv_b_proj"]}),
        ("olmoe", None, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
    ],
)
def test_an_adapter_as_the_model_finds_its_base(family, tied, settings):
    base = tiny_checkpoint(family, **{} if tied is None else {"tie_word_embeddings": tied})
    path = save_adapter(base, **settings)
    model, ops = model_driver.load(path, "cpu")
    sources = model_driver.SOURCES if model.spec.encoder else [None] * 3
    oracle = with_adapter(base, path, settings.get("vocab_size"))
    expected = [logits_of(oracle, *inputs) for inputs in zip(model_driver.PROMPTS, sources, strict=True)]
    model_driver.assert_close(model_driver.run(model, ops, sources=sources if sources[0] else None), expected)


def test_a_folder_that_holds_both_and_an_adapter_without_its_base(tmp_path):
    base, path = tiny_checkpoint("llama"), edited(adapter_for("llama"), tmp_path, base_model_name_or_path="/moved")
    with pytest.raises(OSError, match=r"base model of the adapter .* cannot be found. /moved is neither"):
        Worker(folder=path)
    worker, (ids,) = Worker(folder=str(shutil.copytree(base, path, dirs_exist_ok=True))), prompts([9])
    assert worker.info.model_digest != Worker("llama").info.model_digest
    output = worker.simulation().run(asking(worker, 0, ids, None))[0].tokens[0]
    assert_greedy_as_peft(with_adapter(base, adapter_for("llama")), ids, *zip(*output, strict=True))
