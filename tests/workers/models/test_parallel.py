"""Workers that share a model, over Gloo, against one worker."""

import ipaddress
import multiprocessing
import socket
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from numpy.linalg import norm
from safetensors.torch import load_file

from tercet.core.config import EngineConfig
from tercet.core.protocol.messages import Pooling, Request
from tercet.core.protocol.steps import LoadAdapter
from tercet.core.scheduling.scheduler import Scheduler
from tercet.workers.parallel import Parallel
from tercet.workers.process.startup import start_runner
from tests.checkpoints import DECODER_ONLY, TEXT_TO_TEXT, VOCAB, tiny_checkpoint
from tests.heads import head_options
from tests.pooling_checkpoints import CHECKPOINTS
from tests.published import CONFIGS, published_checkpoint
from tests.sweeps import slow
from tests.workers.loader.formats.make_samples import SAMPLES
from tests.workers.model_driver import CPU, PROMPTS, SOURCES, assert_close, load, run
from tests.workers.step.test_adapters import adapter_for, check_in_one_batch
from tests.workers.step.test_drafts import DRAFTS, STYLES, requests
from tests.workers.step.test_runner import Worker

MECHANISMS = ["deepseek_v3", "glm5", "qwen4_exp", "gemma4_moe", "gpt_oss", "granite", "lfm2", "qwen3_5_moe"]


def logits_and_bytes(folder, parallel=None, backend="cpu"):
    model, ops = load(folder, backend, parallel=parallel)
    spec, prompts, images = model.spec, PROMPTS, None
    if spec.image_shape:
        images = torch.rand(3, *spec.image_shape, generator=torch.Generator().manual_seed(0))
        prompts = [[VOCAB] * spec.image_tokens * (not spec.encoder) + prompt for prompt in PROMPTS]
    return [logits.numpy() for logits in run(model, ops, prompts, SOURCES, images)], model.weight_bytes


def work(config, rank, address, folders, backend="cpu"):
    torch.set_num_threads(1)
    parallel = Parallel.start(config, rank, CPU, address)
    results = [logits_and_bytes(folder, parallel, backend) for folder in folders]
    listening = [link.laddr.ip for link in psutil.Process().net_connections() if link.status == "LISTEN"]
    told = parallel.broadcast(torch.tensor([rank])).item()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    return results, listening, told


@pytest.fixture(scope="module")
def workers():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # so that the imports are paid for once
    pool = ProcessPoolExecutor(4, context)
    yield pool
    for process in pool._processes.values():  # after a failure, some wait for a peer
        process.kill()
    pool.shutdown()


@pytest.mark.parametrize(
    ("tensor", "stages", "families"),
    [
        (2, 1, [*DECODER_ONLY, *MECHANISMS, "gemma4", "Nemotron-3-Super", "Llama-4-Scout", *TEXT_TO_TEXT, "idefics3"]),
        (4, 1, ["qwen2", "qwen3_next", "OLMo-3"]),  # more workers than KV heads, and a vocabulary that does not divide
        (1, 2, [*DECODER_ONLY, *MECHANISMS, "idefics3"]),
        (2, 2, ["llama", "gpt2"]),
    ],
)
def test_shares_give_the_logits_of_one_worker(workers, tmp_path, tensor, stages, families):
    config = EngineConfig(model="", tensor_parallel_size=tensor, pipeline_parallel_size=stages)
    address = f"file://{tmp_path}/group"
    if stages > 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"tcp://127.0.0.1:{free.getsockname()[1]}"
    folders = [published_checkpoint(name) if name in CONFIGS else tiny_checkpoint(name) for name in families]
    jobs = [workers.submit(work, config, rank, address, folders) for rank in range(config.num_workers)]
    alone = list(map(logits_and_bytes, folders))

    for rank, job in enumerate(jobs):
        results, listening, told = job.result(timeout=120)
        assert listening and all(ipaddress.ip_address(host).is_loopback for host in listening)
        assert told == rank - rank % tensor
        for (logits, size), (expected, whole) in zip(results, alone, strict=True):
            is_last = rank // tensor == stages - 1
            assert_close(logits, expected if is_last else [], 1e-4 if tensor > 1 else 0)
            assert size < whole * (1 / config.num_workers + 0.25)  # positions and tied tables are in several places


def vectors(config, rank=0, address=""):
    runner, info = start_runner(config, rank, address)
    scheduler = Scheduler(config, info)
    for key, prompt in enumerate(PROMPTS):
        scheduler.add("client", Request(key, prompt, pooling=Pooling(info.pooling.task)))
    result = runner.sample(runner.forward(scheduler.plan())).finish()
    if address:
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    return [np.frombuffer(vector, "<f4").copy() for vector in result.vectors]


@pytest.mark.parametrize(("tensor", "stages", "name"), [(2, 1, "mpnet classifies"), (2, 2, "qwen3 answers yes or no")])
def test_shares_give_the_vectors_of_one_worker(workers, tmp_path, tensor, stages, name):
    options = {"model": CHECKPOINTS[name](), "num_kv_blocks": 32, "skip_tokenizer_init": True}
    config = EngineConfig(**options, tensor_parallel_size=tensor, pipeline_parallel_size=stages)
    jobs = [workers.submit(vectors, config, rank, f"file://{tmp_path}/group") for rank in range(config.num_workers)]
    shared = jobs[-tensor].result(timeout=120)
    assert shared
    assert_close(shared, workers.submit(vectors, EngineConfig(**options)).result(timeout=120)[: len(shared)], 1e-5)


@pytest.mark.parametrize(("tensor", "stages", "backend"), [slow(2, 2, "reference"), (2, 1, "cpu"), (1, 2, "cpu")])
def test_shares_of_quantised_checkpoints_give_the_logits_of_one_worker(workers, tmp_path, tensor, stages, backend):
    """The shares cut groups in two, and act-order scatters each group over both."""
    config = EngineConfig(model="", tensor_parallel_size=tensor, pipeline_parallel_size=stages)
    folders = [SAMPLES / name for name in ("gptq-act-order", "gptq-v2", "awq", "ct-int", "ct-w8a8", "ct-fp8")]
    address = f"file://{tmp_path}/group"
    jobs = [workers.submit(work, config, rank, address, folders, backend) for rank in range(config.num_workers)]
    alone = [logits_and_bytes(folder, backend=backend) for folder in folders]

    shares = jobs[-1].result(timeout=120)[0]
    for folder, (logits, size), (expected, whole) in zip(folders, shares, alone, strict=True):
        stored = load_file(folder / "model.safetensors")
        layers = sum(part.nbytes for name, part in stored.items() if ".layers." in name)
        assert whole - size > 0.4 * layers  # about half of them; a last stage still holds a tied embedding
        if backend == "cpu" and tensor > 1:  # each worker rounds its own share of the activations
            assert all(norm(ours - one) < 0.04 * norm(one) for ours, one in zip(logits, expected, strict=True))
        else:
            assert_close(logits, expected, 1e-4 if tensor > 1 else 0)
    assert all(job.result(timeout=120) for job in jobs)


def replay(options, rank, address, steps):
    torch.set_num_threads(1)
    runner, _ = start_runner(EngineConfig(**options), rank, address)
    results = [
        runner.load_adapter(step) if isinstance(step, LoadAdapter) else runner.sample(runner.forward(step)).finish()
        for step in steps
    ]
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    return results


@pytest.mark.parametrize(("method", "split"), [("draft_model", "tensor"), ("ngram", "tensor"), ("ngram", "pipeline")])
@torch.no_grad()
def test_workers_that_share_a_model_come_to_the_same_drafts(method, split, workers, tmp_path):
    folder, parallel = tiny_checkpoint("llama"), {f"{split}_parallel_size": 2}
    options = {"speculative_config": {"method": method, "model": folder if method == "draft_model" else None}}
    worker, expected = Worker("llama", **options), []
    worker.run = lambda step: expected.append(Worker.run(worker, step)) or expected[-1]
    simulation = worker.simulation(**DRAFTS, **parallel)
    simulation.run(*requests([STYLES[4], {"temperature": 1, "allowed_token_ids": [7, 8]}]))
    assert 0 < simulation.counts["accepted_draft_tokens"] < simulation.counts["draft_tokens"]

    options |= {"model": folder, "device": "cpu"} | parallel
    jobs = [workers.submit(replay, options, rank, f"file://{tmp_path}/group", simulation.steps) for rank in range(2)]
    results = [job.result(timeout=120) for job in jobs][split == "pipeline"]
    assert [(each.token_ids, each.drafts) for each in results] == [(each.token_ids, each.drafts) for each in expected]


@pytest.mark.parametrize("name", ["qwen3_next", slow("dflash2, speculators"), slow("assistant")])
@torch.no_grad()
def test_shares_of_a_head_guess_what_one_worker_does(name, workers, tmp_path):
    (folder, drafts, _), expected = head_options(name), []
    worker = Worker(folder=folder, **drafts)
    worker.run = lambda step: expected.append(Worker.run(worker, step)) or expected[-1]
    simulation = worker.simulation(**DRAFTS)
    simulation.run(*requests([{"temperature": 1, "allowed_token_ids": list(range(6, 120, 12))}] * 2))
    assert 0 < simulation.counts["accepted_draft_tokens"] < simulation.counts["draft_tokens"]

    options = drafts | {"model": folder, "device": "cpu", "tensor_parallel_size": 2}
    jobs = [workers.submit(replay, options, rank, f"file://{tmp_path}/group", simulation.steps) for rank in range(2)]
    results, _ = (job.result(timeout=120) for job in jobs)
    assert [(each.token_ids, each.drafts) for each in results] == [(each.token_ids, each.drafts) for each in expected]


@pytest.mark.parametrize(("family", "tensor", "stages"), [("gpt2", 2, 2), ("qwen2", 4, 1), ("flan-t5", 2, 1)])
@torch.no_grad()
def test_shares_of_adapters_give_the_results_of_one_worker(family, tensor, stages, workers, tmp_path):
    folder, parallel = tiny_checkpoint(family), {"tensor_parallel_size": tensor, "pipeline_parallel_size": stages}
    worker, sent, expected = Worker(family, enable_lora=True, num_kv_blocks=64), [], []

    def note(message):
        sent.append(message)
        expected.append((Worker.load_adapter if isinstance(message, LoadAdapter) else Worker.run)(worker, message))
        return expected[-1]

    worker.run = worker.load_adapter = note
    check_in_one_batch(worker, folder, [adapter_for(family), None, adapter_for(family, 1, use_dora=True)], **parallel)

    options = {"model": folder, "device": "cpu", "enable_lora": True, "num_kv_blocks": 64} | parallel
    options["skip_tokenizer_init"] = True
    jobs = [workers.submit(replay, options, rank, f"file://{tmp_path}/group", sent) for rank in range(tensor * stages)]
    for ours, theirs in zip([job.result(timeout=120) for job in jobs][-tensor], expected, strict=True):
        assert ours == theirs or ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
