"""A model that two workers share."""

import contextlib
import multiprocessing
import os
import sys

import torch

from tercet.core.config import EngineConfig
from tercet.workers.process.startup import start_runner
from tests.checkpoints import tiny_checkpoint
from tests.gpu.scenarios import OPTIONS, Worker, requests_for

TOLERANCE = 1e-4


def parallel(bench):
    """Tensor-parallel steps, replayed with NCCL's sums in them, against one worker's. One card is enough."""
    _check(bench, "slices")
    _check(bench, "whole", enable_expert_parallel=True)


def _check(bench, name, **sharing):
    model, steps = tiny_checkpoint("mixtral"), []
    options = {"dtype": "float32", "device": bench.device.type, "ops_backend": bench.size("triton", "reference")}
    worker = Worker(model, lambda step: contextlib.nullcontext(), **options)
    run = worker.run
    worker.run = lambda step: steps.append((step, run(step))) or steps[-1][1]
    worker.serve(requests_for(worker.info))
    config = EngineConfig(model=model, tensor_parallel_size=2, **OPTIONS | options | sharing)
    spawn, rendezvous = multiprocessing.get_context("spawn"), f"file://{bench.folder}/rendezvous-{name}"
    ranks = [spawn.Process(target=_repeat, args=(config, rank, rendezvous, steps), daemon=True) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
        assert rank.exitcode == 0


def _repeat(config, rank, rendezvous, steps):
    if torch.cuda.device_count() > 1:
        os.environ["LOCAL_RANK"] = str(rank)
    else:  # NCCL lets no two ranks of one machine share a card, so each is given a machine's name of its own
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_NET="Socket", NCCL_IB_DISABLE="1")
    runner, _ = start_runner(config, rank, rendezvous)
    assert config.device == "cpu" or runner.model.capturable
    for step, expected in steps:
        result = runner.sample(runner.forward(step)).finish()
        if rank == 0:
            assert result.token_ids == expected.token_ids
            torch.testing.assert_close(result.logprobs, expected.logprobs, atol=TOLERANCE, rtol=0)
    torch.distributed.barrier()
    sys.stdout.flush()
    os._exit(0)  # NCCL waits for ever at exit while graphs still hold its sums
