"""Every number that tunes the kernels. `make compile-kernels` checks that they fit; `make gpu-check` times them."""

from typing import Literal, NamedTuple

import torch

Phase = Literal["decode", "prefill", "deterministic"]


class Card(NamedTuple):
    processors: int
    hopper: bool  # 227 KB of shared memory a program; any other card is taken to have 99 KB

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if device.type != "cuda":
            return cls(processors=4, hopper=False)  # the interpreter
        properties = torch.cuda.get_device_properties(device)
        return cls(properties.multi_processor_count, properties.major == 9)


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


# Rows are pairs of a query and a head, columns are keys. By the largest head size served: (other cards, Hopper).
ATTENTION: dict[Phase, dict[int, tuple[Tile, Tile]]] = {
    "decode": {
        128: (Tile(16, 64, 4, 3), Tile(16, 64, 4, 5)),
        256: (Tile(16, 32, 4, 3), Tile(16, 32, 4, 5)),
    },
    "prefill": {
        64: (Tile(128, 64, 8, 3), Tile(128, 64, 8, 5)),
        128: (Tile(128, 32, 8, 3), Tile(128, 64, 8, 5)),
        256: (Tile(64, 32, 8, 3), Tile(64, 32, 8, 3)),
    },
    "deterministic": {
        128: (Tile(64, 32, 4, 3), Tile(64, 64, 4, 3)),
        256: (Tile(32, 32, 8, 3), Tile(32, 32, 8, 3)),
    },
}
ATTENTION_FLOAT32 = Tile(16, 32, 8, 1)  # IEEE products use no tensor cores, so a larger tile gains nothing
MAX_HEAD_SIZE = 256
MAX_DECODE_QUERIES = 8  # a step with no more queries a sequence is a decoding step: drafts count
PROGRAMS_PER_PROCESSOR = 2  # a decoding step with fewer splits each sequence's keys
MAX_SPLITS = 32
MIN_SPAN = 128  # keys; both spans are multiples of every tile's columns
DETERMINISTIC_SPAN = 512
MAX_PARTS_BYTES = 64 << 20

# Rows are output features, columns are tokens. By the most tokens served: (other cards, Hopper).
# With 64 rows or more, all of a card's tiles use one tensor-core instruction, so the choice changes no bit.
MATMUL: dict[float, tuple[Tile, Tile]] = {
    16: (Tile(64, 16, 4, 6), Tile(64, 16, 4, 8)),
    256: (Tile(64, 64, 4, 4), Tile(64, 64, 4, 6)),
    torch.inf: (Tile(128, 128, 8, 3), Tile(128, 256, 8, 3)),
}
MATMUL_FLOAT32 = Tile(64, 32, 8, 2)
MATMUL_NEIGHBOURS = 8  # token tiles that run side by side, and so find their weights in the L2 cache
TORCH_INT4_TOKENS = 64  # the most that go to torch's int4 product, which is made for decoding

ELEMENTS = 1024  # that a program of a row-wise kernel handles, at least
VOCAB_BLOCK = 4096
SEARCH_BLOCK = 1024

GRAPH_SIZES = (1, 2, 4, 8, *range(16, 64, 8), *range(64, 256, 16), *range(256, 513, 32))


def attention_tile(card: Card, dtype: torch.dtype, phase: Phase, head_size: int) -> Tile:
    if head_size > MAX_HEAD_SIZE:
        raise ValueError(
            f"The Triton kernels take attention heads of up to {MAX_HEAD_SIZE} elements, and this model's have "
            f"{head_size}. Use ops_backend='reference'."
        )
    if dtype == torch.float32:
        return ATTENTION_FLOAT32
    return next(tiles for limit, tiles in ATTENTION[phase].items() if head_size <= limit)[card.hopper]


def matmul_tile(card: Card, dtype: torch.dtype, tokens: int) -> Tile:
    if dtype == torch.float32:
        return MATMUL_FLOAT32
    return next(tiles for limit, tiles in MATMUL.items() if tokens <= limit)[card.hopper]


# Triton's own helpers of these names cost microseconds a call, which every launch would pay.
def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()
