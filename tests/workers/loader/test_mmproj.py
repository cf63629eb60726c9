"""Models in GGUF that take pictures: the files that llama.cpp's converter writes, and how the second one is found."""

import shutil

import gguf
import numpy as np
import pytest

from tercet import SamplingParams
from tercet.checkpoints.gguf.file import GGUFFile
from tercet.checkpoints.gguf.mmproj.locate import projector_beside
from tercet.core.config import EngineConfig
from tercet.frontend.batch.fingerprint import files_digest
from tercet.testing import Reference
from tercet.workers.loader.checkpoint import open_checkpoint
from tests.checkpoints import tiny_checkpoint
from tests.gguf_files import FAMILIES, write
from tests.gguf_files.make_families import PROMPT
from tests.gguf_files.make_pictures import CHAT, NAMES, PICTURES, PROCESSOR_OPTIONS
from tests.workers.model_driver import load, run
from tests.workers.models.test_vision_language import Engine
from tests.workers.step.test_runner import restore_torch  # noqa: F401

Q8_0 = gguf.GGMLQuantizationType.Q8_0
QWEN, QWEN_TOWER = PICTURES / "qwen3_vl.gguf", PICTURES / "mmproj-qwen3_vl.gguf"


def opened(model, **options):
    return open_checkpoint(EngineConfig(model=str(model), **options))


def logprobs(name, model=None, **options):
    options |= {"mm_processor_kwargs": PROCESSOR_OPTIONS[name], "num_kv_blocks": 40, "max_num_seqs": 1}
    engine = Engine(None, str(model or PICTURES / f"{name}.gguf"), dtype="float32", **options)
    heard = engine.simulation().run(engine.request(0, CHAT, prompt_logprobs=0, max_tokens=1))
    return [entry.logprob for entry in heard[0].scores]


def rewritten(source, path, keys=None, change=lambda name, values: (name, values)):
    stored = GGUFFile([source])
    tensors = dict(change(name, tensor.floats()) for name, tensor in stored.tensors.items())
    return write(path, stored.metadata | (keys or {}), tensors)


@pytest.mark.parametrize("name", NAMES)
def test_the_two_files_are_the_model_that_they_were_made_from(name):
    assert logprobs(name) == pytest.approx(np.load(PICTURES / "logprobs.npz")[name], abs=1e-3)


def test_mistral_small_4_is_the_same_model_with_its_tower(tmp_path):
    keys = {"tokenizer.ggml.tokens": ["[IMG]"]}
    path = rewritten(FAMILIES / "mistral4.gguf", tmp_path / "model.gguf", keys)
    model, ops = load(path, skip_tokenizer_init=True, mmproj=str(PICTURES / "mmproj-mistral3.gguf"))
    assert model.spec.image_shape == (3, 8, 8)
    logits = run(model, ops, [PROMPT])[0][-1]
    np.testing.assert_allclose(logits, np.load(FAMILIES / "logits.npz")["mistral4"], atol=1e-4)


def test_a_quantised_tower_and_a_model_without_its_image_token_equal_the_reference(tmp_path):
    """The converter cuts the image token off Gemma 3's vocabulary."""

    def quantized(name, values):
        is_matrix = values.ndim == 2 and values.shape[1] % 32 == 0
        return name, (gguf.quantize(values, Q8_0), Q8_0) if is_matrix else values

    tokens = GGUFFile([PICTURES / "gemma3.gguf"]).metadata["tokenizer.ggml.tokens"]
    renamed = {"<image_soft_token>": "<unused98>", tokens[-1]: "<unused99>"}
    keys = {"tokenizer.ggml.tokens": [renamed.get(token, token) for token in tokens]}
    model = rewritten(PICTURES / "gemma3.gguf", tmp_path / "model.gguf", keys)
    tower = rewritten(PICTURES / "mmproj-gemma3.gguf", tmp_path / "tower", change=quantized)
    content = [{"type": "image", "image": CHAT[0]}, {"type": "text", "text": CHAT[1]}]
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    (result,) = Reference(model, mmproj=tower).chat([{"role": "user", "content": content}], params)
    pairs = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    assert result.prompt_token_ids.count(len(tokens) - 1) == 16
    expected = [entries[token].logprob for token, entries in pairs]
    assert logprobs("gemma3", model, mmproj=tower) == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        (["mmproj-BF16", "mmproj-F32", "Pic-VL-4B-Q8_0"], "mmproj-BF16"),
        (["mmproj-model-f16"], "mmproj-model-f16"),
        (["mmproj-F16", "Other-Q4_K_M"], None),
        (["mmproj-Pic-VL-4B-Thinking-F16"], None),
        (["mmproj-Pic-VL-4B-F16", "mmproj-Pic-VL-4B-Q8_0", "mmproj-F16"], "mmproj-Pic-VL-4B-Q8_0"),
        (["pic_vl_4b.mmproj-f16", "Other-Q4_K_M", "mmproj-Other-Q8_0"], "pic_vl_4b.mmproj-f16"),
    ],
)
def test_a_file_beside_the_model_is_taken_only_if_it_can_be_no_other_models(tmp_path, others, expected):
    model = tmp_path / "Pic-VL-4B-UD-Q4_K_XL-00001-of-00002.gguf"
    for path in (model, *(tmp_path / f"{name}.gguf" for name in others)):
        path.touch()
    assert projector_beside(model) == (expected and tmp_path / f"{expected}.gguf")


def test_a_repositorys_file_is_checked_then_downloaded_and_then_works_offline(hub, tmp_path):
    hub.files = tmp_path / "hub"
    (hub.files / "Q4_0").mkdir(parents=True)
    shutil.copy(QWEN, hub.files / "Q4_0/m-Q4_0.gguf")
    for name in ("mmproj-F32", "mmproj-F16"):
        shutil.copy(QWEN_TOWER, hub.files / f"{name}.gguf")
    shutil.copy(PICTURES / "mmproj-gemma3.gguf", hub.files / "mmproj-other-F64.gguf")
    with pytest.raises(ValueError, match="'gemma3' does not suit 'qwen3vl'"):
        opened("some/model", mmproj="other")
    with pytest.raises(OSError, match=r"no mmproj file for 'Q8_0'. It has: mmproj-F16.gguf, "):
        opened("some/model", mmproj="some/model:Q8_0")
    assert not hub.asked
    assert [path.name for path in opened("some/model:Q4_0").weight_files()] == ["m-Q4_0.gguf", "mmproj-F16.gguf"]
    hub.go_offline()
    assert opened("some/model:Q4_0").model_type == "qwen3_vl"
    assert opened("some/model:Q4_0", limit_mm_per_prompt={"image": 0}).model_type == "qwen3"


def test_the_layers_are_counted_before_those_without_a_window_are_listed(tmp_path):
    keys = {"clip.vision.block_count": 2**31 - 1}
    tower = rewritten(PICTURES / "mmproj-qwen2_5_vl.gguf", tmp_path / "mmproj.gguf", keys)
    with pytest.raises(ValueError, match=r"lacks the tensor v\.blk\.\d\.ln1"):
        opened(PICTURES / "qwen2_5_vl.gguf", mmproj=tower)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"clip.projector_type": "resampler"}, {}, "the projector 'resampler', which is not supported"),
        ({"clip.has_vision_encoder": None}, {}, "no tower for pictures"),
        ({"general.architecture": "llama"}, {}, "is not an image projector"),
        ({"clip.vision.image_mean": [0.5]}, {}, "clip.vision.image_mean .* is wrong"),
        ({"clip.vision.block_count": 1_000_000_000}, {}, r"lacks the tensor v\.blk\.\d\.ln1"),
        ({}, {"mm.2.weight": np.zeros((48, 128), np.float32)}, "another model's: its tokens have 48 values"),
        ({}, {"v.blk.1.ln2.bias": None}, "lacks the tensor v.blk.1.ln2.bias"),
        ({}, {"v.deepstack.1.fc1.weight": None}, "feeds 1 layers, and not 2"),
        ({}, {"v.blk.0.ls1.weight": np.ones(32, np.float32)}, "v.blk.0.ls1.weight, which this kind of tower would not"),
    ],
)
def test_a_faulty_file_is_refused_if_it_is_named_and_passed_over_if_it_is_found(
    tmp_path, caplog, keys, tensors, message
):
    model, stored = shutil.copy(QWEN, tmp_path), GGUFFile([QWEN_TOWER])
    own = {name: tensor.floats() for name, tensor in stored.tensors.items()}
    tower = write(tmp_path / "mmproj-F16.gguf", stored.metadata | keys, own | tensors)
    with pytest.raises(ValueError, match=message):
        opened(model, mmproj=tower)
    assert opened(model).model_type == "qwen3" and "So the model takes only text" in caplog.text


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: tiny_checkpoint("llama"), {}, "mmproj is for a model in GGUF"),
        (lambda: QWEN, {"limit_mm_per_prompt": {"image": 0}}, "mmproj is for pictures"),
        (lambda: QWEN, {"mmproj": "gone.gguf"}, "gone.gguf is not a file"),
        (lambda: PICTURES.with_name("encoders") / "bert.gguf", {}, "takes no pictures"),
    ],
)
def test_the_option_is_never_ignored(model, options, message):
    with pytest.raises((ValueError, OSError), match=message):
        opened(model(), **{"mmproj": str(QWEN_TOWER)} | options)


def test_an_override_reaches_the_text_model_and_a_batch_notices_another_tower(tmp_path):
    assert opened(QWEN, hf_overrides={"max_position_embeddings": 77}).text_config["max_position_embeddings"] == 77
    config, digests = EngineConfig(model=shutil.copy(QWEN, str(tmp_path))), set()
    for tower in (QWEN_TOWER, PICTURES / "mmproj-qwen3_5.gguf"):
        shutil.copy(tower, tmp_path / "mmproj-F16.gguf")
        digests.add(files_digest(config))
    assert len(digests) == 2
