"""Every family against transformers, through hand-built batches."""

import json
import math
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionEmbeddings

from tercet.core.config import EngineConfig
from tercet.ops import Ops
from tercet.workers.layers import Builder
from tercet.workers.loader.checkpoint import open_checkpoint
from tercet.workers.loader.tensors import BlankTensors
from tercet.workers.models.vision.idefics3 import patch_positions
from tercet.workers.models.vision.nemotron_parse import NemotronParse
from tercet.workers.parallel import Parallel
from tests import nemotron_parse
from tests.checkpoints import (
    BEYOND_LLAMA,
    DECODER_ONLY,
    ON_TRANSFORMERS,
    TEXT_TO_TEXT,
    TRANSLATORS,
    VOCAB,
    randomize,
    tiny_checkpoint,
)
from tests.workers.model_driver import (
    CPU,
    PROMPTS,
    SOURCES,
    Driver,
    assert_close,
    causal_logits,
    load,
    run,
    seq2seq_logits,
)

back_ends = pytest.mark.parametrize("backend", ["reference", "cpu"])
THETA = {"rope_theta": 500.0}
YARN = THETA | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHARPENED = YARN | {"factor": 16.0, "original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.5}


def pictures(model, count=3):
    return torch.rand(count, *model.spec.image_shape, generator=torch.Generator().manual_seed(1))


@back_ends
@pytest.mark.parametrize("family", [*DECODER_ONLY, *BEYOND_LLAMA, *ON_TRANSFORMERS])
def test_decoder_only(family, backend):
    folder = tiny_checkpoint(family)
    assert_close(run(*load(folder, backend)), causal_logits(folder))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_parameters": THETA | {"rope_type": "linear", "factor": 3.0}}),
        ("llama", {"rope_parameters": LLAMA3}),
        ("qwen2", {"rope_parameters": YARN}),
        ("qwen3", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False}}),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 0.8, "beta_fast": 8, "beta_slow": 2}}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "head_dim": 72}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 100, "tie_word_embeddings": False}),
        ("gpt2", {"scale_attn_weights": False, "activation_function": "relu"}),
        ("ministral3", {"head_dim": 16, "rope_parameters": SHARPENED}),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
        ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "n_shared_experts": 2}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "n_group": 1, "topk_group": 1}),
        ("granite", {"num_local_experts": 0, "mamba_n_groups": 2, "position_embedding_type": "rope"}),
        ("lfm2", {"conv_bias": True, "conv_L_cache": 4}),
    ],
)
def test_decoder_only_variants(family, settings):
    folder = tiny_checkpoint(family, **settings)
    assert_close(run(*load(folder, "cpu")), causal_logits(folder))


def test_a_config_of_transformers_4_means_the_same(tmp_path):
    settings = {"rope_parameters": YARN, "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
    folder = shutil.copytree(tiny_checkpoint("qwen2", **settings), tmp_path / "old")
    expected = causal_logits(folder)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["layer_types"]
    config |= THETA | {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}}
    (folder / "config.json").write_text(json.dumps(config))
    assert_close(run(*load(folder)), expected)


@pytest.mark.parametrize(("original", "asked", "length"), [(128, None, 128), (8, 512, 512)], ids=["short", "long"])
def test_longrope_takes_the_factors_of_the_longest_sequence_that_it_is_started_for(original, asked, length):
    rope = {"rope_type": "longrope", "short_factor": [1.0, 1.2, 1.5, 2.0], "long_factor": [1.5, 3.0, 9.0, 30.0]}
    folder = tiny_checkpoint("phi3", rope_parameters=rope, original_max_position_embeddings=original)
    model, ops = load(folder, max_model_len=asked)
    assert model.spec.max_model_len == length
    assert_close(run(model, ops), causal_logits(folder))


def test_gemma_4_takes_the_text_model_out_of_a_whole_checkpoint(tmp_path):
    config = transformers.Gemma4Config(text_config=BEYOND_LLAMA["gemma4"][1].copy())
    randomize(transformers.Gemma4ForConditionalGeneration(config)).save_pretrained(tmp_path)
    assert_close(run(*load(tmp_path)), causal_logits(tmp_path))


def test_gemma_3_fills_in_what_its_published_configs_leave_out(tmp_path):
    sparse = {"model_type": "gemma3_text", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 6}
    sparse |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "max_position_embeddings": 2048}
    transformers.AutoConfig.for_model(**sparse | {"sliding_window": 24}).save_pretrained(tmp_path / "whole")
    (tmp_path / "config.json").write_text(json.dumps(sparse | {"sliding_window": 24}))
    ours, theirs = (load(folder, load_format="dummy") for folder in (tmp_path, tmp_path / "whole"))
    assert ours[0].spec == theirs[0].spec
    assert_close(run(*ours, PROMPTS[2:]), run(*theirs, PROMPTS[2:]), 0)


@back_ends
@pytest.mark.parametrize("family", [*TEXT_TO_TEXT, *TRANSLATORS])
def test_text_to_text(family, backend):
    folder = tiny_checkpoint(family)
    assert_close(run(*load(folder, backend), sources=SOURCES), seq2seq_logits(folder))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("t5", {"num_layers": 3, "num_decoder_layers": 1, "feed_forward_proj": "gated-silu"}),
        ("bart", {"tie_word_embeddings": False, "encoder_attention_heads": 2}),
    ],
)
def test_text_to_text_variants(family, settings):
    folder = tiny_checkpoint(family, **settings)
    assert_close(run(*load(folder), sources=SOURCES), seq2seq_logits(folder))


def test_t5_in_float16_survives_a_stream_beyond_its_range(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("flan-t5"), tmp_path / "loud")
    tensors = load_file(folder / "model.safetensors")
    loud = ("shared.weight", ".o.weight", ".wo.weight")
    tensors = {name: tensor * 3e4 if name.endswith(loud) else tensor for name, tensor in tensors.items()}
    save_file(tensors | {"lm_head.weight": tensors["shared.weight"] / 3e4}, folder / "model.safetensors")

    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    streams = theirs.encoder(torch.tensor(SOURCES[:1]), output_hidden_states=True).hidden_states
    assert streams[1].abs().max() > torch.finfo(torch.float16).max
    assert_close(run(*load(folder, dtype=torch.float16), sources=SOURCES), seq2seq_logits(folder), 0.05)


@back_ends
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("trocr", {}),
        ("trocr", {"use_learned_position_embeddings": False, "layernorm_embedding": False, "scale_embedding": True}),
        ("donut", {}),
    ],
)
@torch.no_grad()
def test_vision_encoder_decoder(family, settings, backend):
    folder = tiny_checkpoint(family, **settings)
    model, ops = load(folder, backend)
    theirs, images = transformers.VisionEncoderDecoderModel.from_pretrained(folder), pictures(model)
    if settings:  # transformers leaves its sinusoids on the meta device; without any, it computes them again
        theirs.decoder.model.decoder.embed_positions.weights = None
    expected = [
        theirs(pixel_values=image[None], decoder_input_ids=torch.tensor([prompt])).logits[0]
        for image, prompt in zip(images, PROMPTS, strict=True)
    ]
    assert_close(run(model, ops, images=images), expected)
    assert model.spec.prompts_need_start == (family != "donut")


@back_ends
def test_nemotron_parse(backend):
    folder = tiny_checkpoint("nemotron_parse")
    model, ops = load(folder, backend)
    theirs, images = nemotron_parse.Reference.load(folder), pictures(model)
    expected = [theirs(theirs.encode(image), prompt) for image, prompt in zip(images, PROMPTS, strict=True)]
    assert_close(run(model, ops, images=theirs.radio.input_conditioner(images)), expected)
    assert model.spec.decoder_prompt == [2, 0, 50004, 50008, 50001]


def test_nemotron_parse_at_full_size_reads_the_real_checkpoints_parameters():
    decoder = {"d_model": 1024, "decoder_layers": 10, "decoder_attention_heads": 16, "decoder_ffn_dim": 4096}
    real = {
        "image_size": [2048, 1648],
        "encoder": {"args": {"model": "vit_huge_patch16_224", "cpe_max_size": 2048}},
        "decoder": decoder | {"vocab_size": 52352},
    }
    sizes = {}

    class Counted(BlankTensors):
        def read(self, name, *shape):
            sizes[name] = math.prod(shape)
            return super().read(name, *shape)

    config = EngineConfig(model=tiny_checkpoint("nemotron_parse"), hf_overrides=real)
    build = Builder(open_checkpoint(config), Counted(torch.float32), Ops(CPU, torch.float32), config, Parallel())
    assert NemotronParse(build).spec.image_tokens == 3201
    unused = 4  # the summary's indices, the conditioner's two, and the decoder's positions
    assert (len(sizes) + unused, sum(sizes.values())) == (668, 936_275_968)


@back_ends
@pytest.mark.parametrize("model_type", ["idefics3", "smolvlm"])
@torch.no_grad()
def test_images_in_a_prompt(model_type, backend, tmp_path):
    folder = shutil.copytree(tiny_checkpoint("idefics3"), tmp_path / "model")
    (folder / "config.json").write_text((folder / "config.json").read_text().replace('"idefics3', f'"{model_type}'))
    model, ops = load(folder, backend)
    theirs, tiles = transformers.AutoModelForImageTextToText.from_pretrained(folder), pictures(model)
    tile = [VOCAB] * model.spec.image_tokens
    prompts = [[7, 8, *tile, 9, *tile, *PROMPTS[1]], [*tile, *PROMPTS[1]]]  # each has a chunk end within a tile
    expected = [
        theirs(input_ids=torch.tensor([prompt]), pixel_values=part[None]).logits[0]
        for prompt, part in zip(prompts, tiles.split(2), strict=True)
    ]
    assert_close(run(model, ops, prompts, images=tiles), expected)


@pytest.mark.parametrize("side", [19, 25, 26, 27, 32])
def test_a_tiles_patches_have_transformers_positions(side):
    theirs = Idefics3VisionEmbeddings(transformers.Idefics3VisionConfig(hidden_size=4, image_size=side, patch_size=1))
    looked_up = []
    theirs.position_embedding.register_forward_pre_hook(lambda _, inputs: looked_up.append(inputs[0].tolist()))
    theirs(torch.zeros(1, 3, side, side), torch.ones(1, side, side, dtype=torch.bool))
    assert looked_up == [[patch_positions(side).tolist()]]


@pytest.mark.parametrize("family", ["llama", "bart", "mbart", "helium", "gemma4"])
@pytest.mark.parametrize("rows", [[70, 3, 79], []])
def test_only_the_wanted_rows_come_out(family, rows):
    model, ops = load(tiny_checkpoint(family), "cpu")
    driver, spans = Driver(model, ops, PROMPTS, SOURCES), [range(len(prompt)) for prompt in PROMPTS]
    everything = driver.states(spans)
    assert torch.equal(driver.states(spans, rows)[: len(rows)], everything[rows])
