"""Runs the few PTX instructions that unpack weights, on arrays of registers, as NVIDIA's PTX manual defines them."""

import numpy as np
import torch

TYPES = {"f16x2": torch.float16, "bf16x2": torch.bfloat16}


def run(text, operands):
    """`operands` are $1 and on, as uint32 arrays. The result is $0."""
    declaration, *lines = (line.strip() for line in text.strip("{ ;}").split(";"))
    declared = {"$0", *declaration.removeprefix(".reg .b32 ").split(", ")}
    registers = {f"${index}": operand for index, operand in enumerate(operands, 1)}
    for line in lines:
        operation, _, rest = line.partition(" ")
        target, *sources = rest.split(", ")
        assert target in declared
        values = [registers[s] if s in registers else np.full_like(operands[0], int(s, 0)) for s in sources]
        registers[target] = _execute(operation, *values)
    return registers["$0"]


def _execute(operation, a, b=None, c=None, d=None):
    match operation.split("."):
        case ["mov", "b32"] | ["cvt", "u32", "u16"]:
            return a
        case ["and", "b32"]:
            return a & b
        case ["shl", "b32"]:
            return a << b
        case ["shr", "b32"]:
            return a >> b
        case ["mul", "lo", "u32"]:
            return a * b
        case ["lop3", "b32"]:
            return _truth_table(a, b, c, int(d.flat[0]))
        case ["prmt", "b32"]:
            return _permute(a, b, c)
        case ["fma", "rn", kind]:
            a, b, c = (from_pairs(operand, TYPES[kind]) for operand in (a, b, c))
            return to_pairs(a * b + c, TYPES[kind])
        case ["cvt", "rn", kind, "f32"]:  # the first operand goes to the upper half
            return to_pairs(torch.from_numpy(np.stack([b, a], -1).view(np.float32)), TYPES[kind])
    raise NotImplementedError(operation)


def _truth_table(a, b, c, table):
    result = np.zeros_like(a)
    for row in range(8):
        if table >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _permute(a, b, selectors):
    """Each of the lowest four nibbles picks a byte. Its top bit asks for that byte's sign in all eight bits."""
    eight = a.astype(np.uint64) | b.astype(np.uint64) << 32
    result = np.zeros_like(a)
    for place in range(4):
        selector = selectors >> 4 * place & 15
        byte = (eight >> (selector & 7) * 8 & 255).astype(np.uint32)
        result |= np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def from_pairs(registers, dtype):
    """[count] -> [count, 2] float64, the lower half first."""
    return torch.from_numpy(np.ascontiguousarray(registers).view(np.int16)).view(dtype).view(-1, 2).double()


def to_pairs(values, dtype):
    return values.to(dtype).view(torch.int32).numpy().view(np.uint32).reshape(-1)


def run_elementwise(text, tensors):
    """As `tl.inline_asm_elementwise` with a `pack` of 2: neighbours share a register if they fit in one."""
    operands = []
    for tensor in tensors:
        pairs = np.ascontiguousarray(tensor).reshape(-1, 2)
        registers = pairs.view(np.uint16).astype(np.uint32) if tensor.itemsize == 1 else pairs.view(np.uint32)
        operands += list(registers.T)
    return run(text, operands).view(np.int16).reshape(tensors[0].shape)
