"""A step's encoder work: cross-attention keys and values into the pool, and image embeddings for prompts."""

from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from tercet.core.protocol.steps import Encode, Step
from tercet.workers.models.base import Batch, Model
from tercet.workers.step.batch import StepRows
from tercet.workers.transfer import Array, upload


class ImageEmbedding(NamedTuple):
    states: Tensor  # [tokens, width]
    columns: int  # of its grid


class Encoders:
    def __init__(self, model: Model, block_size: int, device: torch.device) -> None:
        self._model, self._block_size, self._device = model, block_size, device
        self.embeddings: dict[bytes, ImageEmbedding] = {}  # by digest; the core bounds their tokens

    def run(self, step: Step, kv: Tensor) -> None:
        model = self._model
        for digest in step.dropped_images:
            del self.embeddings[digest]
        if texts := [encode for encode in step.encodes if encode.image is None]:
            sources, adapter_slots = [text.token_ids for text in texts], [text.adapter_slot for text in texts]
            if any(adapter_slots):
                by_token = np.array(adapter_slots, np.int32).repeat(list(map(len, sources)))
                model.encode_adapted(sources, self._kv_slots(texts), kv, upload(by_token, self._device))
            else:
                model.write_cross(model.encode_text(sources), self._kv_slots(texts), kv)
        for encode in step.encodes:
            if encode.image is not None:
                assert model.spec.image_shape is not None
                (channels, height, width), (rows, columns) = model.spec.image_shape, encode.grid
                pixels = np.frombuffer(encode.image, "<f4").reshape(channels, rows * height, columns * width).copy()
                states = model.encode_image(upload(pixels, self._device))
                if encode.blocks:
                    model.write_cross(states, self._kv_slots([encode]), kv)
                else:
                    self.embeddings[encode.digest] = ImageEmbedding(states, columns)

    def splice(self, step: Step, rows: StepRows, rotary_positions: Array, batch: Batch) -> None:
        """Give the batch the embeddings of its tokens that stand for parts of images, and what goes with them."""
        spec, key_ends = self._model.spec, rows.positions + 1
        places, parts, positions = [], [], []
        for row, position, digest, first, count in step.splices:
            image, indexes = self.embeddings[digest], np.arange(first, first + count)
            place = np.arange(position, position + count, dtype=np.int64) + rows.offsets[row]
            places.append(place)
            parts.append(image.states[first : first + count])
            key_ends[place] = position + count
            # On each axis, the rotary positions count from that of the image's first token.
            within = np.stack([0 * indexes, *divmod(indexes, image.columns)], axis=1)
            positions.append((rotary_positions[place] - indexes)[:, None] + within)
        batch.images = upload(np.concatenate(places), self._device), torch.cat(parts)
        if spec.has_mrope:
            batch.image_positions = upload(np.concatenate(positions), self._device)
        if spec.bidirectional_images:
            ends = upload(key_ends, self._device)
            batch.layout = replace(batch.layout, key_ends=ends)
            batch.layer_kv = [kv._replace(layout=replace(kv.layout, key_ends=ends)) for kv in batch.layer_kv]

    def _kv_slots(self, encodes: list[Encode]) -> Tensor:
        size, slots = self._block_size, []
        for encode in encodes:
            every = np.array(encode.blocks, np.int32)[:, None] * size + np.arange(size, dtype=np.int32)
            slots.append(every.ravel()[: len(encode.token_ids) or self._model.spec.image_tokens])
        return upload(np.concatenate(slots), self._device)
