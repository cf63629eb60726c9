"""Long prompts on cuDNN. Without a card, torch's attention for CPUs stands in for it, and all lengths are smaller."""

import logging
import random

import pytest
import torch
from msgspec.structs import replace

from tercet.ops.interface import Heads, LongPrompts, PromptChunk
from tests.ops.test_triton import HALF, ON_GPU, REFERENCE, assert_close, ints, kernels, paged, randn

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter is numpy, which remarks on each inf

HEADS = Heads(queries=4, kv=2, size=128) if ON_GPU else Heads(queries=2, kv=1, size=24)
UNIT = 1024 if ON_GPU else 16


def on_a_cpu(q, k, v, *, attn_bias, compute_log_sumexp, is_causal, scale):
    """With the shapes that torch declares for cuDNN's call."""
    meta = [each.to("meta") for each in (q, k, v)]
    declared = CUDNN(*meta, attn_bias, compute_log_sumexp, is_causal=is_causal, scale=scale)
    result, log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0, is_causal, scale=scale)
    return result.reshape(declared[0].shape), log_sums.reshape(declared[1].shape)


CUDNN = torch.ops.aten._scaled_dot_product_cudnn_attention


def use_small_chunks(monkeypatch):
    """Returns the list of the calls that are made, each as what torch keeps a plan for."""
    kernels()
    from tercet.ops.triton.attention import chunks, cudnn

    monkeypatch.setattr(chunks, "QUERY_SIZES", (2 * UNIT, UNIT))
    monkeypatch.setattr(chunks, "KEY_RUNS", (4 * UNIT, 2 * UNIT))
    monkeypatch.setattr(chunks, "SQUARE_UNIT", UNIT)
    monkeypatch.setattr(chunks, "SPEEDUPS", {256: 100})
    monkeypatch.setattr(chunks, "MIN_SAVING", 1)
    calls = []

    def note(q, k, v, **options):
        calls.append((q.shape, q.stride(), k.shape, k.stride(), v.stride(), options["is_causal"]))
        return (CUDNN if ON_GPU else on_a_cpu)(q, k, v, **options)

    monkeypatch.setattr(torch.ops.aten, "_scaled_dot_product_cudnn_attention", note)
    monkeypatch.setattr(cudnn, "GENERATIONS", range(8, 13))
    if not ON_GPU:
        monkeypatch.setattr(torch.backends.cuda, "can_use_cudnn_attention", lambda call: True)
    return calls


@pytest.fixture
def calls(monkeypatch):
    torch.manual_seed(0)
    return use_small_chunks(monkeypatch)


def prepared(max_length=10 * UNIT, **options):
    ops = kernels(HALF, **options)
    ops.prepare_long_prompts(HEADS, 16, 5 * UNIT, max_length)
    return ops


def planned(ops, layout):
    starts, ends, chunks = layout.query_starts.tolist(), layout.query_starts[1:].clone(), []
    for row, length in enumerate(layout.kv_lengths.tolist()):
        count = starts[row + 1] - starts[row]
        for chunk in ops.long_prompt_chunks(PromptChunk(row, starts[row], length - count, count), HEADS):
            chunks.append(chunk)
            ends[row] -= chunk.count
    return replace(layout, long_prompts=LongPrompts(chunks, ints(ends)))


def test_long_prompts_equal_the_reference_and_take_only_prepared_calls(calls):
    ops = prepared()
    prepared_calls = set(calls)
    sequences = [(1, 40), (4 * UNIT + 5, 10 * UNIT - 3), (3, 30), (2 * UNIT - 1, 2 * UNIT - 1), (UNIT, 3 * UNIT + 7)]
    q, cache, layout = paged(sequences, HALF, heads=HEADS.queries, kv_heads=HEADS.kv, head_size=HEADS.size)
    layout = planned(ops, layout)
    assert [chunk.count for chunk in layout.long_prompts.chunks] == [2 * UNIT, 2 * UNIT, 2 * UNIT - 1, UNIT]

    cases = [
        ({}, True),
        ({"sinks": 3 * randn(HEADS.queries), "window": 10 * UNIT}, True),
        ({"window": 3 * UNIT}, False),
        ({"cap": 1.5}, False),
        ({"bias": randn(HEADS.queries, 9)}, False),
    ]
    for options, uses_cudnn in cases:
        calls.clear()
        actual = ops.attention(q, cache, layout, 0.2, causal=True, **options)
        assert_close(actual, REFERENCE.attention(q, cache, layout, 0.2, causal=True, **options), HALF)
        assert bool(calls) == uses_cudnn and set(calls) <= prepared_calls


def no_mask(attend, q, k, v, scale, causal):
    return attend(q, k, v, scale, False)


def logs_in_base_2(attend, *arguments):
    result, log_sums = attend(*arguments)
    return result, log_sums * 1.4427


def no_plan(attend, *arguments):
    raise RuntimeError("cuDNN Frontend error: No execution plans support the graph.\nA trace")


@pytest.mark.parametrize("fault, cause", [(no_mask, "differs"), (logs_in_base_2, "differs"), (no_plan, "the graph.")])
def test_a_cudnn_that_fails_its_check_is_dropped(fault, cause, calls, monkeypatch, caplog):
    from tercet.ops.triton.attention import cudnn

    attend = cudnn.dense_attention
    monkeypatch.setattr(cudnn, "dense_attention", lambda *arguments: fault(attend, *arguments))
    with caplog.at_level(logging.WARNING):
        ops = prepared()
    assert caplog.messages[-1].endswith(cause)
    assert not ops.long_prompt_chunks(PromptChunk(0, 0, 0, 2 * UNIT), HEADS)


def test_deterministic_results_never_come_from_cudnn(calls):
    assert not prepared(deterministic=True).long_prompt_chunks(PromptChunk(0, 0, 0, 2 * UNIT), HEADS)
    assert not calls


@pytest.mark.parametrize("heads", [Heads(32, 8, 128), Heads(16, 8, 128), Heads(16, 4, 256)])
def test_a_few_shapes_serve_prompts_of_any_length_with_little_padding(heads):
    kernels()
    from tercet.ops.triton.attention.chunks import SPEEDUPS, calls_for, cut_prompt, trial_chunks

    ready = {call.shape for chunk in trial_chunks(heads, 8192, 32768) for call in calls_for(chunk)}
    assert len(ready) <= 18
    for position in range(0, 32000, 8192):  # the steps of one prompt
        prompt = PromptChunk(0, 0, position, min(8192, 32000 - position))
        assert list(cut_prompt(prompt, heads, ready)) == [prompt]

    rng, taken, offered = random.Random(0), 0, 0
    for _ in range(500):
        prompt = PromptChunk(0, 7, rng.randrange(24000), rng.randrange(1, 8193))
        end = prompt.count
        for chunk in cut_prompt(prompt, heads, ready):
            end -= chunk.count
            assert (chunk.first_token, chunk.position) == (7 + end, prompt.position + end) and end >= 0
            shapes = [call.shape for call in calls_for(chunk)]
            pairs = sum(queries * keys / (1 + causal) for queries, keys, causal in shapes)
            assert pairs < SPEEDUPS[heads.size] * chunk.count * (chunk.position + chunk.count / 2)
        taken, offered = taken + prompt.count - end, offered + prompt.count
    assert taken > 0.85 * offered
