"""A step's encoder work: cross-attention keys and values into the pool, and image embeddings for prompts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from tercet.core.protocol.steps import Encode, Splice, Step
from tercet.workers.models.base import Batch, Model
from tercet.workers.step.rows import StepRows
from tercet.workers.step.sequence_table import SequenceTable
from tercet.workers.transfer import upload


class ImageEmbedding(NamedTuple):
    states: Tensor  # [tokens, width]
    columns: int  # of its grid


class Encoders:
    def __init__(self, model: Model, table: SequenceTable) -> None:
        self._model = model
        self._table = table
        self._device = table.device
        self.embeddings: dict[bytes, ImageEmbedding] = {}  # by digest; the core bounds their tokens

    def run(self, step: Step, kv: Tensor) -> None:
        for digest in step.dropped_images:
            del self.embeddings[digest]
        if texts := [encode for encode in step.encodes if encode.image is None]:
            self._encode_texts(texts, kv)
        for encode in step.encodes:
            if encode.image is not None:
                self._encode_image(encode, encode.image, kv)

    def splice(self, splices: Sequence[Splice], rows: StepRows, batch: Batch) -> None:
        """Give the batch the embeddings of its tokens that stand for parts of images, and what goes with them."""
        indexes = []
        embeddings = []
        for splice in splices:
            indexes.append(rows.indexes(splice.row, range(splice.position, splice.position + splice.length)))
            embeddings.append(self.embeddings[splice.digest].states[splice.first : splice.first + splice.length])
        batch.images = upload(np.concatenate(indexes), self._device), torch.cat(embeddings)
        if self._model.spec.has_mrope:
            batch.image_positions = self._image_positions(splices, rows)
        if self._model.spec.bidirectional_images:
            key_ends = self._key_ends(splices, rows)
            batch.layout = replace(batch.layout, key_ends=key_ends)
            batch.layer_kv = [kv._replace(layout=replace(kv.layout, key_ends=key_ends)) for kv in batch.layer_kv]

    def _encode_texts(self, texts: list[Encode], kv: Tensor) -> None:
        sources = [text.token_ids for text in texts]
        adapter_indexes = np.array([text.adapter_index for text in texts], np.int32)
        if adapter_indexes.any():
            by_token = adapter_indexes.repeat([len(source) for source in sources])
            self._model.encode_adapted(sources, self._slots(texts), kv, upload(by_token, self._device))
        else:
            self._model.write_cross(self._model.encode_text(sources), self._slots(texts), kv)

    def _encode_image(self, encode: Encode, image: bytes, kv: Tensor) -> None:
        assert self._model.spec.image_shape is not None
        channels, height, width = self._model.spec.image_shape
        rows, columns = encode.grid
        pixels = np.frombuffer(image, "<f4").reshape(channels, rows * height, columns * width).copy()
        states = self._model.encode_image(upload(pixels, self._device))
        if encode.blocks:
            self._model.write_cross(states, self._slots([encode]), kv)
        else:
            self.embeddings[encode.digest] = ImageEmbedding(states, columns)

    def _slots(self, encodes: list[Encode]) -> Tensor:
        """[tokens], where the encoder's keys and values go."""
        block_size = self._table.block_size
        slots = []
        for encode in encodes:
            length = len(encode.token_ids) or self._model.spec.image_tokens
            firsts = np.array(encode.blocks, np.int32) * block_size
            slots.append((firsts[:, None] + np.arange(block_size, dtype=np.int32)).ravel()[:length])
        return upload(np.concatenate(slots), self._device)

    def _image_positions(self, splices: Sequence[Splice], rows: StepRows) -> Tensor:
        """[image tokens, 3]. On each axis, the rotary positions count from that of the image's first token."""
        rotary_positions = self._table.rotary_positions(rows)
        positions = []
        for splice in splices:
            origin = rotary_positions[splice.position + rows.offsets[splice.row]] - splice.first
            tokens = np.arange(splice.first, splice.first + splice.length)
            heights, widths = np.divmod(tokens, self.embeddings[splice.digest].columns)
            positions.append(origin + np.stack([np.zeros_like(tokens), heights, widths], axis=1))
        return upload(np.concatenate(positions), self._device)

    def _key_ends(self, splices: Sequence[Splice], rows: StepRows) -> Tensor:
        """[tokens], as in `Layout`: each token of an image sees all of it."""
        key_ends = rows.positions + 1
        for splice in splices:  # one for each row of an image's grid, and no other token stands between them
            positions = range(splice.position, splice.position + splice.length)
            image_end = splice.position - splice.first + len(self.embeddings[splice.digest].states)
            key_ends[rows.indexes(splice.row, positions)] = image_end
        return upload(key_ends, self._device)
