"""Steps that follow a plan for attention, on the Triton kernels, give what the reference back end gives."""

import random

import pytest

from tercet.ops import prefixes
from tercet.workers.step.attention_plan import CROSS, PrefixBuffers
from tests.checkpoints import tiny_checkpoint
from tests.core.simulation import request
from tests.gpu.scenarios import Worker
from tests.ops.test_triton import kernels
from tests.ops.test_triton_cudnn import UNIT, use_small_chunks
from tests.ops.test_triton_engine import without_waiting

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter is numpy, which remarks on each inf

ONE_LAYER = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
SMALL_BART = {"encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 1, "encoder_attention_heads": 1}
GREEDY = {"temperature": 0, "max_tokens": 2, "ignore_eos": True}


def tokens(count):
    return random.Random(count).choices(range(6, 380), k=count)


def check(model, requests, tolerance=1e-4, dtype="float32", **options):
    def generate(**backend):
        worker = Worker(model, without_waiting, **options | backend)
        heard = worker.serve(requests, num_speculative_tokens=options.get("num_speculative_tokens", 0))
        outputs = [pair for key in sorted(heard) for _, pairs in sorted(heard[key].tokens.items()) for pair in pairs]
        return worker, *zip(*outputs, strict=True)

    worker, ids, logprobs = generate(dtype=dtype)
    _, expected_ids, expected = generate(dtype="float32", ops_backend="reference", device="cpu")
    assert ids == expected_ids and logprobs == pytest.approx(expected, abs=tolerance)
    return worker


@pytest.fixture
def planned_groups(monkeypatch):
    """Those that had a plan in some step. Short prefixes count."""
    kernels()
    for name, value in {"KEY_UNIT": 32, "MIN_TASK_KEYS": 32, "MIN_BRANCH_SAVING": 1, "MIN_STEP_SAVING": 1}.items():
        monkeypatch.setattr(prefixes, name, value)  # float32 takes tiles of 32 keys
    groups, write = set(), PrefixBuffers.write

    def note(buffers, plans):
        groups.update(plans)
        write(buffers, plans)

    monkeypatch.setattr(PrefixBuffers, "write", note)
    return groups


@pytest.mark.parametrize("options", [{"num_speculative_tokens": 2}, {"enforce_eager": True}], ids=["graphs", "eager"])
def test_cache_hits_share_a_prefix(options, planned_groups):
    requests = [request(key, tokens(33) + [7 + key] * (1 + key % 2), **GREEDY) for key in range(4)]
    worker = check(tiny_checkpoint("llama", **ONE_LAYER), requests, max_num_batched_tokens=40, **options)
    assert planned_groups == {0}
    graphs = worker.runner.model_runner.graphs
    assert "enforce_eager" in options or any(shape.shared for shape in graphs.captured)


def test_samples_share_what_is_in_their_window(planned_groups):
    requests = [request(0, tokens(97), **GREEDY | {"temperature": 1, "seed": 1, "n": 4, "max_tokens": 1})]
    check(tiny_checkpoint("mistral", sliding_window=60, **ONE_LAYER), requests, max_num_batched_tokens=128)
    assert planned_groups == {0}


def test_beams_share_their_cross_attention(planned_groups):
    requests = [request(0, [], source=tokens(40), use_beam_search=True, best_of=3, max_tokens=2)]
    check(tiny_checkpoint("bart", **SMALL_BART), requests, max_num_batched_tokens=64, max_model_len=64)
    assert planned_groups == {CROSS}


def test_a_long_prompt_runs_on_cudnn_in_two_steps(monkeypatch):
    calls, length = use_small_chunks(monkeypatch), 5 * UNIT + 3
    model = tiny_checkpoint("llama", max_position_embeddings=8 * UNIT, head_dim=64, **ONE_LAYER)
    limits = {"max_num_batched_tokens": 3 * UNIT, "max_model_len": 6 * UNIT, "num_kv_blocks": UNIT}
    run = Worker.run

    def run_and_count(worker, step):
        before = len(calls)
        result = run(worker, step)
        in_steps.append(len(calls) - before)
        return result

    in_steps = []
    monkeypatch.setattr(Worker, "run", run_and_count)

    check(model, [request(0, tokens(length), **GREEDY)], 2e-2, "float16", enforce_eager=True, **limits)
    assert in_steps[0] and in_steps[1]
