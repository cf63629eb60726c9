"""A step's encoder work: cross-attention keys and values into the pool, and image embeddings for prompts."""

import numpy as np
import torch
from torch import Tensor

from tercet.core.protocol.steps import Encode, Step
from tercet.workers.models.base import Model
from tercet.workers.step.batch import StepRows
from tercet.workers.transfer import upload


class Encoders:
    def __init__(self, model: Model, block_size: int, device: torch.device) -> None:
        self._model, self._block_size, self._device = model, block_size, device
        self.embeddings: dict[bytes, Tensor] = {}  # by digest; the core bounds their number

    def run(self, step: Step, kv: Tensor) -> None:
        model = self._model
        for digest in step.dropped_images:
            del self.embeddings[digest]
        if texts := [encode for encode in step.encodes if encode.image is None]:
            model.write_cross(model.encode_text([text.token_ids for text in texts]), self._kv_slots(texts), kv)
        for encode in step.encodes:
            if encode.image is not None:
                pixels = np.frombuffer(encode.image, "<f4").reshape(model.spec.image_shape or ()).copy()
                states = model.encode_image(upload(pixels, self._device))
                if encode.blocks:
                    model.write_cross(states, self._kv_slots([encode]), kv)
                else:
                    self.embeddings[encode.digest] = states

    def splice(self, step: Step, rows: StepRows) -> tuple[Tensor, Tensor] | None:
        """The batch's tokens that stand for parts of images, and their embeddings."""
        places, parts = [], []
        for row, offset, digest in step.splices:
            embedding = self.embeddings[digest]
            first, end = max(offset, rows.starts[row]), min(offset + len(embedding), rows.ends[row])
            places.append(np.arange(first, end, dtype=np.int64) + rows.offsets[row])
            parts.append(embedding[first - offset : end - offset])
        return (upload(np.concatenate(places), self._device), torch.cat(parts)) if parts else None

    def _kv_slots(self, encodes: list[Encode]) -> Tensor:
        size, slots = self._block_size, []
        for encode in encodes:
            every = np.array(encode.blocks, np.int32)[:, None] * size + np.arange(size, dtype=np.int32)
            slots.append(every.ravel()[: len(encode.token_ids) or self._model.spec.image_tokens])
        return upload(np.concatenate(slots), self._device)
