"""For the dry run: experts in host memory, whole experts for each worker, and the experts that tokens took."""

import re
import tempfile
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import torch
import transformers
from msgspec.structs import replace

from tercet.ops.cpu import CpuOps
from tercet.ops.quantization import RUN, Quantized, QuantizedMatrix
from tercet.ops.triton import TritonOps
from tercet.workers.loader.tensors import Tensors
from tercet.workers.models.fit import WeightSizes
from tercet.workers.parallel import Parallel
from tercet.workers.process.pool_sizes import profile_run
from tests.checkpoints import tiny_checkpoint
from tests.core.simulation import request
from tests.gpu.pretend import PretendCard
from tests.gpu.scenarios import Worker
from tests.gpu.shapes import GPT_OSS_120B
from tests.workers.step.overlap import Overlapping

DEFAULTS = dict.fromkeys(["num_kv_blocks", "max_model_len", "max_num_batched_tokens"]) | {"max_num_seqs": 256}
HOST_BYTES = 96 << 30


def on_host(run, family, **options):
    """The host waits once in each layer that it computes, and nowhere else."""
    card, worker, columns = run(tiny_checkpoint(family), **options)
    moved = sum(layer.on_host for layer in worker.runner.model.expert_layers)
    assert moved and card.counts["host tasks"] == moved
    return columns


def results_are_not_held_back():
    """A step's result leaves before the host computes the next step."""
    card, held_back = PretendCard(), []
    with card.plugged_in():
        worker = Worker(tiny_checkpoint("mixtral"), None, dtype="bfloat16", cpu_moe=True)
        forward = worker.runner.forward
        worker.runner.forward = lambda step, running: held_back.append(running) or forward(step, running)
        simulation = Overlapping(worker.info, worker, lambda step: card.step())
        simulation.run(request(0, [7] * 9, max_tokens=9, ignore_eos=True))
    assert len(held_back) == 9 and not any(held_back)
    return "with two steps in flight, each result left before the next step began"


def streamed(sweep, model, **options):
    """Large steps leave the host nothing to compute, and meet no new kernel."""
    sizes = []
    with ExitStack() as stack:
        _spare_the_host(stack, sizes.append)
        line = sweep(model, cpu_moe=True, stream_experts=True, **options)
    assert 256 < max(sizes) < 48 * 128 // 8, max(sizes)
    return line


def as_second_worker(function, *arguments, **options):
    """Of two that have whole experts. It samples too, and what they would exchange is left out."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(Parallel, "start", lambda *_: Parallel(0, 2)))
        stack.enter_context(patch.object(Parallel, "share", partial(_share_of_second, Parallel.share)))
        stack.enter_context(patch.object(Parallel, "least", lambda _, count, device: count))
        for name in ("all_reduce", "all_gather", "broadcast"):
            stack.enter_context(patch.object(torch.distributed, name))
        return function(*arguments, tensor_parallel_size=2, enable_expert_parallel=True, **options)


def _share_of_second(share, count, unit=1):
    return share(Parallel(1, 2), count, unit)


def gpt_oss_120b(run, *, all_layers):
    """With the number of layers that the engine itself advises, or with all. The experts are MXFP4, as published."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        transformers.AutoConfig.for_model(**GPT_OSS_120B).save_pretrained(folder)
        stack.enter_context(patch.object(Tensors, "stacked", _mxfp4_stack))
        _spare_the_host(stack)
        stack.enter_context(patch.object(TritonOps, "graph_sizes", return_value=[256]))  # the others take only time
        start = partial(run, folder, gigabytes=24, load_format="dummy", **DEFAULTS)
        options = {"cpu_moe": True} if all_layers else {"n_cpu_moe": _advised_layers(start)}
        card, worker, columns = start(**options)
        info = worker.info
        with card.plugged_in():
            profile_run(worker.runner, info.max_num_batched_tokens)
    host = WeightSizes(info.weight_bytes, worker.runner.model.expert_layers).on_host
    sizes = card.peak, info.weight_bytes - host, info.kv_bytes, host
    peak, weights, kv, host = (f"{size / 2**30:.1f} GB" for size in sizes)
    return (
        f"{columns}   {options}: peak {peak}: weights {weights}, KV {kv}; {host} on the host; sequences of up to "
        f"{info.max_model_len:,} tokens"
    )


def _spare_the_host(stack, note_tokens=lambda tokens: None):
    """It has room for any model, and multiplies nothing."""
    stack.enter_context(patch("tercet.workers.device.available_memory", lambda: HOST_BYTES))
    stack.enter_context(patch.object(CpuOps, "pack_groups", _packing_one(CpuOps.pack_groups)))
    stack.enter_context(patch.object(CpuOps, "mix_experts", lambda ops, x, *_: note_tokens(len(x)) or x))


def _advised_layers(start):
    try:
        start()
    except ValueError as error:
        return int(re.search(r"would fit .* set n_cpu_moe to (\d+)", str(error))[1])
    raise AssertionError("The model fits by itself.")


def _mxfp4_stack(tensors, name, count, rows, columns, transposed=False):
    def read(first, end, device):
        codes = torch.zeros(end - first, columns, dtype=torch.uint8, device=device)
        scales = torch.zeros(end - first, columns // RUN, dtype=torch.bfloat16, device=device)
        return Quantized(encoding="fp4", codes=codes, scales=scales)

    return lambda index: QuantizedMatrix((rows, columns), read)


def _packing_one(pack_groups):
    """The C kernels pack the first expert, which then stands for all, so that this machine needs no room for them."""

    def pack(ops, count, group, **options):
        one = pack_groups(ops, 1, group, **options)
        return replace(one, data=one.data.expand(count, -1, -1), groups=count) if count > 1 else one

    return pack


def cases(run, sweep, sweep_model):
    yield "experts: on the host", lambda: on_host(run, "gpt_oss_mxfp4", cpu_moe=True)
    yield (
        "experts: host, fp8, eager",
        lambda: on_host(run, "mixtral", n_cpu_moe=1, quantization="fp8", enforce_eager=True),
    )
    yield "experts: host, with n-grams", lambda: run(tiny_checkpoint("qwen4_exp"), cpu_moe=True)[2]
    yield "experts: host, two steps", results_are_not_held_back
    yield "experts: whole", lambda: as_second_worker(run, tiny_checkpoint("deepseek_v3"))[2]
    yield "experts: whole, fp8", lambda: as_second_worker(run, tiny_checkpoint("qwen3_moe"), quantization="fp8")[2]
    yield "experts: whole, on the host", lambda: as_second_worker(on_host, run, "gemma4_moe", cpu_moe=True)
    reported = {"enable_return_routed_experts": True, "num_speculative_tokens": 2}
    yield "experts: reported", lambda: run(tiny_checkpoint("gemma4_moe"), **reported)[2]
    yield "sweep: experts, whole", lambda: as_second_worker(sweep, sweep_model, enable_return_routed_experts=True)
    narrow = sweep_model | {"moe_intermediate_size": 128, "hidden_size": 256}
    yield "sweep: experts, streamed", lambda: streamed(sweep, narrow, quantization="int8")
    yield "gpt-oss-120b: 24 GB, cpu_moe", lambda: gpt_oss_120b(run, all_layers=True)
    yield "gpt-oss-120b: 24 GB, as advised", lambda: gpt_oss_120b(run, all_layers=False)
