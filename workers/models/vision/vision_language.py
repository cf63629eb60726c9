"""What the families share whose prompts hold images: a native text model, and a vision tower from transformers."""

import logging
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, cast

import torch
import torch.nn.functional as F
import transformers
from msgspec.structs import replace
from torch import Tensor
from transformers.activations import GELUTanh

from tercet.ops import Layout, Ops
from tercet.workers import progress
from tercet.workers.layers import Builder
from tercet.workers.layers.stack import SCRATCH_BLOCK_SIZE
from tercet.workers.layers.transformers_modules import load_module, torch_threads
from tercet.workers.loader.checkpoint import PROCESSOR_FILES
from tercet.workers.models import NATIVE, find_family
from tercet.workers.models.base import Batch, Model
from tercet.workers.models.decoder import Decoder

log = logging.getLogger(__name__)

ATTENTION = "tercet_tower"
QUERY_SLICE = 2048  # so that a large image shows progress


class VisionLanguageModel(Model):
    """Only the first stage of a pipeline has the tower. Without an image processor, the model takes only text."""

    text_settings: ClassVar[dict[str, Any]] = {}  # what makes the config's text model one of a native family
    adaptable = True

    def __init__(self, build: Builder) -> None:
        checkpoint, self.ops = build.checkpoint, build.ops
        self.config: Any = transformers.CONFIG_MAPPING[checkpoint.model_type].from_dict(dict(checkpoint.config))
        settings = self.config.text_config.to_dict() | self.text_settings
        kind = settings["model_type"]
        settings["tie_word_embeddings"] = self.config.tie_word_embeddings or settings.get("tie_word_embeddings", False)
        if not NATIVE.get(kind, "").startswith("text."):
            raise ValueError(f"{checkpoint.model_type!r} is not supported with the text model {kind!r}.")
        family = cast(Callable[[Builder, dict[str, Any]], Decoder], find_family(kind)[0])
        self.text = family(build, settings)
        self.spec = replace(self.text.spec, image_token_id=self.config.image_token_id)
        self.capturable, self._has_tower = self.text.capturable, False

        if build.config.limit_mm_per_prompt.get("image") == 0 or self.config.vision_config is None:
            return
        if not checkpoint.has_image_processor:
            if not (build.dry_run or checkpoint.is_updated):
                log.warning("%s has no %s, so it takes no images.", build.config.model, PROCESSOR_FILES[0])
            return
        self.spec = replace(self.spec, **self.describe_images(build))
        self.spec.max_image_tokens = min(self.spec.max_image_tokens, self.spec.max_model_len)
        if build.parallel.is_first_stage:
            self.load_tower(build)
            self._has_tower = True

    @abstractmethod
    def describe_images(self, build: Builder) -> dict[str, Any]:
        """The fields of `ModelSpec` that say what an image is."""

    @abstractmethod
    def load_tower(self, build: Builder) -> None: ...

    @abstractmethod
    def embed_image(self, pixels: Tensor) -> Tensor:
        """[channels, height, width] of the activations' type -> [tokens, hidden]."""

    def forward(self, batch: Batch, kv: Tensor) -> Tensor:
        return self.text.forward(batch, kv)

    def logits(self, states: Tensor) -> Tensor:
        return self.text.logits(states)

    def encode_image(self, pixels: Tensor) -> Tensor:
        if not self._has_tower:  # later stages embed nothing, so for them an embedding has no width
            assert self.spec.image_shape is not None
            cells = pixels.numel() // torch.Size(self.spec.image_shape).numel()
            return pixels.new_empty(cells * self.spec.image_tokens, 0)
        with torch_threads(self.ops):
            return self.embed_image(pixels.to(self.ops.dtype)).contiguous()

    def vision_model(self, build: Builder, name: str, make: Any = None) -> Any:
        """transformers' model for the config's `vision_config`, with the tensors under `name`."""
        with torch.device("meta"):
            skeleton = (make or transformers.AutoModel.from_config)(self.config.vision_config)
        tower = load_module(build, skeleton, stored_prefix(build, f"{name}.", f"model.{name}."))
        tower.set_attn_implementation(ATTENTION)
        attention = _TowerAttention(self.ops)
        for place, module in list(tower.named_modules()):
            module.tercet_attention = attention
            if isinstance(module, GELUTanh):  # torch's takes a tenth of a tower's time on a CPU
                tower.set_submodule(place, _Gelu(self.ops))
            elif isinstance(module, torch.nn.Conv2d):  # or the patches would stay transposed through every layer
                module.weight.data = module.weight.contiguous(memory_format=torch.channels_last)
        return tower


def stored_prefix(build: Builder, *prefixes: str) -> str:
    """The one that this checkpoint uses, as transformers has moved the parts of these models about."""
    names = build.tensors.names
    return next((prefix for prefix in prefixes if any(name.startswith(prefix) for name in names)), prefixes[0])


class _Gelu(torch.nn.Module):
    def __init__(self, ops: Ops) -> None:
        super().__init__()
        self.ops = ops

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.activate(x.flatten(0, -2), "gelu_tanh").view(x.shape)


class _TowerAttention:
    """Among the patches of one image, or of one window of it, so nothing is masked."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._scratch = torch.empty(0, 0)  # kept, because fresh pages must be zeroed

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """[1, heads, tokens, head_size] each -> [1, tokens, heads, head_size]."""
        ops, (_, heads, tokens, size) = self._ops, k.shape
        if ops.name != "cpu":  # torch has its own fast kernel for a GPU
            return F.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2)
        q, k, v = (part[0].transpose(0, 1) for part in (q, k, v))
        blocks = torch.arange(math.ceil(tokens / SCRATCH_BLOCK_SIZE), dtype=torch.int32)
        if self._scratch.shape[1] < len(blocks):
            self._scratch = ops.allocate_kv(1, len(blocks), heads, SCRATCH_BLOCK_SIZE, size, ops.model_dtype)
        ops.write_kv(self._scratch[0], torch.arange(tokens, dtype=torch.int32), k, v)
        parts = []
        for queries in q.split(QUERY_SLICE):
            starts, lengths = torch.tensor([0, len(queries), tokens], dtype=torch.int32).split(2)
            layout = Layout(starts, lengths, blocks[None], len(queries))
            parts.append(ops.attention(queries, self._scratch[0], layout, scale, causal=False))
            progress.tick()
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(1, tokens, heads, size)


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, scaling: float, **__: Any) -> tuple[Tensor, None]:
    return module.tercet_attention(q, k, v, scaling), None


transformers.AttentionInterface.register(ATTENTION, _attend)
