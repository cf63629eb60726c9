"""Ordinary requests of many lengths and in batches of every size, to find a kernel that start-up did not compile."""

import itertools
import random

from tests.core.simulation import Simulation, request
from tests.gpu.scenarios import CONSTRAINED, RANDOM, vector_request

STYLES = [
    {"temperature": 0},
    RANDOM,
    RANDOM | {"top_p": 0.9},
    RANDOM | {"top_k": 20},
    RANDOM | {"top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1, "frequency_penalty": 0.5},
    {"temperature": 0, "logprobs": 5},
    {"temperature": 0, "prompt_logprobs": 1},
]
PLAIN_STYLES = STYLES[:4]


def step_sizes(most):
    """All small ones, and then three in every doubling, each as a multiple of 16 and as an odd number."""
    sizes = set(range(1, 35))
    for third in range(15, 3 * most.bit_length()):
        size = 16 * round(2 ** (third / 3) / 16)
        sizes |= {size, size + 1}
    return sorted({min(size, most) for size in sizes})


class Sweep:
    def __init__(self, worker, **options):
        self._info = worker.info
        self._simulation = Simulation(worker.info, worker, enable_prefix_caching=False, **options)
        self._rng = random.Random(0)
        self._keys = itertools.count()
        self._styles = STYLES + CONSTRAINED if worker.info.tokenizer else STYLES

    def run(self):
        """Returns the steps that it took."""
        info = self._info
        longest = min(info.max_model_len, info.max_encoder_len or info.max_model_len) - 3
        for size in step_sizes(info.max_num_batched_tokens):
            # Alone, and then beside a short one.
            for lengths in (_cut(size, longest), [*_cut(size - 1, longest), 1]):
                self._serve([self._request(length, self._styles, max_tokens=1 + size % 2) for length in lengths])

        # Requests that end one after another leave batches of every size.
        for styles in (self._styles, PLAIN_STYLES):
            if info.pooling:
                for count in step_sizes(info.max_num_seqs):
                    self._serve([self._request(3, styles) for _ in range(count)])
            else:
                self._serve([self._request(3, styles, 1 + count % longest) for count in range(info.max_num_seqs)])
        return self._simulation.steps

    def _request(self, length, styles, max_tokens=1):
        key, ids = next(self._keys), [7] * length
        if self._info.pooling:
            return vector_request(self._info, key, ids)
        params = {"max_tokens": max_tokens, "ignore_eos": True} | self._rng.choice(styles)
        if self._info.encoder:
            return request(key, self._info.decoder_prompt, source=ids, **params)
        return request(key, ids, **params)

    def _serve(self, requests):
        heard = self._simulation.run(*requests)
        assert not any(heard[each.id].error for each in requests)


def _cut(tokens, longest):
    return [min(longest, left) for left in range(tokens, 0, -longest)]
