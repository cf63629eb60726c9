"""Finds out how a checkpoint is quantised, and opens its tensors accordingly."""

from contextlib import suppress

from tercet.checkpoints.files import WEIGHT_FILES, HubUnreachableError, shard_names
from tercet.workers.loader.checkpoint import Checkpoint, read_json
from tercet.workers.loader.formats.quantized_tensors import QuantizedTensors
from tercet.workers.loader.formats.schemes import Scheme, read_scheme
from tercet.workers.loader.tensors import StoredTensors, Tensors

# From before config.json held it.
OLD_CONFIGS = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
AT_LOAD = ("int8", "fp8")  # what can be made of float weights


def find_scheme(checkpoint: Checkpoint) -> Scheme | None:
    """From the configs alone, so that what is unsupported is refused before any weight is downloaded."""
    model, asked = checkpoint.options.model, checkpoint.options.quantization
    names_a_format = asked not in (None, "int8")
    scheme = None
    if given := checkpoint.quantization_config:
        scheme = read_scheme(model, given)
    elif not checkpoint.is_quantized and checkpoint.options.load_format != "dummy":
        is_here = has_weights(checkpoint)
        # An old config may have been left beside float weights, so weights that are here speak first.
        if names_a_format or not is_here:
            with suppress(HubUnreachableError):  # `open_weights` asks again if the tensors need one
                scheme = _old_scheme(checkpoint, download=not is_here)
    if names_a_format:
        _confirm(checkpoint, scheme, str(asked).partition("_")[0])  # vLLM adds a kernel's name, as in awq_marlin
    return scheme


def _confirm(checkpoint: Checkpoint, scheme: Scheme | None, named: str) -> None:
    """vLLM's users name the format, which can only confirm what the checkpoint says."""
    if scheme or checkpoint.is_quantized:
        method = scheme.method if scheme else "gguf"
        if named == method:
            return
        found = f"quantised with {method}"
    elif named in AT_LOAD:
        return
    else:
        found = f"not quantised, and only {' and '.join(map(repr, AT_LOAD))} are applied at load"
    raise ValueError(f"quantization is {named!r}, but {checkpoint.options.model} is {found}. Leave quantization out.")


def has_old_config(checkpoint: Checkpoint) -> bool:
    return any(checkpoint.file(name, download=False) for name in OLD_CONFIGS)


def open_weights(checkpoint: Checkpoint, scheme: Scheme | None) -> tuple[Tensors, Scheme | None]:
    """The tensors, and their scheme, which is sought in the old configs if the tensors show that there is one."""
    tensors = checkpoint.open_tensors()
    if not isinstance(tensors, StoredTensors):
        return tensors, None
    if scheme is None and any(name.endswith((".qweight", "weight_scale")) for name in tensors.names):
        scheme = _old_scheme(checkpoint)
        if scheme is None and any(name.endswith(".qweight") for name in tensors.names):
            lacking = f"no quantization_config and no {' or '.join(OLD_CONFIGS)}"
            raise ValueError(f"{checkpoint.options.model} has quantised tensors, but {lacking}.")
    return QuantizedTensors(tensors, scheme) if scheme else tensors, scheme


def has_weights(checkpoint: Checkpoint) -> bool:
    """Whether all of them are on this machine."""
    for name in WEIGHT_FILES:
        if path := checkpoint.file(name, download=False):
            shards = shard_names(path) if path.suffix == ".json" else []
            return all(checkpoint.file(shard, download=False) for shard in shards)
    return False


def _old_scheme(checkpoint: Checkpoint, download: bool = True) -> Scheme | None:
    for may_download in (False, download):
        for name, method in OLD_CONFIGS.items():
            if path := checkpoint.file(name, download=may_download):
                return read_scheme(checkpoint.options.model, {"quant_method": method} | read_json(path))
    return None
