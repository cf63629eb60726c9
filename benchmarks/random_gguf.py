"""Writes a GGUF file with the shapes of Llama 3.1 8B, the types of Q4_K_M and random weights, for timing.

    python -m benchmarks.random_gguf 8b.gguf

It takes 4.9 GB. Its tokenizer is SmolLM2's, filled up with tokens that no text makes. llama.cpp can run it too.
"""

import sys

import gguf
import numpy as np
from transformers import AutoTokenizer

from tercet.frontend.tools.bench.workloads import CHAT
from tests.gguf_files import vocabulary_keys

LAYERS, HIDDEN, FEED_FORWARD, HEADS, KV_HEADS, VOCAB = 32, 4096, 14336, 32, 8, 128256
Q4_K, Q6_K = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K


def matrices():
    """Name, rows, columns and type."""
    yield "token_embd", VOCAB, HIDDEN, Q4_K
    yield "output", VOCAB, HIDDEN, Q6_K
    kv = HIDDEN // HEADS * KV_HEADS
    for layer in range(LAYERS):
        finer = Q6_K if layer % 2 else Q4_K  # Q4_K_M gives two matrices more bits in half of the layers
        yield f"blk.{layer}.attn_q", HIDDEN, HIDDEN, Q4_K
        yield f"blk.{layer}.attn_k", kv, HIDDEN, Q4_K
        yield f"blk.{layer}.attn_v", kv, HIDDEN, finer
        yield f"blk.{layer}.attn_output", HIDDEN, HIDDEN, Q4_K
        yield f"blk.{layer}.ffn_gate", FEED_FORWARD, HIDDEN, Q4_K
        yield f"blk.{layer}.ffn_up", FEED_FORWARD, HIDDEN, Q4_K
        yield f"blk.{layer}.ffn_down", HIDDEN, FEED_FORWARD, finer


def random_blocks(random, rows, columns, kind):
    """Random bytes, but for the float16 scales, which give the weights a mean of 0 and a deviation near 0.02."""
    size, length = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(rows, columns // size, length), dtype=np.uint8)
    if kind == Q4_K:
        blocks[..., :4] = np.array([8e-5, 6e-4], np.float16).view(np.uint8)
    else:
        blocks[..., -2:] = np.array([1.5e-5], np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


def main(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(8192)
    writer.add_embedding_length(HIDDEN)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(FEED_FORWARD)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    keys = vocabulary_keys(AutoTokenizer.from_pretrained(CHAT), "smollm")
    filler = range(len(keys["tokenizer.ggml.tokens"]), VOCAB)
    keys["tokenizer.ggml.tokens"] += [f"filler{number}" for number in filler]
    keys["tokenizer.ggml.token_type"] += [int(gguf.TokenType.NORMAL)] * len(filler)
    for key, value in keys.items():
        is_id = key.endswith("_id")
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_id else gguf.GGUFValueType.get_type(value))

    random = np.random.default_rng(0)
    for name, rows, columns, kind in matrices():
        writer.add_tensor(f"{name}.weight", random_blocks(random, rows, columns, kind), raw_dtype=kind)
    norms = [f"blk.{layer}.{part}_norm" for layer in range(LAYERS) for part in ("attn", "ffn")]
    for name in [*norms, "output_norm"]:
        writer.add_tensor(f"{name}.weight", np.ones(HIDDEN, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(sys.argv[1])
