"""The parts for experts in host memory."""

from functools import reduce

import numpy as np

from benchmarks.gpu_check.checks import SMALL_POOL, TOLERANCE
from tercet import SamplingParams
from tercet.frontend.outputs import accumulate
from tests.helpers import cores, workers

FEW_LAYERS = {"hf_overrides": {"num_hidden_layers": 3}}


def host_experts(bench):
    """Experts on the host against experts on the card: eager, replayed, streamed, and across a killed worker."""
    prompts = bench.prompts(bench.size([2500, 1, 17, 130, *range(20, 300, 40)], [5, 2]))
    params = SamplingParams(temperature=0, max_tokens=bench.size(60, 6), ignore_eos=True, logprobs=0)
    shared = {"dummy": True, "enable_return_routed_experts": True, "max_num_seqs": 16} | FEW_LAYERS | SMALL_POOL
    with bench.engine("experts", "float32", **shared) as llm:
        expected = [result.outputs[0] for result in llm.generate(prompts, params)]
    for options in [{"cpu_moe": True, "enforce_eager": True}, {"n_cpu_moe": 2, "stream_experts": True}]:
        with bench.engine("experts", "float32", **shared | options) as llm:
            for wanted, result in zip(expected, llm.generate(prompts, params), strict=True):
                _check_equal(wanted, result.outputs[0])
            (core,) = cores()
            stream = llm.stream(prompts[0], params)
            first = next(stream)
            workers(core)[0].kill()
            _check_equal(expected[0], reduce(accumulate, stream, first).outputs[0])
            assert llm.stats().worker_restarts == 1


def host_speed(bench):
    """Time the shape of Qwen3-30B-A3B in int8, with its experts in host memory."""
    with bench.engine("experts", bench.half, dummy=True, quantization="int8", cpu_moe=True, **SMALL_POOL) as llm:
        for name, requests, inputs, outputs in [
            ("one request", 1, 32, 128),
            ("eight", 8, 32, 64),
            ("prompt", 1, 4096, 1),
        ]:
            inputs, outputs = bench.size((inputs, outputs), (2, 2))
            params = SamplingParams(temperature=1, max_tokens=outputs, ignore_eos=True)
            seconds = bench.seconds(llm.generate, bench.prompts([inputs] * requests), params)
            bench.record(f"experts on the host, {name}, tokens/s", requests * max(inputs, outputs) / seconds)


def _check_equal(expected, actual):
    """Among thousands of choices of experts a few are ties, which rounding may decide either way."""
    assert actual.token_ids == expected.token_ids, "the tokens differ"
    error = abs(actual.cumulative_logprob - expected.cumulative_logprob) / len(actual.token_ids)
    assert error <= TOLERANCE, f"the logprobs differ by {error:.1e}"
    assert np.mean(np.sort(actual.routed_experts) == np.sort(expected.routed_experts)) > 0.99, "the experts differ"
