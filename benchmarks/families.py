"""A hybrid and a mixture of experts, on random weights in their real shapes, against the memory and transformers.

    python -m benchmarks.families qwen3.5 --transformers bfloat16 float32
    python -m benchmarks.families granite
    python -m benchmarks.families granite --layers 10 --transformers bfloat16 float32

qwen3.5 is the text of Qwen3.5-0.8B in bfloat16. granite is Granite 4.0 H Tiny, with 7B weights of which 1B are active,
as a GGUF file of 4 GB with Q4_K matrices. transformers needs 14 or 28 GB for it, so --layers takes only its first ones.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from msgspec.structs import replace

from benchmarks.compare import Library
from benchmarks.cpu_kernels import limits
from benchmarks.random_gguf import Q4_K, Q6_K, random_blocks
from benchmarks.rounds import spread
from tercet import LLM
from tercet.checkpoints.gguf.file import GGUFFile
from tercet.checkpoints.model_config import transformers_config
from tercet.frontend.tools.bench.workloads import COMMON, Workload
from tests.gguf_files import write

CROWD = Workload(**COMMON | {"num_prompts": 16, "input_len": [32, 128], "output_len": [16, 64], "seed": 0})
DECODED = 64
EXPERTS, CHOSEN = 64, 6


def qwen3_5(folder, layers):
    """The model, its options for Tercet, and the bytes of the weights that a token reads."""
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.Qwen3_5TextConfig(
        **sizes, num_hidden_layers=layers or 24, linear_num_value_heads=16, tie_word_embeddings=True, dtype="bfloat16"
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    return str(folder), {"load_format": "dummy"}, 2 * weights


def granite(folder, layers):
    hidden, inner, state, heads, random = 1536, 3072, 128, 48, np.random.default_rng(0)
    kv_heads = [4 * (layer % 10 == 5) for layer in range(layers or 40)]

    def matrix(*shape, kind=Q4_K):
        return random_blocks(random, np.prod(shape[:-1]), shape[-1], kind).reshape(*shape[:-1], -1), kind

    def floats(*shape, mean=0.0):
        return random.normal(mean, 0.02, shape).astype(np.float32)

    tensors = {"token_embd.weight": matrix(100352, hidden, kind=Q6_K), "output_norm.weight": floats(hidden, mean=1)}
    for layer, attends in enumerate(kv_heads):
        own = {f"{part}_norm": floats(hidden, mean=1) for part in ("attn", "ffn")}
        own["ffn_gate_inp"] = floats(EXPERTS, hidden)
        for suffix, count, width in (("exps", [EXPERTS], 512), ("shexp", [], 1024)):
            own |= {f"ffn_{part}_{suffix}": matrix(*count, width, hidden) for part in ("gate", "up")}
            own[f"ffn_down_{suffix}"] = matrix(*count, hidden, width)
        if attends:
            own |= {f"attn_{part}": matrix(512 if part in "kv" else hidden, hidden) for part in (*"qkv", "output")}
        else:
            own |= {"ssm_in": matrix(2 * inner + 2 * state + heads, hidden), "ssm_out": matrix(hidden, inner)}
            own |= {"ssm_conv1d": floats(inner + 2 * state, 4), "ssm_norm": floats(1, inner, mean=1)}
            others = {"a": floats(heads, 1, mean=-1), "d": floats(heads, 1, mean=1), "dt.bias": floats(heads)}
            tensors |= {f"blk.{layer}.ssm_{name}": tensor for name, tensor in others.items()}
        tensors |= {f"blk.{layer}.{name}.weight": tensor for name, tensor in own.items()}
    keys = {"block_count": len(kv_heads), "context_length": 131072, "embedding_length": hidden}
    keys |= {"attention.head_count": 12, "attention.head_count_kv": kv_heads, "attention.layer_norm_rms_epsilon": 1e-5}
    keys |= {"expert_count": EXPERTS, "expert_used_count": CHOSEN, "expert_shared_feed_forward_length": 1024}
    keys |= {"ssm.conv_kernel": 4, "ssm.state_size": state, "ssm.group_count": 1, "ssm.inner_size": inner}
    keys |= {"ssm.time_step_rank": heads, "feed_forward_length": 512, "rope.scaling.finetuned": False}
    keys |= {"attention.scale": 1 / 128, "embedding_scale": 12.0, "residual_scale": 0.22, "logit_scale": 6.0}
    keys = {f"granitehybrid.{key}": value for key, value in keys.items()}
    path = write(folder / "granite.gguf", keys | {"general.architecture": "granitehybrid"}, tensors)
    stored = GGUFFile([Path(path)]).tensors
    return path, {}, sum(t.nbytes * (CHOSEN / EXPERTS if "_exps" in name else 1) for name, t in stored.items())


class Transformers(Library):
    def __init__(self, model, dtype):
        self.model = transformers.AutoModelForCausalLM.from_config(transformers_config(model, None, {}), dtype=dtype)

    def generate(self, prompts, counts, workload):
        longest, count = max(map(len, prompts)), max(counts)
        ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
        rows = self.model.eval().generate(ids, attention_mask=ids != 0, min_new_tokens=count, max_new_tokens=count)
        return [len(row) - longest for row in rows]


def crowd_speed(llm, workload):
    prompts, counts = zip(*workload.requests(), strict=True)
    began = time.perf_counter()
    llm.generate(list(prompts), list(map(workload.params, counts)))
    return sum(counts) / (time.perf_counter() - began)


def decoding_speed(llm, workload):
    """From the first token to the last."""
    stream = llm.stream(workload.requests()[0][0], workload.params(DECODED))
    counts = [(len(delta.outputs[0].token_ids), time.perf_counter()) for delta in stream]
    return sum(count for count, _ in counts[1:]) / (counts[-1][1] - counts[0][1])


def measure(llm, active_bytes, others, rounds):
    workloads = (replace(CROWD, seed=seed) for seed in itertools.count())
    speeds, shares = [], []
    for workload in itertools.islice(workloads, 5):
        bandwidth = max(limits(torch.get_num_threads(), width)[0] for width in (32, 64))
        speeds.append(decoding_speed(llm, workload))
        shares.append(speeds[-1] * active_bytes / 1e9 / bandwidth)
    print(f"One request: {spread(speeds, 1)} tokens/s, each of which reads {active_bytes / 1e9:.2f} GB of weights.")
    print(f"That is {spread(shares)} of the memory's bandwidth, which last was {bandwidth:.1f} GB/s.")
    for workload in itertools.islice(workloads, rounds):
        ours = crowd_speed(llm, workload)
        theirs = {dtype: other.speed(workload) for dtype, other in others.items()}
        ratios = (f"; transformers in {dtype} {speed:.1f}, ratio {ours / speed:.2f}" for dtype, speed in theirs.items())
        print(f"{CROWD.num_prompts} requests: {ours:.1f} output tokens/s", *ratios, sep="", flush=True)


def main():
    models = {"qwen3.5": qwen3_5, "granite": granite}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=models)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--transformers", nargs="+", choices=["bfloat16", "float32"], default=[])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model, more, active_bytes = models[options.model](Path(folder), options.layers)
        others = {dtype: Transformers(model, dtype) for dtype in options.transformers}
        for other in others.values():
            other.speed(replace(CROWD, num_prompts=2, input_len=[8], output_len=[2]))
        with LLM(model, device="cpu", skip_tokenizer_init=True, max_model_len=2048, **more) as llm:
            measure(llm, active_bytes, others, options.rounds)


if __name__ == "__main__":
    main()
