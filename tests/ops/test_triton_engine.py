"""The engine on the Triton kernels: on a GPU if there is one, else under Triton's interpreter."""

import contextlib
import itertools
import random

import pytest
import torch

from tercet import LLM, SamplingParams
from tercet.testing import Reference, check_outputs_equal
from tercet.workers.step.graphs import Graphs
from tests import pooling_checkpoints
from tests.checkpoints import CORPUS, tiny_checkpoint
from tests.core.simulation import Simulation, request
from tests.gpu.scenarios import CHECKPOINTS, SAMPLERS, Worker, adapter_styles, requests_for, vector_requests
from tests.ops.test_triton import kernels
from tests.sweeps import slow

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter is numpy, which remarks on each inf

ON_GPU = torch.cuda.is_available()
needs_a_card = pytest.mark.skipif(not ON_GPU, reason="There is no GPU, and only there can a step wait for one.")
OPTIONS = {"ops_backend": "triton", "dtype": "float32", "num_kv_blocks": 32, "max_model_len": 128, "max_num_seqs": 4}


@pytest.fixture(autouse=True)
def _back_end():
    kernels()


def prompts(*lengths):
    rng = random.Random(0)
    return [rng.choices(range(6, 380), k=length) for length in lengths]


@pytest.mark.parametrize(
    "family, settings", [pytest.param("qwen3", {}, marks=pytest.mark.fresh), slow("flan-t5", {"num_heads": 2})]
)
def test_three_processes_equal_transformers(family, settings, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # the worker must see to that itself
    model, inputs = tiny_checkpoint(family, **settings), ["Hello", CORPUS[:90], CORPUS[110:140]]
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=2)
    with LLM(model, max_num_batched_tokens=24, **OPTIONS) as llm:
        actual = llm.generate(inputs, params)
    check_outputs_equal(Reference(model).generate(inputs, params), actual, tolerance=1e-3, tie=1e-4)


@contextlib.contextmanager
def without_waiting(step):
    """On a GPU, a step that waits for the device before its results are fetched is an error."""
    with contextlib.ExitStack() as stack:
        if ON_GPU and step is not None:  # an adapter that needs more room has the graphs captured again, which waits
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


def check_against_the_reference_back_end(model, styles=({}, {}, {}), **options):
    def generate(**backend):
        worker = Worker(model, without_waiting, dtype="float32", **options | backend)
        drafts = options.get("num_speculative_tokens", 0)
        heard = worker.serve(requests_for(worker.info, styles), num_speculative_tokens=drafts)
        outputs = [pairs for key in sorted(heard) for _, pairs in sorted(heard[key].tokens.items())]
        return zip(*itertools.chain(*outputs), strict=True)

    tokens, logprobs = generate()
    expected_tokens, expected = generate(ops_backend="reference", device="cpu")
    assert tokens == expected_tokens and logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", CHECKPOINTS if ON_GPU else ["qwen3_next"])
def test_a_family_generates_as_on_the_reference_back_end(family):
    styles = [{}] * 3 if ON_GPU else [{"max_tokens": 2}]
    check_against_the_reference_back_end(CHECKPOINTS[family](), styles)


def test_the_samplers_graphs_draw_as_the_reference_back_end():
    """Requests end one by one, so the graphs with top-p, with a temperature and with neither all run."""
    styles = [
        {"temperature": 1, "max_tokens": 4},
        {"temperature": 0.7, "max_tokens": 2},
        {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "max_tokens": 1},
    ]
    model = tiny_checkpoint("llama", num_hidden_layers=1)
    check_against_the_reference_back_end(model, [style | {"seed": 1} for style in styles], max_num_batched_tokens=64)


@pytest.mark.parametrize("family", ["llama", "qwen2", "flan-t5"] if ON_GPU else ["llama"])
def test_adapters_generate_as_on_the_reference_back_end(family):
    model = tiny_checkpoint(family, **{} if ON_GPU else {"num_hidden_layers": 1})
    styles = [style | {"max_tokens": 8 if ON_GPU else 2} for style in adapter_styles(model)]
    check_against_the_reference_back_end(model, styles, enable_lora=True)


@needs_a_card
@pytest.mark.parametrize("styles, options", [(SAMPLERS, {}), ([{"max_tokens": 60}] * 3, {"num_speculative_tokens": 2})])
def test_no_sampler_stage_or_draft_waits_for_the_card(styles, options):
    check_against_the_reference_back_end(tiny_checkpoint("llama"), styles, skip_tokenizer_init=False, **options)


@needs_a_card
@pytest.mark.parametrize("draft", ["llama", "gemma4"])
def test_a_draft_model_does_not_wait_for_the_card(draft):
    drafts = {"speculative_config": {"model": tiny_checkpoint(draft)}, "num_speculative_tokens": 2}
    styles = [{"max_tokens": 12}, {"max_tokens": 12, "temperature": 0.8, "seed": 1}, {}]
    check_against_the_reference_back_end(tiny_checkpoint("llama"), styles, skip_tokenizer_init=False, **drafts)


@needs_a_card
@pytest.mark.parametrize("family", ["qwen3_5", "granite", "lfm2"])
def test_a_hybrid_takes_drafts_back_without_waiting_for_the_card(family):
    model = tiny_checkpoint(family)
    drafts = {"speculative_config": {"model": model}, "num_speculative_tokens": 3}
    banned = {"bad_token_ids": [[token] for token in range(6, 380, 2)]}  # which the draft model does not see
    styles = [banned | {"max_tokens": 40}]
    check_against_the_reference_back_end(model, styles, skip_tokenizer_init=False, **drafts)


@needs_a_card
@pytest.mark.parametrize("name", pooling_checkpoints.CHECKPOINTS)
def test_a_pooling_model_does_not_wait_for_the_card(name):
    def vectors(**backend):
        worker = Worker(pooling_checkpoints.CHECKPOINTS[name](), without_waiting, dtype="float32", **backend)
        heard = worker.serve(vector_requests(worker.info))
        return torch.frombuffer(bytearray().join(heard[key].vector for key in sorted(heard)), dtype=torch.float32)

    torch.testing.assert_close(vectors(), vectors(ops_backend="reference", device="cpu"), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "family, settings",
    [
        ("mistral", {"num_key_value_heads": 1}),
        slow("bart", {"decoder_attention_heads": 1, "encoder_attention_heads": 1}),
    ],
)
def test_padded_steps_in_fixed_buffers_equal_eager_ones(family, settings, monkeypatch):
    model, replayed, forward = tiny_checkpoint(family, **settings), [], Graphs.forward

    def count_rows(graphs, rows, shape):
        replayed.append(len(rows.seq_ids))
        return forward(graphs, rows, shape)

    monkeypatch.setattr(Graphs, "forward", count_rows)
    styles = [
        {"temperature": 0, "max_tokens": 2},
        {"temperature": 0.8, "top_p": 0.9, "seed": 1, "repetition_penalty": 1.2, "max_tokens": 3},
        {"temperature": 0, "logprobs": 2, "max_tokens": 3},
        {"temperature": 0, "max_tokens": 4},
    ]

    def generate(**options):
        with torch.no_grad():
            worker = Worker(model, without_waiting, **OPTIONS | options, max_num_batched_tokens=256)
            simulation = Simulation(worker.info, worker)
            for key, (ids, style) in enumerate(zip(prompts(30, 2, 15, 9), styles, strict=True)):
                simulation.add(
                    request(key, [], source=ids, **style) if family == "bart" else request(key, ids, **style)
                )
            heard = simulation.run()
        return zip(*(pair for key in range(len(styles)) for pair in heard[key].tokens[0]), strict=True)

    tokens, logprobs = generate(enforce_eager=True)
    assert not replayed
    padded_tokens, padded_logprobs = generate()
    assert replayed[-3:] == [4, 3, 1]  # the row of padding in the second was a real one in the first
    assert padded_tokens == tokens
    assert padded_logprobs == pytest.approx(logprobs, abs=1e-4)
