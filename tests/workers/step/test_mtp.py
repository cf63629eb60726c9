"""A checkpoint's own head: in each kind of file, beside adapters, and once it is trained."""

import copy
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from tercet.checkpoints.gguf.file import GGUFFile
from tercet.testing import Reference
from tercet.workers.process import pool_sizes
from tests import heads
from tests.checkpoints import DELTA_NET, tiny_checkpoint
from tests.core.simulation import request
from tests.gguf_files import FAMILIES, write
from tests.vision_checkpoints import vision_checkpoint
from tests.workers.step.test_adapters import adapter_for, asking
from tests.workers.step.test_drafts import DRAFTS
from tests.workers.step.test_heads import NONE, changed, check_guesses
from tests.workers.step.test_runner import Worker, prompts, restore_torch  # noqa: F401

OPTIONS = {"ops_backend": "cpu", "max_num_seqs": 16, "skip_tokenizer_init": True}
# A cycle in which each pair of six tokens stands once. So a token tells nothing of the next, and two tell all.
CYCLE = [10 + int(digit) for digit in "001020304051121314152232425334354455"]


@pytest.mark.parametrize("family", ["qwen3_5", "deepseek_v3", "glm4_moe"])
def test_a_gguf_files_head_is_found(monkeypatch, tmp_path, family):
    """Its layer is a copy of one of the model's, as llama.cpp's converter wrote that."""
    stored = GGUFFile([FAMILIES / f"{family}.gguf"])
    model = Reference(str(stored.path), tokenizer=tiny_checkpoint("llama")).model
    layer, count = heads.random_mtp(model), model.config.num_hidden_layers
    layer.mtp_block = model.model.layers[1]

    tensors = {name: tensor.floats() for name, tensor in stored.tensors.items()}
    for name in [name for name in tensors if name.startswith("blk.1.")]:
        tensors[name.replace("blk.1.", f"blk.{count}.")] = tensors[name]
    tensors[f"blk.{count}.nextn.eh_proj.weight"] = layer.eh_proj.weight.numpy()
    for name, norm in {"enorm": layer.enorm, "hnorm": layer.hnorm, "shared_head_norm": layer.post_norm}.items():
        tensors[f"blk.{count}.nextn.{name}.weight"] = norm.weight.numpy() + (family == "qwen3_5")
    architecture = stored.metadata["general.architecture"]
    keys = stored.metadata | {f"{architecture}.block_count": count + 1, f"{architecture}.nextn_predict_layers": 1}
    path = write(tmp_path / "model.gguf", keys, tensors)
    check_guesses(monkeypatch, Worker(folder=path, **OPTIONS), heads.mtp_reference(model, layer))


def test_a_quantised_checkpoints_head_is_found(monkeypatch):
    model = heads.model_in(tiny_checkpoint("qwen3_5"))
    layer = heads.random_mtp(model)
    for parameter in layer.parameters():
        if parameter.ndim == 2:
            parameter.copy_((parameter * 64).to(torch.float8_e4m3fn).float() / 64)
    folder = Path(heads.copy_with_mtp(tiny_checkpoint("qwen3_5"), model, layer))
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name, tensor in tensors.items() if name.startswith("mtp.") and tensor.ndim == 2]:
        tensors[name], tensors[f"{name}_scale"] = (tensors[name] * 64).to(torch.float8_e4m3fn), torch.tensor(1 / 64)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "fp8"}}
    (folder / "config.json").write_text(json.dumps(config))
    check_guesses(monkeypatch, Worker(folder=str(folder), **OPTIONS), heads.mtp_reference(model, layer))


def test_the_head_of_a_model_that_takes_images_is_found(monkeypatch):
    source = vision_checkpoint("qwen3_5")
    whole = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    model = SimpleNamespace(model=whole.model.language_model, lm_head=whole.lm_head, config=whole.config.text_config)
    layer = heads.random_mtp(model)
    worker = Worker(folder=heads.copy_with_mtp(source, model, layer), **OPTIONS)
    assert worker.info.image_shape
    check_guesses(monkeypatch, worker, heads.mtp_reference(model, layer))


def test_guesses_come_from_a_rounded_copy_of_a_heavy_output_layer(monkeypatch):
    monkeypatch.setattr("tercet.workers.models.heads.head.LEAST_ROUNDED", 0)
    runner = Worker(folder=heads.with_mtp("qwen3_5")[0], **OPTIONS).runner
    head, states = runner.proposer.head, torch.randn(9, 64)
    exact = runner.model.logits(states)
    assert 0 < (head.logits(states) - exact).norm() < 0.1 * exact.norm()
    assert head.output.weight.nbytes < runner.model.head.weight.nbytes / 6


def test_a_head_changes_no_bit_of_an_adapters_output():
    folder, _ = heads.with_mtp("qwen3_5")
    paths = [None, adapter_for("qwen3_5")]
    heard = []
    for options, drafts in [(NONE, {}), ({}, DRAFTS)]:
        worker = Worker(folder=folder, enable_lora=True, **OPTIONS, **options)
        simulation = worker.simulation(**drafts)
        heard.append(simulation.run(*(asking(worker, key, prompts([20])[0], path) for key, path in enumerate(paths))))
    assert heard[0] == heard[1] and heard[0][0].tokens != heard[0][1].tokens
    assert simulation.counts["draft_tokens"]


def test_a_default_head_costs_a_hybrid_no_sequence_and_leaves_no_trace_if_it_gives_way(monkeypatch, tmp_path):
    folder, _ = heads.with_mtp("qwen3_5")
    options = OPTIONS | {"max_num_seqs": 256}
    monkeypatch.setattr(pool_sizes, "CPU_STATE_BYTES", 1 << 20)
    plain, headed = Worker(folder=folder, **options, **NONE), Worker(folder=folder, **options)
    assert headed.runner.proposer and headed.info.max_num_seqs == plain.info.max_num_seqs < 256

    damaged = Worker(folder=changed(folder, tmp_path / "damaged", without="mtp.fc.weight"), **options)
    asked = request(0, prompts([20])[0], temperature=0, max_tokens=5)
    assert damaged.runner.model.spec == plain.runner.model.spec
    assert damaged.simulation().run(asked) == plain.simulation().run(asked)


def text_from(start, length):
    return [CYCLE[(start + index) % len(CYCLE)] for index in range(length)]


def losses_ahead(model, layer, texts):
    """[tokens] for each of the model, the head, and the head on its own states."""
    ids = torch.tensor(texts)
    states, losses = model.model(ids, use_cache=False).last_hidden_state, []
    for ahead in (1, 2, 3):
        if ahead > 1:
            states = heads.run_mtp(model, layer, ids[:, ahead - 1 :], states[:, :-1])
        logits = model.lm_head(states[:, 1:-1]).flatten(0, 1)
        losses.append(F.cross_entropy(logits, ids[:, ahead + 1 :].flatten(), reduction="none"))
    return losses


@torch.enable_grad()
def train_with_head(folder, texts):
    """Until the model is sure of the texts. Rounding steers a training, so that takes longer on some processors."""
    settings = DELTA_NET | {"vocab_size": 16, "num_hidden_layers": 2, "layer_types": DELTA_NET["layer_types"][:2]}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen3_5TextConfig(**copy.deepcopy(settings)))
    layer = heads.mtp_layer(model)
    optimizer = torch.optim.Adam([*model.parameters(), *layer.parameters()], lr=5e-3)
    for _ in range(20):
        for _ in range(20):
            batch = [text_from(start, 28) for start in torch.randint(len(CYCLE), (6,)).tolist()]
            optimizer.zero_grad()
            sum(loss.mean() for loss in losses_ahead(model, layer, batch)).backward()
            optimizer.step()
        own, *guesses = losses_ahead(model, layer, texts)
        if own.max() < 0.5 and torch.cat(guesses).mean() < 0.2:
            break
    model.save_pretrained(folder)
    heads.add_mtp(folder, model, layer)


def test_a_trained_head_gives_a_hybrid_several_tokens_a_step(tmp_path):
    starts, length = [0, 7, 20], 40
    train_with_head(tmp_path, [text_from(start, 5 + length) for start in starts])
    simulation = Worker(folder=str(tmp_path), **OPTIONS).simulation(**DRAFTS)
    for start in starts:
        simulation.run(request(start, text_from(start, 5), temperature=0, max_tokens=length, ignore_eos=True))
        assert [token for token, _ in simulation.heard[start].tokens[0]] == text_from(start + 5, length)
    steps = sum(bool(step.seq_ids) for step in simulation.steps)
    assert len(starts) * length / steps > 2.5
