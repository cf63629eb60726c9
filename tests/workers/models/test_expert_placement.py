"""Experts in host memory, and whole experts for each worker. Triton's interpreter stands for the card."""

import contextlib
import json
from unittest.mock import Mock, patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tercet.core.config import EngineConfig
from tercet.ops import Ops, Router, attach_host, host
from tercet.ops.cpu.weights import PackedGroups
from tercet.workers.layers.builder import ExpertLayer
from tercet.workers.layers.experts import Experts
from tercet.workers.layers.modules import Context
from tercet.workers.models import fit
from tercet.workers.parallel import Parallel
from tests.checkpoints import tiny_checkpoint
from tests.ops.quantized import random_fp8, random_matrix
from tests.ops.test_triton import DEVICE, HALF, REFERENCE, assert_close, kernels, randn
from tests.published import NEMOTRON
from tests.workers.model_driver import PROMPTS, Driver, load
from tests.workers.step.test_runner import Worker, restore_torch  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter is numpy, which remarks on each inf

GB = 10**9
NO_CONTEXT = Context(torch.empty(0), ())


def expert_branches(model):
    branches = [getattr(branch, "experts", branch) for layer in model.stack.layers for branch in layer]
    return [branch for branch in branches if isinstance(branch, Experts)]


def last_experts(family, backend, parallel=None, **options):
    return expert_branches(load(tiny_checkpoint(family), backend, parallel=parallel, **options)[0])[-1]


def test_a_model_with_experts_on_the_host_gives_the_plain_states():
    kernels()
    folder, prompts = tiny_checkpoint("mixtral"), [PROMPTS[1][:2]]
    model, ops = load(folder, "triton", n_cpu_moe=1)
    assert [isinstance(branch.into, PackedGroups) for branch in expert_branches(model)] == [True, False]
    ours, plain = (Driver(*loaded, prompts).states([range(2)]) for loaded in [(model, ops), load(folder)])
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss_mxfp4"])
def test_the_host_takes_a_large_step_in_parts_and_skips_padding(family, monkeypatch):
    kernels()
    monkeypatch.setattr(host, "BUFFER_TOKENS", 2)
    x = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    on_host, plain = last_experts(family, "triton", cpu_moe=True), last_experts(family, "cpu")
    result = on_host(x, NO_CONTEXT)
    torch.testing.assert_close(result, plain(x, NO_CONTEXT), atol=1e-4, rtol=1e-4)
    on_host.shared = plain.shared = None
    with on_host.ops.real_tokens(1):
        padded = on_host(x, NO_CONTEXT)
    torch.testing.assert_close(padded[:1], plain(x[:1], NO_CONTEXT), atol=1e-4, rtol=1e-4)
    assert not padded[1:].any()


def test_the_host_gives_a_token_the_same_bits_alone_and_in_a_crowd(monkeypatch):
    """That is its part in the promise of `deterministic`."""
    kernels()
    monkeypatch.setattr(host, "BUFFER_TOKENS", 16)
    branch = last_experts("gpt_oss_mxfp4", "triton", cpu_moe=True)
    x, scores = torch.randn(21, 64), torch.randn(21, branch.into.groups)

    def mixed(rows):
        return branch._mix(x[rows], Ops.route(branch.ops, scores[rows], branch.router))

    assert torch.equal(mixed(slice(None)), torch.cat([mixed(slice(row, row + 1)) for row in range(21)]))


def test_experts_on_the_host_may_be_narrower_than_their_router(tmp_path):
    kernels()
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "moe_latent_size": 16}
    layers = {"hybrid_override_pattern": "*E", "num_hidden_layers": 2, "moe_shared_expert_intermediate_size": 8}
    (tmp_path / "config.json").write_text(json.dumps(NEMOTRON | experts | layers))
    on_host, plain = (
        expert_branches(load(tmp_path, backend, load_format="dummy", cpu_moe=backend == "triton")[0])[-1]
        for backend in ("triton", "cpu")
    )
    x, stream = torch.randn(2, plain.into.in_features), torch.randn(2, plain.scores.weight.in_features)
    assert x.shape != stream.shape
    ours, expected = (branch(x, NO_CONTEXT, routed_by=stream) for branch in (on_host, plain))
    assert (ours - expected).norm() < 1e-4 * expected.norm()


def test_a_large_step_sends_the_experts_to_the_card(monkeypatch):
    kernels()
    monkeypatch.setattr(host, "MIN_STREAM_TOKENS", 2)
    monkeypatch.setattr(host, "STREAM_TOKENS_PER_EXPERT", 1)
    x = torch.randn(2, 64, generator=torch.Generator().manual_seed(0))
    streaming = last_experts("gpt_oss_mxfp4", "triton", n_cpu_moe=2, stream_experts=True)
    with patch.object(streaming.host, "mix_experts", wraps=streaming.host.mix_experts) as on_host:
        torch.testing.assert_close(
            streaming(x[:1], NO_CONTEXT), last_experts("gpt_oss_mxfp4", "cpu")(x[:1], NO_CONTEXT)
        )
        expected = last_experts("gpt_oss_mxfp4", "reference")(x, NO_CONTEXT)
        torch.testing.assert_close(streaming(x, NO_CONTEXT), expected, atol=1e-4, rtol=1e-4)
    assert on_host.call_count == 1


class FakeGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats torch's operations on the memory of their capture, and nothing else."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if not function.is_view:
            self.calls.append((function, arguments, options or {}, result))
        return result

    def replay(self):
        for function, arguments, options, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(function(*arguments, **options)), strict=True):
                old.copy_(new)

    def pool(self):
        return None


def test_a_captured_step_is_cut_where_the_host_computes(monkeypatch):
    ops = type(kernels())(torch.device("cpu"), torch.float32)
    attach_host(ops)
    ops.host.prepare(hidden=4, count=1)
    x, calls = torch.zeros(3, 4), []

    def on_host(inputs, routes):
        calls.append(len(inputs))
        return inputs.cumsum(1) * routes.weights

    def forward():
        y = x + 1
        for _ in range(2):
            routes = Ops.route(ops, y, Router(count=1, normalize=False))
            y = y + ops.host.mix_experts(y, routes, on_host)
        return y

    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeGraph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, *_, **__: graph)
    with patch.object(ops, "device", torch.device("meta")):
        replay = ops.capture(forward)
    for real in (3, 2):
        x.normal_()
        expected = forward()[:real]
        calls.clear()
        with ops.real_tokens(real):
            assert torch.equal(replay()[:real], expected)
        assert calls == [real, real]


@pytest.mark.parametrize(
    ("family", "backend", "workers", "options"),
    [
        ("deepseek_v3", "reference", 2, {}),
        ("qwen3_5_moe", "cpu", 4, {}),
        ("gpt_oss_mxfp4", "cpu", 2, {}),
        ("gpt_oss", "triton", 2, {"cpu_moe": True}),
    ],
)
def test_workers_with_whole_experts_add_up_to_one_worker(family, backend, workers, options, monkeypatch):
    kernels()
    monkeypatch.setattr(Parallel, "sum", lambda _, partial: partial)
    whole = last_experts(family, "cpu")
    shares = [
        last_experts(family, backend, Parallel(rank, workers), enable_expert_parallel=True, **options)
        for rank in range(workers)
    ]
    assert {(share.into.groups, share.down.in_features) for share in shares} == {
        (whole.into.groups // workers, whole.down.in_features)
    }
    for tokens in (1, 4):
        x = torch.randn(tokens, 64, generator=torch.Generator().manual_seed(tokens))
        total = sum(share(x, NO_CONTEXT) for share in shares)
        torch.testing.assert_close(total, whole(x, NO_CONTEXT), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "tokens"), [(None, 1), ("awq", 3), ("fp8", 3)])
def test_the_kernels_read_nothing_of_another_worker_s_experts(name, tokens):
    torch.manual_seed(0)
    ops, x = kernels(HALF), randn(tokens, 128, dtype=HALF)
    experts = torch.tensor([[3, 1], [0, 4], [2, 3]], dtype=torch.int32, device=DEVICE)[:tokens]
    weights = randn(tokens, 2).abs()

    def matrices(rows, inputs):
        make = {None: lambda *shape: randn(*shape) / 8, "fp8": random_fp8}.get(name, lambda *s: random_matrix(name, *s))
        return [(make(rows, inputs), randn(rows)) for _ in range(2)]

    def mix(ops):
        held = ops.pack_groups(2, into.__getitem__, gated=True), ops.pack_groups(2, down.__getitem__)
        return ops.mix_held_experts(x.to(ops.dtype), *held, ops.given_routes(experts, weights, 5), "silu", first=2)

    into, down = matrices(64, 128), matrices(64, 32)
    with fresh_memory_holds_nan():
        ours = mix(ops)
    expected = mix(REFERENCE)
    if name == "fp8":  # the reference does not round its inputs
        assert (ours - expected).norm() < 0.05 * expected.norm()
    else:
        assert_close(ours, expected, HALF)
    assert not ours[1:2].any()


@contextlib.contextmanager
def fresh_memory_holds_nan():
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public function imports torch's compiler
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("family", "backend", "options", "message"),
    [
        ("mixtral", "cpu", {"cpu_moe": True}, "runs all of it on the CPU"),
        ("llama", "triton", {"n_cpu_moe": 1}, "are for models with experts"),
        ("deepseek_v3", "triton", {"n_cpu_moe": 1}, "first 1 layers have no experts"),
        ("mixtral", "cpu", {"enable_expert_parallel": True, "parallel": Parallel(0, 8)}, "each of the 8 workers"),
    ],
)
def test_an_option_that_could_not_act_is_refused(family, backend, options, message):
    kernels()
    with pytest.raises(ValueError, match=message):
        load(tiny_checkpoint(family), backend, **options)


@pytest.mark.parametrize(
    ("rest", "moved", "host_free", "message"),
    [
        (4, 0, 64, "would fit with 32.0 GB of its experts in host memory: set n_cpu_moe to 17,"),
        (4, 5, 64, "need 42.0 GB but meta has 24.0 GB free. It would fit .* n_cpu_moe to 17,"),
        (4, 0, 20, "free. Try a quantised"),
        (22, 0, 64, "free. Try a quantised"),
        (4, 24, 40, "need 46.0 GB of host memory, which has 40.0 GB free"),
    ],
)
def test_a_model_that_does_not_fit_is_told_how_many_layers_to_move(rest, moved, host_free, message, monkeypatch):
    """The first layer has no experts. The card has 24 GB, of which 21.6 may be used."""
    layers = [ExpertLayer(number, 2 * GB, 0, number < moved, 128, 4) for number in range(1, 24)]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (24 * GB, 24 * GB))
    monkeypatch.setattr("tercet.workers.device.available_memory", lambda: host_free * GB)
    sizes = fit.WeightSizes((rest + 2 * len(layers)) * GB, layers)
    with pytest.raises(ValueError, match=message):
        fit.check_fit(Ops(torch.device("meta"), torch.float32), EngineConfig(model=""), sizes, quantized=False)


def test_a_draft_model_that_does_not_fit_is_not_told_to_move_its_experts(monkeypatch):
    draft = {"model": tiny_checkpoint("mixtral")}
    monkeypatch.setattr(fit, "free_memory", Mock(side_effect=[GB, GB, 0]))  # for the model, its host, and the draft
    with pytest.raises(ValueError, match=r"free\. They are the draft model's\. Try a smaller one"):
        Worker("qwen3", speculative_config=draft)
