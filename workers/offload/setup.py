"""Choosing a worker's store, and naming all that the bits of its entries depend on."""

import functools
import hashlib
import importlib.metadata
import logging
import platform
import sys
from pathlib import Path

import msgspec
import torch

import tercet.core
import tercet.ops
import tercet.workers
from tercet.core.protocol.messages import EngineInfo
from tercet.core.transport.machine import available_memory
from tercet.workers.offload.offloader import Offloader, pool_tensors
from tercet.workers.offload.stores import MemoryStore, Store
from tercet.workers.step.runner import Runner

log = logging.getLogger(__name__)

# The options that change no KV, or only through something else that the identity has. Any other
# counts, so a new option costs hits until it is listed, and never gives a wrong one.
NEUTRAL_OPTIONS = frozenset(
    """
    model tokenizer revision download_dir skip_tokenizer_init generation_config override_generation_config seed device
    ops_backend enforce_eager max_num_seqs max_num_batched_tokens num_kv_blocks gpu_memory_utilization admission_policy
    kv_cache_share num_speculative_tokens enable_lora lora_modules max_loras max_lora_rank kv_offloading_size
    kv_offloading_dir data_parallel_size data_parallel_backend worker_endpoint num_remote_workers worker_join_timeout
    max_logprobs logits_processors limit_mm_per_prompt max_image_pixels max_audio_seconds max_queued_requests
    max_queued_bytes worker_timeout max_worker_restarts zmq zmq_keys zmq_insecure zmq_controls dtype
    """.split()  # noqa: SIM905
)


def start_offloader(runner: Runner, info: EngineInfo, rank: int) -> Offloader | None:
    config = runner.config
    if not config.kv_offloading_size:
        return None
    if info.whole_prompts:
        raise ValueError("This model reads every prompt whole, so it has no KV to offload. Unset kv_offloading_size.")
    capacity = int(config.kv_offloading_size * 2**30)
    if config.kv_offloading_dir is None:
        return Offloader(runner, _memory_store(runner, capacity))

    from tercet.workers.offload.folder import FolderStore  # only it needs xxhash

    try:
        store = FolderStore(Path(config.kv_offloading_dir).expanduser(), capacity, identity(runner, rank))
    except OSError as error:
        raise ValueError(f"Cannot use kv_offloading_dir: {error}.") from None
    return Offloader(runner, store)


def identity(runner: Runner, rank: int) -> bytes:
    """Equal for two workers only if one's blocks and states are right for the other, to the bit."""
    config = runner.config
    options = {name: value for name, value in msgspec.structs.asdict(config).items() if name not in NEUTRAL_OPTIONS}
    layout = [
        [(str(tensor.dtype), tensor.shape[0], *tensor.shape[2:]) for tensor in tensors]
        for tensors in pool_tensors(runner)
    ]
    parts = {
        "weights": runner.model.digest,
        "dtype": str(runner.ops.model_dtype),  # and not the option, which may be "auto"
        "options": options,
        "adapters": config.takes_adapters,
        "rank": rank,
        "layout": [layout, runner.plan.groups, runner.plan.places],
        "kernels": _kernels(runner),
        "libraries": [importlib.metadata.version(name) for name in ("torch", "transformers")],
        "code": _code_digest(),
    }
    return hashlib.sha256(msgspec.msgpack.encode(parts, order="sorted")).digest()


def _memory_store(runner: Runner, capacity: int) -> Store:
    config = runner.config
    share = capacity // (config.num_workers * config.data_parallel_size)
    free = available_memory()
    needed = share * max(1, config.num_workers - config.num_remote_workers)  # other replicas may have taken theirs
    if needed > free:
        raise ValueError(
            f"kv_offloading_size asks for {needed / 2**30:,.1f} GiB of memory, but {free / 2**30:,.1f} GiB are free. "
            "Lower it, or set kv_offloading_dir."
        )
    if share <= runner.kv_bytes:
        log.warning(
            "kv_offloading_size gives a worker %.2f GiB. It will add few hits, as the KV cache holds %.2f GiB itself.",
            share / 2**30,
            runner.kv_bytes / 2**30,
        )
    return MemoryStore(share)


def _kernels(runner: Runner) -> list[str]:
    ops = runner.ops
    names = [ops.name, platform.machine(), torch.backends.cpu.get_cpu_capability(), getattr(ops, "variant", "")]
    if ops.name == "triton":
        names.append(sys.modules["triton"].__version__)
    if ops.device.type == "cuda":
        names += [torch.cuda.get_device_name(ops.device), str(torch.version.cuda)]
    return names


@functools.cache  # the files may change, but the code that runs does not
def _code_digest() -> bytes:
    """Of the code that names and computes KV. A version number would miss an edit, or another compiler."""
    files = []
    for package in (tercet.core, tercet.ops, tercet.workers):
        folder = Path(package.__path__[0])
        files += sorted([*folder.rglob("*.py"), *folder.rglob("*.so")])
    for name, module in sorted(sys.modules.items()):
        if name.startswith("transformers_modules.") and module.__file__:  # a checkpoint's own code
            files.append(Path(module.__file__))
    hasher = hashlib.sha256()
    for file in files:
        hasher.update(hashlib.sha256(file.read_bytes()).digest())
    return hasher.digest()
