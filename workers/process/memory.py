"""How large the pools are, and so how long a sequence can be and how many can run."""

import logging
import math

import torch
from msgspec.structs import replace

from tercet.core.protocol.capacity import image_cache_capacity, most_blocks, most_output_tokens
from tercet.core.protocol.messages import EngineInfo
from tercet.core.protocol.params import TokenParams
from tercet.core.protocol.steps import NULL_BLOCK, Encode, Join, Step
from tercet.workers.device import free_memory
from tercet.workers.models.base import ModelSpec
from tercet.workers.step.graphs import graph_shapes
from tercet.workers.step.runner import Runner

log = logging.getLogger(__name__)

# A CPU's pool takes memory only as it is used, but the prefix cache comes to fill all of it. So it gets a share of
# what is free, and stops at a size that keeps the engine busy: the larger of these two.
CPU_POOL_SHARE = 0.5
CPU_POOL_TOKENS = 65_536
CPU_POOL_BYTES = 768 << 20
CPU_STATE_BYTES = 2 << 30  # the same for recurrent states, unless that is fewer than `AMPLE_STATES`
AMPLE_STATES = 64
STATE_SHARE = 0.5  # the most of the caches' memory that recurrent states take
GPU_HEADROOM_BYTES = 512 << 20  # for fragmentation, the smaller graphs, and kernels that load later


def block_bytes(runner: Runner) -> int:
    """Of a block of all layers. A stage without attention counts one byte."""
    values = runner.plan.token_values + (runner.proposer.token_values if runner.proposer else 0)
    return max(1, values * runner.config.block_size * runner.ops.kv_dtype.itemsize)


def with_pool_sizes(runner: Runner, info: EngineInfo, free_at_start: int | None) -> EngineInfo:
    """`info` with the sizes of the pools, and the limits that follow. `free_at_start` is from before the weights."""
    config, each, free = runner.config, block_bytes(runner), free_memory(runner.ops.device)
    if config.num_kv_blocks is not None:
        _check_fits(runner, config.num_kv_blocks, each, free, "KV blocks", "num_kv_blocks")
        room = None if free is None else free - config.num_kv_blocks * each
    elif runner.ops.device.type != "cpu":
        assert free_at_start is not None
        room = _gpu_pool_bytes(runner, info, free_at_start)
    else:
        sharing = config.num_workers * config.data_parallel_size  # they all see the same free memory
        room = None if free is None else int(free * CPU_POOL_SHARE) // sharing
    if runner.plan.is_recurrent:
        states = _num_states(runner, room)
        seqs = min(config.max_num_seqs, states - max(1, states // 4))  # the rest are for the prefix cache
        if seqs < config.max_num_seqs:
            log.info("max_num_seqs is lowered to %d, as there is room for %d recurrent states.", seqs, states)
        info = replace(info, num_states=states, max_num_seqs=seqs)
        room = None if room is None else room - (states + 1) * runner.plan.state_bytes
    info = replace(info, num_kv_blocks=config.num_kv_blocks or _num_blocks(runner, info, room))
    return replace(info, max_model_len=_usable_length(runner, info))


def _check_fits(runner: Runner, count: int, each: int, free: int | None, things: str, option: str) -> None:
    if free is not None and count * each > free:
        raise ValueError(
            f"{count:,} {things} need {count * each / 1e9:,.1f} GB, but {runner.ops.device} has {free / 1e9:,.1f} GB "
            f"free. Lower {option}."
        )


def _num_states(runner: Runner, room: int | None) -> int:
    config, each = runner.config, max(1, runner.plan.state_bytes)
    wanted = 2 * config.max_num_seqs
    if runner.ops.device.type == "cpu":
        wanted = min(wanted, CPU_STATE_BYTES // each)
    wanted = max(wanted, AMPLE_STATES)
    return wanted if room is None else max(2, min(wanted, int(room * STATE_SHARE) // each))


def _num_blocks(runner: Runner, info: EngineInfo, room: int | None) -> int:
    each = block_bytes(runner)
    cross = info.image_tokens if info.encoder == "image" else info.max_encoder_len
    context = math.ceil(most_blocks(1, info.max_model_len, 1, cross, info) / len(info.windows))
    busy = 4 * info.max_num_seqs * context
    if not runner.plan.depth:
        return busy
    if runner.ops.device.type != "cpu":
        assert room is not None
        return room // each - 1
    ample = CPU_POOL_BYTES // each
    if room is not None:
        ample = max(ample, CPU_POOL_TOKENS // info.block_size)
    wanted = max(context, min(ample, busy))
    return wanted if room is None else min(wanted, room // each)


def _longest_sequence(info: EngineInfo) -> int:
    cross = info.image_tokens if info.encoder == "image" else 1 if info.encoder else 0
    return most_output_tokens(1, 1, cross, replace(info, max_model_len=info.max_model_len + 1))


def _usable_length(runner: Runner, info: EngineInfo) -> int:
    """The model's context, lowered if the pool cannot hold it and the user did not insist."""
    fits = _longest_sequence(info)
    advice = "Raise num_kv_blocks or gpu_memory_utilization, or free some memory"
    if not fits:
        raise ValueError(f"The KV pool has no room for even one request. {advice}.")
    if fits < info.max_model_len:
        if runner.config.max_model_len is not None:
            raise ValueError(
                f"max_model_len is {info.max_model_len:,} but the KV pool holds {fits:,} tokens. {advice}."
            )
        log.warning(
            "max_model_len is lowered from %d to %d tokens, all that the KV pool holds.", info.max_model_len, fits
        )
    return fits


def _gpu_pool_bytes(runner: Runner, info: EngineInfo, free_at_start: int) -> int:
    """What is left once the largest graph exists and the heaviest step has run."""
    device, config, budget = runner.ops.device, runner.config, info.max_num_batched_tokens
    could_hold = _longest_sequence(
        replace(info, num_kv_blocks=torch.cuda.mem_get_info(device)[0] // block_bytes(runner))
    )
    length = min(info.max_model_len, info.max_model_len if info.whole_prompts else max(could_hold, budget + 1))
    runner.allocate(0, length, sorted(graph_shapes(runner.ops, config.max_num_seqs, budget))[-1:])
    torch.cuda.reset_peak_memory_stats(device)
    kept = profile_run(runner, budget) * image_cache_capacity(info)
    free, total = torch.cuda.mem_get_info(device)
    free -= torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device) + kept
    allowed = int(total * config.gpu_memory_utilization) - (free_at_start - free)
    torch.cuda.empty_cache()
    return min(allowed, free - GPU_HEADROOM_BYTES)


def profile_run(runner: Runner, budget: int) -> int:
    """Run the steps that take the most memory, all in the null block. Returns the bytes of a token of an image."""
    config, spec = runner.config, runner.model.spec
    encodes, cross = [], _longest_cross(spec)
    if spec.image_shape is not None:
        side = math.isqrt(spec.max_image_tokens) or 1
        pixels = bytes(4 * side * side * math.prod(spec.image_shape))
        encodes = [Encode(b"", [], pixels, _null_blocks(runner, cross), (side, side))]
    elif spec.encoder:
        encodes = [Encode(b"", [0] * cross, None, _null_blocks(runner, cross))] * math.ceil(budget / cross)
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
    if runner.model.pooler and runner.model.pooler.info.whole_prompts:
        longest = spec.max_model_len
    most = min(config.max_num_seqs, budget)
    for rows, length in ((min(most, math.ceil(budget / longest)), longest), (most, min(longest, budget // most))):
        seq_ids = list(range(rows))
        step = Step(
            joins=[null_join(runner, seq_id, [0] * length, params) for seq_id in seq_ids],
            encodes=encodes,
            seq_ids=seq_ids,
            starts=[0] * rows,
            counts=[length] * rows,
            samples=[min(length, 1 + (config.speculation.num_speculative_tokens if config.speculation else 0))] * rows,
            state_rows=[NULL_BLOCK] * rows * runner.plan.is_recurrent,
        )
        runner.sample(runner.forward(step)).finish()
    image = runner.encoders.embeddings.pop(b"", None)
    return 0 if image is None else image.states[0].nbytes


def null_join(runner: Runner, seq_id: int, prompt: list[int], params: TokenParams) -> Join:
    """A sequence that lies wholly in the null block, with the longest input that an encoder takes."""
    cross = _longest_cross(runner.model.spec)
    blocks, cross_blocks = _null_blocks(runner, len(prompt)), _null_blocks(runner, cross)
    slot = int(runner.config.takes_adapters)  # an empty one, which takes the same work
    return Join(seq_id, prompt, len(prompt), params, 0, None, 0, blocks, cross_blocks, cross, adapter_slot=slot)


def _longest_cross(spec: ModelSpec) -> int:
    return spec.image_tokens if spec.encoder == "image" else spec.max_encoder_len


def _null_blocks(runner: Runner, tokens: int) -> list[int]:
    return [NULL_BLOCK] * math.ceil(tokens / runner.config.block_size) * len(runner.plan.groups)
