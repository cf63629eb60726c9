"""`make gpu-dry-run`: the GPU path's own code, on a card that is only pretended. See docs/gpu.md."""

import contextlib
import sys
import tempfile
import traceback
from unittest.mock import patch

import torch
import transformers

from benchmarks.gpu_check.bench import LLAMA_8B
from tercet.ops.triton import TritonOps
from tercet.workers.process.drafts import measure_costs
from tercet.workers.process.memory import profile_run
from tercet.workers.sampling import Sampler
from tests import gguf_files, pooling_checkpoints
from tests.checkpoints import tiny_checkpoint
from tests.gpu.pretend import META, Fault, PretendCard
from tests.gpu.scenarios import CHECKPOINTS, SAMPLERS, Worker, adapter_styles, kind_of, requests_for, vector_requests
from tests.workers.loader.formats.make_samples import SAMPLES

KINDS = ["prefill", "mixed", "decoding"]
PLANTED = {
    "meets a device tensor": lambda x: x + torch.ones(x.shape[1]),
    "waits for the device": lambda x: x.sum().item(),
    "is out of range": lambda x: TritonOps(META, x.dtype).activate(x.new_empty(1, 1 << 26), "silu"),
}


def run(model, styles=({}, {}, {}), gigabytes=80, **options):
    """The card, the worker, and the most launches of each kind of step."""
    card, launches = PretendCard(gigabytes), {}

    @contextlib.contextmanager
    def watch(step):
        with card.step():
            yield
        launches[kind_of(step)] = max(launches.get(kind_of(step), 0), card.launches.total())

    with card.plugged_in():
        worker = Worker(model, watch, **{"dtype": "bfloat16"} | options)
        worker.serve(requests_for(worker.info, styles), num_speculative_tokens=options.get("num_speculative_tokens", 0))
    assert launches.keys() >= set(KINDS), launches
    return card, worker, "".join(f"{launches[kind]:9}" for kind in KINDS)


def run_pooling(model, **options):
    """Such a model only reads prompts."""
    card, launches = PretendCard(), []

    @contextlib.contextmanager
    def watch(step):
        with card.step():
            yield
        launches.append(card.launches.total())

    with card.plugged_in():
        worker = Worker(model, watch, dtype="bfloat16", **options)
        profile_run(worker.runner, worker.info.max_num_batched_tokens)
        assert all(heard.vector for heard in worker.serve(vector_requests(worker.info)).values())
    return f"{max(launches):9}"


def planted_fault(message):
    def norm(ops, x, *_, **__):
        return PLANTED[message](x) and x

    try:
        with patch.object(TritonOps, "norm", norm):
            run(tiny_checkpoint("llama"), enforce_eager=True)
    except Fault as fault:
        assert message in str(fault)
        return f"found: {fault}"
    raise AssertionError("It was not found.")


def every_sampler_stage():
    applied, apply = set(), Sampler._apply

    def note(sampler, number, *arguments):
        applied.add(sampler._stages[number].apply.__name__)
        apply(sampler, number, *arguments)

    with patch.object(Sampler, "_apply", note):
        _, worker, launches = run(tiny_checkpoint("llama"), SAMPLERS, skip_tokenizer_init=False)
    # A request's own Python code reads the logits, and so has to wait for them.
    left = {stage.apply.__name__ for stage in worker.runner.sampler._stages} - applied
    assert left == {"run_processors"}, left
    return launches


def draft_model():
    drafts = {"speculative_config": {"model": tiny_checkpoint("gemma4")}, "num_speculative_tokens": 2}
    card, worker, launches = run(tiny_checkpoint("llama"), SAMPLERS, skip_tokenizer_init=False, **drafts)
    assert worker.runner.proposer._computed.any()
    with card.plugged_in():
        measure_costs(worker.runner, worker.info.max_model_len, worker.info.max_num_batched_tokens)
    return launches


def adapters(family, **options):
    model = tiny_checkpoint(family)
    _, worker, launches = run(model, adapter_styles(model), enable_lora=True, **options)
    assert any(shape.adapted for shape in worker.runner._graphs._captures)
    return launches


def llama_8b(gigabytes):
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoConfig.for_model(**LLAMA_8B).save_pretrained(folder)
        defaults = dict.fromkeys(["num_kv_blocks", "max_model_len", "max_num_batched_tokens"]) | {"max_num_seqs": 256}
        with patch.object(TritonOps, "graph_sizes", return_value=[256]):  # the others take only time
            card, worker, launches = run(folder, gigabytes=gigabytes, load_format="dummy", **defaults)
    info = worker.info
    with card.plugged_in():
        profile_run(worker.runner, info.max_num_batched_tokens)
    weights, kv, peak = (f"{size / 2**30:.1f} GB" for size in (info.weight_bytes, info.kv_bytes, card.peak))
    return f"{launches}   peak {peak}: weights {weights}, KV {kv}; sequences of up to {info.max_model_len:,} tokens"


def cases():
    for message in PLANTED:
        yield "a planted fault", lambda message=message: planted_fault(message)
    for name, make in CHECKPOINTS.items():
        yield name, lambda make=make: run(make())[2]
    for path in sorted([*SAMPLES.iterdir(), *gguf_files.HERE.glob("*[!2].gguf")]):  # not a file's second part
        yield path.name, lambda path=path: run(path)[2]
    for options in [{"quantization": "int8"}, {"deterministic": True}, {"num_speculative_tokens": 2}]:
        yield ", ".join(options), lambda options=options: run(tiny_checkpoint("mixtral"), **options)[2]
    for name, make in pooling_checkpoints.CHECKPOINTS.items():
        yield f"pooling: {name}", lambda make=make: run_pooling(make())
    embedder = pooling_checkpoints.CHECKPOINTS["every module"]
    yield "pooling: int8", lambda: run_pooling(embedder(), quantization="int8", num_kv_blocks=None)
    yield "every sampler stage", every_sampler_stage
    yield "a draft model", draft_model
    yield "adapters", lambda: adapters("llama", num_kv_blocks=None)
    yield "adapters: int8 encoder-decoder", lambda: adapters("flan-t5", quantization="int8")
    for gigabytes in (24, 80):
        yield f"Llama-3.1-8B, {gigabytes} GB", lambda gigabytes=gigabytes: llama_8b(gigabytes)


def main():
    failures = 0
    print(f"{'Launches in a step':32}{''.join(f'{kind:>9}' for kind in KINDS)}")
    for name, case in cases():
        if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
            continue
        try:
            print(f"{name:32}{case()}", flush=True)
        except Exception:
            failures += 1
            print(f"{name:32}FAILED\n{traceback.format_exc(-6)}", flush=True)
    sys.exit(f"{failures} cases failed." if failures else 0)


if __name__ == "__main__":
    main()
