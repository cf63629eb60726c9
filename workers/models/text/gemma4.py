"""Gemma 4's text. Its sizes add, variously: shared KV, an embedding for each layer, and experts."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from msgspec import Struct
from torch import Tensor

from tercet.core.config import Count
from tercet.ops import Activation, Router, Values
from tercet.workers.layers import Branch, Builder, Norm
from tercet.workers.layers.attention import Attention, SelfAttention
from tercet.workers.layers.builder import activation_named
from tercet.workers.layers.experts import Experts, routed_experts, stored_experts
from tercet.workers.layers.linear import Linear
from tercet.workers.layers.modules import Context, FeedForward
from tercet.workers.models.base import Batch
from tercet.workers.models.text.gemma import Gemma3, GemmaConfig

GLOBAL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}


class LayerHeads(Struct, frozen=True, forbid_unknown_fields=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4Config(GemmaConfig, kw_only=True):
    sliding_window: int | None = 512
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[str, LayerHeads] | None = None  # how transformers saves those two
    attention_k_eq_v: bool = False
    num_kv_shared_layers: int = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: int = 256
    vocab_size_per_layer_input: Count = 262144
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None

    def is_local(self, layer: int) -> bool:
        return super().is_local(layer) and layer < self.num_hidden_layers - 1

    def shares_kv(self, layer: int) -> bool:
        return layer >= self.num_hidden_layers - self.num_kv_shared_layers

    def heads(self, layer: int) -> tuple[int, int]:
        """The count and the size of a layer's KV heads."""
        own = LayerHeads(self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None)
        if self.per_layer_config is not None:
            own = {int(index): heads for index, heads in self.per_layer_config.items()}.get(layer, LayerHeads())
        elif self.is_local(layer):
            own = LayerHeads()
        return own.num_key_value_heads or self.kv_heads, own.head_dim or self.head_size


@dataclass(kw_only=True)
class SharedAttention(Attention):
    """Has queries alone, over the cache of an earlier layer."""

    source: SelfAttention
    q_norm: Norm
    kv_parts = 0

    def __call__(self, x: Values, context: Context) -> Tensor:
        q = self.q_norm(self.into(x, context.adapters).unflatten(1, (-1, self.head_size)))
        assert self.source.angles is not None
        self.ops.rotate(q, context.by_position[self.source.angles])
        cache, _, layout = context.layer_kv[self.source.layer]
        window, scales = self.source.window, self.source.kv_scales
        return self.ops.attention(q, cache, layout, self.scale, causal=True, window=window, scales=scales)


@dataclass(kw_only=True)
class DenseAndExperts(Branch):
    """The two, and the router, each normalise the stream for themselves."""

    dense: FeedForward
    experts: Experts
    router_norm: Norm

    def __call__(self, x: Values, context: Context) -> Tensor:
        assert self.dense.norm and self.experts.norm
        routed = self.experts(self.experts.norm(x), context, routed_by=self.router_norm(x))
        dense = self.dense.finish(self.dense(self.dense.norm(x), context), context)
        return self.ops.add(self.ops.apply_scales(dense), self.ops.apply_scales(self.experts.finish(routed, context)))


@dataclass(kw_only=True)
class LayerInput(Branch):
    """Lets the layer's own embedding of each token in, through a gate. It is small, so every worker has all of it."""

    gate: Linear
    projection: Linear
    activation: Activation
    columns: slice

    def __call__(self, x: Values, context: Context) -> Tensor:
        assert context.layer_inputs is not None
        gate = self.gate(x, context.adapters, self.activation)
        return self.projection(self.ops.multiply(gate, context.layer_inputs[:, self.columns]), context.adapters)


class Gemma4(Gemma3):
    config: Gemma4Config
    config_class = Gemma4Config
    defaults: ClassVar[dict[str, Any]] = Gemma3.defaults | {"rope_parameters": {"full_attention": GLOBAL_ROPE}}
    norm_offset = 0.0

    def __init__(self, build: Builder, settings: dict[str, Any] | None = None) -> None:
        self.kv_sources: dict[bool, SelfAttention] = {}  # the latest layer with KV of its own, local and not
        super().__init__(build, settings)
        config, width = self.config, self.config.hidden_size_per_layer_input
        if width:
            if config.vocab_size_per_layer_input < config.vocab_size:
                raise ValueError("A vocab_size_per_layer_input below the vocab_size is not supported.")
            name, total = f"{self.prefix}per_layer", width * config.num_hidden_layers
            self._table = build.table(f"{self.prefix}embed_tokens_per_layer", config.vocab_size_per_layer_input, total)
            self._projection = build.linear(build.matrix(f"{name}_model_projection", total, self.hidden_size))
            self._projection_norm = build.rms_norm(f"{name}_projection_norm", width, config.rms_norm_eps, 0.5**0.5)
            self._projection_norm.eps *= self.hidden_size  # in place of dividing its input by the root of that

    def context(self, batch: Batch, kv: Tensor, stream: Tensor) -> Context:
        context = super().context(batch, kv, stream)
        if not (width := self.config.hidden_size_per_layer_input):
            return context
        projected = self._projection_norm(self._projection(stream, context.adapters).unflatten(1, (-1, width)))
        embedded = self._table.embed(batch.token_ids, (width / 2) ** 0.5)
        return context._replace(layer_inputs=self.ops.add(projected.flatten(1), embedded))

    def head_sizes(self) -> tuple[int, int]:
        config = self.config
        sizes = {config.is_local(layer): config.heads(layer)[1] for layer in range(config.num_hidden_layers)}
        return sizes[False], sizes.get(True, config.head_size)

    def layer(self, build: Builder, name: str, index: int) -> list[Branch]:
        config, hidden, width = self.config, self.hidden_size, self.config.hidden_size_per_layer_input
        if build.parallel.stages > 1 and (width or config.num_kv_shared_layers):
            raise ValueError(
                "A Gemma 4 with shared KV or per-layer embeddings has no pipeline stages. Use tensor_parallel_size."
            )
        branches = super().layer(build, name, index)
        if width:
            own = LayerInput(
                ops=build.ops,
                parallel=build.parallel,
                norm=None,
                out=None,
                out_norm=self.norm(build, f"{name}.post_per_layer_input_norm"),
                gate=build.linear(build.matrix(f"{name}.per_layer_input_gate", width, hidden)),
                projection=build.linear(build.matrix(f"{name}.per_layer_projection", hidden, width)),
                activation=activation_named(config.hidden_act),
                columns=slice(index * width, (index + 1) * width),
            )
            branches.append(own)
        branches[-1].stream_scale = float(build.tensors.read(f"{name}.layer_scalar", 1))
        return branches

    def attention(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        config, name, hidden, bias = self.config, f"{layer}.self_attn", self.hidden_size, self.config.attention_bias
        heads, (kv_heads, size), is_local = config.num_attention_heads, config.heads(index), config.is_local(index)
        q = build.matrix(f"{name}.q_proj", heads * size, hidden, bias=bias)
        out = build.matrix(f"{name}.o_proj", hidden, heads * size, bias=bias)
        if config.shares_kv(index):
            if (source := self.kv_source(index)) is None:
                raise ValueError(f"The config's num_kv_shared_layers leaves layer {index} no KV of its kind to share.")
            share = build.parallel.share(heads, size)
            return SharedAttention(
                ops=build.ops,
                parallel=build.parallel,
                norm=norm,
                into=build.linear(q.rows(share)),
                out=build.pack_columns(out, share),
                kv_heads=source.kv_heads,
                head_size=size,
                scale=1.0,
                source=source,
                q_norm=self.norm(build, f"{name}.q_norm", size),
            )
        parts = "kk" if config.attention_k_eq_v and not is_local else "kv"
        self.kv_sources[is_local] = build.self_attention(
            norm,
            [q, *(build.matrix(f"{name}.{part}_proj", kv_heads * size, hidden, bias=bias) for part in parts)],
            out,
            size,
            scale=1.0,
            window=config.window(index),
            angles=int(is_local),
            qk_norms=self.qk_norms(build, name, size),
            v_norm=Norm(build.ops, build.keep(torch.ones(size)), None, config.rms_norm_eps),
        )
        return self.kv_sources[is_local]

    def kv_source(self, index: int) -> SelfAttention | None:
        """The attention whose KV a layer without its own reads."""
        return self.kv_sources.get(self.config.is_local(index))

    def feed_forward(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        config, hidden, read = self.config, self.hidden_size, build.tensors.read
        inner = config.intermediate_size * (2 if config.use_double_wide_mlp and config.shares_kv(index) else 1)
        dense = self.mlp(build, norm, f"{layer}.mlp", inner)
        if not config.enable_moe_block:
            return dense
        if not ((count := config.num_experts) and config.top_k_experts and config.moe_intermediate_size):
            raise ValueError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size.")
        experts = routed_experts(
            build,
            self.norm(build, f"{layer}.pre_feedforward_layernorm_2"),
            build.matrix(f"{layer}.router.proj", count, hidden),
            Router(count=config.top_k_experts, scales=build.keep(read(f"{layer}.router.per_expert_scale", count))),
            stored_experts(build, layer, (count, config.moe_intermediate_size, hidden)),
            dense.activation,
        )
        dense.out_norm, experts.out_norm = (self.norm(build, f"{layer}.post_feedforward_layernorm_{n}") for n in (1, 2))
        scale = build.keep(read(f"{layer}.router.scale", hidden)) * hidden**-0.5
        return DenseAndExperts(
            ops=build.ops,
            parallel=build.parallel,
            norm=None,
            out=None,
            dense=dense,
            experts=experts,
            router_norm=Norm(build.ops, scale, None, config.rms_norm_eps),
        )


class Gemma4Unified(Gemma4):
    """Gemma 4 12B, whose layers have no embeddings of their own."""

    defaults: ClassVar[dict[str, Any]] = Gemma4.defaults | {
        "num_hidden_layers": 30,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }
