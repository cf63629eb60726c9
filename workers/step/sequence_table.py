"""The sequences that the worker holds: their tokens on the device, and their block tables on the host."""

import copy
import math
from typing import Self

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from tercet.core.protocol.steps import NULL_BLOCK, Join, Step
from tercet.workers.models.base import ModelSpec
from tercet.workers.sequence import WorkerSequence
from tercet.workers.step.pools import PoolPlan
from tercet.workers.transfer import Array, upload


class SequenceTable:
    def __init__(
        self, count: int, length: int, spec: ModelSpec, plan: PoolPlan, block_size: int, device: torch.device
    ) -> None:
        """For `count` sequences of up to `length` tokens."""
        self.block_size = block_size
        self.device = device
        self._plan = plan
        self.sequences: dict[int, WorkerSequence] = {}
        # Sampled tokens go straight here, so that the next step need not wait for the host to learn them.
        self.history = upload(np.zeros((count, length), np.int32), device)
        self.block_tables = np.zeros((count, math.ceil(length / block_size), len(plan.groups)), np.int32)
        self._entries = self.block_tables.reshape(count, -1)  # as the core counts them
        cross = spec.image_tokens if spec.encoder == "image" else spec.max_encoder_len
        self.cross_tables = np.zeros((count, math.ceil(cross / block_size)), np.int32)
        self.cross_lengths = np.zeros(count, np.int32)
        self.score_ends = np.zeros(count, np.int32)  # prompt logprobs are needed before this position
        self.adapter_slots = np.zeros(count, np.int32)
        # For M-RoPE: where each of a sequence's images ends, and how far it sets the later rotary positions back.
        self.has_mrope = spec.has_mrope
        self._rotary_shifts: dict[int, list[tuple[int, int]]] = {}
        self._borrowed_group: int | None = None  # this and the next are a draft model's
        self._last_token_id: int | None = None

    def for_draft_model(self, plan: PoolPlan, group: int, vocab_size: int) -> Self:
        """The same sequences, for a model whose own pool has a block of all its layers for each block of `group`."""
        view = copy.copy(self)
        view._plan, view._borrowed_group, view._last_token_id, view.has_mrope = plan, group, vocab_size - 1, False
        view.adapter_slots = np.zeros_like(self.adapter_slots)
        return view

    def update(self, step: Step) -> None:
        for index, join in enumerate(step.joins):
            self._join(join, step.joins[index - 1] if index else None)
        if step.forks:
            for seq_id, parent in step.forks:
                original = self.sequences[parent]
                self.sequences[seq_id] = replace(original, seq_id=seq_id, token_ids=list(original.token_ids))
                self._rotary_shifts[seq_id] = self._rotary_shifts[parent]
            pairs = np.array(step.forks).T
            for table in (
                self.block_tables,
                self.cross_tables,
                self.cross_lengths,
                self.score_ends,
                self.adapter_slots,
            ):
                table[pairs[0]] = table[pairs[1]]
            length = max(len(self.sequences[seq_id].token_ids) for seq_id, _ in step.forks)
            children, parents = upload(pairs, self.device)
            self.history[children, :length] = self.history[parents, :length]
        for seq_id, position, token in step.token_edits:
            self.sequences[seq_id].token_ids[position:] = [token]
        self.write(step.token_edits)
        for seq_id, entry, block in step.block_edits:
            self._entries[seq_id, entry] = block

    def has_adapters(self, seq_ids: Array) -> bool:
        return bool(self.adapter_slots[seq_ids].any())

    def write(self, edits: list[tuple[int, int, int]]) -> None:
        """Put each (seq_id, position, token) in the history."""
        if edits:
            seq_ids, positions, tokens = upload(np.array(edits, np.int32).T, self.device)
            self.history[seq_ids, positions] = tokens

    def write_sampled(self, seq_ids: Array, positions: Array, tokens: Tensor) -> None:
        self.history.view(-1).index_copy_(0, self.places(seq_ids, positions), tokens)

    def places(self, seq_ids: Array, positions: Array) -> Tensor:
        """Where these lie in the flattened history."""
        return upload(seq_ids.astype(np.int64) * self.history.shape[1] + positions, self.device)

    def tokens_at(self, places: Tensor) -> Tensor:
        tokens = self.history.view(-1).index_select(0, places)
        return tokens if self._last_token_id is None else tokens.clamp_(max=self._last_token_id)

    def visible_blocks(self, seq_ids: Array, starts: Array, ends: Array) -> Array:
        """[rows, groups, blocks]: the tables as layers follow them, for rows that compute these positions."""
        size, windows = self.block_size, self._plan.windows
        tables = self.block_tables[seq_ids, : math.ceil(ends.max() / size)].transpose(0, 2, 1)
        if self._borrowed_group is not None:
            ids = tables[:, self._borrowed_group, None]
            tables = np.maximum(ids * len(windows) - np.arange(len(windows), dtype=np.int32)[:, None], NULL_BLOCK)
        if len(windows) > 1 or windows[0]:
            tables = tables * self._plan.id_scales[:, None]
            firsts = np.where(windows, (starts[:, None] + 1 - windows) // size, 0)
            tables[np.arange(tables.shape[2]) < firsts[..., None]] = NULL_BLOCK  # these may be another's by now
        return tables

    def rotary_positions(self, seq_ids: Array, query_starts: Array, positions: Array) -> Array:
        """[tokens]. Within an image they go on as in text, and the image's own are worked out from them."""
        rotary = positions.copy()
        for row, seq_id in enumerate(seq_ids.tolist() if self.has_mrope else ()):
            for end, shift in self._rotary_shifts[seq_id]:
                first = query_starts[row]
                rotary[first + max(0, end - positions[first]) : query_starts[row + 1]] -= shift
        return rotary

    def _join(self, join: Join, before: Join | None) -> None:
        seq_id, params, prompt = join.seq_id, join.params, []
        if params is None:
            assert before is not None
            sibling = self.sequences[before.seq_id]
            params, prompt = sibling.params, sibling.token_ids[: join.prompt_length]
            self.history[seq_id, : len(prompt)] = self.history[sibling.seq_id, : len(prompt)]
        tokens = prompt + join.token_ids
        self.sequences[seq_id] = WorkerSequence(seq_id, tokens, join.prompt_length, params, join.index, join.score_from)
        self.history[seq_id, len(prompt) : len(tokens)] = upload(np.array(join.token_ids, np.int32), self.device)
        self._entries[seq_id, : len(join.blocks)] = join.blocks
        self.cross_tables[seq_id, : len(join.cross_blocks)] = join.cross_blocks
        self.cross_lengths[seq_id] = join.cross_length
        self.adapter_slots[seq_id] = join.adapter_slot
        self._rotary_shifts[seq_id] = [(end, rows * columns - max(rows, columns)) for end, rows, columns in join.images]
        self.score_ends[seq_id] = 0 if params.prompt_logprobs is None else join.prompt_length - 1
