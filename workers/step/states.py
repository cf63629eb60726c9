"""Which tokens each row of recurrent state stands for.

A draft token does not change a state. What it would do is noted beside the state, in the same row, and the next step
begins by doing that for the drafts that were accepted. So a row serves any position from its state's to its last
draft's, and the position at which a step begins says how many were accepted.
"""

import numpy as np
import torch
from torch import Tensor

from tercet.core.protocol.steps import NULL_BLOCK
from tercet.workers.step.rows import StepRows
from tercet.workers.transfer import Array


class StatePositions:
    def __init__(self, num_states: int) -> None:
        # By row of the pool. The null row's stay 0.
        self._settled = np.zeros(1 + num_states, np.int32)  # the tokens that its state sums up
        self._drafts = np.zeros(1 + num_states, np.int32)  # those that are noted beside it

    @property
    def tensors(self) -> list[Tensor]:
        """Views, each [1, rows, 1], through which a row's position is offloaded with it."""
        return [torch.from_numpy(array).view(1, -1, 1) for array in (self._settled, self._drafts)]

    def copy(self, to: int, source: int) -> None:
        self._settled[to] = self._settled[source]
        self._drafts[to] = self._drafts[source]

    def advance(self, rows: StepRows) -> tuple[Array, Array]:
        """Note that the rows are being computed. Returns `accepted` and `drafts`, as in `StateLayout`."""
        noted = self._drafts[rows.state_rows]
        accepted = np.where(noted, rows.starts - self._settled[rows.state_rows], 0)
        assert ((accepted >= 0) & (accepted <= noted)).all(), "a recurrent state is not at its sequence's position"
        self.place(rows)
        return accepted, self._drafts[rows.state_rows]

    def place(self, rows: StepRows) -> None:
        """Note where the rows end. If the device shifted them, this is called again with their true positions."""
        drafts = np.where(rows.state_rows == NULL_BLOCK, 0, rows.drafts)
        self._settled[rows.state_rows] = rows.ends - drafts
        self._drafts[rows.state_rows] = drafts
