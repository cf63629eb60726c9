"""The experts that each token took, for a trainer that repeats the choices.

They are kept on the device beside the KV, in the same slots. So whatever shares, copies or offloads a block does the
same with its tokens' experts, and they are always the ones from which that KV came. A step's result has those of its
sampled positions and, where the core asks, those of a prompt's earlier positions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet.core.protocol.messages import RoutedExpertsInfo
from tercet.core.protocol.steps import StepResult
from tercet.workers.step.rows import StepRows
from tercet.workers.step.sequence_table import SequenceTable
from tercet.workers.transfer import Array, download, upload


def token_bytes(info: RoutedExpertsInfo) -> int:
    return len(info.layers) * info.per_token * np.dtype(info.dtype).itemsize


class PendingExperts(NamedTuple):
    """On their way to the host."""

    info: RoutedExpertsInfo
    chosen: Tensor  # [tokens, layers with experts, per_token]: the sampled positions, and then each prompt
    prompt_lengths: dict[int, int]  # by row

    def add_to(self, result: StepResult) -> None:
        info = self.info
        chosen = np.zeros((len(self.chosen), info.num_layers, info.per_token), np.dtype(info.dtype).newbyteorder("<"))
        chosen[:, info.layers] = self.chosen.numpy()
        start = len(chosen) - sum(self.prompt_lengths.values())
        result.routed_experts = [token.tobytes() for token in chosen[:start]]
        for row, length in self.prompt_lengths.items():
            result.prompt_experts[row] = chosen[start : start + length].tobytes()
            start += length


class RoutedExpertsPool:
    def __init__(
        self, info: RoutedExpertsInfo, blocks: int, block_size: int, group: int, id_scale: int, device: torch.device
    ) -> None:
        """It follows the blocks of one `group` of layers without a window. `id_scale` is as in `PoolPlan`."""
        self.group = group
        self._info = info
        self._block_size = block_size
        self._id_scale = id_scale
        dtype = torch.uint8 if info.dtype == "uint8" else torch.int16  # torch cannot index uint16
        self.tensor = torch.empty(1, blocks, block_size, len(info.layers), info.per_token, dtype=dtype, device=device)
        self._by_slot = self.tensor.flatten(0, 2)

    def write(self, slots: Tensor, chosen: Sequence[Tensor]) -> None:
        """`slots` are the group's in a batch, and `chosen` has each layer's [tokens, per_token] experts."""
        slots = slots.long()
        if self._id_scale > 1:
            slots = slots // (self._id_scale * self._block_size) * self._block_size + slots % self._block_size
        self._by_slot.index_copy_(0, slots, torch.stack(list(chosen), dim=1).to(self.tensor.dtype))

    def copy_blocks(self, copies: Tensor, originals: Tensor) -> None:
        self.tensor[:, copies] = self.tensor[:, originals]

    def read(self, table: SequenceTable, rows: StepRows, prompt_rows: Sequence[int]) -> PendingExperts:
        """Of the sampled positions, and of all but the last token of these rows' prompts."""
        slots = [self._slots(table, rows.sampled_seq_ids, rows.sampled_positions - 1)]
        lengths = {}
        for row in prompt_rows:
            seq_id = int(rows.seq_ids[row])
            lengths[row] = table.sequences[seq_id].prompt_length - 1
            slots.append(self._slots(table, seq_id, np.arange(lengths[row])))
        chosen = self._by_slot.index_select(0, upload(np.concatenate(slots), self.tensor.device))
        return PendingExperts(self._info, download(chosen), lengths)

    def _slots(self, table: SequenceTable, seq_ids: Array | int, positions: Array) -> Array:
        entries, within = np.divmod(positions.astype(np.int64), self._block_size)
        return np.asarray(table.block_tables[seq_ids, entries, self.group].astype(np.int64) * self._block_size + within)
