"""The parts that pass or fail."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import torch

from tercet import SamplingParams
from tests.helpers import cores, workers

TOLERANCE, TIE = 1e-3, 1e-4  # in float32: on a logprob, and between candidates that may be taken in either order
HALF_TOLERANCE = 3  # in 16 bits: times the error that transformers makes in the same type
SMALL_POOL = {"num_kv_blocks": 2048}  # so that these parts can share a card


def answers(bench):
    """The three processes against transformers, on the Qwen3-0.6B shape in 16 bits."""
    _check_against_transformers(bench, "qwen3", bench.half)


def kernels(bench):
    """Every kernel against the reference, with every encoding of quantised weights."""
    tests = [f"tests/ops/test_triton{name}.py" for name in ("", "_mixers", "_quantized", "_assembly", "_fp8")]
    tests += [
        "tests/ops/test_triton_prefixes.py",
        "tests/ops/test_triton_cudnn.py",
        "tests/ops/test_triton_kv_types.py",
        "tests/workers/models/test_expert_placement.py::test_the_kernels_read_nothing_of_another_worker_s_experts",
    ]
    _pytest(bench, bench.size(tests, [f"{tests[0]}::test_a_capture_follows_its_inputs"]))


def models(bench):
    """Every family and sampler stage on tiny checkpoints, in steps that never wait for the device."""
    _pytest(bench, ["tests/ops/test_triton_engine.py", "tests/workers/step/test_attention_plan.py"])


def engine(bench):
    """As `answers`, in float32 and for an encoder-decoder."""
    cases = [("t5", "float32"), ("qwen3", "float32"), ("t5", "float16")]
    for name, dtype in bench.size(cases, cases[:1]):
        _check_against_transformers(bench, name, dtype)


def graphs(bench):
    """Replayed steps against eager ones."""
    for name in bench.size(["t5", "qwen3"], ["t5"]):
        pairs = zip(_generate(bench, name, "float32", eager=True), _generate(bench, name, "float32"), strict=True)
        for eager, replayed in ((left.outputs[0], right.outputs[0]) for left, right in pairs):
            for a, b, want, got in zip(eager.token_ids, replayed.token_ids, eager.logprobs, replayed.logprobs):  # noqa: B905
                assert abs(want[a].logprob - got[b].logprob) <= TOLERANCE, f"{name}: eager {want}, replayed {got}"
                if a != b:
                    assert b in want and want[a].logprob - want[b].logprob <= TIE, f"{name}: eager {a}, replayed {b}"
                    break


def recovery(bench):
    """With `deterministic`, the same bits alone, in a crowd, and after the worker is killed."""
    prompts = bench.prompts(bench.size([700, *range(1, 1200, 60)], [5, 2]))
    params = SamplingParams(temperature=0.8, seed=1, max_tokens=bench.size(400, 5), ignore_eos=True, logprobs=0)

    def bits(results):
        return [entry for result in results for entry in result.outputs[0].logprobs]

    with bench.engine("qwen3", bench.half, deterministic=True, enable_prefix_caching=False, **SMALL_POOL) as llm:
        alone = bits(llm.generate(prompts[:1], params))
        in_a_crowd = bits(llm.generate(prompts, params)[:1])
        (core,) = cores()
        (worker,) = workers(core)
        stream = llm.stream(prompts[0], params)
        first = next(stream)
        worker.kill()
        despite_the_kill = bits([first, *stream])
        assert len(despite_the_kill) == params.max_tokens and llm.stats().worker_restarts == 1
    assert in_a_crowd == alone, "a crowd changed the result"
    assert despite_the_kill == alone, "the restart changed the result"


def _pytest(bench, tests):
    if find_spec("xdist") and not bench.small:  # most of the time goes to compiling
        tests = [*tests, "-n", str(min(14, os.cpu_count()))]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "", *tests]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)


def _generate(bench, name, dtype, eager=False):
    """Prompts in chunks beside decoding rows, which end one by one, so that steps fall through the buckets."""
    if (name, dtype, eager) not in bench.outputs:
        bench.rng.seed(name)
        prompts = bench.prompts(bench.size([1, 15, 16, 17, 130, 500, *range(20, 300, 20)], [3, 9, 20]))
        params = [
            SamplingParams(temperature=0, max_tokens=bench.size(8, 2) + index, ignore_eos=True, logprobs=5)
            for index in range(len(prompts))
        ]
        with bench.engine(name, dtype, enforce_eager=eager, max_num_batched_tokens=384, **SMALL_POOL) as llm:
            bench.outputs[name, dtype, eager] = llm.generate(prompts, params)
    return bench.outputs[name, dtype, eager]


def _check_against_transformers(bench, name, dtype):
    """transformers scores the engine's own tokens, so every position counts, even after a tie."""
    results, model = _generate(bench, name, dtype), bench.saved_model(name, "float32")
    exact = torch.cat([_logprobs(model, result) for result in results])
    entries = [entry for result in results for entry in result.outputs[0].logprobs]
    ids = torch.tensor([list(entry)[:5] for entry in entries])
    ours = torch.tensor([[item.logprob for item in entry.values()][:5] for entry in entries])
    tokens = torch.tensor([[token] for result in results for token in result.outputs[0].token_ids])
    error = (ours - exact.gather(1, ids)).abs().max().item()
    shortfall = (exact.amax(1, keepdim=True) - exact.gather(1, tokens)).max().item()
    tolerance, tie = TOLERANCE, TIE
    if dtype != "float32":
        model = bench.saved_model(name, dtype)
        rounded = torch.cat([_logprobs(model, result) for result in results])
        tolerance = tie = HALF_TOLERANCE * (rounded - exact).gather(1, ids).abs().max().item()
    print(f"  {name}, {dtype}: logprobs are off by {error:.1e} at most, and may be by {tolerance:.1e}", flush=True)
    assert error <= tolerance, f"{name}, {dtype}: the logprobs differ"
    assert shortfall <= tie, f"{name}, {dtype}: a token's logprob is {shortfall:.1e} under the best"


@torch.no_grad()
def _logprobs(model, result):
    generated = result.outputs[0].token_ids
    inputs = {"input_ids": result.prompt_token_ids + generated[:-1]}
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": result.encoder_prompt_token_ids, "decoder_input_ids": inputs["input_ids"]}
    logits = model(**{name: torch.tensor([ids], device=model.device) for name, ids in inputs.items()}).logits
    return logits[0, -len(generated) :].float().log_softmax(-1).cpu()
