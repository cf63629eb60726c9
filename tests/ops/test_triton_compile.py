"""The kernels compile for real cards, with no card present.

The back end's own launch code runs on tensors without storage, against a driver that only names a card, so what is
compiled is what an engine would launch. That needs a process without Triton's interpreter: this module as a script,
which by default covers every card, type and head size (`make compile-kernels`).
"""

import argparse
import itertools
import os
import re
import subprocess
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from msgspec.structs import replace

from tercet.ops import Layout, Recurrence, Router, StateLayout, load_ops
from tercet.ops.interface import PromptChunk, SharedPrefixes
from tests.ops import machine_code
from tests.ops.quantized import FORMATS, random_fp8, random_matrix

# The most shared memory a thread block can have, from the CUDA programming guide's table of compute capabilities.
SHARED_KB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
HALF_OF_HOPPER_KB = 113  # of a processor's 228, less the 1 that CUDA takes for each block
PRODUCTS = ("_attention", "_matmul", "_grouped_matmul", "_fp8_matmul", "_prepare_chunks", "_scan_chunks")
PRODUCTS += ("_score_runs", "_sparse_attention")
SIZES = (1, 3, 16, 17, 40, 256, 4099)  # of steps, in tokens
META = torch.device("meta")
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.mark.slow
def test_every_kernel_compiles_for_hopper_and_attention_fits_a_t4():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", __name__, "--quick", "--cards", "75", "90", "--jobs", "1"]
    run = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    compiled = set(re.findall(r"^ok +sm_(\d+) (\w+)", run.stdout, re.MULTILINE))
    source = "".join(path.read_text() for path in (Path(__file__).parents[2] / "ops/triton").rglob("*.py"))
    launched = set(re.findall(r"^ +(_\w+)\[", source, re.MULTILINE))
    launched &= set(re.findall(r"^def (\w+)", source, re.MULTILINE))  # a dict is indexed in the same way
    assert compiled == {*itertools.product(["90"], launched), ("75", "_attention"), ("75", "_join")}


def empty(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device=META)


def floats(*shape):
    return empty(*shape, dtype=torch.float32)


def attend(ops, head_size, group=4, block_size=16, extras=False, value_size=None, shared=False, chunked=False):
    """Steps of many sizes, with index tensors at every alignment."""
    cache = empty(9, 1 if value_size else 2, 2, block_size, head_size, dtype=ops.kv_dtype)
    options = {"value_size": value_size, "chunked": chunked}
    if extras:
        options |= {"bias": floats(2 * group, 257), "sinks": floats(2 * group), "cap": 50.0}
    for sequences, queries, blocks in [(1, 1, 1), (1, 1, 2048), (3, 5, 70), (256, 1, 16), (1, 16, 1), (17, 1001, 65)]:
        indices = empty(1 << 16)[sequences:]
        layout = Layout(indices[: sequences + 1], indices[:sequences], empty(sequences, blocks), queries)
        if shared and sequences > 1:
            plan = SharedPrefixes(empty(99, 6)[sequences % 4 :], indices, indices, max_parts=sequences)
            layout = replace(layout, shared=plan)
        q = empty(sequences * queries, 2 * group + 4, head_size, dtype=ops.dtype)[:, : 2 * group]
        for causal, window in [(True, None), (True, 4096), (False, None)]:
            ops.attention(q, cache, layout, 0.1, causal=causal, window=window, **options)


def attend_on_cudnn(ops, head_size):
    from tercet.ops.triton.attention.cudnn import attend_chunk

    q, cache = empty(9000, 12, head_size, dtype=ops.dtype)[:, :8], empty(9, 2, 2, 16, head_size, dtype=ops.kv_dtype)
    out = empty(9000, 8 * head_size, dtype=ops.dtype)
    for first, position, count in [(0, 0, 4096), (1, 11111, 1001), (7, 2049, 8192)]:
        for sinks in (None, floats(9)[1:]):
            attend_chunk(q, cache, empty(2000)[first:], PromptChunk(0, first, position, count), 0.1, sinks, out)


def attend_sparsely(ops, latent, group, index_heads, index_size=128):
    """DeepSeek's kind, or Qwen's."""
    cache = empty(9, *((1, 1, 16, 576) if latent else (2, 2, 16, 256)), dtype=ops.kv_dtype)
    index_cache = empty(9, 1, 1, 16, index_size // (1 if latent else 4), dtype=ops.kv_dtype)
    for sequences, queries, blocks in [(1, 1, 1), (1, 1, 10240), (3, 5, 70), (256, 1, 16), (17, 1001, 10240)]:
        indices, tokens = empty(1 << 16)[sequences:], sequences * queries
        layout = Layout(indices[: sequences + 1], indices[:sequences], empty(sequences, blocks), queries)
        ops.write_index_keys(index_cache, indices[:tokens], empty(tokens, index_size, dtype=ops.dtype))
        weights = empty(tokens, 200, dtype=ops.dtype)[:, -index_heads:] if latent else None
        index_q = empty(tokens, index_heads, index_size, dtype=ops.dtype)
        chosen = ops.choose_keys(index_q, weights, index_cache, layout, 2048)
        q = empty(tokens, group * cache.shape[2], cache.shape[4], dtype=ops.dtype)
        ops.sparse_attention(q, cache, layout, chosen, 0.1, value_size=512 if latent else None)


def store(ops, head_size, rotated):
    for tokens in (1, 16, 37):
        q, k, v = empty(tokens, 12, head_size, dtype=ops.dtype).split([8, 2, 2], 1)
        rope = (q, empty(tokens, rotated, dtype=torch.float32)) if rotated else None
        ops.write_kv(ops.allocate_kv(1, 9, 2, 16, head_size)[0], empty(99)[tokens : 2 * tokens], k, v, rope)
        if rope:
            ops.rotate(*rope)


def multiply(ops, outputs=1024, inputs=512, biased=False, gated=False, activation=None, sizes=SIZES):
    weight = ops.pack(empty(outputs, inputs, dtype=ops.dtype), empty(outputs) if biased else None, gated=gated)
    for tokens in sizes:
        ops.linear(ops.embed(empty(tokens), weight), weight, activation)


def multiply_quantized(ops, name, shuffled=False, gated=False, sizes=SIZES):
    weight = ops.pack(random_matrix(name, 128, 512, shuffled), gated=gated)
    for tokens in sizes:
        ops.linear(empty(tokens, 512, dtype=ops.dtype), weight, "silu" if gated else None)


def mix_experts(ops, name=None, sizes=SIZES, **rule):
    def pack(rows, inputs, gated):
        matrix = random_matrix(name, rows, inputs) if name else empty(rows, inputs, dtype=ops.dtype)
        return ops.pack_groups(32, lambda _: (matrix, None), gated=gated)

    into, down = pack(1024, 512, gated=True), pack(512, 512, gated=False)
    for tokens in sizes:
        routes = ops.route(empty(tokens, 32, dtype=ops.dtype), Router(count=4, **rule))
        ops.mix_experts(empty(tokens, 512, dtype=ops.dtype), into, down, routes, "silu")


def fp8_layer(ops, block, by_torch=True, hidden=512, inner=1024, sizes=(2, 16, 37)):
    """A decoder's products, with the kernels that round for them and that apply their scales."""
    with patch("tercet.ops.triton.linear.fp8.torch_product_works", return_value=by_torch):
        qkv = ops.pack(random_fp8(768, hidden, block), empty(768))
        into, down = (
            ops.pack(random_fp8(2 * inner, hidden, block), gated=True),
            ops.pack(random_fp8(hidden, inner, block)),
        )
    for tokens in sizes:
        stream = empty(tokens, hidden, dtype=ops.dtype)
        y = ops.scaled_linear(ops.scaled_linear(stream, into, "silu", down), down)
        x = ops.scaled_norm(y, floats(hidden), None, 1e-5, centered=False, residual=stream, reader=qkv)
        cache, angles = ops.allocate_kv(1, 9, 1, 16, 128)[0], floats(tokens, 128)
        ops.write_projection(cache, empty(tokens), ops.scaled_linear(x, qkv), angles)


def fp8_experts(ops, block, sizes=(2, 3, 16)):
    into = ops.pack_groups(32, lambda _: (random_fp8(512, 512, block), None), gated=True)
    down = ops.pack_groups(32, lambda _: (random_fp8(512, 256, block), None))
    for tokens in sizes:
        routes = ops.given_routes(empty(tokens, 4), floats(tokens, 4), 32)
        ops.mix_experts(empty(tokens, 512, dtype=ops.dtype), into, down, routes, "silu")
        ops.mix_held_experts(empty(tokens, 512, dtype=ops.dtype), into, down, routes, "silu", first=32)


def recur(ops, delta, key_size=128, value_size=128, max_drafts=0):
    state = floats(9, 16, key_size, value_size)
    journal = floats(9, 16, max_drafts, key_size + value_size + 1) if max_drafts else None
    recurrence = Recurrence(floats(16), floats(16), None if delta else floats(16))
    for sequences, queries in [(1, 1), (16, 1), (3, 37), (1, 4096)]:
        indices, tokens = empty(99)[sequences:], sequences * queries
        counts = indices[:sequences] if max_drafts else None
        layout = StateLayout(indices[: sequences + 1], indices[:sequences], counts, counts)
        x, latest = empty(tokens, 6144, dtype=ops.dtype), floats(9, 3 + max_drafts, 6144)
        ops.convolve(x, floats(4, 6144), None, latest, layout, "silu")
        k, v, steps = (empty(tokens, *shape, dtype=ops.dtype) for shape in [(8, key_size), (16, value_size), (16,)])
        ops.scan(k, k, v, steps, steps if delta else None, recurrence, state, layout, journal)


def normalize(ops, shape, centered=False, residual_dtype=None):
    gain = empty(shape[-1], dtype=torch.float32)
    for tokens in (1, 16, 37):
        x, residual = (
            empty(tokens, *shape, dtype=ops.dtype),
            residual_dtype and empty(tokens, *shape, dtype=residual_dtype),
        )
        ops.norm(x, gain, gain if centered else None, 1e-5, centered=centered, residual=residual)


def sample(ops, vocab):
    for rows in (1, 16, 37):
        logits = empty(rows, vocab, dtype=torch.float32)
        ops.log_normalizer(logits)
        ops.penalize(logits, empty(9, 99), empty(rows, 4), floats(rows, 3), 99)
        ops.truncate(logits, empty(99)[rows : 2 * rows], empty(99, dtype=torch.float32)[rows : 2 * rows])
        ops.draw(logits, empty(99, dtype=torch.int64)[rows : 2 * rows])


def quick_cases(capability):
    """(dtype, options of the back end, what to launch, its arguments, the most variants that it may compile)."""
    half = torch.bfloat16 if capability >= 80 else torch.float16
    if capability < 80:
        yield half, {}, attend, {"head_size": 128}, 3
        return
    yield half, {}, attend, {"head_size": 128, "shared": True}, 6
    yield half, {}, attend_on_cudnn, {"head_size": 128}, 2
    yield half, {"kv_dtype": E4M3}, attend_on_cudnn, {"head_size": 128}, 2
    yield half, {"kv_dtype": E4M3}, store, {"head_size": 128, "rotated": 128}, 2
    yield half, {"deterministic": True}, attend, {"head_size": 64, "extras": True, "shared": True}, 2
    yield half, {}, attend_sparsely, {"latent": False, "group": 12, "index_heads": 4}, 5
    yield half, {}, store, {"head_size": 128, "rotated": 128}, 2
    yield half, {"quantization": "int8"}, multiply, {"gated": True, "activation": "silu", "sizes": (1, 3, 4099)}, 4
    yield half, {}, multiply, {"gated": True, "activation": "silu"}, 3
    yield half, {}, multiply_quantized, {"name": "q5_k", "shuffled": True, "sizes": (1, 3)}, 1
    yield half, {}, mix_experts, {"sizes": (1, 3, 16), "sigmoid": True, "groups": 4, "kept_groups": 2}, 7
    yield half, {}, recur, {"delta": True, "max_drafts": 3}, 6
    yield half, {}, normalize, {"shape": (4096,), "residual_dtype": half}, 1
    yield half, {}, sample, {"vocab": 128256}, 9
    if capability >= 89:
        yield half, {}, fp8_layer, {"block": (1, None)}, 4
        yield half, {}, fp8_experts, {"block": (128, 128)}, 8
        yield half, {}, multiply_quantized, {"name": "fp8", "gated": True, "sizes": (1,)}, 1


def all_cases(capability):
    yield from quick_cases(capability)
    yield torch.float32, {}, sample, {"vocab": 50257}, 9
    for dtype in (torch.float16, torch.bfloat16) if capability >= 89 else ():
        yield dtype, {}, fp8_layer, {"block": (1, None), "hidden": 4096, "inner": 14336}, 4
        yield dtype, {"kv_dtype": E4M3}, fp8_layer, {"block": (1, None)}, 4
        yield dtype, {}, fp8_layer, {"block": (128, 128), "hidden": 4096, "inner": 1536}, 4
        for block in [(1, None), (128, 128)]:
            yield dtype, {}, fp8_layer, {"block": block, "by_torch": False, "sizes": (65, 256, 4099)}, 8
            yield dtype, {}, fp8_experts, {"block": block, "sizes": (2, 3, 100, 4099)}, 12
    for dtype in (torch.float32, torch.float16, *[torch.bfloat16] * (capability >= 80)):
        for name in FORMATS:
            if name != "int6 with mins":  # which no checkpoint has
                yield dtype, {}, multiply_quantized, {"name": name}, 6
        yield dtype, {"deterministic": True}, multiply_quantized, {"name": "awq", "gated": True}, 4
        for name in (None, "q4_k", "mxfp4", "fp8"):
            yield dtype, {}, mix_experts, {"name": name}, 15
        for delta, (key_size, value_size) in itertools.product((True, False), [(16, 8), (128, 64), (256, 128)]):
            yield dtype, {}, recur, {"delta": delta, "key_size": key_size, "value_size": value_size}, 5
        yield dtype, {}, recur, {"delta": False, "max_drafts": 32}, 6
        for head_size in (64, 80, 256) if capability >= 80 and dtype != torch.float32 else ():
            yield dtype, {}, attend_on_cudnn, {"head_size": head_size}, 2
        for options, variants in (({}, 6), ({"deterministic": True}, 2)):
            for head_size, extras in itertools.product((8, 64, 80, 128, 256, 512), (False, True)):
                if (capability, dtype, head_size) != (75, torch.float32, 512):  # which is refused
                    yield dtype, options, attend, {"head_size": head_size, "extras": extras, "shared": True}, variants
            for group in (16, 128) if capability >= 80 else ():
                latent = {"head_size": 576, "value_size": 512, "group": group, "shared": True}
                yield dtype, options, attend, latent, variants
        yield dtype, {}, attend, {"head_size": 128, "group": 5, "chunked": True}, 6  # half of them not causal
        yield from cases_of_narrow_caches(capability, dtype)
        yield dtype, {}, attend_sparsely, {"latent": False, "group": 12, "index_heads": 16, "index_size": 256}, 5
        for options, group in [({}, 128), ({"kv_dtype": E4M3}, 16)] if capability >= 80 else ():
            yield dtype, options, attend_sparsely, {"latent": True, "group": group, "index_heads": 64}, 5
        for group, block_size in [(1, 128), (7, 48), (48, 16)]:
            yield dtype, {}, attend, {"head_size": 128, "group": group, "block_size": block_size}, 3
        for head_size, rotated in [(8, 8), (64, 0), (80, 20), (128, 128), (256, 256)]:
            yield dtype, {}, store, {"head_size": head_size, "rotated": rotated}, 2
        for options in ({"deterministic": True}, {"quantization": "int8"}):
            yield dtype, options, multiply, {}, 6
            yield dtype, options, multiply, {"outputs": 50257, "inputs": 200, "biased": True}, 6
        for activation, gated in itertools.product(("silu", "gelu", "gelu_tanh", "relu"), (False, True)):
            yield dtype, {}, multiply, {"activation": activation, "gated": gated}, 3
        for shape, centered, added in itertools.product([(576,), (16384,), (8, 128)], (False, True), (None, dtype)):
            yield dtype, {}, normalize, {"shape": shape, "centered": centered, "residual_dtype": added}, 1
        yield dtype, {}, normalize, {"shape": (512,), "residual_dtype": torch.float32}, 1


def cases_of_narrow_caches(capability, dtype):
    for kv_dtype in (each for each in (E4M3, E5M2, torch.float16) if each != dtype):
        options = {"kv_dtype": kv_dtype}
        yield dtype, options, store, {"head_size": 80, "rotated": 20}, 2
        yield dtype, options, attend, {"head_size": 128, "shared": True}, 6
        if capability >= 80 and dtype != torch.float32:
            yield dtype, options, attend_on_cudnn, {"head_size": 128}, 2
    options = {"kv_dtype": E4M3}
    for head_size in (64, 256, 512):
        if (capability, dtype, head_size) != (75, torch.float32, 512):
            yield dtype, options, attend, {"head_size": head_size}, 3
    yield dtype, options | {"deterministic": True}, attend, {"head_size": 128}, 2
    if capability >= 80:
        yield dtype, options, attend, {"head_size": 576, "value_size": 512, "group": 16}, 3


def compile_for(capability, dtype, options, launch, arguments):
    """The distinct kernels that `launch` asks for, each with the keywords of its launch."""
    import triton
    from triton.backends.compiler import GPUTarget

    from tercet.ops.triton.launch import options as launch_options
    from tercet.ops.triton.tiles import Card

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    ops = load_ops("triton", META, dtype, **options)
    ops.card = Card(processors=132, capability=capability)
    launch_options.cache_clear()
    compiled, run = {}, triton.JITFunction.run

    def record(function, *args, warmup, **kwargs):
        kernel = run(function, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel, kwargs

    trusted = patch("tercet.ops.triton.linear.self_check.assembly_works", return_value=True)
    whole_blocks = patch.object(torch, "equal", return_value=True)  # these tensors have no values to compare
    with patch.object(triton.JITFunction, "run", record), trusted, whole_blocks:
        launch(ops, **arguments)
    return list(compiled.values())


def faults(kernel, capability, dtype):
    ptx = kernel.asm["ptx"]
    if kernel.metadata.shared > SHARED_KB[capability] << 10:
        yield "too much shared memory"
    tensor_cores = re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", ptx) is not None
    if dtype == torch.float32 and tensor_cores:
        yield "float32 is rounded to TF32"
    if dtype != torch.float32 and capability >= 80 and kernel.name in PRODUCTS and not tensor_cores:
        yield "no tensor-core instruction"
    if dtype != torch.float32 and kernel.name == "_matmul" and capability == 90 and "mma.sync" in ptx:
        yield "its bits could differ from those of the tiles that use wgmma"


def unpacks(keywords):
    """Whether a launch is of a product that unpacks weights in assembly."""
    return "TOKENS" in keywords and getattr(keywords.get("PACKING"), "assembly", None) is not None


def faults_of_unpacking(kernel, capability, packing):
    if capability == 90 and kernel.metadata.num_warps == 4 and kernel.metadata.shared > HALF_OF_HOPPER_KB << 10:
        yield "two programs do not fit on a processor"
    loop = machine_code.loop_in_triton(kernel)
    instructions = machine_code.inner_loop(kernel)
    # A conversion that only renames a thread's registers is free. Any other goes through shared memory or a shuffle.
    moves_data = any(instruction.startswith(("STS", "SHFL")) for instruction in instructions)
    # One thread looks up all of a row's indices into a codebook, so those weights must move to other threads.
    if moves_data and packing.indices is None and re.search(r"convert_layout|local_alloc %|local_store", loop):
        yield "a layout conversion in the inner loop"
    if "tt.load" in loop:
        yield "a load in the inner loop is not fetched ahead"
    if instructions.count("WARPGROUP.DEPBAR.LE") > loop.count("warp_group_dot_wait"):
        yield "each tensor-core instruction is waited for"
    if any(instruction.startswith(("LDL", "STL")) for instruction in instructions):
        yield "registers are spilled in the inner loop"


def usage(kernel, keywords):
    registers, spilled = machine_code.registers_and_spilled_bytes(kernel)
    text = f"{kernel.metadata.shared >> 10} KB shared, {registers} registers, {spilled} bytes spilled"
    if unpacks(keywords):
        weights = keywords["ROWS"] * keywords["DEPTH"] / (32 * keywords["num_warps"])  # of a thread, in each turn
        text += f", {len(machine_code.inner_loop(kernel)) / weights:.2f} instructions a weight"
        text += f" with {keywords['ROWS']} rows and {keywords['TOKENS']} tokens"
    return text


def describe(case):
    dtype, options, launch, arguments, _ = case
    return f"{launch.__name__} {dtype} {options | arguments}"


def check(capability, case):
    """A line for each kernel."""
    dtype, options, launch, arguments, most = case
    try:
        kernels, lines = compile_for(capability, dtype, options, launch, arguments), []
    except Exception:
        return [f"FAILED sm_{capability} {describe(case)}\n{traceback.format_exc(-1)}"]
    for kernel, keywords in kernels:
        found = list(faults(kernel, capability, dtype))
        if unpacks(keywords):
            found += faults_of_unpacking(kernel, capability, keywords["PACKING"])
        if len(kernels) > most:
            found.append("compiled again for a new size")
        verdict = f"FAILED ({'; '.join(found)})" if found else "ok"
        lines.append(
            f"{verdict} sm_{capability} {kernel.name} {dtype} {options | arguments}: {usage(kernel, keywords)}"
        )
    return lines


def main():
    parser = argparse.ArgumentParser(description="Compile the Triton kernels ahead of time, and check the results.")
    parser.add_argument("--cards", type=int, nargs="+", choices=list(SHARED_KB), default=list(SHARED_KB))
    parser.add_argument("--quick", action="store_true", help="each kernel in its commonest forms only")
    parser.add_argument("--match", default="", help="only the cases whose description holds this regular expression")
    parser.add_argument("--jobs", type=int, help="processes; by default one for each CPU")
    given, failures = parser.parse_args(), 0
    cases = [(card, case) for card in given.cards for case in (quick_cases if given.quick else all_cases)(card)]
    cases = [(card, case) for card, case in cases if re.search(given.match, describe(case))]
    if not cases:
        parser.error(f"No case matches {given.match!r}.")
    with ProcessPoolExecutor(given.jobs) as pool:
        for line in itertools.chain.from_iterable(pool.map(check, *zip(*cases, strict=True))):
            failures += line.startswith("FAILED")
            print(line, flush=True)
    sys.exit(f"{failures} variants failed." if failures else 0)


if __name__ == "__main__":
    main()
