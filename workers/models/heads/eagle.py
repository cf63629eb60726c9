"""EAGLE-3: one Llama layer that reads the target's stream at three depths."""

from typing import Any

import msgspec
from msgspec import Struct
from torch import Tensor

from tercet.core.config import Count
from tercet.workers.layers import Builder, Norm
from tercet.workers.layers.modules import side_by_side
from tercet.workers.models.base import Batch
from tercet.workers.models.heads.head import ChainHead, checked_taps, first_attention, require, result_of
from tercet.workers.models.heads.separate import HeadTables, OwnLayers
from tercet.workers.models.text.llama import Llama


class EagleConfig(Struct):
    draft_vocab_size: Count | None = None
    target_hidden_size: Count | None = None
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    use_aux_hidden_state: bool = True
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


class Eagle3(ChainHead):
    def __init__(self, build: Builder, target: Llama) -> None:
        super().__init__(build, target)
        settings = _settings(build.checkpoint.config)
        self._config = config = msgspec.convert(settings, EagleConfig)
        self._layers = layers = OwnLayers(build, settings, target)
        self.state_size = hidden = layers.hidden_size
        if layers.config.num_hidden_layers != 1 or not config.use_aux_hidden_state:
            raise ValueError("Only EAGLE-3 heads with one layer, and with use_aux_hidden_state, are supported.")
        require("target_hidden_size", config.target_hidden_size or hidden, target.hidden_size)
        depth = target.config.num_hidden_layers
        self.taps = checked_taps(config.eagle_aux_hidden_state_layer_ids or [2, depth // 2, depth - 3], target)
        self._tables = HeadTables(build, layers, self, config.draft_vocab_size)

        self._tap_norms: list[Norm] = []
        if config.fc_norm:
            self._tap_norms = [layers.norm(build, f"fc_norm.{i}", target.hidden_size) for i in range(len(self.taps))]
        self._input_norm = None
        if config.norm_before_fc:
            self._input_norm = layers.norm(build, "input_norm", self.tapped_width)
        self._projection = build.linear(build.matrix("fc", hidden, self.tapped_width))
        self._build_layer(build, "midlayer" if build.prefix("midlayer.") else "layers.0")
        self._final_norm = layers.norm(build, "norm")
        self.place_caches(layers)

    def absorb(self, batch: Batch, kv: Tensor, next_ids: Tensor, tapped: Tensor) -> Tensor:
        if self._input_norm is not None:
            tapped = self._input_norm(tapped)
        if self._tap_norms:
            parts = tapped.chunk(len(self.taps), dim=1)
            tapped = side_by_side(self.ops, [norm(part) for norm, part in zip(self._tap_norms, parts, strict=True)])
        states = self._projection(tapped, None)
        joined = self._joined(next_ids, self._state_norm(states))
        first_attention(self._layers).store(joined, self._layers.context(batch, kv, states))
        return states

    def advance(self, batch: Batch, kv: Tensor, next_ids: Tensor, states: Tensor) -> Tensor:
        ops, context = self.ops, self._layers.context(batch, kv, states)
        attention, feed_forward = self._layers.stack.layers[0]
        normed = self._state_norm(states)
        residual = normed if self._config.norm_before_residual else states
        stream = ops.add(residual, result_of(attention, self._joined(next_ids, normed), context))
        assert feed_forward.norm is not None
        stream = ops.add(stream, result_of(feed_forward, feed_forward.norm(stream), context))
        final = self._final_norm(stream)
        if self._config.norm_output:
            return final
        return side_by_side(ops, [final, stream])

    def logits(self, states: Tensor) -> Tensor:
        return self._tables.logits(states[:, : self.state_size].contiguous())

    def _joined(self, next_ids: Tensor, normed_states: Tensor) -> Tensor:
        return side_by_side(self.ops, [self._embedding_norm(self._tables.embed(next_ids)), normed_states])

    def _build_layer(self, build: Builder, name: str) -> None:
        """Its attention takes the embedding and the state side by side."""
        layers, config, hidden = self._layers, self._layers.config, self.state_size
        size, bias = config.head_size, config.attention_bias
        self._embedding_norm = layers.norm(build, f"{name}.input_layernorm")
        self._state_norm = layers.norm(build, f"{name}.hidden_norm")
        heads = {"q": config.num_attention_heads, "k": config.kv_heads, "v": config.kv_heads}
        qkv = [build.matrix(f"{name}.self_attn.{it}_proj", heads[it] * size, 2 * hidden, bias=bias) for it in heads]
        out = build.matrix(f"{name}.self_attn.o_proj", hidden, heads["q"] * size, bias=bias)
        attention = build.self_attention(self._embedding_norm, qkv, out, size)
        if layers.config.model_type == "qwen3":
            attention.qk_norms = layers.qk_norms(build, f"{name}.self_attn")
        feed_forward = layers.feed_forward(build, layers.norm(build, f"{name}.post_attention_layernorm"), name, 0)
        layers.stack = build.stack([[attention, feed_forward]], None)


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """Either format's, on one level."""
    if "transformer_layer_config" in config:
        return dict({"norm_before_residual": True} | config | config["transformer_layer_config"])
    return dict(config | (config.get("eagle_config") or {}))
