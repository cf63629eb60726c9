"""How a step with drafts is launched before the host has the verdict on the step before.

Where a sequence goes on depends on how many of its drafts were right. The host lays the step out as if none was. The
device counts the right ones itself, and *shifts* every position by that count. What is a sum of a position gets the
count added. For anything else, such as a slot or a sampler's noise, the host gives the value at every possible
position, and the device picks one.

Only drafting and the forward pass work this way. The host fetches the verdict while the device is busy with those, so
the sampler, and all that reaches a user, has true positions.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from tercet.workers.transfer import Array, upload


class Unfetched(NamedTuple):
    """What a step that is still running adds to the sequences of the next one."""

    sampled: set[int]  # the seq_ids that gain at least one token
    slack: Array  # by seq_id: its drafts in that step, which is the most that it can be shifted by
    accepted: Tensor | None  # by seq_id, int64: the right ones. None if there are no drafts.


class Shifts(NamedTuple):
    """Of some rows, or of some tokens."""

    slack: Array  # [items]
    counts: Tensor  # [items] int64

    def choices(self, positions: Array) -> Array:
        """[items, choices]: where each of these may turn out to be."""
        steps = np.arange(self.slack.max() + 1, dtype=np.int32)
        return np.asarray(positions[:, None] + np.minimum(steps, self.slack[:, None]))

    def pick(self, values: Array) -> Tensor:
        """[..., items], from the [..., items, choices] values at all `choices`."""
        index = self.counts.expand(values.shape[:-1]).unsqueeze(-1)
        return upload(values, self.counts.device).gather(-1, index).squeeze(-1)
