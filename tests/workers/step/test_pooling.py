"""Models that embed or classify: the frontend's preparation, the scheduler and the runner, in one process."""

from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tercet.checkpoints.gguf.file import GGUFFile
from tercet.checkpoints.tokenizer import open_tokenizer
from tercet.core.config import EngineConfig
from tercet.frontend.inputs.tokenizer import TextEncoder
from tercet.frontend.tasks.pooling.calls import PoolingCalls
from tercet.frontend.tasks.pooling.preparer import PoolingOptions
from tercet.frontend.tools.verify.pooling import PoolingReference
from tests.checkpoints import CORPUS, tiny_checkpoint
from tests.gguf_files import QWEN3, write
from tests.pooling_checkpoints import CHECKPOINTS, LIMIT, classifier, dense, pooling, pooling_checkpoint
from tests.workers.step.test_runner import Worker, restore_torch  # noqa: F401

TEXTS = ["Hello", CORPUS[:90], "a <pad> in the Middle", CORPUS[:140], CORPUS * 2, ""]
PAIRS = [("Hello", CORPUS[:50]), (CORPUS[:61], CORPUS), (CORPUS, "cat"), (CORPUS, CORPUS * 2), (CORPUS * 2, CORPUS)]


class Pooled(Worker):
    def __init__(self, folder, **options):
        super().__init__(folder=folder, num_kv_blocks=64, **options)
        self.tasks = PoolingCalls(self.info, TextEncoder(open_tokenizer(folder, None, False)))

    def requests(self, inputs, **options):
        call = getattr(self.tasks, self.info.pooling.task)(inputs, PoolingOptions(**{"truncate": True} | options))
        return [msgspec.structs.replace(each.request, id=key) for key, each in enumerate(call.requests)]

    def vectors(self, requests, simulation=None):
        heard = (simulation or self.simulation()).run(*requests)
        return np.stack([np.frombuffer(heard[each.id].vector, "<f4") for each in requests])


@cache
def folder_of(name):
    return CHECKPOINTS[name]()


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_vectors_equal_transformers_and_keep_their_bits_in_any_batch(name):
    worker = Pooled(folder := folder_of(name))
    model = worker.info.pooling
    inputs = TEXTS if model.task == "embed" else [*TEXTS, *PAIRS]
    inputs = [PAIRS[0], ("cat", "dog")] if model.message_format else inputs
    requests = worker.requests(inputs, use_activation=False)
    together = worker.vectors(requests)
    reference = PoolingReference(EngineConfig(model=folder), worker.info.max_model_len)
    ids, expected = zip(*map(reference.run, inputs), strict=True)
    assert [each.prompt_token_ids for each in requests] == list(ids)
    assert np.ptp(expected, axis=0).max() > 1e-2
    np.testing.assert_allclose(together, expected, atol=3e-5, rtol=1e-5)

    small_steps = worker.simulation({"max_num_batched_tokens": 7})
    assert (worker.vectors(requests[::-1], small_steps)[::-1] == together).all()
    computed = sum(sum(step.counts) for step in small_steps.steps) + sum(small_steps.cached.values())
    assert computed <= sum(map(len, ids))  # no padding


@pytest.mark.parametrize("name", ["every module", "mpnet classifies", "qwen3 answers yes or no"])
def test_the_reference_back_end_agrees(name):
    fast, plain = Pooled(folder_of(name)), Pooled(folder_of(name), ops_backend="reference")
    requests = fast.requests(TEXTS)
    np.testing.assert_allclose(plain.vectors(requests), fast.vectors(requests), atol=1e-5)


def test_a_decoder_reuses_a_cached_instruction():
    worker = Pooled(folder_of("qwen3 embeds"))
    requests = worker.requests([CORPUS[:100] + ending for ending in ("cat", "dog")])
    cached, uncached = worker.simulation(), worker.simulation(enable_prefix_caching=False)
    assert (worker.vectors(requests, cached) == worker.vectors(requests, uncached)).all()
    assert cached.cached[1] >= 32 and not uncached.cached[1]


def test_a_folders_settings_are_honoured():
    worker = Pooled(folder_of("every module"))
    assert (worker.info.max_model_len, Pooled(folder_of("every module"), max_model_len=150).info.max_model_len) == (
        80,
        150,
    )
    for prompt_name, instruction in [(None, "text: "), ("document", "text: "), ("query", "question: ")]:
        (request,) = worker.requests(["The Cat"], prompt_name=prompt_name)
        tokenizer = open_tokenizer(folder_of("every module"), None, False)
        assert request.prompt_token_ids == tokenizer.encode(instruction + "the cat")
        assert request.pooling.skipped_tokens == len(tokenizer.encode(instruction)) - 1
    (whole,), (raw,), (cut,) = (
        worker.vectors(worker.requests(["The Cat"], **options))
        for options in ({}, {"use_activation": False}, {"dimensions": 8})
    )
    assert len(whole) == 40 and np.linalg.norm(raw) > 2
    np.testing.assert_allclose(whole, raw / np.linalg.norm(raw), atol=1e-6)
    np.testing.assert_allclose(cut, raw[:8] / np.linalg.norm(raw[:8]), atol=1e-6)


def test_a_cut_leaves_the_end_of_a_chat_template():
    worker = Pooled(folder_of("qwen3 answers yes or no"))
    (request,) = worker.requests([("cat", CORPUS)])
    text = open_tokenizer(folder_of("qwen3 answers yes or no"), None, False).decode(request.prompt_token_ids)
    assert len(request.prompt_token_ids) == LIMIT
    assert "system\nJudge.<|im_end|>\n<|im_start|>query\ncat<|im_end|>\n<|im_start|>document\nOnce" in text
    assert text.endswith("<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize(
    ("labels", "settings", "activation"),
    [
        (3, {}, lambda x: x.softmax(0)),
        (3, {"problem_type": "multi_label_classification"}, torch.sigmoid),
        (3, {"problem_type": "regression"}, torch.clone),
        (1, {}, torch.sigmoid),
        (1, {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, torch.clone),
        (1, {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}, torch.clone),
    ],
)
def test_a_classifier_has_the_activation_of_its_config(labels, settings, activation):
    worker = Pooled(classifier("bert", labels, **settings))
    default, raw, forced = (
        torch.tensor(worker.vectors(worker.requests(["cat"], use_activation=choice))[0])
        for choice in (None, False, True)
    )
    torch.testing.assert_close(default, activation(raw))
    assert ((forced > 0) & (forced < 1)).all() and worker.info.pooling.labels[0] == "class 0"


def test_convert_chooses_between_generating_and_embedding():
    worker = Pooled(tiny_checkpoint("llama"), convert="embed")
    ids, expected = PoolingReference(worker.runner.config, 512).run("Hello")
    (request,) = worker.requests(["Hello"])
    assert request.prompt_token_ids == ids
    np.testing.assert_allclose(worker.vectors([request])[0], expected / np.linalg.norm(expected), atol=1e-5)
    assert not Worker(folder=folder_of("qwen3 answers yes or no"), convert="none").info.pooling
    assert Pooled(folder_of("bert classifies"), convert="embed").info.pooling.size == 64


def test_a_gguf_files_reference_takes_the_tokenizer_that_is_named(tmp_path):
    stored = GGUFFile([QWEN3])
    tensors = {name: tensor.floats() for name, tensor in stored.tensors.items()}
    write(path := tmp_path / "model.gguf", stored.metadata | {"tokenizer.ggml.model": "novel"}, tensors)
    worker = Worker(folder=str(path), tokenizer=str(QWEN3), convert="embed")
    ids, vector = PoolingReference(worker.runner.config, 512).run("Hello")
    assert ids == open_tokenizer(str(QWEN3), None, False).encode("Hello") and len(vector) == worker.info.pooling.size


def test_tensorflows_names_load_and_a_result_that_is_not_finite_fails_alone():
    folder = pooling_checkpoint("bert")
    expected = (worker := Pooled(folder)).vectors(worker.requests(["cat"]))
    tensors = load_file(path := Path(folder, "model.safetensors"))
    tensors["embeddings.word_embeddings.weight"][9] = torch.inf
    old = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    renamed = {next((name.replace(*p) for p in old.items() if p[0] in name), name): x for name, x in tensors.items()}
    save_file(renamed, path)
    heard = (worker := Pooled(folder)).simulation().run(*worker.requests(["cat", [9, 10]]))
    assert heard[0].vector == expected.tobytes() and "not finite" in heard[1].error.message


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: pooling_checkpoint("bert", modules=[pooling(), ("CNN", {})]), {}, "has 'CNN' where it is not"),
        (lambda: pooling_checkpoint("bert", modules=[pooling(pooling_mode="median")]), {}, "1_Pooling.*'median'"),
        (lambda: pooling_checkpoint("bert", modules=[pooling(), dense(32, 8)]), {}, "takes 32 values, but .* 64"),
        (lambda: pooling_checkpoint("bert", modules=[pooling(), dense(64, 8, "os.system")]), {}, "'os.system' is not"),
        (lambda: pooling_checkpoint("bert", position_embedding_type="relative_key"), {}, "position_embedding_type"),
        (lambda: folder_of("bert embeds"), {"num_speculative_tokens": 2}, "nothing to draft"),
        (lambda: folder_of("bert embeds"), {"max_model_len": 201}, "at most 200 tokens"),
        (lambda: tiny_checkpoint("t5"), {"convert": "embed"}, "cannot embed or classify"),
        (lambda: tiny_checkpoint("helium"), {"convert": "embed"}, "cannot embed or classify"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(make, options, message):
    with pytest.raises(ValueError, match=message):
        Worker(folder=make(), **options)


def test_a_module_cannot_lie_outside_the_folder():
    path = Path(pooling_checkpoint("bert", modules=[pooling()]), "modules.json")
    path.write_text(path.read_text().replace('"1_Pooling"', '"../1_Pooling"'))
    with pytest.raises(ValueError, match="outside its folder"):
        Worker(folder=str(path.parent))
