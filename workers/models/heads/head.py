"""What all heads have in common, and the two ways in which they draft."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from tercet.ops.quantization import RUN, Quantized, QuantizedMatrix
from tercet.workers.layers import Branch, Builder, Embedding
from tercet.workers.layers.attention import Attention
from tercet.workers.layers.modules import Context
from tercet.workers.models.base import Batch, KVSpec
from tercet.workers.models.text.llama import Llama

# An output layer gets a rounded copy if it has so many weights, of a byte or more, and this share of the model's bytes.
LEAST_ROUNDED = 1 << 22
ROUNDED_SHARE = 0.03


class Head(ABC):
    """It reads *tapped* states of its `target`, the model that checks its drafts. Its KV lies in that model's pool."""

    # The numbers of the target's layers after which it reads the stream. Without any, it reads the final states.
    taps: Sequence[int] = ()
    layer_kv: Sequence[KVSpec] = ()
    capturable = True  # as in `Model`, and so are the next two
    weight_bytes = 0
    host_bytes = 0  # of those, in experts that lie in host memory
    digest = ""
    shares_output = False  # its logits come from the target's output layer

    def __init__(self, build: Builder, target: Llama) -> None:
        self.ops = build.ops
        self.target = target
        self.output: Embedding = target.head

    @property
    def tapped_width(self) -> int:
        return max(1, len(self.taps)) * self.target.hidden_size

    @abstractmethod
    def absorb(self, batch: Batch, kv: Tensor, next_ids: Tensor, tapped: Tensor) -> Tensor:
        """Write the KV of tokens that the target has computed. `next_ids` are the tokens that follow them.

        It attends to nothing, so it costs a small part of a draft. Returns each token's state, as a draft takes it.
        """

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor:
        """As the target's, and as wide."""

    def round_output(self, model_bytes: int) -> None:
        """Guess with a 4-bit copy of a shared output layer, if reading the original would be much of a guess's time."""
        ops, weight = self.ops, self.output.weight
        shape = weight.out_features, weight.in_features
        size = math.prod(shape)
        has_whole_bytes = weight.nbytes >= size
        is_heavy = size >= LEAST_ROUNDED and has_whole_bytes and weight.nbytes >= ROUNDED_SHARE * model_bytes
        if not self.shares_output or not is_heavy or weight.in_features % RUN:
            return

        def read(first: int, end: int, device: torch.device) -> Quantized:
            rows = ops.embed(torch.arange(first, end, dtype=torch.int32, device=ops.device), weight)
            return _in_four_bits(rows.to(device))

        self.output = dataclasses.replace(self.output, weight=ops.pack(QuantizedMatrix(shape, read)))
        self.weight_bytes += self.output.weight.nbytes

    def place_caches(self, layers: Llama) -> None:
        """Declare the KV of the head's layers, behind the target's."""
        spec = self.target.spec
        self.layer_kv = layers.describe(spec.vocab_size, spec.max_model_len).layer_kv
        for attention in layers.stack.caching:
            attention.layer += len(spec.layer_kv)


class ChainHead(Head):
    """Each pass guesses one token, from the token before it and the state before that."""

    state_size: int
    moves_on = True  # each pass stands one position later

    @abstractmethod
    def advance(self, batch: Batch, kv: Tensor, next_ids: Tensor, states: Tensor) -> Tensor:
        """[tokens, any]. It begins with what `logits` takes, and ends with the next pass's `states`."""


class BlockHead(Head):
    """One pass guesses a whole draft. A sequence's *block* is its last token, and then a mask for each guess."""

    block_size: int  # the longest that it was trained on
    mask_id: int

    @abstractmethod
    def fill(self, batch: Batch, kv: Tensor, token_ids: Tensor, offsets: Tensor, ends: Tensor) -> Tensor:
        """What `logits` takes. Each token has its offset in its block, and the position at which that block ends."""

    def rescore(self, logits: Tensor, states: Tensor, previous_ids: Tensor) -> Tensor:
        """The logits of some masks, once the tokens before them are chosen."""
        return logits


def _in_four_bits(rows: Tensor) -> Quantized:
    """Each run's largest value takes the level -8, so that all 16 are used."""
    runs = rows.float().unflatten(1, (-1, RUN))
    least, most = runs.amin(2), runs.amax(2)
    scales = (torch.where(-least > most, least, most) / -8).half()
    steps = torch.where(scales == 0, 1, scales).float()
    codes = (runs / steps[..., None]).add_(8.5).clamp_(0, 15).to(torch.uint8)
    return Quantized(encoding="int4", codes=codes.flatten(1), scales=scales, zero=8)


def require(setting: str, found: int, wanted: int) -> None:
    if found != wanted:
        raise ValueError(f"Its {setting} is {found:,}, but the model needs {wanted:,}.")


def checked_taps(taps: Sequence[int], target: Llama) -> Sequence[int]:
    layers = target.config.num_hidden_layers
    if not taps or min(taps) < 0 or max(taps) > layers:
        raise ValueError(f"It reads the states after {list(taps)} layers, but the model has {layers}.")
    return taps


def first_attention(layers: Llama) -> Attention:
    return layers.stack.caching[0]


def result_of(branch: Branch, x: Tensor, context: Context) -> Tensor:
    """What a branch adds to the stream, for an input that has been through its norm."""
    return branch.ops.apply_scales(branch.finish(branch(x, context), context))
