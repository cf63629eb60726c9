"""The real scheduler and the real runner in one process, on tiny checkpoints."""

import random

import msgspec
import pytest
import torch

from tercet import SamplingParams
from tercet.core.config import EngineConfig
from tercet.core.protocol.steps import StepResult
from tercet.testing import Reference
from tercet.workers.process import pool_sizes
from tercet.workers.process.startup import start_runner
from tercet.workers.step.batch import Shape
from tests.checkpoints import tiny_checkpoint
from tests.core.simulation import Simulation, request
from tests.sweeps import slow

DECODERS = ["llama", "mistral", "qwen2", "qwen3", "gpt2"]


@pytest.fixture(autouse=True)
def restore_torch():
    threads = torch.get_num_threads()
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


class Worker:
    def __init__(self, family=None, folder=None, **options):
        config = EngineConfig(model=folder or tiny_checkpoint(family), device="cpu", **options)
        self.runner, self.info = start_runner(config)

    def run(self, step):
        result = self.runner.sample(self.runner.forward(step)).finish()
        return msgspec.msgpack.decode(msgspec.msgpack.encode(result), type=StepResult)

    def hold(self, key, constraint):
        self.runner.sampler.constraints.hold(key, constraint).compiled.result()

    def load_adapter(self, load):
        return self.runner.load_adapter(load)

    def restarted(self):
        """As after a crash, nothing that earlier steps left is of any use."""
        pools = self.runner.model_runner.pools
        for tensor in (pools.kv[:, 1:], *pools.states):
            tensor.fill_(7)
        self.runner.model_runner.encoders.embeddings.clear()
        return self

    def simulation(self, info=None, **options):
        return Simulation(msgspec.structs.replace(self.info, **info or {}), self, **options)


def prompts(lengths, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(6, 380), k=length) for length in lengths]


def asked(family, key, ids, **params):
    return request(key, [], source=ids, **params) if family in ("t5", "bart") else request(key, ids, **params)


@pytest.mark.parametrize("backend", ["cpu", slow("reference")])
@pytest.mark.parametrize("family", DECODERS)
def test_staggered_prompts_of_mixed_lengths_equal_transformers(family, backend):
    simulation = Worker(family, ops_backend=backend, max_num_batched_tokens=48).simulation()
    inputs = prompts([1, 15, 16, 17, 130, 47, 200])
    for key, ids in enumerate(inputs):
        simulation.add(request(key, ids, temperature=0, max_tokens=20))
        simulation.advance(key % 4)
    heard = simulation.run()
    expected = Reference(tiny_checkpoint(family)).generate(inputs, SamplingParams(max_tokens=20, logprobs=0))
    for key, result in enumerate(expected):
        output, (tokens, logprobs) = result.outputs[0], zip(*heard[key].tokens[0], strict=True)
        assert list(tokens) == output.token_ids
        assert logprobs == pytest.approx([e[t].logprob for e, t in zip(output.logprobs, tokens, strict=True)], abs=1e-3)


@pytest.mark.parametrize("family", ["llama", slow("mistral"), slow("gpt2"), "t5", slow("bart")])
def test_results_are_bit_identical_whatever_else_happens(family):
    worker = Worker(family, ops_backend="cpu", num_speculative_tokens=5)
    styles = [
        {"temperature": 0, "prompt_logprobs": 2},
        {"temperature": 0.9, "top_p": 0.9, "top_k": 50, "n": 2, "frequency_penalty": 0.5},
        {"use_beam_search": True, "best_of": 3, "n": 2},
        {"mirostat_mode": 2},
        {"temperature": 0, "allowed_token_ids": [7, 8]},
        {"temperature": 1, "allowed_token_ids": [7, 8], "repetition_penalty": 1.2},
    ]
    inputs = prompts([70, 33, 48, 5, 97, 16] * 2)
    requests = [
        asked(family, key, ids, max_tokens=24, ignore_eos=True, seed=key, **styles[key * 7 // 6 % 6])
        for key, ids in enumerate(inputs)
    ]
    alone = {each.id: worker.simulation().run(each)[each.id] for each in requests}
    assert all(heard.error is None for heard in alone.values())

    crowd = worker.simulation()
    assert crowd.run(*requests) == alone
    again = crowd.run(*(msgspec.structs.replace(each, id=str(each.id)) for each in requests))
    assert {key: again[str(key)] for key in alone} == alone
    assert crowd.counts["cache_hits"] > 200

    assert worker.simulation({"max_num_batched_tokens": 7}).run(*requests) == alone
    cramped = worker.simulation({"num_kv_blocks": 16, "max_num_batched_tokens": 33})
    assert cramped.run(*requests) == alone
    assert cramped.scheduler.queues.num_preemptions > 0
    drafting = worker.simulation(num_speculative_tokens=5)
    assert drafting.run(*requests) == alone
    assert 0 < drafting.counts["accepted_draft_tokens"] < drafting.counts["draft_tokens"]
    assert Worker(family, ops_backend="cpu", enforce_eager=True, block_size=32).simulation().run(*requests) == alone


def test_prompt_logprobs_do_not_depend_on_where_chunks_end():
    worker = Worker("llama")
    for ids in prompts([31, 32, 33, 300]):
        scoring = request(0, ids, max_tokens=0, prompt_logprobs=3)
        whole = worker.simulation({"max_num_batched_tokens": 512}).run(scoring)[0]
        assert len(whole.scores) == len(ids) - 1 and not whole.tokens
        assert worker.simulation({"max_num_batched_tokens": 32}).run(scoring)[0] == whole


def test_padded_rows_in_fixed_buffers_change_no_token(monkeypatch):
    requests = [
        asked("t5", key, ids, temperature=0, max_tokens=3 + 2 * key) for key, ids in enumerate(prompts([9] * 6))
    ]
    plain = Worker("t5", ops_backend="reference").simulation().run(*requests)
    monkeypatch.setattr("tercet.ops.Ops.graph_sizes", lambda self, most: [2, 8])
    worker = Worker("t5", ops_backend="reference")
    padded = worker.simulation().run(*requests)
    assert sorted(shape.tokens for shape in worker.runner.model_runner.graphs.captured) == [2, 8]
    for key, heard in plain.items():
        assert [token for token, _ in padded[key].tokens[0]] == [token for token, _ in heard.tokens[0]]


@pytest.mark.parametrize("family", ["mistral", "qwen3", "bart"])
def test_padded_steps_with_prompts_and_drafts_equal_eager_ones(family):
    styles = [{"prompt_logprobs": 1}, {"allowed_token_ids": [7, 8]}, {"n": 2, "temperature": 1, "seed": 1}]
    requests = [
        asked(family, key, ids, **{"temperature": 0, "max_tokens": 9, "logprobs": 0} | styles[key % 3])
        for key, ids in enumerate(prompts([70, 3, 21, 9, 40, 1]))
    ]
    drafts = {"speculative_config": {"model": tiny_checkpoint(family)} if family == "qwen3" else {"method": "ngram"}}
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 24, "max_model_len": 96}
    worker = Worker(family, ops_backend="cpu", enforce_eager=True, **sizes, **drafts)
    eager = worker.simulation(num_speculative_tokens=3).run(*requests)
    runner, shapes = worker.runner, [Shape(2, 2, True), Shape(4, 4, False), Shape(24, 5, False)]
    runner.config = msgspec.structs.replace(runner.config, enforce_eager=False)
    runner.ops.capture = lambda forward: forward  # as on a GPU, every step then reads the fixed buffers
    runner.allocate(worker.info.num_kv_blocks, worker.info.max_model_len, shapes)
    padded = worker.simulation(num_speculative_tokens=3)
    assert padded.run(*requests) == eager and padded.counts["accepted_draft_tokens"]
    assert runner.model_runner.graphs.captured.keys() == set(shapes)


@pytest.mark.parametrize("family", ["llama", "t5", "idefics3"])
def test_the_rehearsal_of_the_heaviest_step_needs_only_the_null_block(family):
    runner = Worker(family, max_num_seqs=8, num_speculative_tokens=2).runner
    runner.allocate(0, runner.model.spec.max_model_len, [])
    assert (pool_sizes.profile_run(runner, 600) > 0) == (family == "idefics3")


def test_a_worker_keeps_no_more_image_embeddings_than_it_made_room_for(monkeypatch):
    monkeypatch.setattr("tercet.core.protocol.capacity.IMAGE_CACHE_TOKENS", 30)
    worker = Worker("idefics3", max_num_seqs=1, max_num_batched_tokens=8)
    info, simulation = worker.info, worker.simulation()
    for key in range(6):
        pixels = torch.full(info.image_shape, key / 100).numpy().tobytes()
        simulation.run(request(key, [info.image_token_id] * info.image_tokens + [7], images=[pixels], max_tokens=1))
    assert [len(image.states) for image in worker.runner.model_runner.encoders.embeddings.values()] == [9, 9, 9]


def test_a_model_that_cannot_be_captured_is_refused_at_start(monkeypatch):
    model_class = type(Worker("llama", num_kv_blocks=32).runner.model)
    embed = model_class.embed
    monkeypatch.setattr(model_class, "embed", lambda self, batch: embed(self, batch) * 2)
    with pytest.raises(ValueError, match=r"aten\.mul.*capturable = False"):
        Worker("llama", num_kv_blocks=32, ops_backend="cpu")
    eager = Worker("llama", num_kv_blocks=32, ops_backend="cpu", enforce_eager=True)
    assert len(eager.simulation().run(request(0, [7], max_tokens=3, ignore_eos=True))[0].tokens[0]) == 3


def test_the_context_is_lowered_to_the_pool_unless_it_was_asked_for(caplog):
    worker = Worker("llama", num_kv_blocks=8)
    assert worker.info.max_model_len == worker.runner.table.history.shape[1] == 128
    assert "lowered from 512 to 128" in caplog.text
    with pytest.raises(ValueError, match="max_model_len is 200 but the KV pool holds 128"):
        Worker("llama", num_kv_blocks=8, max_model_len=200)
    with pytest.raises(ValueError, match=r"GB free\. Lower num_kv_blocks"):
        Worker("llama", num_kv_blocks=10**10)
