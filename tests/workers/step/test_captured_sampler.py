"""The sampler's graphs, whose code runs here as it is, against the stages."""

import gc
import weakref

import pytest
import torch

from tercet.workers.sampling.captured import PlainDraw
from tercet.workers.sampling.sampler import Shaping
from tercet.workers.step.batch import Shape
from tests.core.simulation import request
from tests.workers.step.test_runner import Worker, prompts, restore_torch  # noqa: F401

PLAIN = [
    {"temperature": 0, "top_k": 3, "repetition_penalty": 9, "repeat_last_n": 0, "max_tokens": 14},
    {"temperature": 1, "max_tokens": 12},
    {"temperature": 0.7, "max_tokens": 10},
    {"temperature": 1, "top_k": 5, "n": 2, "max_tokens": 8},
    {"temperature": 1.3, "top_p": 0.8, "top_k": 10**6, "prompt_logprobs": 1, "max_tokens": 6},
    {"temperature": 0.9, "repetition_penalty": 3, "frequency_penalty": -2, "repeat_last_n": 4, "max_tokens": 6},
]
OTHERS = [{"mirostat_mode": 2, "max_tokens": 3}, {"temperature": 0.5, "temperature_last": True, "max_tokens": 4}]


def with_sampler_graphs(worker, monkeypatch):
    """Returns a list that gets the size and the shaping of each replay."""
    runner, replays, draw = worker.runner, [], PlainDraw.__call__

    def note(sampler, states, inputs, shaping):
        replays.append((len(states), shaping))
        return draw(sampler, states, inputs, shaping)

    monkeypatch.setattr(PlainDraw, "__call__", note)
    runner.ops.name = "as on a GPU"
    runner.ops.capture = lambda forward: forward
    shapes = [Shape(2, 2, decoding=True), Shape(9, 9, decoding=True), Shape(16, 10, decoding=False)]
    runner.allocate(worker.info.num_kv_blocks, worker.info.max_model_len, shapes)
    return replays


@pytest.mark.parametrize(("family", "drafts"), [("llama", 0), ("gemma4", 0), ("llama", 3)])
def test_plain_requests_get_the_same_bits_from_the_graphs(family, drafts, monkeypatch):
    worker = Worker(family, ops_backend="cpu", max_num_seqs=9, num_kv_blocks=64, num_speculative_tokens=drafts)
    worker.runner.sampler.num_tokens = 300  # the rest are then padding, for the graphs and the stages alike
    worker.runner.sampler._stages = [
        stage._replace(wanted=lambda params: True) if stage.apply.__name__ == "ban_padding" else stage
        for stage in worker.runner.sampler._stages
    ]
    styles = PLAIN + OTHERS
    requests = [
        request(key, ids * 3, seed=key, ignore_eos=True, **style)
        for key, (ids, style) in enumerate(zip(prompts([5, 1, 9, 2, 7, 6, 3, 4]), styles, strict=True))
    ]
    staged = worker.simulation(num_speculative_tokens=drafts).run(*requests)
    assert max(token for heard in staged.values() for token, _ in heard.tokens[0]) < 300

    replays = with_sampler_graphs(worker, monkeypatch)
    assert worker.simulation(num_speculative_tokens=drafts).run(*requests) == staged
    assert {size for size, _ in replays} == {2, 9}
    assert {shaping for _, shaping in replays} == set(Shaping)
    assert worker.runner.table.flat_history.max() < 380


def test_logits_that_are_not_finite_fail_only_their_own_request(monkeypatch):
    worker = Worker("llama", ops_backend="cpu", max_num_seqs=8, num_kv_blocks=64)
    requests = [request(key, ids, temperature=0, max_tokens=1) for key, ids in enumerate(prompts([4, 4, 4]))]
    healthy = worker.simulation().run(*requests)
    logits = worker.runner.model.logits
    # The second row is a real one, and the fourth is padding.
    worker.runner.model.logits = lambda states: logits(states).index_fill_(0, torch.tensor([1, 3]), torch.nan)
    replays = with_sampler_graphs(worker, monkeypatch)
    heard = worker.simulation().run(*requests)
    assert replays == [(9, Shaping.NONE)]
    assert "not finite" in heard[1].error.message
    assert (heard[0], heard[2]) == (healthy[0], healthy[2])


def test_graphs_end_as_soon_as_they_are_replaced(monkeypatch):
    """On a card they hold memory that the new pools were promised."""
    worker = Worker("llama", ops_backend="cpu", max_num_seqs=8, num_kv_blocks=64)
    with_sampler_graphs(worker, monkeypatch)
    runner = worker.runner
    old = [weakref.ref(each) for each in (runner._head.captured_sampler, runner.model_runner.graphs, runner.table)]
    gc.disable()
    try:
        runner.allocate(8, 32, [])
        assert [each() for each in old] == [None] * 3
    finally:
        gc.enable()
