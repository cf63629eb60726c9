"""BERT and its kin, as llama.cpp's converter writes them."""

import json

import numpy as np
import pytest

from tercet.checkpoints.gguf.charsmap import HAS_VALUE, IS_VALUE, OFFSET_SHIFT
from tercet.checkpoints.gguf.file import GGUFFile
from tercet.checkpoints.tokenizer import open_tokenizer
from tercet.core.config import EngineConfig
from tercet.frontend.tools.verify.pooling import PoolingReference
from tercet.workers.loader.checkpoint import open_checkpoint
from tests.gguf_files import write
from tests.gguf_files.make_encoders import ENCODERS, PAIRS, TEXTS
from tests.workers.step.test_pooling import Pooled
from tests.workers.step.test_runner import restore_torch  # noqa: F401

CHARSMAP = "tokenizer.ggml.precompiled_charsmap"


def changed(name, path, keys):
    stored = GGUFFile([ENCODERS / f"{name}.gguf"])
    return write(path, stored.metadata | keys, {name: tensor.floats() for name, tensor in stored.tensors.items()})


@pytest.mark.parametrize(
    ("name", "activation"),
    [("bert", "normalize"), ("nomic", "normalize"), ("distilbert", "softmax"), ("xlm_roberta_reranker", "sigmoid")],
)
def test_tokens_and_vectors_are_those_of_the_original(name, activation):
    path, inputs = str(ENCODERS / f"{name}.gguf"), TEXTS + PAIRS * ("reranker" in name)
    ids, expected = zip(*json.loads((ENCODERS / "results.json").read_text())[name], strict=True)
    worker = Pooled(path)
    requests = worker.requests(inputs, use_activation=False)
    assert worker.info.pooling.activation == activation
    assert [request.prompt_token_ids for request in requests] == list(ids)
    np.testing.assert_allclose(worker.vectors(requests), expected, atol=3e-5)
    np.testing.assert_allclose(
        PoolingReference(EngineConfig(model=path), 96).run(inputs[-1])[1], expected[-1], atol=3e-5
    )


def test_a_reranker_whose_pooler_the_converter_dropped_is_refused():
    with pytest.raises(ValueError, match="only one of the two layers of its classifier"):
        open_checkpoint(EngineConfig(model=str(ENCODERS / "bert_reranker.gguf")))


@pytest.mark.parametrize("name", ["bert", "distilbert"])
def test_an_older_file_tells_by_its_tokens_whether_case_matters(name, tmp_path):
    unsaid = {f"tokenizer.ggml.normalizer.{key}": None for key in ("lowercase", "strip_accents")}
    older = open_tokenizer(changed(name, tmp_path / "older.gguf", unsaid), None, False)
    assert older.encode(TEXTS[0]) == json.loads((ENCODERS / "results.json").read_text())[name][0][0]


def test_an_unknown_token_that_is_not_marked_as_special_still_stands_for_unknown_text(tmp_path):
    tokenizer = open_tokenizer(
        changed("bert", tmp_path / "a.gguf", {"tokenizer.ggml.unknown_token_id": 40}), None, False
    )
    assert tokenizer.encode("潮", add_special_tokens=False) == [40]


def charsmap(root, replacement_start):
    """A trie that replaces the byte 1 with what begins at that place of "é"."""
    units = np.zeros(256, "<u4")
    units[:3] = root, 1 | HAS_VALUE | 3 << OFFSET_SHIFT, IS_VALUE | replacement_start
    return [*units.nbytes.to_bytes(4, "little"), *units.tobytes(), *"é\0".encode()]


def test_a_sound_table_for_normalising_is_used(tmp_path):
    tokenizer = open_tokenizer(
        changed("xlm_roberta_reranker", tmp_path / "a.gguf", {CHARSMAP: charsmap(0, 0)}), None, False
    )
    assert tokenizer.backend_tokenizer.normalizer.normalize_str("a\1") == "aé"


@pytest.mark.parametrize(
    "table",
    [[255, 255, 255, 255, 0], [0, 0, 0, 0], charsmap(256 << OFFSET_SHIFT, 0), charsmap(0, 1), charsmap(0, 9)],
    ids=["too long", "empty", "node outside", "within a character", "replacement outside"],
)
def test_a_damaged_table_for_normalising_is_refused(table, tmp_path):
    with pytest.raises(ValueError, match=r"precompiled_charsmap of .* is damaged"):
        open_tokenizer(changed("xlm_roberta_reranker", tmp_path / "a.gguf", {CHARSMAP: table}), None, False)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"bert.attention.causal": True}, "a BERT with causal attention"),
        ({"bert.pooling_type": 4}, "lacks the tensor cls.output.weight"),
        ({"general.architecture": "nomic-bert-moe"}, "'nomic-bert-moe', which is not supported"),
    ],
)
def test_what_would_give_other_vectors_is_refused(keys, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        open_checkpoint(EngineConfig(model=changed("bert", tmp_path / "model.gguf", keys)))
