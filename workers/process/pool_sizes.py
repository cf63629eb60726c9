"""How large the pools are, and so how long a sequence can be and how many can run."""

import logging
import math

import torch
from msgspec.structs import replace

from tercet.core.protocol.capacity import image_cache_capacity, most_blocks, most_output_tokens
from tercet.core.protocol.messages import EngineInfo
from tercet.core.protocol.params import TokenParams
from tercet.workers.device import free_memory
from tercet.workers.process.trials import TrialRow, Trials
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
PROFILE_CONTEXT = 10000  # tokens before a long prompt's chunk, whose attention then has results to merge
GPU_HEADROOM_BYTES = 512 << 20  # for fragmentation, the smaller graphs, and kernels that load later


def block_bytes(runner: Runner) -> int:
    """Of a block of all layers. A stage without attention counts one byte."""
    values = runner.plan.token_values
    if runner.proposer is not None:
        values += runner.proposer.token_values
    size = values * runner.ops.kv_dtype.itemsize + runner.plan.routed_experts_bytes
    return max(1, size * runner.config.block_size)


def experts_advice(runner: Runner) -> str:
    """A sentence for the end of a message about a full card, if experts could leave it."""
    on_card = [layer for layer in runner.model.expert_layers if not layer.on_host]
    if runner.ops.device.type == "cpu" or not on_card:
        return ""
    return (
        f" Or move experts to host memory: from {on_card[0].number + 1} up, each step of n_cpu_moe frees "
        f"{on_card[0].nbytes / 1e9:,.1f} GB."
    )


def with_pool_sizes(runner: Runner, info: EngineInfo, free_at_start: int) -> EngineInfo:
    """`info` with the sizes of the pools, and the limits that follow. `free_at_start` is from before the weights."""
    config = runner.config
    room = _room(runner, info, free_at_start)
    if runner.plan.is_recurrent:
        states = _num_states(runner, room)
        seqs = min(config.max_num_seqs, states - max(1, states // 4))  # the rest are for the prefix cache
        if seqs < config.max_num_seqs:
            log.info("max_num_seqs is lowered to %d, as there is room for %d recurrent states.", seqs, states)
        info = replace(info, num_states=states, max_num_seqs=seqs)
        room -= (states + 1) * runner.plan.state_bytes
    if runner.proposer is not None and (each := runner.proposer.state_bytes):
        seqs = min(info.max_num_seqs, max(1, int(room * STATE_SHARE) // each))
        if seqs < info.max_num_seqs:
            log.info("max_num_seqs is lowered to %d, as there is room for so many of the draft model's states.", seqs)
        info = replace(info, max_num_seqs=seqs)
        room -= (seqs + 1) * each
    info = replace(info, num_kv_blocks=config.num_kv_blocks or _num_blocks(runner, info, room))
    return replace(info, max_model_len=_usable_length(runner, info))


def _room(runner: Runner, info: EngineInfo, free_at_start: int) -> int:
    """The bytes for the pools whose size the user did not set."""
    config = runner.config
    device = runner.ops.device
    free = free_memory(device)
    if config.num_kv_blocks is not None:
        needed = config.num_kv_blocks * block_bytes(runner)
        if needed > free:
            raise ValueError(
                f"{config.num_kv_blocks:,} KV blocks need {needed / 1e9:,.1f} GB, but {device} has "
                f"{free / 1e9:,.1f} GB free. Lower num_kv_blocks."
            )
        return free - needed
    if device.type == "cpu":
        sharing = config.num_workers * config.data_parallel_size  # they all see the same free memory
        return _own_share(runner, info, int(free * CPU_POOL_SHARE) // sharing)
    return _own_share(runner, info, _gpu_room(runner, info, free_at_start))


def _own_share(runner: Runner, info: EngineInfo, room: int) -> int:
    """Sharing never shortens the context, which would then depend on the order in which models load."""
    share = runner.config.kv_cache_share
    if share is None:
        return room
    least = (_blocks_of_one_sequence(runner, info) + 1) * block_bytes(runner)
    if runner.plan.is_recurrent:
        least = math.ceil((least + runner.plan.state_bytes) / (1 - STATE_SHARE))
    if runner.proposer is not None and runner.proposer.state_bytes:
        least = math.ceil((least + runner.proposer.state_bytes) / (1 - STATE_SHARE))
    return max(int(room * share), min(room, least))


def _blocks_of_one_sequence(runner: Runner, info: EngineInfo) -> int:
    longest = most_blocks(1, info.max_model_len, 1, runner.model.spec.max_cross_length, info)
    return math.ceil(longest / len(info.windows))


def _num_states(runner: Runner, room: int) -> int:
    state_bytes = max(1, runner.plan.counted_state_bytes)
    wanted = 2 * runner.config.max_num_seqs
    if runner.ops.device.type == "cpu":
        wanted = min(wanted, CPU_STATE_BYTES // state_bytes)
    wanted = max(wanted, AMPLE_STATES)
    return max(2, min(wanted, int(room * STATE_SHARE) // state_bytes))


def _num_blocks(runner: Runner, info: EngineInfo, room: int) -> int:
    each = block_bytes(runner)
    one_sequence = _blocks_of_one_sequence(runner, info)
    busy = 4 * info.max_num_seqs * one_sequence
    if not runner.plan.depth and not runner.plan.routed_experts:  # such blocks take no memory
        return busy
    if runner.ops.device.type != "cpu":
        return min(room // each - 1, runner.plan.most_blocks(info.block_size))
    ample = max(CPU_POOL_BYTES // each, CPU_POOL_TOKENS // info.block_size)
    wanted = max(one_sequence, min(ample, busy))
    return min(wanted, room // each)


def _longest_sequence(info: EngineInfo) -> int:
    """That the pool can hold, with the shortest input that an encoder takes."""
    shortest_cross = {"image": info.image_tokens, "text": 1, None: 0}[info.encoder]
    return most_output_tokens(1, 1, shortest_cross, replace(info, max_model_len=info.max_model_len + 1))


def _usable_length(runner: Runner, info: EngineInfo) -> int:
    """The model's context, lowered if the pool cannot hold it and the user did not insist."""
    fits = _longest_sequence(info)
    advice = "Raise num_kv_blocks or gpu_memory_utilization, or free some memory." + experts_advice(runner)
    if not fits:
        raise ValueError(f"The KV pool has no room for even one request. {advice}")
    if fits < info.max_model_len:
        if runner.config.max_model_len is not None:
            raise ValueError(f"max_model_len is {info.max_model_len:,} but the KV pool holds {fits:,} tokens. {advice}")
        log.warning(
            "max_model_len is lowered from %d to %d tokens, all that the KV pool holds.", info.max_model_len, fits
        )
    return fits


def _gpu_room(runner: Runner, info: EngineInfo, free_at_start: int) -> int:
    """What is left once the largest graphs exist and the heaviest step has run."""
    config = runner.config
    device = runner.ops.device
    budget = info.max_num_batched_tokens

    length = info.max_model_len
    if not info.whole_prompts:  # the table of sequences need be no longer than the card could hold
        most_blocks_held = torch.cuda.mem_get_info(device)[0] // block_bytes(runner)
        could_hold = _longest_sequence(replace(info, num_kv_blocks=most_blocks_held))
        length = min(length, max(could_hold, budget + 1))
    # The shapes of each kind ascend. The largest for decoding brings the sampler's largest graphs.
    largest = {shape.decoding: shape for shape in graph_shapes(runner.ops, config.max_num_seqs, budget)}
    runner.allocate(0, length, list(largest.values()))

    torch.cuda.reset_peak_memory_stats(device)
    image_bytes = profile_run(runner, budget) * image_cache_capacity(info)
    free, total = torch.cuda.mem_get_info(device)
    returned_since_peak = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
    free -= returned_since_peak + image_bytes
    taken = free_at_start - free
    if config.kv_cache_share is not None:  # the rest of the card is then a margin for the steps of all its models
        taken = total - free
    allowed = int(total * config.gpu_memory_utilization) - taken
    torch.cuda.empty_cache()
    return min(allowed, free - GPU_HEADROOM_BYTES)


def profile_run(runner: Runner, budget: int) -> int:
    """Run the steps that take the most memory. Returns the bytes of a token of an image."""
    config = runner.config
    spec = runner.model.spec
    trials = Trials(runner, adapted=config.takes_adapters)
    encodes = []
    if spec.image_shape is not None:
        side = math.isqrt(spec.max_image_tokens) or 1
        encodes = [trials.image(side, side)]
    elif spec.encoder:
        encodes = [trials.text(spec.max_encoder_len)] * math.ceil(budget / spec.max_encoder_len)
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
    most_samples = 1
    if config.speculation is not None:
        most_samples += config.speculation.num_speculative_tokens

    longest = max(1, min(budget, spec.max_model_len - 1))
    context = max(0, min(PROFILE_CONTEXT, runner.table.history.shape[1] - 1 - longest))
    if runner.model.pooler and runner.model.pooler.info.whole_prompts:
        longest, context = spec.max_model_len, 0
    most_rows = min(config.max_num_seqs, budget)
    few_long_rows = min(most_rows, math.ceil(budget / longest)), longest, context
    many_short_rows = most_rows, min(longest, budget // most_rows), 0
    for count, length, computed in (few_long_rows, many_short_rows):
        row = TrialRow([0] * (computed + length), length, min(length, most_samples), params)
        trials.run(trials.step([row] * count, encodes))
    return trials.drop_image()
