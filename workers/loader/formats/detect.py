"""Finds out how a checkpoint is quantised, and opens its tensors accordingly."""

from tercet.workers.loader.checkpoint import Checkpoint, read_json
from tercet.workers.loader.formats.quantized_tensors import QuantizedTensors
from tercet.workers.loader.formats.schemes import Scheme, read_scheme
from tercet.workers.loader.tensors import StoredTensors, Tensors

OLD_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # from before config.json held it


def find_scheme(checkpoint: Checkpoint) -> Scheme | None:
    """From the config alone, so that what is unsupported is refused before any weight is downloaded."""
    model, named = checkpoint.options.model, str(checkpoint.options.quantization).removesuffix("_marlin")
    scheme = read_scheme(model, given) if (given := checkpoint.quantization_config) else None
    if checkpoint.options.quantization in (None, "int8"):
        return scheme
    scheme = scheme or (None if checkpoint.is_quantized else _old_scheme(checkpoint))
    method = scheme.method if scheme else "gguf" if checkpoint.is_quantized else None
    if named != method:  # vLLM's users name the format, which can only confirm what the checkpoint says
        found = f"quantised with {method}" if method else "not quantised, and only 'int8' is applied at load"
        raise ValueError(f"quantization is {named!r}, but {model} is {found}. Leave quantization out.")
    return scheme


def has_old_config(checkpoint: Checkpoint) -> bool:
    return any(checkpoint.file(name, download=False) for name in OLD_CONFIGS)


def open_weights(checkpoint: Checkpoint, scheme: Scheme | None) -> tuple[Tensors, Scheme | None]:
    """The tensors, and their scheme: that of an old checkpoint is sought only once its tensors show that it has one."""
    tensors = checkpoint.open_tensors()
    if not isinstance(tensors, StoredTensors):
        return tensors, None
    if scheme is None and any(name.endswith(".qweight") for name in tensors.names):
        scheme = _old_scheme(checkpoint)
        if scheme is None:
            lacking = f"no quantization_config and no {' or '.join(OLD_CONFIGS)}"
            raise ValueError(f"{checkpoint.options.model} has quantised tensors, but {lacking}.")
    return QuantizedTensors(tensors, scheme) if scheme else tensors, scheme


def _old_scheme(checkpoint: Checkpoint) -> Scheme | None:
    for name, method in OLD_CONFIGS.items():
        if path := checkpoint.file(name):
            return read_scheme(checkpoint.options.model, {"quant_method": method} | read_json(path))
    return None
