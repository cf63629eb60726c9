"""GGUF files: their blocks, their metadata, their faults, and where they are found."""

import logging
import shutil

import gguf
import numpy as np
import pytest
import torch

from tercet.checkpoints.gguf.file import GGUFFile
from tercet.checkpoints.gguf.locate import find_gguf
from tercet.checkpoints.gguf.model import EXACT_TYPES, FLOAT_TYPES
from tercet.checkpoints.remote import downloaded
from tercet.core.config import EngineConfig
from tercet.core.protocol.params import TokenParams
from tercet.frontend.batch.fingerprint import model_digest
from tercet.testing import Reference
from tercet.workers.layers.rope import Rope
from tercet.workers.loader.checkpoint import open_checkpoint
from tercet.workers.loader.defaults import generation_defaults
from tercet.workers.loader.formats.gguf_blocks import READERS
from tests.checkpoints import CONTEXT, EOS, tiny_checkpoint
from tests.gguf_files import FAMILIES, LLAMA, LLAMA3_ROPE, QWEN2, QWEN3, convert, write
from tests.gguf_files.make_families import PROMPT, SETTINGS
from tests.workers.model_driver import CPU, PROMPTS, assert_close, causal_logits, load, run

Type = gguf.GGMLQuantizationType
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
YARN_KEYS = {"qwen3.rope.scaling.type": "yarn", "qwen3.rope.scaling.factor": 4.0}
YARN_KEYS["qwen3.rope.scaling.original_context_length"] = 128
ATTN_FACTOR = "qwen3.rope.scaling.yarn_attn_factor"
QWEN2_SECOND = QWEN2.with_name(QWEN2.name.replace("00001", "00002"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tiny.gguf"


def opened(model, **options):
    return open_checkpoint(EngineConfig(model=str(model), **options))


@torch.no_grad()
def reference_logits(model):
    reference = Reference(str(model)).model
    return [reference(torch.tensor([prompt])).logits[0] for prompt in PROMPTS]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random scales overflow
@pytest.mark.parametrize("kind", READERS, ids=lambda kind: kind.name)
def test_random_blocks_have_the_bits_that_the_gguf_package_gives_them(kind):
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (70, 768 // weights, size), np.uint8)
    read = READERS[kind](torch.from_numpy(blocks))
    np.testing.assert_array_equal(read.dequantize().numpy(), gguf.dequantize(blocks.reshape(70, -1), kind))
    assert read.scales.itemsize == 2 and read.group == weights


def test_the_types_that_are_called_exact_are_those_with_a_reader():
    assert {kind.name for kind in READERS} == EXACT_TYPES - FLOAT_TYPES


@pytest.mark.parametrize("file", [LLAMA, QWEN3], ids=lambda file: file.name)
def test_the_header_is_read_as_the_gguf_package_reads_it(file):
    ours, theirs = GGUFFile([file]), gguf.GGUFReader(file)
    assert ours.metadata == {key: field.contents() for key, field in theirs.fields.items() if key[:5] != "GGUF."}
    places = {name: (tensor.offset, tensor.nbytes, tensor.type) for name, tensor in ours.tensors.items()}
    assert places == {
        tensor.name: (tensor.data_offset, tensor.n_bytes, tensor.tensor_type) for tensor in theirs.tensors
    }


@pytest.mark.parametrize("file", [LLAMA, QWEN2, QWEN3], ids=["K", "shards", "mixed"])
def test_files_from_llama_quantize_give_the_logits_of_transformers(file):
    expected = reference_logits(file)
    assert_close(run(*load(file)), expected, 1e-4)
    for got, logits in zip(run(*load(file, "cpu")), expected, strict=True):  # these kernels round activations
        assert (got - logits).norm() < 0.05 * logits.norm()


@pytest.mark.parametrize(
    ("family", "settings", "keys"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, {}),
        ("mistral", {}, {}),
        ("qwen2", {}, {}),
        ("qwen3", {}, {}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}, {"llama.rope.scale_linear": 4.0}),
        ("llama", {}, {"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 4.0}),
        (
            "qwen2",
            {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}},
            {"qwen2.rope.scaling.type": "yarn", "qwen2.rope.scaling.factor": 4.0}
            | {"qwen2.rope.scaling.original_context_length": 128},
        ),
        ("qwen3", {"rope_parameters": YARN | {"attn_factor": 0.878}}, YARN_KEYS | {ATTN_FACTOR: 0.878}),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.4}}, YARN_KEYS | {ATTN_FACTOR: 1.4}),
    ],
)
def test_a_float_file_is_the_model_that_it_was_made_from(path, family, settings, keys):
    expected = causal_logits(convert(path, family, keys, **settings))
    assert_close(run(*load(path, "cpu")), expected)
    assert_close(reference_logits(path), expected)


@pytest.mark.parametrize("family", SETTINGS)
@torch.no_grad()
def test_what_llama_cpps_converter_wrote_is_the_model_that_it_was_made_from(family, path):
    """Then the same file in Q8_0, whose rows and columns must be moved without being dequantised."""
    file, expected = FAMILIES / f"{family}.gguf", torch.from_numpy(np.load(FAMILIES / "logits.npz")[family])
    assert_close(run(*load(file, skip_tokenizer_init=True), [PROMPT])[0][-1:], [expected])

    stored, tensors = GGUFFile([file]), {}
    for name, tensor in stored.tensors.items():
        is_quantized = tensor.type == Type.BF16 and tensor.shape[-1] % 32 == 0
        tensors[name] = (gguf.quantize(tensor.floats(), Type.Q8_0), Type.Q8_0) if is_quantized else tensor.floats()
    write(path, stored.metadata, tensors)
    theirs = Reference(str(path), tokenizer=tiny_checkpoint("llama")).model(torch.tensor([PROMPT])).logits
    assert_close(run(*load(path, skip_tokenizer_init=True), [PROMPT]), theirs)
    (ours,) = run(*load(path, "cpu", skip_tokenizer_init=True), [PROMPT])
    assert ((ours - theirs[0]).norm(dim=1) / ours.norm(dim=1)).median() < 1e-3  # activations keep 16 bits


def test_layers_that_predict_further_tokens_are_passed_over(path):
    stored = GGUFFile([FAMILIES / "glm4_moe.gguf"])
    tensors = {name: tensor.floats() for name, tensor in stored.tensors.items()}
    keys = stored.metadata | {"glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1}
    write(path, keys, tensors | {"blk.2.nextn.enorm.weight": np.ones(32, np.float32)})
    assert_close(*(run(*load(file, skip_tokenizer_init=True)) for file in (path, stored.path)), 0)


def test_gpt_oss_goes_on_after_the_end_of_a_message(path):
    convert(path, keys={"tokenizer.ggml.tokens": ["a", "b", "</s>", "<|end|>", "<|return|>", "<|call|>"]})
    assert opened(path).generation_config["eos_token_id"] == [EOS, 4, 5]


@pytest.mark.parametrize(("kind", "dtype"), [(Type.F16, torch.float16), (Type.BF16, torch.bfloat16)])
def test_16_bit_tensors_keep_their_type(path, kind, dtype):
    values = np.random.default_rng(0).normal(size=(160, 64)).astype(np.float32)
    convert(path, tensors={"blk.0.ffn_up.weight": (gguf.quantize(values, kind), kind)})
    read = opened(path).open_tensors().matrix("model.layers.0.mlp.up_proj", 160, 64)
    torch.testing.assert_close(read, torch.from_numpy(values).to(dtype), atol=0, rtol=0)


def test_rope_freqs_holds_the_scaling_of_llama_3():
    stored, original = opened(LLAMA).config, {"rope_parameters": LLAMA3_ROPE}
    assert_close(*([Rope.of(config, CONTEXT).table(CONTEXT, 64, CPU)] for config in (stored, original)))


def test_a_type_without_a_kernel_is_widened_and_start_up_says_what_that_costs(path, caplog):
    blocks = gguf.quantize(np.random.default_rng(0).normal(size=(64, 256)).astype(np.float32), Type.TQ2_0)
    convert(path, tensors={"blk.0.ffn_down.weight": (blocks, Type.TQ2_0)}, intermediate_size=256)
    with caplog.at_level(logging.WARNING):
        opened(QWEN3).open_tensors()
        assert not caplog.records
        read = opened(path).open_tensors().matrix("model.layers.0.mlp.down_proj", 64, 256)
    assert "TQ2_0 has no kernel of its own, so it is held as F16. Those weights take 7.8 times" in caplog.messages[0]
    assert torch.equal(read, torch.from_numpy(gguf.dequantize(blocks, Type.TQ2_0)).half())


def test_end_tokens_and_sampling_defaults_come_from_the_file(path):
    keys = {"tokenizer.ggml.eot_token_id": 9, "tokenizer.ggml.eom_token_id": 8}
    convert(path, keys=keys | {"general.sampling.temp": 0.6, "general.sampling.top_k": 20})
    (path.parent / "generation_config.json").write_text('{"top_p": 0.5}')  # another model's
    im_end = 5
    assert generation_defaults(opened(path)) == TokenParams(
        eos_token_ids=[EOS, 9, 8, im_end], temperature=0.6, top_k=20
    )


def test_overrides_and_dummy_weights_apply():
    assert len(load(LLAMA, hf_overrides={"num_hidden_layers": 1}, load_format="dummy")[0].spec.layer_kv) == 1
    with pytest.raises(ValueError, match=r"lacks the tensor model\.layers\.2"):
        load(LLAMA, hf_overrides={"num_hidden_layers": 3})
    with pytest.raises(ValueError, match="model_type 'olmo2'"):
        load(LLAMA, hf_overrides={"model_type": "olmo2"})


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "bloom"}, {}, "architecture 'bloom'"),
        ({"general.architecture": "clip", "general.type": "mmproj"}, {}, "image projector"),
        ({"general.type": "adapter"}, {}, "is an adapter"),
        ({"llama.expert_count": 8}, {}, r"lacks the key llama\.expert_used_count"),
        ({"llama.block_count": None}, {}, r"lacks the key llama\.block_count"),
        ({"llama.attention.head_count": 0}, {}, r"key llama\.attention\.head_count .* is wrong"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, "head_count_kv .* is wrong"),
        ({"llama.block_count": 1}, {}, r"tensor blk\.1\.attn_k\.weight, which a llama model would not use"),
        ({"llama.block_count": 2**20}, {}, r"lacks the tensor blk\.1048575\."),
        ({"llama.feed_forward_length": 96}, {}, r"ffn_gate\.weight .* \[160, 64\], but its keys imply \[96, 64\]"),
        ({"llama.rope.dimension_count": 8}, {}, "only a part of each head"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "rope type 'longrope'"),
        ({"llama.rope.scaling.attn_factor": 1.2}, {}, r"sets llama\.rope\.scaling\.attn_factor"),
        ({"llama.attention.scale": 0.5}, {}, r"sets llama\.attention\.scale"),
        ({"llama.final_logit_softcapping": 30.0}, {}, r"sets llama\.final_logit_softcapping"),
        ({"llama.logit_scale": 8.0}, {}, r"sets llama\.logit_scale"),
        ({"prism.hadamard.version": 1}, {}, "has a Hadamard rotation in its weights"),
        ({"llama.pooling_type": 7}, {}, "has the pooling_type 7"),
        ({"llama.pooling_type": 4}, {}, r"is a reranker, but lacks the tensor cls\.output\.weight"),
        ({"tokenizer.ggml.pre": "novel"}, {}, "unknown pre-tokenizer 'novel'.*tokenizer=NAME"),
        ({"tokenizer.ggml.pre": None}, {}, "names no pre-tokenizer.*tokenizer=NAME"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "vocabulary 'rwkv'.*tokenizer=NAME"),
        ({"split.count": 2, "split.no": 0}, {}, "written as shard 1 of 2"),
        ({"llama.feed_forward_length": 2**30}, {}, "feed_forward_length .* no model has 1,073,741,824"),
        ({"llama.attention.sliding_window": -1}, {}, "sliding_window .* no model has -1"),
        ({"llama.context_length": 2**30}, {}, "context_length .* no model has 1,073,741,824"),
        ({"llama.attention.layer_norm_rms_epsilon": float("nan")}, {}, "epsilon .* no model has nan"),
        ({"llama.embedding_length": 2**20}, {}, "does not suit its embedding_length of 1,048,576"),
        ({"llama.attention.head_count": 128}, {}, "does not suit .* head_count of 128"),
        ({"llama.rope.dimension_count": 9}, {}, "rotates an odd number"),
        ({"llama.rope.scaling.factor": 1e9}, {}, "stretches its context to over"),
        ({"llama.rope.freq_base": 1.0}, {}, "> 1.0 - at `rope_theta`"),
        ({"llama.context_length": 1}, {}, ">= 2 - at `original_max_position_embeddings`"),
        ({"split.no": [1]}, {}, r"key split\.no .* is wrong"),
        ({"general.alignment": 0.5}, {}, r"key general\.alignment .* is wrong"),
        ({"general.architecture": "a" * 5000}, {}, "architecture 'a{79}, which"),
        ({}, {"rope_freqs.weight": np.ones(5000, np.float32)}, r"rope_freqs\.weight .* is too large"),
        ({}, {"rope_freqs.weight": np.ones(8, np.int32)}, "type I32"),
        ({}, {"output_norm.weight": None}, r"lacks the tensor output_norm\.weight"),
        ({}, {"blk.0.attn_q_norm.weight": np.ones(16, np.float32)}, "attn_q_norm.*would not use"),
        ({}, {"rope_freqs.weight": np.ones(3, np.float32)}, "rope_freqs"),
        ({}, {"blk.0.ffn_up.weight": np.ones((160, 64), np.int8)}, "type I8"),
    ],
)
def test_faulty_metadata_is_named(path, keys, tensors, message):
    convert(path, keys=keys, tensors=tensors)
    with pytest.raises(ValueError, match=message):
        load(path)


def test_another_tokenizer_makes_up_for_an_unknown_pre_tokenizer(path):
    folder = convert(path, keys={"tokenizer.ggml.pre": "novel"})
    assert (
        opened(path, tokenizer=str(folder)).model_type == opened(path, skip_tokenizer_init=True).model_type == "llama"
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "is incomplete: it has 564,476 bytes"),
        (lambda data: data[:3000], "header cannot be read"),
        (lambda data: data[:6], "header cannot be read"),
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"<!DOCTYPE html>", "not a GGUF file: it begins with b'<!DO'"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"GGUF\1" + data[5:], "GGUF version 1"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: data[:8] + b"\xff" * 16 + data[24:], "header cannot be read"),
    ],
)
def test_damaged_files_are_named(path, damage, message):
    path.write_bytes(damage(LLAMA.read_bytes()))
    with pytest.raises((OSError, ValueError), match=f"tiny.gguf .*{message}"):
        opened(path)


@pytest.mark.parametrize(
    ("before", "skipped", "cause"),
    [
        (b"GGUF", 4, "counts 268,435,456 tensors"),
        (b"GGUF", 12, "counts 268,435,456 keys"),
        (b"GGUF", 20, "counts 268,435,456 bytes in a name"),
        (b"general.architecture", 0, "has a value of the type 268435456"),
        (b"general.architecture", 4, "counts 268,435,456 bytes in a text"),
        (b"tokenizer.ggml.token_type", 8, "counts 268,435,456 values in a list"),
        (b"token_embd.weight", 0, "counts 268,435,456 sides"),
    ],
)
def test_a_wrong_count_does_not_have_the_weights_read_as_the_header(path, before, skipped, cause):
    data = LLAMA.read_bytes()
    place = data.index(before) + len(before) + skipped
    with path.open("wb") as file:
        file.write(data[:place] + (1 << 28).to_bytes(4, "little") + data[place + 4 :])
        file.truncate(4 << 30)
    with pytest.raises(OSError, match=f"tiny.gguf is damaged.* at byte .* {cause}"):
        GGUFFile([path])


def test_no_damage_to_a_header_escapes_as_another_error(path):
    whole, rng = QWEN3.read_bytes(), np.random.default_rng(0)
    end, refused = min(tensor.offset for tensor in GGUFFile([QWEN3]).tensors.values()), 0
    for place in [*rng.integers(0, 1000, 150), *rng.integers(end - 1200, end, 150)]:
        path.write_bytes(whole[:place] + bytes([rng.choice([0, 1, 127, 255])]) + whole[place + 1 :])
        try:
            opened(path).open_tensors()
        except (OSError, ValueError) as error:
            assert "tiny.gguf" in str(error)
            refused += 1
    assert refused > 100


def test_a_model_is_found_by_its_folder_by_any_shard_and_under_any_name(tmp_path):
    first, second = (tmp_path / shard.name for shard in (QWEN2, QWEN2_SECOND))
    shutil.copy(QWEN2, first)
    with pytest.raises(OSError, match=f"lacks {second.name}"):
        opened(first)
    shutil.copy(QWEN2_SECOND, second)
    (tmp_path / "mmproj-f16.gguf").touch()
    (tmp_path / "config.json").write_text("{}")
    for name in (tmp_path, first, second):
        assert find_gguf(str(name), None) == [first, second]
    assert opened(shutil.copy(LLAMA, tmp_path / "sha256-0123")).model_type == "llama"

    shutil.copy(LLAMA, tmp_path)
    with pytest.raises(ValueError, match=f"several GGUF models.*{LLAMA.name}, {first.name}"):
        opened(tmp_path)
    with pytest.raises(OSError, match=r"gone\.gguf does not exist"):
        opened(tmp_path / "gone.gguf")
    (tmp_path / "model.safetensors").touch()
    assert find_gguf(str(tmp_path), None) == []


ON_HUB = [
    "mmproj-F16",
    "m-BF16",
    "m-F16",
    "m.q4_k_m",
    "m-Q4_K_S",
    "Q8_0/m-Q8_0-00001-of-00002",
    "Q8_0/m-Q8_0-00002-of-00002",
]


@pytest.mark.parametrize(
    ("stored", "tag", "expected"),
    [
        (ON_HUB, "", ["m.q4_k_m"]),
        (ON_HUB[:3], "", ["m-BF16"]),
        (ON_HUB[:3] + ON_HUB[4:], "", ON_HUB[-2:]),
        (["eagle3-m-BF16", "eagle3-m-Q8_0", "m-mxfp4"], "", ["m-mxfp4"]),
        (
            ["MTP/mtp-m-Q8_0", "dflash-m-Q8_0", "DSpark-m-Q8_0", "imatrix-m", "my-model-Q8_0"],
            ":Q8_0",
            ["my-model-Q8_0"],
        ),
        (["m-MTP-Q4_K_M", "m-BF16"], "", ["m-MTP-Q4_K_M"]),  # a whole model, with its MTP layers
        (ON_HUB, ":f16", ["m-F16"]),
        (ON_HUB, ":m-Q4_K_S.gguf", ["m-Q4_K_S"]),
        (ON_HUB, ":Q8_0", ON_HUB[-2:]),
    ],
)
def test_only_the_chosen_files_are_downloaded_and_then_work_offline(hub, tmp_path, stored, tag, expected):
    hub.files = tmp_path / "hub"
    for name in ["config.json", *(f"{stem}.gguf" for stem in stored)]:
        (hub.files / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(LLAMA if "-of-" not in name else QWEN2 if "00001-of" in name else QWEN2_SECOND, hub.files / name)
    found = list(map(downloaded, find_gguf(f"some/model{tag}", None)))
    hub.go_offline()
    assert find_gguf(f"some/model{tag}", None) == found
    assert hub.asked == [f"{stem}.gguf" for stem in expected]
    assert [path.name for path in found] == [name.rpartition("/")[2] for name in hub.asked]


def test_a_repository_with_both_formats_gives_gguf_only_for_a_tag(hub, tmp_path):
    hub.files = shutil.copytree(tiny_checkpoint("qwen3"), tmp_path / "hub")
    shutil.copy(LLAMA, hub.files)
    assert [opened(name).model_type for name in ("some/model:Q4_K_M", "some/model")] == ["llama", "qwen3"]
    with pytest.raises(ValueError, match=f"no GGUF file for 'Q4_K'. It has: {LLAMA.name}"):
        opened("some/model:Q4_K")
    hub.error = 403, "GatedRepo"
    with pytest.raises(OSError, match="some/model is gated"):
        opened("some/model:Q8_0")


def test_a_batch_knows_a_file_by_its_contents(tmp_path):
    def digest(model):
        return model_digest(EngineConfig(model=str(model)))

    assert digest(shutil.copy(LLAMA, tmp_path / "moved.gguf")) == digest(tmp_path) == digest(LLAMA)
    assert digest(shutil.copy(QWEN3, tmp_path / "moved.gguf")) != digest(LLAMA)
    first, second = (shutil.copy(shard, tmp_path) for shard in (QWEN2, QWEN2_SECOND))
    assert digest(first) == digest(QWEN2)
    with open(second, "r+b") as shard:
        shard.seek(10_000)
        shard.write(b"retrained")
    assert digest(first) != digest(QWEN2)
