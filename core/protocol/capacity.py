"""How much of the caches a request takes.

The frontend, the core and the workers must all count alike.
"""

import math
from bisect import bisect_right

from tercet.core.protocol.messages import EngineInfo, Request

IMAGE_CACHE_TOKENS = 16_384  # at least


def cross_length(request: Request, info: EngineInfo) -> int:
    if info.encoder == "image":
        return info.image_tokens
    return len(request.encoder_token_ids)


def pool_size(info: EngineInfo) -> int:
    """`num_kv_blocks` counts blocks of all layers. The pool hands them out by groups of layers."""
    return info.num_kv_blocks * len(info.windows)


def most_blocks(prompt: int, max_tokens: int, width: int, cross: int, info: EngineInfo) -> int:
    """The most of the pool's blocks that a request can hold at once.

    Its last token is never computed.
    """
    size = info.block_size
    shared = (prompt - 1) // size
    own = width * (math.ceil((prompt + max_tokens - 1) / size) - shared)
    blocks = math.ceil(cross / size)
    chunk = info.max_num_batched_tokens
    if info.bidirectional_images:
        chunk = max(chunk, info.max_image_tokens or info.image_tokens)
    if info.whole_prompts:
        chunk = prompt + max_tokens
    for window in info.windows:
        if window:  # a sequence holds its window and its last chunk, which may begin anywhere in a block
            span = math.ceil((window - 1 + chunk) / size) + 1
            blocks += min(min(shared, span) + own, width * span)
        else:
            blocks += shared + own
    return blocks


def most_output_tokens(prompt: int, width: int, cross: int, info: EngineInfo) -> int:
    """The largest `max_tokens` that fits the model's context and the pool, or 0."""

    def blocks_for(length: int) -> int:
        return most_blocks(prompt, length, width, cross, info)

    lengths = range(1, info.max_model_len - prompt + 1)
    return bisect_right(lengths, pool_size(info), key=blocks_for)


def image_grids(request: Request, info: EngineInfo) -> list[tuple[int, int]]:
    """The rows and columns of cells in each image. An image of a fixed size is one cell."""
    if not request.image_sizes or info.image_shape is None:
        return [(1, 1)] * len(request.images)
    _, cell_height, cell_width = info.image_shape
    return [(height // cell_height, width // cell_width) for height, width in request.image_sizes]


def image_cache_capacity(info: EngineInfo) -> int:
    """The tokens of image embeddings that workers keep. A step that would use more is cut short."""
    if info.image_token_id is None:
        return 0
    largest = info.max_image_tokens or info.image_tokens
    return max(IMAGE_CACHE_TOKENS, largest + info.max_num_batched_tokens)
