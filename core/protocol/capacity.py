"""How much of the caches a request takes. The frontend, the core and the workers must all count alike."""

import math

from tercet.core.protocol.messages import EngineInfo, Request


def cross_length(request: Request, info: EngineInfo) -> int:
    return info.image_tokens if info.encoder == "image" else len(request.encoder_token_ids)


def most_blocks(prompt: int, max_tokens: int, width: int, cross: int, block_size: int) -> int:
    """The most blocks that a request can hold at once. Its last token is never computed."""
    shared = (prompt - 1) // block_size
    own = math.ceil((prompt + max_tokens - 1) / block_size) - shared
    return math.ceil(cross / block_size) + shared + width * own


def most_output_tokens(prompt: int, width: int, cross: int, info: EngineInfo) -> int:
    """The largest `max_tokens` whose `most_blocks` fit the pool."""
    size = info.block_size
    spare_blocks = info.num_kv_blocks - most_blocks(prompt, 1, width, cross, size)
    room_in_last_block = -prompt % size
    return 1 + room_in_last_block + spare_blocks // width * size


def image_cache_capacity(image_tokens: int, budget: int, max_rows: int) -> int:
    """The images whose embeddings workers keep: as many as one step can touch, so it never drops one that it uses."""
    return min(budget, budget // image_tokens + 2 * max_rows) if image_tokens else 0
