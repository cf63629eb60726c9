"""What loading costs the host, for layers of real sizes in each format. The files are sparse, and hold only zeros."""

import json
import math
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import gguf
import numpy as np
import torch
import transformers
from safetensors import safe_open
from torch.utils._python_dispatch import TorchDispatchMode

from tercet.core.config import EngineConfig
from tercet.ops import load_ops
from tercet.workers.loader.checkpoint import open_checkpoint
from tercet.workers.models.load import load_model
from tercet.workers.parallel import Parallel
from tests.gpu.pretend import META, Fault, PretendCard, _tensors, aten
from tests.gpu.shapes import LLAMA_8B, QWEN3_30B_A3B

# For each billion weights. Experts are stored in many small tensors, each of which takes a copy.
BOUNDS = {"torch calls": 15_000, "copies": 400, "headers parsed": 50, "MB written by the host": 120}
EXPERT_BOUNDS = BOUNDS | {"torch calls": 60_000, "copies": 2_500}
ONE_LAYER = {"num_hidden_layers": 1, "vocab_size": 1024, "dtype": "bfloat16"}
BYTES = {"BF16": 2, "F16": 2, "F32": 4, "I32": 4, "F8_E4M3": 1, "U8": 1}
SMALL_COPY_BYTES = 1 << 16


def floats(rows, columns):
    return {"weight": ("BF16", rows, columns)}


def awq(rows, columns):
    factors = {"qzeros": ("I32", columns // 128, rows // 8), "scales": ("F16", columns // 128, rows)}
    return {"qweight": ("I32", columns, rows // 8), **factors}


def gptq(rows, columns):
    return awq(rows, columns) | {"qweight": ("I32", columns // 8, rows)}


def block_fp8(rows, columns):
    return {"weight": ("F8_E4M3", rows, columns), "weight_scale_inv": ("F32", rows // 128, columns // 128)}


def nvfp4(rows, columns):
    scales = {"weight_scale": ("F8_E4M3", rows, columns // 16), "weight_scale_2": ("F32",)}
    return {"weight": ("U8", rows, columns // 2), **scales}


SETTINGS = {
    awq: {"quant_method": "awq"},
    gptq: {"quant_method": "gptq"},
    block_fp8: {"quant_method": "fp8"},
    nvfp4: {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}


def shapes_of(config):
    """Of each tensor, with every expert's matrices apart, as published checkpoints have them."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        experts, _, stack = name.rpartition(".")
        if tensor.ndim < 3:
            yield name, tensor.shape
            continue
        parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for index in range(len(tensor)):
            for part in parts:
                yield f"{experts}.{index}.{part}.weight", (tensor.shape[1] // len(parts), tensor.shape[2])


def write_safetensors(folder, model, layer):
    """`layer` gives the parts of a projection. Returns the model's path, and the count of its weights."""
    config = transformers.AutoConfig.for_model(**model | ONE_LAYER)
    header, size, weights = {}, 0, 0
    for name, shape in shapes_of(config):
        weights += math.prod(shape)
        parts = layer(*shape) if name.endswith("_proj.weight") else {"weight": ("BF16", *shape)}
        for part, (kind, *sides) in parts.items():
            span = [size, size := size + BYTES[kind] * math.prod(sides)]
            header[name.removesuffix("weight") + part] = {"dtype": kind, "shape": sides, "data_offsets": span}
    if layer in SETTINGS:
        config.quantization_config = SETTINGS[layer]
    config.save_pretrained(folder)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size)
    return folder, weights


def write_gguf(folder):
    """With the types of Q4_K_M."""
    hidden, inner, vocab, kinds = 4096, 14336, ONE_LAYER["vocab_size"], gguf.GGMLQuantizationType
    shapes = {"attn_q": (hidden, hidden), "attn_k": (1024, hidden), "attn_v": (1024, hidden)}
    shapes |= {"attn_output": (hidden, hidden), "ffn_gate": (inner, hidden), "ffn_up": (inner, hidden)}
    shapes = {f"blk.0.{name}": shape for name, shape in (shapes | {"ffn_down": (hidden, inner)}).items()}
    shapes["token_embd"] = vocab, hidden
    writer = gguf.GGUFWriter(path := folder / "model.gguf", "llama")
    keys = {"context_length": 8192, "embedding_length": hidden, "block_count": 1, "feed_forward_length": inner}
    for key, value in (keys | {"attention.head_count": 32, "attention.head_count_kv": 8, "vocab_size": vocab}).items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    size = 0
    for name, shape in shapes.items():
        kind = kinds.Q6_K if name.endswith(("attn_v", "ffn_down")) else kinds.Q4_K
        stored = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(f"{name}.weight", stored, np.dtype(np.uint8), math.prod(stored), kind)
        size += math.prod(stored)
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor_info(f"{name}.weight", [hidden], np.dtype(np.float32), 4 * hidden)
        size += 4 * hidden
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        file.truncate(file.tell() + gguf.GGUF_DEFAULT_ALIGNMENT + size)
    return path, sum(map(math.prod, shapes.values()))


class HostWork(TorchDispatchMode):
    """Counts the bytes that the host makes, where it could have sent a file's own pages to the card."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.written, self._made = str(folder), 0, set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        inputs, outputs = _tensors(arguments), _tensors(result)
        if function.overloadpacket in (aten._to_copy, aten.copy_) and outputs[0].is_meta and not inputs[-1].is_meta:
            self._uploaded(inputs[-1], outputs[0])
        elif not function.is_view and function.overloadpacket not in (aten.set_, aten.lift_fresh, aten._unsafe_view):
            for tensor in outputs:
                if not tensor.is_meta:
                    self.written += tensor.nbytes
                    self._made.add(tensor.untyped_storage().data_ptr())
        return result

    def _uploaded(self, source, target):
        if source.nbytes < SMALL_COPY_BYTES:
            return
        by_stride = sorted(range(source.ndim), key=source.stride, reverse=True)
        if not source.permute(by_stride).is_contiguous() or source.dtype != target.dtype:
            self.written += target.nbytes  # torch first gathers or converts it on the host
        if source.untyped_storage().data_ptr() not in self._made and not self._is_in_a_file(source.data_ptr()):
            self.written += source.nbytes  # numpy made it

    def _is_in_a_file(self, address):
        for line in Path("/proc/self/maps").read_text().splitlines():
            if self.folder in line:
                low, high = (int(end, 16) for end in line.split()[0].split("-"))
                if low <= address < high:
                    return True
        return False


def measure(write, **options):
    """A line of the table. It is a fault if a count is out of its bounds."""
    card = PretendCard()
    with tempfile.TemporaryDirectory() as folder:
        path, weights = write(Path(folder))
        config = EngineConfig(model=str(path), skip_tokenizer_init=True, **options)
        checkpoint, host = open_checkpoint(config), HostWork(Path(folder).resolve())
        with (
            card.plugged_in(),
            patch("tercet.workers.loader.tensors.safe_open", wraps=safe_open) as opened,
            patch.object(checkpoint, "digest"),  # it would read every byte
        ):
            ops = load_ops("triton", META, torch.bfloat16)
            load_model(checkpoint, ops, config, Parallel())  # which also runs the trials that a process runs once
            card.counts, opened.call_count = Counter(), 0
            with host:
                load_model(checkpoint, ops, config, Parallel())
    counts = card.counts | Counter({"headers parsed": opened.call_count, "MB written by the host": host.written / 1e6})
    bounds = EXPERT_BOUNDS if "num_experts_per_tok" in checkpoint.config else BOUNDS
    found = {name: counts[name] * 1e9 / weights for name in BOUNDS}
    line = "for a billion weights: " + ", ".join(f"{count:,.0f} {name}" for name, count in found.items())
    if excesses := [f"too many {name} (over {most:,})" for name, most in bounds.items() if found[name] > most]:
        raise Fault(f"There are {' and '.join(excesses)} {line}.")
    return line


def planted_fault(message, target, value):
    try:
        with patch(target, value):
            measure(CASES["experts" if "MAPPING" in target else "block FP8"])
    except Fault as fault:
        assert f"too many {message}" in str(fault), fault
        return f"found: too many {message}"
    raise AssertionError("It was not found.")


def _unpacked_on_the_host(matrix, first, end, device=None):
    rows = matrix.source(first, end, torch.device("cpu"))
    return rows.apply(lambda tensor: tensor.to(device))


def _case(model, layer):
    return lambda folder: write_safetensors(folder, model, layer)


CASES = {
    "bfloat16": _case(LLAMA_8B, floats),
    "AWQ": _case(LLAMA_8B, awq),
    "GPTQ": _case(LLAMA_8B, gptq),
    "block FP8": _case(LLAMA_8B, block_fp8),
    "NVFP4": _case(LLAMA_8B, nvfp4),
    "GGUF": write_gguf,
    "experts": _case(QWEN3_30B_A3B, floats),
    "AWQ experts": _case(QWEN3_30B_A3B, awq),
    "block FP8 experts": _case(QWEN3_30B_A3B, block_fp8),
}
PLANTED = [
    ("torch calls", "tercet.ops.quantization.DEVICE_CHUNK_WEIGHTS", 1 << 20),
    ("MB written", "tercet.ops.quantization.QuantizedMatrix.read", _unpacked_on_the_host),
    ("headers parsed", "tercet.workers.loader.tensors.MAPPING_BYTES", 0),
]


def cases():
    for fault in PLANTED:
        yield "loading: a planted fault", lambda fault=fault: planted_fault(*fault)
    for name, write in CASES.items():
        yield f"loading: {name}", lambda write=write: measure(write)
    yield "loading: FP8 at load", lambda: measure(CASES["bfloat16"], quantization="fp8")
