"""Every number that tunes the kernels. `make compile-kernels` checks that they fit; `make gpu-check` times them."""

from typing import Literal, NamedTuple

import torch

Phase = Literal["decode", "prefill", "deterministic"]


class Card(NamedTuple):
    processors: int
    capability: int  # 90 for 9.0

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if device.type != "cuda":
            return cls(processors=4, capability=80)  # the interpreter
        properties = torch.cuda.get_device_properties(device)
        return cls(properties.multi_processor_count, 10 * properties.major + properties.minor)

    @property
    def hopper(self) -> bool:
        """It has 227 KB of shared memory a program. Any other card is taken to have 99 KB, and a T4 has 64 KB."""
        return self.capability == 90

    @property
    def multiplies_from_registers(self) -> bool:
        """Its tensor cores take both operands from a warp's registers. The others read x from shared memory."""
        return self.capability not in (90, 100)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    def uses_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Triton has no code for a T4's, and they would round float32."""
        return self.capability >= 80 and dtype != torch.float32


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    depth: int = 64  # of a matmul with float weights: the inputs that it takes at a time


# Rows are pairs of a query and a head, columns are keys. By the largest head size served: (other cards, Hopper).
ATTENTION: dict[Phase, dict[int, tuple[Tile, Tile]]] = {
    "decode": {
        128: (Tile(16, 32, 4, 5), Tile(16, 32, 4, 5)),
        256: (Tile(16, 32, 4, 3), Tile(16, 32, 4, 5)),
        576: (Tile(16, 16, 4, 3), Tile(16, 32, 4, 3)),
    },
    "prefill": {
        64: (Tile(128, 64, 8, 3), Tile(128, 64, 8, 5)),
        128: (Tile(128, 32, 8, 3), Tile(128, 64, 8, 5)),
        256: (Tile(64, 32, 8, 3), Tile(64, 32, 8, 3)),
        576: (Tile(32, 16, 8, 3), Tile(64, 32, 8, 3)),
    },
    "deterministic": {
        128: (Tile(64, 32, 4, 3), Tile(64, 32, 4, 5)),
        256: (Tile(32, 32, 8, 3), Tile(32, 32, 8, 3)),
        576: (Tile(16, 16, 8, 3), Tile(16, 32, 8, 3)),
    },
}
ATTENTION_WITHOUT_TENSOR_CORES = {128: Tile(16, 32, 8, 1), 576: Tile(16, 16, 8, 1)}
MAX_HEAD_SIZE, MAX_HEAD_BYTES_IN_64_KB = 576, 1024
MAX_DECODE_QUERIES = 8  # a sequence with no more queries is decoding: drafts count
MAX_DECODE_GROUP = 32  # query heads for a KV head; more fill a prompt's tile
PROGRAMS_PER_PROCESSOR = 2  # that share a step's keys; a sequence with more than one share is split
MAX_SHARES = 64
MIN_SPAN = 128  # keys; both spans are multiples of every tile's columns
DETERMINISTIC_SPAN = 512
DETERMINISTIC_PARTS = 320  # the spans of a step that can be computed apart

# Sparse attention's indexer. Rows are the most heads in one product, columns are keys. By the most bytes of a key.
INDEX = {256: Tile(64, 64, 4, 3), 512: Tile(32, 32, 4, 3)}
INDEX_WITHOUT_TENSOR_CORES = Tile(16, 16, 8, 1)  # and for larger keys
INDEX_PROGRAMS_PER_PROCESSOR = 4
INDEX_SCORES = 1 << 25  # that are held at once
INDEX_RANKS = Tile(rows=1, columns=2048, warps=8, stages=1)

# Rows are output features, columns are tokens. By the most tokens served: (other cards, Hopper).
# With 64 rows or more, all of a card's tiles use one tensor-core instruction, so the choice changes no bit.
MATMUL: dict[float, tuple[Tile, Tile]] = {
    16: (Tile(64, 16, 4, 4, 128), Tile(64, 16, 4, 5, 128)),
    128: (Tile(64, 64, 4, 4), Tile(64, 64, 4, 6)),
    torch.inf: (Tile(128, 128, 8, 3), Tile(128, 256, 8, 3)),
}
MATMUL_OF_FEW_TILES = Tile(128, 128, 8, 5)  # for Hopper, where the largest would leave processors idle
# The same for quantised weights, whose depth is that of their layout.
QUANTIZED_DEPTH = 128
QUANTIZED_MATMUL: dict[float, tuple[Tile, Tile]] = {
    16: (Tile(128, 16, 4, 4), Tile(128, 16, 4, 4)),
    32: (Tile(128, 32, 4, 4), Tile(128, 32, 4, 4)),
    64: (Tile(128, 64, 4, 3), Tile(128, 64, 4, 4)),
    torch.inf: (Tile(128, 64, 4, 3), Tile(128, 128, 4, 3)),
}
QUANTIZED_MATMUL_OF_FEW_TILES = Tile(64, 16, 4, 5)  # where the inputs may not be split, and processors would be idle
# On Hopper a program of 4 warps waits for each product, so it needs a second one beside it, which meanwhile unpacks.
# By their columns, these replace the tiles of which two do not fit with a format's bytes.
QUANTIZED_MATMUL_OF_MANY_BYTES = {64: Tile(128, 64, 4, 3), 128: Tile(128, 128, 8, 4)}
HALF_OF_SHARED_MEMORY = 113 << 10
MATMUL_WITHOUT_TENSOR_CORES = Tile(64, 32, 8, 2)
MATMUL_NEIGHBOURS = 8  # token tiles that run side by side, and so find their weights in the L2 cache
MATMUL_PROGRAMS_PER_PROCESSOR = 2  # a product with fewer is split along its inputs; half of this for over 64 tokens
MIN_SPLIT_INPUTS = 512
DEQUANTIZE_TOKENS = 512
# The same for FP8 weights with FP8 inputs, on any card that has them.
FP8_MATMUL: dict[float, Tile] = {16: Tile(64, 16, 4, 4), 64: Tile(64, 64, 4, 4), torch.inf: Tile(128, 128, 8, 3)}
FP8_MATMUL_TOKENS = 65  # the fewest, but for experts; fewer gain more from a kernel that can split the inputs
FP8_ROW_PRODUCT_TOKENS = 4096  # from here on, torch's product applies row scales faster than the next kernel does
VECTOR = Tile(rows=4, columns=1, warps=4, stages=1, depth=2048)
FP8_VECTOR = VECTOR._replace(rows=8)  # which reads as many bytes at a time

SCAN = Tile(rows=0, columns=16, warps=1, stages=3)  # columns are a head's values; a program holds all its keys
# The same for prompts, where rows are a chunk's tokens. By the most bytes that a key has in a product.
CHUNKED_SCAN = {256: Tile(rows=64, columns=32, warps=4, stages=2), 512: Tile(rows=32, columns=32, warps=4, stages=2)}
CHUNKED_SCAN_WAVES = 4  # its programs for each processor, if there are sequences for so many

ELEMENTS = 1024  # that a program of a row-wise kernel handles, at least
VOCAB_BLOCK = 4096
SEARCH_BLOCK = 1024
CANDIDATE_RUN = 32  # top-k and top-p first search only the runs of so many tokens that hold the best logits
CANDIDATE_RUNS = 256

GRAPH_SIZES = (1, 2, 4, 8, *range(16, 64, 8), *range(64, 256, 16), *range(256, 513, 32))


def attention_tile(card: Card, dtype: torch.dtype, phase: Phase, head_size: int) -> Tile:
    most = MAX_HEAD_SIZE if card.capability >= 80 else MAX_HEAD_BYTES_IN_64_KB // dtype.itemsize
    if head_size > most:
        raise ValueError(
            f"On this card the Triton kernels take attention heads of up to {most} elements, and this model's have "
            f"{head_size}. Use ops_backend='reference'."
        )
    if not card.uses_tensor_cores(dtype):
        return next(tile for limit, tile in ATTENTION_WITHOUT_TENSOR_CORES.items() if head_size <= limit)
    return next(tiles for limit, tiles in ATTENTION[phase].items() if head_size <= limit)[card.hopper]


def decoding_phase(group: int) -> Phase:
    """Whose tiles suit decoding, if so many query heads share a KV head."""
    return "decode" if group <= MAX_DECODE_GROUP else "prefill"


def index_tile(card: Card, dtype: torch.dtype, key_size: int) -> Tile:
    fitting = [tile for limit, tile in INDEX.items() if key_size * dtype.itemsize <= limit]
    if not fitting or not card.uses_tensor_cores(dtype):
        return INDEX_WITHOUT_TENSOR_CORES
    return fitting[0]


def matmul_tile(card: Card, dtype: torch.dtype, tokens: int, outputs: int) -> Tile:
    if not card.uses_tensor_cores(dtype):
        return MATMUL_WITHOUT_TENSOR_CORES
    tile = next(tiles for limit, tiles in MATMUL.items() if tokens <= limit)[card.hopper]
    too_large = tile.columns > 128 and cdiv(tokens, tile.columns) * cdiv(outputs, tile.rows) < card.processors
    return MATMUL_OF_FEW_TILES if too_large else tile


def quantized_tile(card: Card, dtype: torch.dtype, tokens: int, rows: int, step_bytes: int, may_split: bool) -> Tile:
    """`step_bytes` are those that a row takes for each QUANTIZED_DEPTH inputs."""
    if not card.uses_tensor_cores(dtype):
        return MATMUL_WITHOUT_TENSOR_CORES
    tile = next(tiles for limit, tiles in QUANTIZED_MATMUL.items() if tokens <= limit)[card.hopper]
    few = QUANTIZED_MATMUL_OF_FEW_TILES
    if not may_split and tokens <= few.columns and cdiv(rows, tile.rows) < card.processors:
        return few
    shared = tile.stages * tile.columns * QUANTIZED_DEPTH * dtype.itemsize + (tile.stages - 1) * tile.rows * step_bytes
    if card.hopper and shared > HALF_OF_SHARED_MEMORY:
        return QUANTIZED_MATMUL_OF_MANY_BYTES[tile.columns]
    return tile


def with_spare_registers(card: Card, tile: Tile) -> Tile:
    """For a format that looks up its levels and has subscales too. Twice the warps hold half the sums each."""
    is_full = tile.columns == 64 and card.multiplies_from_registers
    return tile._replace(warps=8) if is_full else tile


def fp8_tile(tokens: int) -> Tile:
    return next(tile for limit, tile in FP8_MATMUL.items() if tokens <= limit)


def matmul_splits(card: Card, tile: Tile, programs: int, inputs: int) -> int:
    """The parts into which the inputs are cut, if the whole product takes so many `programs`."""
    wanted = card.processors * MATMUL_PROGRAMS_PER_PROCESSOR
    if tile.columns > 64:
        wanted //= 2
    return max(1, min(wanted // max(programs, 1), inputs // MIN_SPLIT_INPUTS))


def dequantize_tokens(card: Card, dtype: torch.dtype) -> int:
    """With more tokens, it pays to write out a quantised matrix for cuBLAS."""
    return DEQUANTIZE_TOKENS if card.uses_tensor_cores(dtype) else MATMUL_WITHOUT_TENSOR_CORES.columns


def row_tile(width: int) -> tuple[int, int]:
    """Rows and columns that cover `width`. Narrow rows share a program."""
    columns = next_power_of_2(width)
    return max(1, ELEMENTS // columns), columns


def row_warps(columns: int) -> int:
    return min(16, max(4, columns // 512))


# Triton's own helpers of these names cost microseconds a call, which every launch would pay.
def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()
