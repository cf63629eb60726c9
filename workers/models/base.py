"""What the runner asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from tercet.checkpoints.digests import WatchedFiles
from tercet.core.config import EngineConfig
from tercet.core.protocol.messages import RoutedExpertsInfo, SpeechInfo
from tercet.ops import Layout, Ops, Weight
from tercet.workers.layers import Builder
from tercet.workers.layers.adapter_table import Adapters
from tercet.workers.layers.builder import ExpertLayer
from tercet.workers.layers.ngrams import NgramHash
from tercet.workers.layers.pooler import Pooler
from tercet.workers.loader.checkpoint import Checkpoint
from tercet.workers.parallel import Parallel


class KVSpec(Struct, frozen=True):
    """What one attention layer keeps of each token. A layer that reads another's KV declares none."""

    heads: int
    head_size: int
    window: int | None = None  # as in `Ops.attention`; the blocks behind it are freed
    parts: int = 2  # keys and values, or 1 for a latent that stands for both
    query_heads: int | None = None  # by default, as many as `heads`. They only tune the plans for attention.
    is_sparse: bool = False  # then it follows no plan

    def within(self, max_model_len: int) -> "KVSpec":
        """A window that no sequence outgrows frees nothing."""
        return self if (self.window or 0) < max_model_len else replace(self, window=None)


class LayerKV(NamedTuple):
    """One `KVSpec`'s part of the pool, and where a step's tokens lie in it."""

    cache: Tensor  # [blocks, parts, heads, block_size, head_size], contiguous
    slots: Tensor  # [tokens] int32, where each token's keys and values go
    layout: Layout  # behind a window, its tables point at block 0, whose values are finite


class Batch(Struct, kw_only=True):
    """One step's tokens, flattened over its sequences."""

    token_ids: Tensor  # [tokens] int32
    positions: Tensor  # [tokens] int32
    layout: Layout  # of the first group of layers
    cross: Layout | None = None  # the same queries, over the encoder's blocks
    output_rows: Tensor | None = None  # [outputs] int32, the tokens whose states are wanted; None for all
    images: tuple[Tensor, Tensor] | None = None  # [n] int64 tokens, and [n, hidden] embeddings that replace theirs

    layer_kv: Sequence[LayerKV] = ()  # one for each of the spec's `layer_kv`
    # One [rows, *shape] float32 for each of the spec's `states`. A sequence's row holds its state before the batch's
    # tokens, which is zeros at its start, and is updated in place. Padding has a `kv_length` of 0, and row 0.
    states: Sequence[Tensor] = ()
    state_rows: Tensor | None = None  # [sequences] int32
    accepted: Tensor | None = None  # these two are as in `StateLayout`, if the spec has `max_drafts`
    drafts: Tensor | None = None
    adapter_indexes: Tensor | None = None  # [tokens] int32, if any token has an adapter
    ngram_rows: Tensor | None = None  # [heads, tokens] int32, if the spec has an `ngram_hash`
    routed_experts: list[Tensor] | None = None  # if they are wanted: each layer adds its [tokens, count] choices

    rotary_positions: Tensor | None = None  # [tokens] int32, where they are not `positions`
    # These are for the n tokens of `images`.
    image_positions: Tensor | None = None  # [n, 3] int64 rotary positions: time, height, width
    image_angles: Tensor | None = None  # [n, rotated] float32, which replace those of their rotary positions
    deepstack: Sequence[Tensor] = ()  # each [n, hidden], added to their stream after layer 0, 1 and so on


class ModelSpec(Struct, kw_only=True):
    vocab_size: int  # the width of the logits
    max_model_len: int
    hidden_size: int = 0  # the width of the final states, for a pooler
    # The caches that this worker holds, which under parallelism are its share.
    layer_kv: list[KVSpec] = []
    states: list[tuple[int, ...]] = []  # the shapes of what recurrent layers keep for each sequence
    max_drafts: int = 0  # the last tokens that those states can take back
    ngram_hash: NgramHash | None = None
    # As in `EngineInfo`.
    encoder: Literal["text", "image"] | None = None
    max_encoder_len: int = 0
    decoder_prompt: list[int] = []
    prompts_need_start: bool = True
    image_shape: tuple[int, int, int] | None = None
    image_tokens: int = 0
    image_token_id: int | None = None
    max_image_tokens: int = 0
    bidirectional_images: bool = False
    speech: SpeechInfo | None = None
    routed_experts: RoutedExpertsInfo | None = None  # the loader sets it
    has_mrope: bool = False  # an image takes only as many rotary positions as its longer side has tokens

    @property
    def max_cross_length(self) -> int:
        """The most states of an encoder that a sequence attends to."""
        if self.encoder == "image":
            return self.image_tokens
        return self.max_encoder_len


@dataclass
class ModelSource:
    """All that it takes to build a model again."""

    family: Callable[[Builder], "Model"]
    checkpoint: Checkpoint
    ops: Ops
    config: EngineConfig
    parallel: Parallel
    files: WatchedFiles  # those that it was first read from
    packed: list[Weight]  # as in `Builder`


class Model(ABC):
    spec: ModelSpec
    source: ModelSource  # the loader sets it
    capturable = True  # whether `Ops.capture` may be given `forward`
    weight_bytes = 0  # of this worker's share; the loader sets it
    expert_layers: Sequence[ExpertLayer] = ()  # likewise
    digest = ""  # of its checkpoint; likewise
    pooler: Pooler | None = None  # the loader gives one to a model that embeds or classifies
    adaptable = False  # whether its layers get each batch's adapters
    adapters: Adapters | None = None  # with enable_lora

    @abstractmethod
    def forward(self, batch: Batch, kv: Tensor) -> Tensor:
        """Write the batch's keys and values to its `layer_kv`, and return [outputs, hidden] final states.

        `kv` is the whole pool. Layer i's cross-attention reads `kv[i]`.
        Without `images`, this uses only `ops` and views, so that it can be captured.
        """

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor:
        """[rows, hidden] -> [rows, vocab_size], contiguous float32."""

    def encode_text(self, sources: list[list[int]]) -> Tensor:
        """The encoder's states for several inputs, packed: [tokens, hidden]."""
        raise NotImplementedError

    def encode_adapted(self, sources: list[list[int]], slots: Tensor, kv: Tensor, adapter_indexes: Tensor) -> None:
        """`encode_text` and then `write_cross`, with an adapter's index for each token."""
        raise NotImplementedError

    def encode_image(self, pixels: Tensor) -> Tensor:
        """`image_shape` float32 -> [image_tokens, hidden]; with `max_image_tokens`, a grid of those, row by row."""
        raise NotImplementedError

    def write_cross(self, states: Tensor, slots: Tensor, kv: Tensor) -> None:
        """Store every decoder layer's cross-attention keys and values for the encoder's `states`."""
        raise NotImplementedError
