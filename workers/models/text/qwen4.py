"""Qwen4, and Qwen3.8-Flash-Next: Qwen3.5 with several residual streams, sparse attention and embeddings of n-grams."""

import itertools
from typing import Any, ClassVar, Literal, cast

import torch
from msgspec.structs import replace
from torch import Tensor

from tercet.core.config import Count
from tercet.workers.layers import Branch, Builder, Norm
from tercet.workers.layers.experts import Experts
from tercet.workers.layers.modules import Context, side_by_side
from tercet.workers.layers.ngrams import NgramEmbedding, NgramHash, head_tables, primes_from
from tercet.workers.layers.recurrent import MAX_TAPS, DeltaNet, latest_inputs, stored_kernel
from tercet.workers.layers.sparse import SparseSelfAttention, run_indexer
from tercet.workers.layers.streams import StreamMixer, StreamNorms, hyper_connection, stream_mixer
from tercet.workers.models.base import Batch
from tercet.workers.models.text.qwen3_next import Qwen3_5, Qwen3NextConfig

NO_NORM = cast(Norm, None)  # for a branch whose hyper-connection has the norm


class Qwen4Config(Qwen3NextConfig, kw_only=True):
    hc_count: Count = 4
    hc_lowrank: Count = 320
    output_gate_type: Literal["sigmoid", "silu"] | None = None
    indexer_n_heads: Count = 4
    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: Count = 256
    indexer_budget: Count = 2048
    indexer_compress_ratio: Count = 4
    ple_layer_ids: list[Count] | None = None  # the layers that embed n-grams, counted from 1
    ple_embed_dim: Count | None = None
    ple_conv_kernel_size: Count = 4
    ngram_size: Count = 3
    heads_per_ngram: Count = 8
    ngram_vocab_size_base: Count = 20_000_000
    make_ngram_vocab_size_divisible_by: Count = 128
    split_ngram_parts: Count = 512
    eos_token_id: int | list[int] | None = None

    def __post_init__(self) -> None:
        if self.layer_types:
            self.layer_types = [kind.replace("indexed_", "full_") for kind in self.layer_types]
        if self.hc_count < 2:
            raise ValueError("hc_count must be at least 2")
        if not self.ple_layer_ids:
            return
        if self.eos_token_id in (None, []):
            raise ValueError("ple_layer_ids needs an eos_token_id")
        if not self.ngram_heads or self.ngram_width % self.ngram_heads:
            raise ValueError(f"ple_embed_dim must be a multiple of the {self.ngram_heads} heads of n-grams")
        if (self.ple_conv_kernel_size - 1) * self.ngram_size >= MAX_TAPS:
            raise ValueError(f"the convolution of n-grams may reach over at most {MAX_TAPS} tokens")

    @property
    def ngram_heads(self) -> int:
        return (self.ngram_size - 1) * self.heads_per_ngram

    @property
    def ngram_width(self) -> int:
        return self.ple_embed_dim or self.hidden_size


class Qwen4Moe(Qwen3_5):
    config: Qwen4Config
    config_class = Qwen4Config
    defaults: ClassVar = {}

    def __init__(self, build: Builder, settings: dict[str, Any] | None = None) -> None:
        self._hashes: list[tuple[Tensor, int]] = []  # the multipliers and the size of each head of n-grams
        super().__init__(build, settings)
        self.streams = self.config.hc_count
        if self._hashes:
            multipliers, sizes = zip(*self._hashes, strict=True)
            end_id = self.config.eos_token_id
            self.spec.ngram_hash = NgramHash(
                build.keep(torch.stack(multipliers), torch.int64),
                build.keep(torch.tensor(sizes)[:, None], torch.int64),
                end_id[0] if isinstance(end_id, list) else cast(int, end_id),
            )

    def embed(self, batch: Batch) -> Tensor:
        return side_by_side(self.ops, [super().embed(batch)] * self.streams)

    def context(self, batch: Batch, kv: Tensor, stream: Tensor) -> Context:
        return super().context(batch, kv, stream)._replace(ngram_rows=batch.ngram_rows)

    def forward(self, batch: Batch, kv: Tensor) -> Tensor:
        if batch.images is not None:
            batch = replace(batch, images=(batch.images[0], batch.images[1].repeat(1, self.streams)))
        streams = super().forward(batch, kv)
        if not len(streams):
            return streams[:, : self.hidden_size]
        adapters = self.adapter_routes(batch.adapter_indexes)
        if adapters is not None and batch.output_rows is not None:
            adapters = adapters.take(self.ops, batch.output_rows)
        return self._final_mixer.mix(self._final_mixer.norms(streams), adapters)

    def final_norm(self, build: Builder) -> None:
        self._final_mixer = self._mixer(build, f"{self.prefix}hyper_connection_mixer")

    def layer(self, build: Builder, name: str, index: int) -> list[Branch]:
        branches: list[Branch] = []
        for part, make in (("attn", self.attention), ("mlp", self.feed_forward)):
            around = f"{name}.{part}_hyper_connection"
            branch = make(build, NO_NORM, name, index)
            branches.append(hyper_connection(build, around, self._mixer(build, around), branch))
        if index + 1 in (self.config.ple_layer_ids or ()):
            branches.insert(0, self._ngram_embedding(build, f"{name}.ple", index, feed_forward=branch))
        return branches

    def attention(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        config, name, size = self.config, f"{layer}.self_attn.indexer", self.config.indexer_head_dim
        branch = super().attention(build, norm, layer, index)
        if isinstance(branch, DeltaNet):
            branch.gate_activation = config.output_gate_type or branch.activation
            return branch
        assert self.angles is not None
        into = build.matrix(f"{name}.index_qk_proj", (config.indexer_n_heads + 1) * size, self.hidden_size)
        norms = self.norm(build, f"{name}.q_layernorm", size), self.norm(build, f"{name}.k_layernorm", size)
        rule = self.angles.shape[1], config.indexer_budget, config.indexer_compress_ratio
        return SparseSelfAttention(**vars(branch), indexer=run_indexer(build, into, norms, *rule))

    def _mixer(self, build: Builder, name: str) -> StreamMixer:
        count = self.config.hc_count
        norm = self.norm(build, f"{name}.hc_norm", count * self.hidden_size)
        return stream_mixer(build, name, norm, count, self.config.hc_lowrank)

    def _ngram_embedding(self, build: Builder, name: str, index: int, feed_forward: Branch) -> Branch:
        config, hidden, count = self.config, self.hidden_size, self.config.hc_count
        heads, width, longest = config.ngram_heads, config.ngram_width, config.ngram_size
        build.share_heads(heads, heads)
        heads_before = heads * sorted(set(config.ple_layer_ids or ())).index(index + 1)
        sizes = list(itertools.islice(primes_from(config.ngram_vocab_size_base), heads_before, heads_before + heads))
        shape = sum(sizes) + -sum(sizes) % config.make_ngram_vocab_size_divisible_by, width // heads
        host = feed_forward.host if isinstance(feed_forward, Experts) else None
        bytes_before, elements_before = build.bytes, build.elements
        table = f"{name}.ple_embedding.ngram_embedding"
        tables = head_tables(build, table, sizes, shape, config.split_ngram_parts, host)
        if isinstance(feed_forward, Experts):  # they move together, and so count together for what fits where
            layer = build.expert_layers[-1]
            build.expert_layers[-1] = layer._replace(
                nbytes=layer.nbytes + build.bytes - bytes_before,
                elements=layer.elements + build.elements - elements_before,
            )

        multipliers = build.tensors.read(f"{name}.ple_embedding.layer_multipliers", longest).long()
        first_head = len(self._hashes)
        for head in range(heads)[build.parallel.share(heads)]:
            length = 2 + head // config.heads_per_ngram
            self._hashes.append(
                (multipliers * (torch.arange(longest, device=multipliers.device) < length), sizes[head])
            )

        stored = stored_kernel(build, f"{name}.conv1d", count * hidden, config.ple_conv_kernel_size).floats().T
        kernel = stored.new_zeros((len(stored) - 1) * longest + 1, count * hidden)
        kernel[::longest] = stored  # it is dilated

        def norms(part: str, scale: float = 1.0) -> StreamNorms:
            return StreamNorms.of(build, self.norm(build, f"{name}.norm_{part}", count * hidden), count, scale)

        keys = build.matrix(f"{name}.key_proj", count * hidden, width)
        return NgramEmbedding(
            ops=build.ops,
            parallel=build.parallel,
            norm=None,
            out=None,
            into=build.linear(keys, build.matrix(f"{name}.value_proj", hidden, width), roundable=False),
            kernel=build.keep(kernel),
            kernel_bias=None,
            state_shapes=[latest_inputs(build, kernel)],
            tables=tables,
            host=host,
            first_head=first_head,
            width=width,
            key_norms=norms("key", hidden**-0.5),
            query_norms=norms("query"),
            value_norms=norms("conv"),
        )


class Qwen4(Qwen4Moe):
    defaults: ClassVar = {"num_experts": 0, "intermediate_size": 12288, "indexer_n_heads": 16}
