"""What the runner asks of a model."""

from abc import ABC, abstractmethod
from typing import Literal

from msgspec import Struct
from torch import Tensor

from tercet.ops import Layout


class Batch(Struct, kw_only=True):
    """One step's tokens, flattened over its sequences."""

    token_ids: Tensor  # [tokens] int32
    positions: Tensor  # [tokens] int32
    slots: Tensor  # [tokens] int32, where each token's keys and values go
    layout: Layout
    cross: Layout | None = None  # the same queries, over the encoder's blocks
    output_rows: Tensor | None = None  # [outputs] int32, the tokens whose states are wanted; None for all
    images: tuple[Tensor, Tensor] | None = None  # [n] int64 tokens, and [n, hidden] embeddings that replace theirs


class ModelSpec(Struct, kw_only=True):
    vocab_size: int  # the width of the logits
    max_model_len: int
    # The KV that this worker holds, which under parallelism is its share.
    kv_layers: int
    kv_heads: int
    head_size: int
    # As in `EngineInfo`.
    encoder: Literal["text", "image"] | None = None
    max_encoder_len: int = 0
    decoder_prompt: list[int] = []
    prompts_need_start: bool = True
    image_shape: tuple[int, int, int] | None = None
    image_tokens: int = 0
    image_token_id: int | None = None


class Model(ABC):
    spec: ModelSpec
    capturable = True  # whether `Ops.capture` may be given `forward`
    weight_bytes = 0  # of this worker's share; the loader sets it

    @abstractmethod
    def forward(self, batch: Batch, kv: Tensor) -> Tensor:
        """Write the batch's keys and values to the pool `kv`, and return [outputs, hidden] final states.

        Without `images`, this uses only `ops` and views, so that it can be captured.
        """

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor:
        """[rows, hidden] -> [rows, vocab_size], contiguous float32."""

    def encode_text(self, sources: list[list[int]]) -> Tensor:
        """The encoder's states for several inputs, packed: [tokens, hidden]."""
        raise NotImplementedError

    def encode_image(self, pixels: Tensor) -> Tensor:
        """`image_shape` float32 -> [image_tokens, hidden]."""
        raise NotImplementedError

    def write_cross(self, states: Tensor, slots: Tensor, kv: Tensor) -> None:
        """Store every decoder layer's cross-attention keys and values for the encoder's `states`."""
        raise NotImplementedError
