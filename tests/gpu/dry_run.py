"""`make gpu-dry-run`: the GPU path's own code, on a card that is only pretended. See docs/gpu.md."""

import argparse
import contextlib
import random
import sys
import tempfile
import traceback
from collections import Counter, defaultdict
from pathlib import Path
from unittest.mock import patch

import torch
import transformers

from tercet.ops.prefixes import PrefixFinder
from tercet.ops.triton import TritonOps
from tercet.workers.process.draft_costs import measure_costs
from tercet.workers.process.pool_sizes import profile_run
from tercet.workers.sampling import Sampler
from tests import gguf_files, pooling_checkpoints
from tests.checkpoints import tiny_checkpoint
from tests.core.simulation import request
from tests.gpu import experts, loading, offloading, overlap, sleeping
from tests.gpu.pretend import META, Fault, PretendCard
from tests.gpu.scenarios import (
    CHECKPOINTS,
    RANDOM,
    SAMPLERS,
    Worker,
    adapter_styles,
    kind_of,
    requests_for,
    vector_requests,
)
from tests.gpu.shapes import (
    DEEPSEEK_V32,
    FLAN_T5_BASE,
    LLAMA_8B,
    QWEN3_06B,
    QWEN3_5_9B,
    QWEN3_8_FLASH_NEXT,
    QWEN3_30B_A3B,
)
from tests.gpu.sweep import Sweep
from tests.heads import head_options
from tests.workers.loader.formats.make_samples import SAMPLES
from tests.workers.loader.test_gguf_small_types import with_every_small_type

KINDS = ["prefill", "mixed", "decoding"]
SLOW_KINDS = {"sweep", "attention", "a head", "fp8", "fp8 cache", "overlap", "experts", "gpt-oss-120b", "sleep"}
HOST_WORK = ["launches", "copies", "torch calls"]
PLANTED = {
    "meets a device tensor": lambda x: x + torch.ones(x.shape[1]),
    "waits for the device": lambda x: x.sum().item(),
    "is out of range": lambda x: TritonOps(META, x.dtype).activate(x.new_empty(1, 1 << 26), "silu"),
    # Triton specialises on an address's alignment, and no step at start-up has nine tokens.
    "compiled after ready": lambda x: TritonOps(META, x.dtype).activate(x[:, int(len(x) == 9) :][:, :16], "silu"),
}
# The limits that an engine has on a card by default. The pool is small only to save the simulation's time.
FULL_SIZE = {"max_num_batched_tokens": None, "max_num_seqs": 256, "max_model_len": None, "num_kv_blocks": 2600}
TWO_LAYERS = {"num_hidden_layers": 2, "max_position_embeddings": 16384}


class Watch:
    """Runs a worker's steps on the card, and keeps the highest counts of each kind of step."""

    def __init__(self, card):
        self.card, self.most = card, defaultdict(Counter)

    @contextlib.contextmanager
    def __call__(self, step):
        # An adapter of a higher rank than there was room for has the graphs captured again, with other kernels.
        with self.card.step(may_compile=step is None):
            yield
        self.most[kind_of(step)] |= self.card.counts

    def columns(self):
        assert self.most.keys() >= set(KINDS), self.most
        kernels = [self.most[kind]["kernels"] for kind in KINDS]
        return "".join(f"{count:12}" for count in kernels + [self.most["decoding"][work] for work in HOST_WORK])


def run(model, styles=({}, {}, {}), gigabytes=80, **options):
    """The card, the worker, and a line of the table."""
    card = PretendCard(gigabytes)
    watch = Watch(card)
    with card.plugged_in():
        worker = Worker(model, watch, **{"dtype": "bfloat16"} | options)
        worker.serve(requests_for(worker.info, styles), num_speculative_tokens=options.get("num_speculative_tokens", 0))
    return card, worker, watch.columns()


def small_gguf_types():
    with tempfile.TemporaryDirectory() as folder:
        return run(with_every_small_type(Path(folder, "small.gguf")))[2]


def run_pooling(model, **options):
    """Such a model only reads prompts."""
    card = PretendCard()
    watch = Watch(card)
    with card.plugged_in():
        worker = Worker(model, watch, dtype="bfloat16", **options)
        assert all(heard.vector for heard in worker.serve(vector_requests(worker.info)).values())
        profile_run(worker.runner, worker.info.max_num_batched_tokens)
    return f"{max(counts['kernels'] for counts in watch.most.values()):12}"


def sweep(model, **options):
    """`model` is a folder, or the config of a real model, which gets random weights."""
    card = PretendCard()
    with tempfile.TemporaryDirectory() as folder, card.plugged_in():
        if isinstance(model, dict):
            transformers.AutoConfig.for_model(**model).save_pretrained(folder)
            model, options = folder, options | {"load_format": "dummy"}
        worker = Worker(model, Watch(card), dtype="bfloat16", **FULL_SIZE | options)
        steps = Sweep(worker, num_speculative_tokens=options.get("num_speculative_tokens", 0)).run()
    sizes = {(sum(step.counts), len(step.counts)) for step in steps}
    return f"steps of {len(sizes)} sizes met only the {len(card.variants)} variants that start-up compiled"


def long_and_shared(config, *, on_cudnn=True, **options):
    """Long prompts of ragged lengths, and then many samples of prompts that begin as one of those did."""
    card, rng, find, plans = PretendCard(), random.Random(0), PrefixFinder.find, []
    watch = Watch(card)

    def note(finder, rows):
        plans.append(find(finder, rows))
        return plans[-1]

    with tempfile.TemporaryDirectory() as folder, card.plugged_in():
        transformers.AutoConfig.for_model(**config).save_pretrained(folder)
        worker = Worker(folder, watch, dtype="bfloat16", load_format="dummy", **FULL_SIZE | options)
        prompts = [rng.choices(range(6, 999), k=length) for length in (16000, 5000, 9001, 4096)]
        prompts += [prompts[-1] + [key] * 9 for key in range(20)]
        style = RANDOM | {"max_tokens": 3, "ignore_eos": True}
        requests = [request(key, ids, n=1 + key % 4, **style) for key, ids in enumerate(prompts)]
        with patch.object(PrefixFinder, "find", note):
            worker.serve(requests, num_speculative_tokens=options.get("num_speculative_tokens", 0))
    calls = max(counts["cuDNN calls"] for counts in watch.most.values())
    assert any(plans) and bool(calls) == on_cudnn
    return f"{sum(map(bool, plans))} steps shared a prefix; cuDNN has {len(card.cudnn_plans)} plans from start-up"


def planted_fault(message):
    def norm(ops, x, *_, **__):
        PLANTED[message](x)
        return x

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
        _, worker, columns = run(tiny_checkpoint("llama"), SAMPLERS, skip_tokenizer_init=False)
    # A request's own Python code reads the logits, and so has to wait for them.
    left = {stage.apply.__name__ for stage in worker.runner.sampler._stages} - applied
    assert left == {"run_processors"}, left
    return columns


def draft_model(family, draft):
    drafts = {"speculative_config": {"model": tiny_checkpoint(draft)}, "num_speculative_tokens": 2}
    card, worker, columns = run(tiny_checkpoint(family), SAMPLERS, skip_tokenizer_init=False, **drafts)
    assert worker.runner.proposer._is_filled[1:].any()
    with card.plugged_in():
        measure_costs(worker.runner, worker.info.max_model_len, worker.info.max_num_batched_tokens)
    return columns


def head(name):
    folder, drafts, _ = head_options(name)
    card, worker, columns = run(folder, SAMPLERS, skip_tokenizer_init=False, num_speculative_tokens=4, **drafts)
    with card.plugged_in():
        measure_costs(worker.runner, worker.info.max_model_len, worker.info.max_num_batched_tokens)
    return columns


def adapters(family, **options):
    model = tiny_checkpoint(family)
    _, worker, columns = run(model, adapter_styles(model), enable_lora=True, **options)
    assert any(shape.adapted for shape in worker.runner.model_runner.graphs.captured)
    return columns


def llama_8b(gigabytes):
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoConfig.for_model(**LLAMA_8B).save_pretrained(folder)
        defaults = dict.fromkeys(["num_kv_blocks", "max_model_len", "max_num_batched_tokens"]) | {"max_num_seqs": 256}
        with patch.object(TritonOps, "graph_sizes", return_value=[256]):  # the others take only time
            card, worker, columns = run(folder, gigabytes=gigabytes, load_format="dummy", **defaults)
    info = worker.info
    with card.plugged_in():
        profile_run(worker.runner, info.max_num_batched_tokens)
    weights, kv, peak = (f"{size / 2**30:.1f} GB" for size in (info.weight_bytes, info.kv_bytes, card.peak))
    return f"{columns}   peak {peak}: weights {weights}, KV {kv}; sequences of up to {info.max_model_len:,} tokens"


def cases():
    for message in PLANTED:
        yield "a planted fault", lambda message=message: planted_fault(message)
    for name, make in CHECKPOINTS.items():
        yield name, lambda make=make: run(make())[2]
    for path in sorted([*SAMPLES.iterdir(), *gguf_files.HERE.glob("*[!2].gguf")]):  # not a file's second part
        yield path.name, lambda path=path: run(path)[2]
    yield "GGUF's small types", small_gguf_types
    for options in [{"quantization": "int8"}, {"deterministic": True}, {"num_speculative_tokens": 2}]:
        yield ", ".join(options), lambda options=options: run(tiny_checkpoint("mixtral"), **options)[2]
    for name in ("llama", "gemma4_moe", "deepseek_v3", "qwen3_next", "flan-t5"):
        yield f"fp8: {name}", lambda name=name: run(tiny_checkpoint(name), quantization="fp8")[2]
    for name in ("gemma4", "deepseek_v3", "glm5", "qwen4", "flan-t5"):
        yield f"fp8 cache: {name}", lambda name=name: run(tiny_checkpoint(name), kv_cache_dtype="fp8")[2]
    yield "fp8 cache: with scales", lambda: run(SAMPLES / "ct-fp8", kv_cache_dtype="fp8")[2]
    for name, make in pooling_checkpoints.CHECKPOINTS.items():
        yield f"pooling: {name}", lambda make=make: run_pooling(make())
    embedder = pooling_checkpoints.CHECKPOINTS["every module"]
    yield "pooling: int8", lambda: run_pooling(embedder(), quantization="int8", num_kv_blocks=None)
    yield "top-p", lambda: run(tiny_checkpoint("llama"), [RANDOM | {"top_p": 0.9}] * 3)[2]
    yield "every sampler stage", every_sampler_stage
    yield "a draft model", lambda: draft_model("llama", "gemma4")
    for name in ("qwen3_5", "deepseek_v32", "eagle3", "dflash2, speculators", "assistant"):
        yield f"a head: {name}", lambda name=name: head(name)
    yield "a hybrid that drafts for another", lambda: draft_model("qwen3_5", "granite")
    yield "adapters", lambda: adapters("llama", num_kv_blocks=None)
    yield "adapters: int8 encoder-decoder", lambda: adapters("flan-t5", quantization="int8")
    yield "adapters: fp8", lambda: adapters("llama", quantization="fp8")
    yield from loading.cases()
    yield from overlap.cases()
    yield from offloading.cases()
    yield from sleeping.cases()
    llama, hybrid = LLAMA_8B | TWO_LAYERS, sweeps()["hybrid"][0]()
    yield "attention: 8B", lambda: long_and_shared(llama, num_speculative_tokens=2)
    yield "attention: 8B, fp8 cache", lambda: long_and_shared(llama, kv_cache_dtype="fp8")
    yield "attention: hybrid, eager", lambda: long_and_shared(hybrid, enforce_eager=True)
    yield "attention: deterministic", lambda: long_and_shared(llama, on_cudnn=False, deterministic=True)
    for gigabytes in (24, 80):
        yield f"Llama-3.1-8B, {gigabytes} GB", lambda gigabytes=gigabytes: llama_8b(gigabytes)
    for name, (model, options) in sweeps().items():
        yield f"sweep: {name}", lambda model=model, options=options: sweep(model(), **options)
    yield from experts.cases(run, sweep, QWEN3_30B_A3B | TWO_LAYERS)


def sweeps():
    llama = LLAMA_8B | TWO_LAYERS
    hybrid = QWEN3_5_9B | TWO_LAYERS | {"layer_types": ["linear_attention", "full_attention"]}
    sparse_hybrid = QWEN3_8_FLASH_NEXT | TWO_LAYERS | {"layer_types": ["full_attention", "linear_attention"]}
    return {
        "8B": (lambda: llama, {}),
        "8B, int8, eager": (lambda: llama, {"quantization": "int8", "enforce_eager": True}),
        "0.6B, deterministic, drafts": (
            lambda: QWEN3_06B | TWO_LAYERS,
            {"deterministic": True, "num_speculative_tokens": 3},
        ),
        "experts": (lambda: QWEN3_30B_A3B | TWO_LAYERS, {}),
        "hybrid": (lambda: hybrid, {}),
        "hybrid, drafts": (lambda: hybrid, {"num_speculative_tokens": 3}),
        "sparse, latent": (lambda: DEEPSEEK_V32 | TWO_LAYERS, {}),
        "sparse, hybrid, drafts": (
            lambda: sparse_hybrid | {"num_experts": 16, "ngram_vocab_size_base": 2_000_000},
            {"num_speculative_tokens": 3},
        ),
        "Mamba 2": (lambda: tiny_checkpoint("granite"), {}),
        "GPT-2": (lambda: {"model_type": "gpt2", "n_layer": 2}, {}),  # its rows of logits have every alignment
        "T5": (lambda: FLAN_T5_BASE | {"num_layers": 1}, {}),
        "BERT, int8": (lambda: {"model_type": "bert", "num_hidden_layers": 1}, {"quantization": "int8"}),
        "AWQ": (lambda: SAMPLES / "awq", {}),
        "8B, fp8": (lambda: llama, {"quantization": "fp8"}),
        "experts, fp8": (lambda: QWEN3_30B_A3B | TWO_LAYERS, {"quantization": "fp8"}),
        "FP8 in blocks": (lambda: SAMPLES / "fp8-block", {}),
        "FP8": (lambda: SAMPLES / "ct-fp8", {}),
        "constraints": (lambda: tiny_checkpoint("llama"), {"skip_tokenizer_init": False, "max_num_seqs": 32}),
    }


def chosen_cases():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose names hold one of these")
    parser.add_argument("--quick", action="store_true", help="run only one case of each slow kind")
    options = parser.parse_args()
    slow_kinds_seen = set()
    for name, case in cases():
        kind = name.partition(":")[0]
        if options.words and not any(word in name for word in options.words):
            continue
        if options.quick and kind in slow_kinds_seen:
            continue
        if kind in SLOW_KINDS:
            slow_kinds_seen.add(kind)
        yield name, case


def main():
    failures = 0
    print(f"{'':36}{'Kernels in a step':>36}{'The host, in a decoding step':>36}")
    print(f"{'':36}{''.join(f'{heading:>12}' for heading in KINDS + HOST_WORK)}")
    for name, case in chosen_cases():
        try:
            print(f"{name:36}{case()}", flush=True)
        except Exception:
            failures += 1
            print(f"{name:36}FAILED\n{traceback.format_exc(-6)}", flush=True)
    sys.exit(f"{failures} cases failed." if failures else 0)


if __name__ == "__main__":
    main()
