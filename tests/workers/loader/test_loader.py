"""Reading checkpoints: their formats, their faults and their generation defaults."""

import json
import logging
import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tercet.core.config import EngineConfig
from tercet.core.protocol.messages import Request
from tercet.core.protocol.params import TokenParams
from tercet.core.protocol.validation import resolve
from tercet.workers.loader.checkpoint import open_checkpoint
from tercet.workers.loader.defaults import generation_defaults
from tercet.workers.parallel import Parallel
from tests.adapters import logits_of, save_adapter, with_adapter
from tests.checkpoints import CONTEXT, FAMILIES, tiny_checkpoint
from tests.core.scripted import make_info
from tests.pooling_checkpoints import pooling, pooling_checkpoint
from tests.sweeps import sweep
from tests.workers.model_driver import PROMPTS, SOURCES, assert_close, causal_logits, load, run

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def copy(tmp_path):
    """Copies a tiny checkpoint, with changes to its config. Without weights, a fault shows that it needs none."""

    def copy(family="llama", weights=True, **changes):
        left_out = shutil.ignore_patterns("token*", *([] if weights else ["*.safetensors"]))
        folder = shutil.copytree(tiny_checkpoint(family), tmp_path / family, ignore=left_out)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))
        return folder

    return copy


def take_tensors(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def save_shards(tensors, folder, name, save):
    places = {key: f"{index % 3}-{name}" for index, key in enumerate(tensors)}
    for shard in set(places.values()):
        save({key: tensors[key] for key in tensors if places[key] == shard}, folder / shard)
    (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": places}))


FORMATS = {
    "shards": lambda tensors, folder: save_shards(tensors, folder, "model.safetensors", save_file),
    "bin": lambda tensors, folder: torch.save(tensors, folder / "pytorch_model.bin"),
    "bin shards": lambda tensors, folder: save_shards(tensors, folder, "pytorch_model.bin", torch.save),
    "old bin": lambda tensors, folder: torch.save(
        tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False
    ),
}


@pytest.mark.parametrize("family", ["llama", "helium"])
@pytest.mark.parametrize("form", FORMATS)
def test_every_format_gives_the_same_model(copy, form, family):
    folder = copy(family)
    expected = run(*load(folder, "cpu"))
    FORMATS[form](take_tensors(folder), folder)
    assert_close(run(*load(folder, "cpu")), expected, 0)


def test_the_names_of_a_bare_model_and_a_config_with_a_byte_order_mark(copy):
    folder = copy("gpt2")
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in take_tensors(folder).items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-8-sig")
    assert_close(run(*load(folder)), causal_logits(tiny_checkpoint("gpt2")))


@pytest.mark.parametrize("head", ["absent", "only", "equal", "different"])
def test_tied_tables_are_stored_once_unless_they_differ(copy, head):
    folder = copy()
    tensors = take_tensors(folder)
    size, table = sum(tensor.nbytes for tensor in tensors.values()), tensors["model.embed_tokens.weight"]
    if head != "absent":
        tensors["lm_head.weight"] = table.flip(0) if head == "different" else table.clone()
    if head == "only":
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, folder / "model.safetensors")
    model, ops = load(folder)
    assert model.weight_bytes == size + table.nbytes * (head == "different")
    assert_close(run(model, ops), causal_logits(folder))


@pytest.mark.parametrize("family", ["llama", "helium"])
def test_16_bit_weights_stay_16_bit_and_lose_nothing(copy, family):
    folder = copy(family, dtype="bfloat16")
    save_file({name: tensor.bfloat16() for name, tensor in take_tensors(folder).items()}, folder / "model.safetensors")
    model, ops = load(folder, "cpu")
    assert open_checkpoint(EngineConfig(model=str(folder))).dtype == torch.bfloat16
    assert model.weight_bytes < 0.65 * load(tiny_checkpoint(family), "cpu")[0].weight_bytes
    assert_close(run(model, ops), causal_logits(folder))


@pytest.mark.parametrize("family", sweep(FAMILIES, usual=["llama", "qwen3_next", "t5", "idefics3", "whisper"]))
def test_dummy_weights_need_only_the_config(copy, family):
    folder = copy(family, weights=False)
    (folder / "generation_config.json").unlink()
    model, ops = load(folder, "cpu", load_format="dummy")
    images = torch.ones(1, *model.spec.image_shape) if model.spec.encoder == "image" else None
    (logits,) = run(model, ops, PROMPTS[1:2], SOURCES[:1], images)
    assert logits.isfinite().all() and logits.std() > 0


@pytest.mark.parametrize("family", ["llama", "helium"])
def test_dummy_weights_follow_the_seed(family):
    first, again, other = (
        run(*load(tiny_checkpoint(family), "cpu", load_format="dummy", seed=s))[0] for s in (1, 1, 2)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_overrides_replace_nested_values():
    for family in ("llama", "helium"):
        overrides = {"rope_parameters": {"rope_theta": 77.0}}
        expected = causal_logits(tiny_checkpoint(family, **overrides))
        assert_close(run(*load(tiny_checkpoint(family), hf_overrides=overrides)), expected)
    spec = load(tiny_checkpoint("idefics3"), hf_overrides={"text_config": {"num_hidden_layers": 1}})[0].spec
    assert [layer.heads for layer in spec.layer_kv] == [2]


@pytest.mark.parametrize(
    ("family", "options", "lengths"),
    [
        ("llama", {}, (CONTEXT, 0)),
        ("gpt2", {"max_model_len": 100}, (100, 0)),
        ("qwen2", {"hf_overrides": {"rope_scaling": {"type": "yarn", "factor": 4}}}, (4 * CONTEXT, 0)),
        ("bart", {"max_model_len": 100}, (100, CONTEXT)),
        ("t5", {"max_model_len": 100}, (100, 512)),
        ("t5", {"max_model_len": 3000}, (3000, 3000)),
    ],
)
def test_lengths(family, options, lengths):
    spec = load(tiny_checkpoint(family), **options)[0].spec
    assert (spec.max_model_len, spec.max_encoder_len) == lengths


TWO_SHARES = {"parallel": Parallel(tensor_size=2)}


@pytest.mark.parametrize(
    ("family", "changes", "options", "message"),
    [
        ("llama", {"model_type": "nonesuch"}, {}, "has the architecture 'nonesuch'"),
        ("llama", {"model_type": "own", "auto_map": {"AutoModelForCausalLM": "a.B"}}, {}, "trust_remote_code"),
        ("llama", {"model_type": "blenderbot"}, {}, "'blenderbot' is not supported.*not a decoder-only"),
        ("llama", {"hidden_act": "mish"}, {}, "activation 'mish'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, {}, "rope type 'dynamic'"),
        ("llama", {"rope_scaling": {"rope_type": "longrope"}}, {}, "rope type 'longrope'"),
        ("helium", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "rope type 'dynamic'"),
        ("llama", {"hidden_size": "wide"}, {}, "config.json.*hidden_size"),
        ("helium", {"hidden_size": "wide"}, {}, "config.json.*hidden_size"),
        ("llama", {"num_key_value_heads": 3}, {}, "4 attention heads.*3 heads of keys"),
        ("llama", {"intermediate_size": 10**11}, {}, r"weights need 153,600\.0 GB"),
        ("helium", {"intermediate_size": 10**11}, {}, r"weights need 153,600\.0 GB"),
        ("llama", {}, {"max_model_len": 513}, "max_model_len is 513, but this model takes at most 512"),
        ("llama", {}, {"revision": "main"}, "is a folder"),
        ("llama", {}, {"parallel": Parallel(tensor_size=3)}, "tensor_parallel_size is 3.*These do: 1, 2, 4"),
        ("bart", {"encoder_attention_heads": 2}, {"parallel": Parallel(tensor_size=4)}, r"These do: 1, 2\."),
        ("llama", {}, {"parallel": Parallel(stages=3)}, "sizes from 1 to 2"),
        ("t5", {}, {"parallel": Parallel(stages=2)}, "no pipeline stages"),
        ("helium", {}, {"parallel": Parallel(tensor_size=2)}, "no tensor or pipeline parallelism"),
        ("gemma4", {}, {"parallel": Parallel(stages=2)}, "shared KV or per-layer embeddings has no pipeline stages"),
        ("qwen3_next", {"linear_num_key_heads": 1, "linear_num_value_heads": 3}, TWO_SHARES, r"These do: 1\."),
        ("mixtral", {"num_experts_per_tok": 5}, {}, "5 experts for each token, out of 4"),
        ("mixtral", {"quantization_config": {"quant_method": "gptq", "desc_act": True}}, {}, "Experts.*desc_act"),
        ("deepseek_v3", {"n_group": 3}, {}, "16 experts do not make 3 equal groups"),
        ("deepseek_v3", {"scoring_func": "softmax"}, {}, "config.json.*scoring_func"),
        ("deepseek_v3", {"kv_lora_rank": 1024}, {}, "heads of 1,032 values"),
        ("llama", {"head_dim": 1024}, {}, "heads of 1,024 values"),
        ("gpt_oss", {"swiglu_limit": 9.0}, {}, "swiglu_limit of 7"),
        ("granite", {"time_step_limit": [0.1, 1.0]}, {}, "time_step_limit"),
        ("gemma3", {"use_bidirectional_attention": True}, {}, "makes an encoder"),
        ("marian", {"share_encoder_decoder_embeddings": False}, {}, "separate vocabularies"),
        ("trocr", {"decoder": {"model_type": "gpt2"}}, {}, "decoder 'gpt2'"),
    ],
)
def test_faults_that_show_before_any_weight_is_needed(copy, family, changes, options, message):
    with pytest.raises(ValueError, match=message):
        load(copy(family, weights=False, **changes), **options)


@pytest.mark.parametrize("family", ["llama", "helium"])
@pytest.mark.parametrize("tensor", [None, torch.zeros(3, 64), torch.zeros(160, 64, dtype=torch.int8)])
def test_a_faulty_tensor_is_named(copy, family, tensor):
    folder = copy(family)
    tensors = take_tensors(folder) | {UP: tensor}
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")
    with pytest.raises(ValueError, match=UP):
        load(folder)


def test_faulty_files_are_named(copy):
    folder = copy()
    whole, tensors = (folder / "model.safetensors").read_bytes(), take_tensors(folder)

    def refused(message, model=folder):
        with pytest.raises((OSError, ValueError), match=message):
            load(model)

    refused("has no weights")
    torch.save(tensors | {"more": Path("not a tensor")}, folder / "pytorch_model.bin")
    refused("more than weights")
    save_shards(tensors, folder, "model.safetensors", save_file)
    (folder / "1-model.safetensors").unlink()
    refused("lacks 1-model.safetensors")
    for index in ("{", "{}", '{"weight_map": []}', '{"weight_map": {"lm_head.weight": 1}}'):
        (folder / "model.safetensors.index.json").write_text(index)
        refused("index.json is damaged or incomplete")
    (folder / "model.safetensors").write_bytes(whole[:-100])
    refused("model.safetensors is damaged or incomplete")
    refused("is a file", folder / "config.json")
    (folder / "config.json").write_text("{")
    refused("config.json is not a JSON object")
    (folder / "config.json").unlink()
    refused("has no config.json")


def test_an_adapter_on_the_hub_is_merged_into_its_base(hub):
    base = tiny_checkpoint("llama")
    hub.files = Path(save_adapter(base))
    expected = [logits_of(with_adapter(base, str(hub.files)), prompt) for prompt in PROMPTS]
    assert_close(run(*load("some/model")), expected)


def test_weights_are_counted_as_the_back_end_packs_them(monkeypatch):
    size = load(tiny_checkpoint("mistral"))[0].weight_bytes
    monkeypatch.setattr("tercet.workers.models.fit.free_memory", lambda device: size - 1)
    with pytest.raises(ValueError, match="The weights need"):
        load(tiny_checkpoint("mistral"))
    assert load(tiny_checkpoint("mistral"), dtype=torch.bfloat16)[0].weight_bytes < size


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    with pytest.raises(ValueError, match="max_model_len"):
        load("some/model", max_model_len=10_000)
    load("some/model", load_format="dummy")
    assert hub.asked == ["config.json"]
    for _ in range(2):
        load("some/model")
        generation_defaults(open_checkpoint(EngineConfig(model="some/model")))
    assert hub.asked == ["config.json", "model.safetensors", "generation_config.json"]


def test_an_encoder_asks_only_for_listed_files_and_then_loads_offline(hub):
    hub.files = Path(pooling_checkpoint("bert", modules=[pooling(pooling_mode="max")]))
    (hub.files / "config_sentence_transformers.json").unlink()
    assert load("some/model")[0].pooler.modes == ["max"]
    assert not any(path.endswith("config_sentence_transformers.json") for path in hub.requests)
    hub.go_offline()
    assert load("some/model")[0].pooler.modes == ["max"]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ((403, "GatedRepo"), "some/model is gated"),
        ((404, "RepoNotFound"), "neither a folder nor a model on the hub"),
        ((404, "RevisionNotFound"), "has no revision 'v2'"),
        ((404, None), "config.json could not be fetched"),
        ((400, None), "config.json could not be fetched"),
    ],
)
def test_the_hubs_refusals(hub, error, message):
    hub.error = error
    with pytest.raises(OSError, match=message):
        load("some/model", revision="v2")


SEARCH = {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 3}
BEAMS = {"use_beam_search": True, "best_of": 4, "length_penalty": 2.0, "early_stopping": True}
SAMPLING = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.1, "repetition_penalty": 1.1}
FORCED = {"forced_bos_token_id": 0, "forced_eos_token_id": 2}


@pytest.mark.parametrize(
    ("family", "given", "expected"),
    [
        ("llama", {}, {}),
        ("llama", {"eos_token_id": [5, 4, 99999]}, {"eos_token_ids": [5, 4, 2]}),
        ("llama", {"do_sample": True, **SAMPLING}, SAMPLING),
        ("llama", {"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
        ("llama", {"max_length": 50}, {}),
        ("llama", {"max_new_tokens": 50, "min_new_tokens": 5}, {"max_tokens": 50, "min_tokens": 5}),
        ("llama", {"bad_words_ids": [[7, 8], [2]], "suppress_tokens": [9, 99999]}, {"bad_token_ids": [[7, 8], [9]]}),
        ("llama", {"begin_suppress_tokens": [7, 99999]}, {"begin_suppress_token_ids": [7]}),
        (
            "llama",
            {"sequence_bias": [[[7], -2.0], [[8, 9], -math.inf]]},
            {"logit_bias": {7: -2}, "bad_token_ids": [[8, 9]]},
        ),
        ("t5", {}, {"temperature": 0}),
        ("t5", {"do_sample": True}, {"temperature": 1}),
        ("t5", {"max_length": 50, "max_new_tokens": 7}, {"temperature": 0, "max_tokens": 7}),
        (
            "bart",
            {"max_length": 142, "min_length": 56, **SEARCH, **FORCED},
            {"temperature": 0, "max_tokens": 141, "min_tokens": 55, "no_repeat_ngram_size": 3, **BEAMS, **FORCED},
        ),
    ],
)
def test_generation_defaults(copy, caplog, family, given, expected):
    folder = copy(family, weights=False, top_p=0.123)  # beside a generation config, the config's settings are void
    (folder / "generation_config.json").write_text(json.dumps(given))
    expected = {"eos_token_ids": [2]} | expected
    assert generation_defaults(open_checkpoint(EngineConfig(model=str(folder)))) == TokenParams(**expected)
    assert not caplog.records
    plain = generation_defaults(open_checkpoint(EngineConfig(model=str(folder), generation_config="vllm")))
    assert plain == TokenParams(**{name: expected[name] for name in expected if name.startswith(("eos_", "forced_"))})


def test_a_default_brings_the_setting_that_goes_with_it(copy):
    given = {"xtc_probability": 0.5, "xtc_threshold": 0.3, "repetition_penalty": 1.2, "repeat_last_n": 8}
    (folder := copy(weights=False)).joinpath("generation_config.json").write_text(json.dumps(given))
    info = make_info(defaults=generation_defaults(open_checkpoint(EngineConfig(model=str(folder)))))
    for asked, expected in (({}, (0.3, 8)), ({"repetition_penalty": 1.1, "xtc_threshold": 0.2}, (0.2, -1))):
        _, params = resolve(Request(0, [1], TokenParams(max_tokens=1, **asked)), info)
        assert (params.xtc_threshold, params.repeat_last_n) == expected


def test_defaults_in_an_old_config_are_those_that_transformers_finds(copy):
    folder = copy("bart", max_length=30, **SEARCH)
    (folder / "generation_config.json").unlink()
    ours = generation_defaults(open_checkpoint(EngineConfig(model=str(folder))))
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).generation_config
    assert (ours.best_of, ours.max_tokens + 1, ours.length_penalty, ours.forced_eos_token_id) == (4, 30, 2.0, 2)
    assert (theirs.num_beams, theirs.max_length, theirs.length_penalty, theirs.forced_eos_token_id) == (4, 30, 2.0, 2)


def test_defaults_that_cannot_be_honoured_are_named(copy, caplog):
    folder = copy(weights=False)
    given = {"num_beam_groups": 2, "diversity_penalty": 0.0, "top_p": 7, "top_k": 5, "min_length": 9}
    (folder / "generation_config.json").write_text(json.dumps(given))
    with caplog.at_level(logging.WARNING):
        defaults = generation_defaults(open_checkpoint(EngineConfig(model=str(folder))))
    assert defaults == TokenParams(eos_token_ids=[2], top_k=5)
    assert "not honoured: num_beam_groups, min_length, top_p=7." in caplog.text
