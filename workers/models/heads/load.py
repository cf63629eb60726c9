"""Finds the head that the options ask for, checks that it fits the model, and loads it."""

from collections.abc import Callable, Collection

import msgspec
import torch
from msgspec.structs import replace

from tercet.checkpoints.files import find_file
from tercet.checkpoints.gguf.locate import find_gguf
from tercet.checkpoints.mtp_names import NEMOTRON_NAMES, QWEN_NAMES, deepseek_names
from tercet.core.config import EngineConfig
from tercet.core.wording import describe
from tercet.ops import Ops
from tercet.workers.layers import Builder
from tercet.workers.loader.checkpoint import Checkpoint, GGUFCheckpoint, checkpoint_beside
from tercet.workers.loader.formats.detect import find_scheme, has_weights, open_weights
from tercet.workers.loader.tensors import BlankTensors, RandomTensors, Tensors
from tercet.workers.models import find_family
from tercet.workers.models.base import Model
from tercet.workers.models.checks import check_heads
from tercet.workers.models.fit import WeightSizes, check_fit
from tercet.workers.models.heads.assistant import Assistant
from tercet.workers.models.heads.dflash import DFlash
from tercet.workers.models.heads.eagle import Eagle3
from tercet.workers.models.heads.head import Head
from tercet.workers.models.heads.mtp import MtpHead
from tercet.workers.models.text.llama import Llama
from tercet.workers.parallel import Parallel

HeadClass = Callable[[Builder, Llama], Head]

# By a config's architecture, `speculators_model_type` or `model_type`: the class, and its method in vLLM.
SEPARATE: dict[str, tuple[HeadClass, str]] = {
    "eagle3": (Eagle3, "eagle3"),
    "LlamaForCausalLMEagle3": (Eagle3, "eagle3"),
    "Eagle3LlamaForCausalLM": (Eagle3, "eagle3"),
    "dflash": (DFlash, "dflash"),
    "dflash2": (DFlash, "dflash"),
    "DFlashDraftModel": (DFlash, "dflash"),
    "DFlash2DraftModel": (DFlash, "dflash"),
    "gemma4_assistant": (Assistant, "mtp"),
    "gemma4_unified_assistant": (Assistant, "mtp"),
}
# How the model types begin whose checkpoints may bring an MTP head.
MTP_FAMILIES = ("qwen3_next", "qwen3_5", "deepseek_v3", "kimi_k2", "glm4_moe", "glm_moe_dsa", "nemotron_h")


class HeadSource:
    """A head's checkpoint, which for an MTP head is the model's own."""

    def __init__(self, head_class: HeadClass, checkpoint: Checkpoint, name: str) -> None:
        self._class = head_class
        self._checkpoint = checkpoint
        self._name = name

    def check(self, checkpoint: Checkpoint, ops: Ops, config: EngineConfig, parallel: Parallel) -> None:
        """Against the model of `checkpoint`, whose weights need not be loaded."""
        family, _ = find_family(checkpoint.model_type)
        blank = family(Builder.blank(checkpoint, ops, config, parallel))
        if self._checkpoint is checkpoint:  # its config can refuse it before the download
            self._build(blank, BlankTensors(checkpoint.dtype), ops, config, parallel, dry_run=True)
        self._build(blank, self._tensors(ops, config), ops, config, parallel, dry_run=True)

    def load(self, model: Model, ops: Ops, config: EngineConfig, parallel: Parallel) -> Head:
        tensors = self._tensors(ops, config)
        planned = self._build(model, tensors, ops, config, parallel, dry_run=True)
        check_fit(ops, config, WeightSizes(planned.weight_bytes - planned.host_bytes, experts=()), quantized=False)
        try:
            head = self._build(model, tensors, ops, config, parallel, dry_run=False)
            head.round_output(model.weight_bytes)
        except torch.OutOfMemoryError:
            raise ValueError(f"{ops.device} ran out of memory while {self._name} loaded.") from None
        head.digest = model.digest if self._class is MtpHead else self._checkpoint.digest()
        return head

    def _tensors(self, ops: Ops, config: EngineConfig) -> Tensors:
        if config.load_format == "dummy":
            return RandomTensors(self._checkpoint.dtype, ops.device, config.seed or 0)
        return open_weights(self._checkpoint, find_scheme(self._checkpoint))[0]

    def _build(
        self, model: Model, tensors: Tensors, ops: Ops, config: EngineConfig, parallel: Parallel, *, dry_run: bool
    ) -> Head:
        own = replace(config, enable_lora=False, lora_modules=[], max_model_len=model.spec.max_model_len)
        own = replace(own, n_cpu_moe=0)  # its layers come after all of the model's
        build = Builder(self._checkpoint, tensors, ops, own, parallel, dry_run=dry_run)
        try:
            head = self._class(build, decoder_of(model))
            check_heads(build.head_counts, parallel.tensor_size)
        except (ValueError, msgspec.ValidationError) as error:
            raise ValueError(f"{config.model} cannot use {self._name}. {describe(error)}") from None
        head.weight_bytes = build.bytes
        head.host_bytes = WeightSizes.of(build).on_host
        return head


def find_head(config: EngineConfig, checkpoint: Checkpoint) -> HeadSource | None:
    """None if the options ask for no drafts, or for those of another kind."""
    speculation = config.speculation
    if speculation is None:
        return None
    method, name = speculation.head_method, speculation.model
    if method == "mtp" and name in (None, config.model):
        return HeadSource(MtpHead, checkpoint, "an MTP head")
    if name is None:
        return None

    own = _open_head(config, name, speculation.revision)
    settings = own.config if own else {}
    kinds = [settings.get("speculators_model_type"), *(settings.get("architectures") or ()), settings.get("model_type")]
    found = next((SEPARATE[kind] for kind in kinds if kind in SEPARATE), None)
    if found is None and method == "eagle3" and "draft_vocab_size" in settings:  # the first said LlamaForCausalLM
        found = SEPARATE[method]
    if found is None and method is None and "speculators_model_type" not in settings:
        return None  # a draft model
    if found is None or own is None:
        raise ValueError(f"{name} is none of the heads that are supported: EAGLE-3, DFlash and Gemma 4's assistants.")
    head_class, its_method = found
    if speculation.method is not None and method != its_method:
        raise ValueError(f"{name} is a head for the method {its_method!r}, not for {speculation.method!r}.")
    return HeadSource(head_class, own, f"the head {name}")


def has_mtp_head(checkpoint: Checkpoint) -> bool:
    """By its tensors, as many a fine-tuned model has lost the head that its config counts. It downloads no weights."""
    if not checkpoint.model_type.startswith(MTP_FAMILIES):
        return False
    stored: Collection[str] = ()
    if isinstance(checkpoint, GGUFCheckpoint):
        stored = checkpoint.mtp_names
    elif has_weights(checkpoint):
        stored = checkpoint.open_tensors().names
    elif preview := checkpoint.preview_tensors():
        stored = preview.names
    kinds = (QWEN_NAMES, NEMOTRON_NAMES, deepseek_names(checkpoint.text_config.get("num_hidden_layers", 0)))
    return any(names.are_among(stored) for names in kinds)


def decoder_of(model: Model) -> Llama:
    decoder = getattr(model, "text", model)
    if not isinstance(decoder, Llama):
        raise ValueError("A head needs a decoder-only model of Llama's kind, on Tercet's native code.")
    if decoder.streams > 1:
        raise ValueError("No head is supported for a model with several residual streams, such as Qwen4.")
    return decoder


def _open_head(config: EngineConfig, name: str, revision: str | None) -> Checkpoint | None:
    """None if it has no config.json. One in the speculators format names no model type, as a model's must."""
    if find_gguf(name, revision) or (path := find_file(name, "config.json", revision)) is None:
        return None
    quantization = config.quantization if config.quantization == "int8" else None
    options = EngineConfig(
        model=name, revision=revision, load_format=config.load_format, quantization=quantization, convert="none"
    )
    return checkpoint_beside(path, options)
