"""GPT-2: learned positions, LayerNorm, and matrices that are stored transposed."""

from functools import partial

import msgspec
from msgspec import Struct
from torch import Tensor

from tercet.core.config import Count
from tercet.workers.layers import Branch, Builder
from tercet.workers.models.base import Batch
from tercet.workers.models.decoder import Decoder


class GPT2Config(Struct):
    vocab_size: Count = 50257
    n_positions: Count = 1024
    n_embd: Count = 768
    n_layer: Count = 12
    n_head: Count = 12
    n_inner: Count | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True


class GPT2(Decoder):
    def __init__(self, build: Builder) -> None:
        config = msgspec.convert(build.checkpoint.config, GPT2Config)
        super().__init__(build, config.n_embd)
        prefix, parallel = build.prefix("transformer."), build.parallel

        tied = (f"{prefix}wte", "lm_head") if config.tie_word_embeddings else ()
        final_norm = None
        if parallel.is_first_stage:
            self.tokens = build.table(f"{prefix}wte", config.vocab_size, config.n_embd, tied)
            self.positions = build.positions(build.matrix(f"{prefix}wpe", config.n_positions, config.n_embd).floats())
        if parallel.is_last_stage and build.checkpoint.needs_logits:
            self.head = build.table("lm_head", config.vocab_size, config.n_embd, tied)
        if parallel.is_last_stage:
            final_norm = build.layer_norm(f"{prefix}ln_f", config.n_embd, config.layer_norm_epsilon)
        layers = [_layer(build, config, f"{prefix}h.{index}", index) for index in parallel.layers(config.n_layer)]
        self.stack = build.stack(layers, final_norm)
        self.spec = self.describe(config.vocab_size, build.max_model_len(config.n_positions))

    def embed(self, batch: Batch) -> Tensor:
        return self.positions.add_to(self.tokens.embed(batch.token_ids), batch.positions)


def _layer(build: Builder, config: GPT2Config, name: str, index: int) -> list[Branch]:
    hidden, inner, size = config.n_embd, config.n_inner or 4 * config.n_embd, config.n_embd // config.n_head
    matrix = partial(build.matrix, bias=True, transposed=True)
    scale = size**-0.5 if config.scale_attn_weights else 1.0
    attention = build.self_attention(
        build.layer_norm(f"{name}.ln_1", hidden, config.layer_norm_epsilon),
        matrix(f"{name}.attn.c_attn", 3 * hidden, hidden).chunks(3),
        matrix(f"{name}.attn.c_proj", hidden, hidden),
        size,
        scale=scale / (index + 1) if config.scale_attn_by_inverse_layer_idx else scale,
    )
    feed_forward = build.feed_forward(
        build.layer_norm(f"{name}.ln_2", hidden, config.layer_norm_epsilon),
        [matrix(f"{name}.mlp.c_fc", inner, hidden)],
        matrix(f"{name}.mlp.c_proj", hidden, inner),
        config.activation_function,
    )
    return [attention, feed_forward]
