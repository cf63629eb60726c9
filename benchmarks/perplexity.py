"""What rounding costs in perplexity, on a CPU.

    python -m benchmarks.perplexity kernels model.gguf   # the C kernels, beside the same weights as floats
    python -m benchmarks.perplexity int8 FLOAT_MODEL     # quantization="int8"
    python -m benchmarks.perplexity fp8 FLOAT_MODEL      # FP8 weights and activations, rounded as a GPU rounds them
    python -m benchmarks.perplexity bfloat16 MODEL       # dtype="bfloat16", here and as its instructions round
    python -m benchmarks.perplexity kv FLOAT_MODEL       # each kv_cache_dtype

The text is cut and scored as `llama-perplexity -c 512` does it, so that program's figure compares with these.
perplexity.txt is prose from the docs of Tercet 0.1.0. It is a sample and never changes, or figures would not compare.
"""

import argparse
import math
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tercet import LLM, SamplingParams
from tercet.ops import Ops, cpu_multiplies_bfloat16
from tercet.ops.interface import FP8_BLOCK
from tercet.ops.kv_types import KV_DTYPES
from tercet.ops.quantization import FP8_MAX, quantize_fp8

TEXT = Path(__file__).with_suffix(".txt")
CHUNK = 512  # tokens
FIRST_SCORED = CHUNK // 2 + 1
REFERENCE = Ops(torch.device("cpu"), torch.float32)


def chunks_of(tokenizer, text, count):
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    return [ids[start : start + CHUNK] for start in range(0, len(ids) - CHUNK + 1, CHUNK)][:count]


def engine_logprobs(model, text, count, dtype="float32", **options):
    with LLM(model, device="cpu", dtype=dtype, max_model_len=CHUNK + 1, **options) as llm:
        prompts = chunks_of(llm.get_tokenizer(), text, count)
        results = llm.generate(prompts, SamplingParams(max_tokens=0, prompt_logprobs=0))
    scored = range(FIRST_SCORED, CHUNK)
    return np.array([r.prompt_logprobs[i][r.prompt_token_ids[i]].logprob for r in results for i in scored])


def kernels(model, text, count):
    yield "dequantised", engine_logprobs(model, text, count, ops_backend="reference")
    yield "C kernels", engine_logprobs(model, text, count, ops_backend="cpu")
    if cpu_multiplies_bfloat16():
        yield "C kernels, bfloat16", engine_logprobs(model, text, count, "bfloat16", ops_backend="cpu")


def int8(model, text, count):
    yield "float32", engine_logprobs(model, text, count)
    yield "int8", engine_logprobs(model, text, count, quantization="int8")


def kv(model, text, count):
    yield "float32", engine_logprobs(model, text, count)
    for name in KV_DTYPES:
        yield name, engine_logprobs(model, text, count, kv_cache_dtype=name)


def bfloat16(model, text, count):
    """Without the instructions, transformers rounds what the kernels would: the inputs of products, keys and values."""
    yield "float32", engine_logprobs(model, text, count)
    if cpu_multiplies_bfloat16():
        yield "bfloat16", engine_logprobs(model, text, count, dtype="bfloat16")
        return

    def attend(layer, queries, keys, values, *arguments, **options):
        return sdpa_attention_forward(layer, queries, to_bfloat16(keys), to_bfloat16(values), *arguments, **options)

    transformers.AttentionInterface.register("rounded", attend)
    network = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="rounded"
    )
    for layer in network.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = to_bfloat16(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, arguments: to_bfloat16(*arguments))
    prompts = chunks_of(transformers.AutoTokenizer.from_pretrained(model), text, count)
    yield "bfloat16, emulated", np.concatenate([transformers_logprobs(network, prompt) for prompt in prompts])


def to_bfloat16(x):
    return x.bfloat16().float()


def fp8(model, text, count):
    """transformers runs the model, and the engine's reference operations round each projection's inputs."""
    prompts = chunks_of(transformers.AutoTokenizer.from_pretrained(model), text, count)
    for name, round_weight, group in [
        ("float32", None, None),
        ("rows, weights alone", by_rows, None),
        ("rows, with activations", by_rows, "whole"),
        ("blocks, weights alone", by_blocks, None),
        ("blocks, with activations", by_blocks, FP8_BLOCK),
    ]:
        network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        for layer in network.get_decoder().modules():
            if isinstance(layer, torch.nn.Linear) and round_weight:
                layer.weight.data = round_weight(layer.weight.data)
                if group:
                    layer.register_forward_pre_hook(partial(round_inputs, group=group))
        yield name, np.concatenate([transformers_logprobs(network, prompt) for prompt in prompts])


def by_rows(weight):
    return quantize_fp8(weight).dequantize()


def by_blocks(weight):
    """As the makers of block-wise checkpoints round."""
    scales = F.max_pool2d(weight.abs()[None], FP8_BLOCK, ceil_mode=True)[0] / FP8_MAX
    scales = scales.repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)[: len(weight), : weight.shape[1]]
    return (weight / scales).to(torch.float8_e4m3fn).float() * scales


def round_inputs(layer, arguments, group):
    (x,) = arguments
    rounded = REFERENCE.round_inputs(x.flatten(0, -2), layer.in_features if group == "whole" else group)
    return REFERENCE.apply_scales(rounded).view(x.shape)


@torch.no_grad()
def transformers_logprobs(network, prompt):
    ids = torch.tensor(prompt)
    logits = network(ids[None, :-1], logits_to_keep=CHUNK - FIRST_SCORED).logits[0]
    return -F.cross_entropy(logits, ids[FIRST_SCORED:], reduction="none").numpy()


def main():
    parts = {part.__name__: part for part in (kernels, int8, bfloat16, fp8, kv)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, default=TEXT)
    parser.add_argument("--chunks", type=int, default=16)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    exact = None
    for name, logprobs in parts[options.part](options.model, options.text.read_text("utf-8"), options.chunks):
        line = f"{name:26}{math.exp(-logprobs.mean()):9.3f}"
        if exact is None:
            exact = logprobs
            line += f"  on {len(logprobs):,} tokens"
        else:
            errors = exact - logprobs
            line += f"  {math.expm1(errors.mean()):+.2%} ± {errors.std() / len(errors) ** 0.5:.2%}"
            line += f", root mean square of the logprobs' differences {np.sqrt(np.square(errors).mean()):.4f}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
