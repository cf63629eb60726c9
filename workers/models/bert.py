"""The encoders that descend from BERT: RoBERTa, XLM-RoBERTa, CamemBERT, MPNet, DistilBERT and Nomic's."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np
import torch
from msgspec import Meta, Struct
from torch import Tensor

from tercet.core.config import Count
from tercet.ops import Activation
from tercet.workers.layers import Branch, Builder, Norm
from tercet.workers.layers.pooler import DenseLayer, Layer
from tercet.workers.layers.rope import Rope
from tercet.workers.models.base import Batch, Model, ModelSpec
from tercet.workers.models.seq2seq.t5 import relative_buckets
from tercet.workers.transfer import upload

MPNET_BUCKETS, MPNET_REACH = 32, 128  # whatever the config says


class BertConfig(Struct):
    model_type: str
    vocab_size: Count = 30522
    hidden_size: Count = 768
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    intermediate_size: Count = 3072
    hidden_act: str = "gelu"
    max_position_embeddings: Count = 512
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12
    pad_token_id: int | None = 1
    position_embedding_type: Literal["absolute"] = "absolute"
    relative_attention_num_buckets: Count = 32


class NomicConfig(BertConfig):
    """The last keys are those of Nomic's own code, at the only values that transformers' code has."""

    hidden_act: str = "silu"
    max_position_embeddings: Count = 2048
    activation_function: Literal["swiglu"] = "swiglu"
    moe_every_n_layers: Literal[0] = 0
    prenorm: Literal[False] = False
    qkv_proj_bias: Literal[False] = False
    mlp_fc1_bias: Literal[False] = False
    mlp_fc2_bias: Literal[False] = False
    rotary_emb_interleaved: Literal[False] = False
    rotary_emb_fraction: Annotated[float, Meta(ge=1, le=1)] = 1.0
    rotary_emb_base: float = 1000.0


class Names(NamedTuple):
    """What a family calls its tensors. The defaults are RoBERTa's."""

    prefix: str = "roberta."
    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")  # or one for all
    attention_out: tuple[str, str] = ("attention.output.dense", "attention.output.LayerNorm")
    feed_forward: tuple[str, ...] = ("intermediate.dense", "output.dense", "output.LayerNorm")  # a gate may lead
    classifier: tuple[str, Activation, str] = ("classifier.dense", "tanh", "classifier.out_proj")
    embedding_norm: str = "embeddings.LayerNorm"


NAMES = {
    "bert": Names("bert.", classifier=("bert.pooler.dense", "tanh", "classifier")),
    "mpnet": Names(
        "mpnet.",
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention_out=("attention.attn.o", "attention.LayerNorm"),
    ),
    "distilbert": Names(
        "distilbert.",
        "transformer.layer",
        ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        ("attention.out_lin", "sa_layer_norm"),
        ("ffn.lin1", "ffn.lin2", "output_layer_norm"),
        ("pre_classifier", "relu", "classifier"),
    ),
    "nomic_bert": Names(
        "nomic_bert.",
        "encoder.layers",
        ("attn.Wqkv",),
        ("attn.out_proj", "norm1"),
        ("mlp.fc12", "mlp.fc11", "mlp.fc2", "norm2"),
        ("nomic_bert.pooler.dense", "tanh", "classifier"),
        "emb_ln",
    ),
}
DISTILBERT_KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "hidden_dim": "intermediate_size",
    "activation": "hidden_act",
}
NOMIC_KEYS = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "layer_norm_epsilon": "layer_norm_eps",
    "max_trained_positions": "max_position_embeddings",
}


class Bert(Model):
    """It reads each prompt whole and keeps nothing, so it has no KV and gives no logits."""

    def __init__(self, build: Builder) -> None:
        settings, kind = build.checkpoint.config, build.checkpoint.model_type
        if kind == "distilbert":
            settings = {"num_hidden_layers": 6} | {DISTILBERT_KEYS.get(key, key): settings[key] for key in settings}
        elif kind == "nomic_bert":
            settings = {new: settings[old] for old, new in NOMIC_KEYS.items() if old in settings} | settings
        self.config = config = msgspec.convert(settings, NomicConfig if kind == "nomic_bert" else BertConfig)
        self.ops, self.names = build.ops, NAMES.get(kind, Names())
        prefix, hidden = build.prefix(self.names.prefix), config.hidden_size
        # RoBERTa and MPNet give the padding token a position of its own, and count the others from there.
        self.padding_id = None
        if kind not in ("bert", "distilbert", "nomic_bert"):
            self.padding_id = 1 if kind == "mpnet" else config.pad_token_id
        self.num_types = 0 if kind in ("mpnet", "distilbert") else config.type_vocab_size

        self.tokens = build.table(f"{prefix}embeddings.word_embeddings", config.vocab_size, hidden)
        length = config.max_position_embeddings
        self.angles: Tensor | None = None
        if isinstance(config, NomicConfig):  # its positions are rotary, so its table has only the types
            rope = Rope.of({"rope_theta": config.rotary_emb_base} | settings, length)
            angles = rope.table(length, hidden // config.num_attention_heads, build.ops.device)
            self.angles = angles.repeat(2, 1)  # for each type, as the table is
            table = torch.zeros(length, hidden)
        else:
            table = build.matrix(f"{prefix}embeddings.position_embeddings", length, hidden).floats()
        if self.num_types:  # a table of positions for each of the two types
            types = build.matrix(f"{prefix}embeddings.token_type_embeddings", self.num_types, hidden).floats()
            table = (types[:2, None].float() + table).flatten(0, 1)
        self.positions = build.positions(table)
        self.norm = self._norm(build, f"{prefix}{self.names.embedding_norm}")
        bias = self._relative_bias(build, f"{prefix}encoder.relative_attention_bias") if kind == "mpnet" else None
        layers = [f"{prefix}{self.names.layers}.{index}" for index in range(config.num_hidden_layers)]
        self.stack = build.stack([self._layer(build, name, bias) for name in layers], None, post_norm=True)
        limit = config.max_position_embeddings - (0 if self.padding_id is None else self.padding_id + 1)
        self.spec = ModelSpec(
            vocab_size=config.vocab_size, max_model_len=build.max_model_len(limit), hidden_size=hidden
        )

    def encode(self, prompts: Sequence[list[int]], pair_starts: Sequence[int | None], rows: Tensor | None) -> Tensor:
        """The final states of `rows` among the packed tokens, or of all of them."""
        ids = [np.array(prompt, np.int32) for prompt in prompts]
        positions = []
        for own, pair_start in zip(ids, pair_starts, strict=True):
            if self.padding_id is None:
                positions.append(np.arange(len(own)))
            else:
                positions.append((own != self.padding_id).cumsum() * (own != self.padding_id) + self.padding_id)
            if pair_start is not None and self.num_types > 1:
                positions[-1][pair_start:] += self.config.max_position_embeddings
        tokens, places = (upload(np.concatenate(parts, dtype=np.int32), self.ops.device) for parts in (ids, positions))
        stream = self.norm(self.positions.add_to(self.tokens.embed(tokens), places))
        by_position = [] if self.angles is None else [self.ops.take(self.angles, places)]
        return self.stack.encode(stream, list(map(len, prompts)), rows, by_position=by_position)

    def classifier(self, build: Builder, labels: int) -> list[Layer]:
        """What follows the first token's state in a model for sequence classification."""
        (inner, activation, out), hidden = self.names.classifier, self.config.hidden_size
        return [
            DenseLayer(self.ops, build.pack(build.matrix(inner, hidden, hidden, bias=True)), activation),
            DenseLayer(self.ops, build.pack(build.matrix(out, labels, hidden, bias=True))),
        ]

    def forward(self, batch: Batch, kv: Tensor) -> Tensor:
        raise NotImplementedError

    def logits(self, states: Tensor) -> Tensor:
        raise NotImplementedError

    def _layer(self, build: Builder, name: str, bias: Tensor | None) -> list[Branch]:
        config, hidden, inner = self.config, self.config.hidden_size, self.config.intermediate_size
        (out, attention_norm), (*into, down, feed_forward_norm) = self.names.attention_out, self.names.feed_forward
        has_biases = not isinstance(config, NomicConfig)
        fused = 3 // len(self.names.qkv)
        qkv = [build.matrix(f"{name}.{part}", fused * hidden, hidden, bias=has_biases) for part in self.names.qkv]
        attention = build.self_attention(
            self._norm(build, f"{name}.{attention_norm}"),
            qkv if fused == 1 else qkv[0].chunks(fused),
            build.matrix(f"{name}.{out}", hidden, hidden, bias=has_biases),
            hidden // config.num_attention_heads,
            causal=False,
            bias=bias,
        )
        feed_forward = build.feed_forward(
            self._norm(build, f"{name}.{feed_forward_norm}"),
            [build.matrix(f"{name}.{part}", inner, hidden, bias=has_biases) for part in into],
            build.matrix(f"{name}.{down}", hidden, inner, bias=has_biases),
            config.hidden_act,
        )
        return [attention, feed_forward]

    def _norm(self, build: Builder, name: str) -> Norm:
        return build.layer_norm(name, self.config.hidden_size, self.config.layer_norm_eps)

    def _relative_bias(self, build: Builder, name: str) -> Tensor:
        heads = self.config.num_attention_heads
        table = build.matrix(name, self.config.relative_attention_num_buckets, heads).floats()
        buckets = relative_buckets(MPNET_BUCKETS, MPNET_REACH, causal=False)
        return build.keep(table[buckets, build.parallel.share(heads)].T)
