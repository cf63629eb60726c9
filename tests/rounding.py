"""transformers with a KV cache that rounds, as the oracle for `kv_cache_dtype`."""

from unittest.mock import patch

import torch
from transformers.cache_utils import Cache


def cache_rounded_to(dtype, scales_of=lambda layer: (1.0, 1.0)):
    """A context in which every cache of transformers keeps only numbers of this type, times a layer's scales."""
    update, largest = Cache.update, torch.finfo(dtype).max

    def rounding_update(cache, keys, values, layer, *more, **options):
        pairs = zip((keys, values), scales_of(layer), strict=True)
        keys, values = ((x / scale).clamp(-largest, largest).to(dtype).float() * scale for x, scale in pairs)
        return update(cache, keys, values, layer, *more, **options)

    return patch.object(Cache, "update", rounding_update)
