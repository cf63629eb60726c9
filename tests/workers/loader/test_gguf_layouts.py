"""GGUF files of other converters and for other tasks: fused, older, from Ollama, and for embedding or reranking."""

from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers

from tercet.checkpoints.gguf.file import GGUFFile
from tercet.checkpoints.gguf.model import GGUFModel
from tercet.checkpoints.tokenizer import open_tokenizer
from tercet.frontend.tools.verify.pooling import PoolingReference
from tests.gguf_files import FAMILIES, LLAMA, QWEN2, convert, write
from tests.gguf_files.make_families import PROMPT
from tests.workers.model_driver import assert_close, load, run
from tests.workers.step.test_pooling import Pooled
from tests.workers.step.test_runner import restore_torch  # noqa: F401

TOWER = {name: np.ones((4, 32), np.float32) for name in ("v.blk.0.attn_q.weight", "mm.mm_input_projection.weight")}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tiny.gguf"


def contents(*shards):
    """The keys, and each tensor's bytes and type."""
    file = GGUFFile(shards)
    keys = {key: value for key, value in file.metadata.items() if not key.startswith("split.")}
    return keys, {name: (np.array(tensor.map()), tensor.type) for name, tensor in file.tensors.items()}


def logits(file, **options):
    return run(*load(file, skip_tokenizer_init=True, **options), [PROMPT])


@pytest.mark.parametrize(
    "shards",
    [
        [LLAMA],
        [QWEN2, QWEN2.with_name(QWEN2.name.replace("00001", "00002"))],
        *([FAMILIES / f"{name}.gguf"] for name in ("gemma4", "glm4_moe", "gpt_oss_mxfp4", "lfm2", "qwen3_5")),
    ],
    ids=lambda shards: shards[0].stem,
)
def test_fused_queries_keys_and_values_give_the_same_logits(shards, path):
    keys, tensors = contents(*shards)
    fused = []
    for name in [name for name in tensors if ".attn_v." in name]:
        names = [name.replace("attn_v", f"attn_{part}") for part in "qkv"]
        if len(kinds := {tensors[each][1] for each in names}) == 1:
            fused.append(name.replace("attn_v", "attn_qkv"))
            tensors[fused[-1]] = np.concatenate([tensors.pop(each)[0] for each in names]), kinds.pop()
    assert fused
    assert_close(logits(write(path, keys, tensors)), logits(shards[0]), 0)


def test_a_fused_tensor_of_the_wrong_size_is_named(path):
    parts = {f"blk.0.attn_{part}.weight": None for part in "qkv"}
    convert(path, tensors=parts | {"blk.0.attn_qkv.weight": np.ones((65, 64), np.float32)})
    with pytest.raises(ValueError, match=r"blk\.0\.attn_qkv\.weight .* does not divide"):
        load(path)


@pytest.mark.parametrize(
    ("family", "pattern"), [("smollm3", [True, False, True, True]), ("llama4_text", [False, True])]
)
def test_the_file_says_which_layers_have_rotary_positions(path, family, pattern):
    keys, tensors = contents(usual := FAMILIES / f"{family}.gguf")
    write(path, keys | {f"{keys['general.architecture']}.attention.rope_pattern": pattern}, tensors)
    expected = logits(usual, hf_overrides={"no_rope_layers": [*map(int, pattern)]})
    assert not torch.equal(expected[0], logits(usual)[0])
    assert_close(logits(path), expected, 0)


def test_the_first_files_of_gemma_2_have_no_keys_for_its_caps_and_its_window(path, tmp_path):
    keys, tensors = contents(FAMILIES / "gemma2.gguf")
    published = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "attention.sliding_window": 4096}
    later = write(tmp_path / "later.gguf", keys | {f"gemma2.{key}": published[key] for key in published}, tensors)
    write(path, keys | {f"gemma2.{key}": None for key in published}, tensors)
    assert GGUFModel([path]).config == GGUFModel([Path(later)]).config


def test_the_first_files_of_deepseek_have_one_matrix_for_keys_and_values(path):
    file = GGUFFile([FAMILIES / "deepseek_v3.gguf"])
    keys, tensors = file.metadata, {name: tensor.floats() for name, tensor in file.tensors.items()}
    for part in ("key", "value"):
        keys[f"deepseek2.attention.{part}_length"] = keys.pop(f"deepseek2.attention.{part}_length_mla")
    for layer in range(keys["deepseek2.block_count"]):
        to_keys, to_values = (tensors.pop(f"blk.{layer}.attn_{part}_b.weight") for part in "kv")
        heads = [np.vstack([key.T, value]) for key, value in zip(to_keys, to_values, strict=True)]
        tensors[f"blk.{layer}.attn_kv_b.weight"] = np.vstack(heads)
    assert_close(logits(write(path, keys, tensors)), logits(file.path))


def test_the_first_files_of_qwen3_next_have_one_matrix_for_the_delta_net(path):
    """Each key head has its queries, keys, values and gates together."""
    file = GGUFFile([FAMILIES / "qwen3_next.gguf"])
    keys, tensors = file.metadata, {name: tensor.floats() for name, tensor in file.tensors.items()}
    heads, size = keys["qwen3next.ssm.group_count"], keys["qwen3next.ssm.state_size"]
    assert heads > 1
    parts = np.split(tensors.pop("blk.0.attn_qkv.weight"), [heads * size, 2 * heads * size])
    parts.append(tensors.pop("blk.0.attn_gate.weight"))
    by_head = [np.split(part, heads)[head] for head in range(heads) for part in parts]
    tensors["blk.0.ssm_in.weight"] = np.vstack(by_head)
    assert_close(logits(write(path, keys, tensors)), logits(file.path))


def test_ollamas_gemma_3_leaves_out_what_its_code_knows(path, tmp_path):
    keys, tensors = contents(FAMILIES / "gemma3.gguf")
    rows = len(tensors["token_embd.weight"][0])
    keys |= {"gemma3.context_length": 131_072, "gemma3.rope.freq_base_swa": 500.0, "tokenizer.ggml.model": "llama"}
    keys["tokenizer.ggml.tokens"] = ["<unk>", "<bos>", "<eos>", "▁", "a", *map(str, range(rows - 5))]
    usual = write(tmp_path / "usual.gguf", keys, tensors)
    implied = ("rope.scaling.type", "rope.scaling.factor", "attention.layer_norm_rms_epsilon")
    keys |= {f"gemma3.{key}": None for key in implied} | {"tokenizer.ggml.add_space_prefix": None}
    keys["gemma3.rope.global.freq_base"] = keys.pop("gemma3.rope.freq_base")
    keys["gemma3.rope.local.freq_base"] = keys.pop("gemma3.rope.freq_base_swa")
    keys["tokenizer.ggml.tokens"] = [*keys["tokenizer.ggml.tokens"], "<image_soft_token>"]
    keys["tokenizer.ggml.eos_token_ids"] = [2, 106]
    write(path, keys, tensors | TOWER)
    assert_close(logits(path), logits(usual), 0)
    assert GGUFModel([path]).generation_config["eos_token_id"] == [2, 106]
    tokenizer = open_tokenizer(str(path), None, False)
    assert (len(tokenizer), tokenizer.encode("a a")) == (rows, [1, 4, 3, 4])


def test_ollamas_qwen_3_5(path):
    keys, tensors = contents(usual := FAMILIES / "qwen3_5.gguf")
    own = {"attention.head_count_kv": [0, 2], "rope.mrope_interleaved": True, "ssm.v_head_reordered": True}
    keys |= {f"qwen35.{key}": value for key, value in own.items()}
    tensors = {name.replace("ssm_dt.bias", "ssm_dt"): tensor for name, tensor in tensors.items()}
    tensors |= TOWER | {"mtp.fc.weight": np.ones((32, 64), np.float32)}
    assert_close(logits(write(path, keys, tensors)), logits(usual), 0)
    with pytest.raises(ValueError, match="value heads in another order"):
        logits(write(path, keys | {"qwen35.ssm.v_head_reordered": False}, tensors))


@pytest.mark.parametrize(
    ("kind", "pool"),
    [("MEAN", lambda states: states.mean(0)), ("CLS", lambda states: states[0]), ("LAST", lambda states: states[-1])],
)
def test_pooling_type_decides_the_task_and_the_pooling(path, kind, pool):
    folder = convert(path, "qwen3", {"qwen3.pooling_type": int(gguf.PoolingType[kind])})
    worker = Pooled(str(path))
    (request,) = worker.requests(["The boat leaves at six."])
    states = transformers.AutoModel.from_pretrained(folder)(torch.tensor([request.prompt_token_ids])).last_hidden_state
    expected = torch.nn.functional.normalize(pool(states[0].detach()), dim=0)
    np.testing.assert_allclose(worker.vectors([request])[0], expected, atol=1e-5)
    assert load(path, convert="embed")[0].pooler.modes == worker.runner.model.pooler.modes
    assert load(path, convert="none")[0].pooler is None


def test_a_reranker_scores_the_probability_of_yes_in_its_own_template(path):
    head = np.random.default_rng(0).normal(size=(2, 64)).astype(np.float32) / 8
    template = '<|im_start|>Say "yes" {or} \\no\n{query}\n{document}<|im_end|>\n\n'
    keys = {"qwen3.pooling_type": 4, "tokenizer.chat_templates": ["rerank"], "tokenizer.chat_template.rerank": template}
    folder = convert(path, "qwen3", keys, {"cls.output.weight": head})
    worker, pair = Pooled(str(path)), ("When?", "At six.")
    (request,) = worker.requests([pair])
    text = template.replace("{query}", pair[0]).replace("{document}", pair[1])
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(text, add_special_tokens=False)
    assert request.prompt_token_ids == ids
    last = transformers.AutoModel.from_pretrained(folder)(torch.tensor([ids])).last_hidden_state[0, -1].detach()
    yes, no = torch.from_numpy(head) @ last
    assert worker.info.pooling.activation == "sigmoid"
    np.testing.assert_allclose(worker.vectors([request])[0], [torch.stack([yes, no]).softmax(0)[0]], atol=1e-5)
    np.testing.assert_allclose(PoolingReference(worker.runner.config, 512).run(pair)[1], [yes - no], atol=1e-5)
