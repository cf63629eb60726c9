"""sentence-transformers reads a folder's settings by itself, where `tercet verify` shares the engine's reader."""

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.pooling_checkpoints import classifier
from tests.workers.step.test_pooling import PAIRS, TEXTS, Pooled, folder_of
from tests.workers.step.test_runner import restore_torch  # noqa: F401


@pytest.mark.parametrize("name", ["bert embeds", "every module", "older flags", "qwen3 embeds", "mistral averages"])
def test_embeddings_equal_its_own(name):
    worker, oracle = Pooled(folder_of(name)), SentenceTransformer(folder_of(name), device="cpu")
    for prompt_name in (None, *worker.info.pooling.prompts):
        expected = oracle.encode(TEXTS, prompt_name=prompt_name, batch_size=1)
        if oracle.truncate_dim:  # it leaves a shortened vector as it is, and Tercet normalises it as OpenAI does
            expected /= np.linalg.norm(expected, axis=1, keepdims=True)
        vectors = worker.vectors(worker.requests(TEXTS, prompt_name=prompt_name))
        np.testing.assert_allclose(vectors, expected, atol=3e-5, rtol=1e-5)


@pytest.mark.parametrize("make", [lambda: classifier("bert", labels=1), lambda: folder_of("qwen3 answers yes or no")])
def test_scores_equal_its_own(make):
    folder = make()
    pairs = [PAIRS[0], ("cat", "dog")]
    worker, oracle = Pooled(folder), CrossEncoder(folder, device="cpu")
    scores = worker.vectors(worker.requests(pairs))[:, 0]
    np.testing.assert_allclose(scores, oracle.predict(pairs, batch_size=1), atol=3e-5, rtol=1e-5)
