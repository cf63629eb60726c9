"""Rotary positions, and the ways of stretching them that do not depend on a sequence's length."""

import math
from typing import Annotated, Any

import msgspec
import torch
from msgspec import Meta, Struct
from torch import Tensor

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
Positive = Annotated[float, Meta(gt=0)]


class Rope(Struct, kw_only=True):
    """A config's `rope_parameters`."""

    rope_type: str
    rope_theta: Annotated[float, Meta(gt=1)]
    original_max_position_embeddings: Annotated[int, Meta(gt=1)]
    factor: Positive = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    frequency_divisors: list[float] | None = None  # one for each pair, as a GGUF file stores Llama 3's scaling
    partial_rotary_factor: float = 1.0  # of a head; the families that rotate whole heads ignore it
    short_factor: list[float] = []  # longrope's divisors, within the original context and beyond it
    long_factor: list[float] = []
    llama_4_scaling_beta: float = 0.0

    @classmethod
    def of(cls, config: dict[str, Any], context: int) -> "Rope":
        """Older configs have `rope_scaling`, which may say `type`, and keep `rope_theta` beside it."""
        newer = config.get("rope_parameters") or {}
        given = {name: value for name, value in (config.get("rope_scaling") or newer).items() if value is not None}
        original = config.get("original_max_position_embeddings") or given.get("original_max_position_embeddings")
        implied = {
            "rope_type": given.get("type", "default"),
            "rope_theta": newer.get("rope_theta") or config.get("rope_theta") or 10_000.0,
            "factor": context / (original or context),
            "frequency_divisors": config.get("rope_frequency_divisors"),
            "partial_rotary_factor": newer.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1.0,
        }
        rope = msgspec.convert(implied | given | {"original_max_position_embeddings": original or context}, cls)
        if rope.rope_type == "mrope":  # which only gives an image's tokens other positions
            rope.rope_type = "default"
        check_rope_type(rope.rope_type)
        return rope

    def stretched(self, context: int) -> int:
        """The positions that a model can take whose config gives `context`."""
        if self.rope_type in ("linear", "yarn"):
            return max(context, int(self.original_max_position_embeddings * self.factor))
        return context

    def table(self, positions: int, head_size: int, device: torch.device) -> Tensor:
        """[positions, head_size] float32: cosines, then sines."""
        frequencies = 1.0 / self.rope_theta ** (torch.arange(0, head_size, 2).float() / head_size)
        if divisors := self._divisors(positions, len(frequencies)):
            frequencies /= torch.tensor(divisors)
        if self.rope_type == "proportional":  # the slowest pairs stand still
            frequencies[int(self.partial_rotary_factor * head_size // 2) :] = 0
        if self.rope_type not in ("default", "longrope"):
            slowed = self._slowed(frequencies)
            frequencies = frequencies / self.factor * slowed + frequencies * (1 - slowed)
        angles = torch.arange(positions, device=device).float()[:, None] * frequencies.to(device)
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(self._magnitude())

    def query_scales(self, positions: int, device: torch.device) -> Tensor:
        """[positions, 1] float32: how Ministral 3 sharpens attention beyond the original context."""
        places = torch.arange(positions, device=device)
        return sharpening(places, self.original_max_position_embeddings, self.llama_4_scaling_beta)

    def _divisors(self, positions: int, pairs: int) -> list[float] | None:
        """Cached keys cannot change as a sequence grows, so longrope's choice goes by the longest that it may be."""
        if self.rope_type != "longrope":
            return self.frequency_divisors
        if not len(self.short_factor) == len(self.long_factor) == pairs:
            raise ValueError(f"The rope type 'longrope' needs a short_factor and a long_factor of {pairs} numbers.")
        return self.long_factor if positions > self.original_max_position_embeddings else self.short_factor

    def _slowed(self, frequencies: Tensor) -> Tensor:
        """How far each frequency goes towards being divided by `factor`, from 0 to 1."""
        pairs, context = len(frequencies), self.original_max_position_embeddings
        if self.rope_type in ("linear", "proportional"):
            return torch.ones(pairs)
        if self.rope_type == "llama3":
            turns = context * frequencies / (2 * math.pi)
            return ((self.high_freq_factor - turns) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        # YaRN ramps between the pairs that turn `beta_fast` and `beta_slow` times over the original context.
        low, high = (
            pairs * math.log(context / (turns * 2 * math.pi), self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        return ((torch.arange(pairs) - low) / (high - low or 0.001)).clamp(0, 1)

    def _magnitude(self) -> float:
        if self.rope_type == "longrope":
            growth = math.log(max(self.factor, 1), self.original_max_position_embeddings)
            return self.attention_factor or math.sqrt(1 + growth)
        if self.rope_type != "yarn":
            return 1.0
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return self.attention_factor or 1 + growth


def sharpening(positions: Tensor, lap: int, strength: float) -> Tensor:
    """[positions, 1] float32: scales of queries, which grow with the logarithm of the laps that lie behind them."""
    return 1 + strength * (positions // lap)[:, None].float().log1p()


def check_rope_type(name: str) -> None:
    if name not in ROPE_TYPES:
        reason = ", since it changes cached keys as a sequence grows" if name == "dynamic" else ""
        raise ValueError(f"The rope type {name!r} is not supported{reason}. These are: {', '.join(ROPE_TYPES)}.")
