"""How large the KV pool is, and so how long a sequence can be."""

import logging
import math

import numpy as np
import torch

from tercet.core.protocol.capacity import image_cache_capacity
from tercet.core.protocol.params import TokenParams
from tercet.core.protocol.steps import NULL_BLOCK, Encode, Join, Step
from tercet.workers.device import free_memory
from tercet.workers.step.graphs import graph_shapes
from tercet.workers.step.runner import Runner

log = logging.getLogger(__name__)

# A CPU's pool takes memory only as it is used, but the prefix cache comes to fill all of it. So it gets a share of
# what is free, and stops at a size that keeps the engine busy: the larger of these two.
CPU_POOL_SHARE = 0.5
CPU_POOL_TOKENS = 65_536
CPU_POOL_BYTES = 768 << 20
GPU_HEADROOM_BYTES = 512 << 20  # for fragmentation, the smaller graphs, and kernels that load later


def block_bytes(runner: Runner) -> int:
    spec = runner.model.spec
    values = spec.kv_layers * 2 * spec.kv_heads * runner.config.block_size * spec.head_size
    return values * runner.ops.kv_dtype.itemsize


def pool_blocks(runner: Runner, budget: int, free_at_start: int | None) -> int:
    """`budget` is the tokens of a step, and `free_at_start` the device's free bytes before the model loaded."""
    config, spec, each = runner.config, runner.model.spec, block_bytes(runner)
    free = free_memory(runner.ops.device)
    if config.num_kv_blocks is not None:
        if free is not None and config.num_kv_blocks * each > free:
            raise ValueError(
                f"{config.num_kv_blocks:,} KV blocks need {config.num_kv_blocks * each / 1e9:,.1f} GB, but "
                f"{runner.ops.device} has {free / 1e9:,.1f} GB free. Lower num_kv_blocks."
            )
        return config.num_kv_blocks
    if runner.ops.device.type != "cpu":
        assert free_at_start is not None
        return _gpu_pool_bytes(runner, budget, free_at_start) // each - 1
    cross = spec.image_tokens if spec.encoder == "image" else spec.max_encoder_len
    context = math.ceil(spec.max_model_len / config.block_size) + math.ceil(cross / config.block_size)
    ample = CPU_POOL_BYTES // each
    if free is not None:
        ample = max(ample, CPU_POOL_TOKENS // config.block_size)
    wanted = max(context, min(ample, 4 * config.max_num_seqs * context))
    if free is None:
        return wanted
    sharing = config.num_workers * config.data_parallel_size  # they all see the same free memory
    return min(wanted, int(free * CPU_POOL_SHARE) // sharing // each)


def usable_length(runner: Runner, num_blocks: int) -> int:
    """The model's context, lowered if the pool cannot hold it and the user did not insist."""
    spec, size = runner.model.spec, runner.config.block_size
    reserved = math.ceil(spec.image_tokens / size) if spec.encoder == "image" else 1 if spec.encoder else 0
    fits = (num_blocks - reserved) * size
    advice = "Raise num_kv_blocks or gpu_memory_utilization, or free some memory"
    if fits <= 0:
        raise ValueError(f"The KV pool has no room for even one request. {advice}.")
    if fits < spec.max_model_len:
        if runner.config.max_model_len is not None:
            raise ValueError(
                f"max_model_len is {spec.max_model_len:,} but the KV pool holds {fits:,} tokens. {advice}."
            )
        log.warning(
            "max_model_len is lowered from %d to %d tokens, all that the KV pool holds.", spec.max_model_len, fits
        )
    return min(fits, spec.max_model_len)


def _gpu_pool_bytes(runner: Runner, budget: int, free_at_start: int) -> int:
    """What is left once the largest graph exists and the heaviest step has run."""
    device, config = runner.ops.device, runner.config
    could_hold = torch.cuda.mem_get_info(device)[0] // block_bytes(runner) * config.block_size
    length = min(runner.model.spec.max_model_len, max(could_hold, budget + 1))
    runner.allocate(0, length, sorted(graph_shapes(runner.ops, config.max_num_seqs, budget))[-1:])
    torch.cuda.reset_peak_memory_stats(device)
    kept = profile_run(runner, budget)
    free, total = torch.cuda.mem_get_info(device)
    free -= torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device) + kept
    allowed = int(total * config.gpu_memory_utilization) - (free_at_start - free)
    torch.cuda.empty_cache()
    return min(allowed, free - GPU_HEADROOM_BYTES)


def profile_run(runner: Runner, budget: int) -> int:
    """Run the steps that take the most memory, all in the null block. Returns the bytes of a full image cache."""
    config, spec = runner.config, runner.model.spec

    def blocks(tokens: int) -> list[int]:
        return [NULL_BLOCK] * math.ceil(tokens / config.block_size)

    encodes, cross = [], spec.max_encoder_len
    if spec.image_shape is not None:
        cross = spec.image_tokens if spec.encoder else 0
        encodes = [Encode(b"", [], np.zeros(spec.image_shape, "<f4").tobytes(), blocks(cross))]
    elif spec.encoder:
        encodes = [Encode(b"", [0] * cross, None, blocks(cross))] * math.ceil(budget / cross)
    params = TokenParams(
        max_tokens=1,
        seed=0,
        temperature=0.5,
        top_p=0.9,
        typical_p=0.9,
        tfs=0.9,
        frequency_penalty=1,
        logprobs=config.max_logprobs,
        prompt_logprobs=config.max_logprobs,
    )
    longest = max(1, min(budget, spec.max_model_len - 1))
    most = min(config.max_num_seqs, budget)
    for rows, length in ((min(most, math.ceil(budget / longest)), longest), (most, min(longest, budget // most))):
        seq_ids = list(range(rows))
        step = Step(
            joins=[
                Join(s, [0] * length, length, params, 0, None, 0, blocks(length), blocks(cross), cross) for s in seq_ids
            ],
            encodes=encodes,
            seq_ids=seq_ids,
            starts=[0] * rows,
            counts=[length] * rows,
            samples=[min(length, 1 + config.num_speculative_tokens)] * rows,
        )
        runner.sample(runner.forward(step)).finish()
    image = runner.encoders.embeddings.pop(b"", None)
    return 0 if image is None else image.nbytes * image_cache_capacity(spec.image_tokens, budget, config.max_num_seqs)
