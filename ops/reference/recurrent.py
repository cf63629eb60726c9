"""Operations that carry a state from one token of a sequence to the next."""

from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from tercet.ops.interface import (
    Activation,
    Recurrence,
    StateLayout,
)
from tercet.ops.reference.base import BaseOps
from tercet.ops.reference.rowwise import finished


class RecurrentOps(BaseOps):
    def convolve(
        self,
        x: Tensor,
        kernel: Tensor,
        bias: Tensor | None,
        state: Tensor,
        layout: StateLayout,
        activation: Activation | None = None,
    ) -> Tensor:
        """A causal convolution of each channel: [tokens, channels], with any stride between tokens -> the same.

        `kernel` is [taps, channels] float32, and its last tap multiplies the token's own input. `bias` is float32.
        `state` is [rows, taps - 1 + max_drafts, channels] float32, with any stride between rows: the latest inputs,
        oldest first, and then those of the drafts.
        """
        out = x.new_zeros(x.shape)
        before = len(kernel) - 1
        for first, end, row, accepted, drafts in _sequences(layout):
            inputs = torch.cat([state[row, : before + accepted], x[first:end].float()])
            sums = (inputs[accepted:].unfold(0, len(kernel), 1) * kernel.T).sum(-1)
            out[first:end] = finished(sums if bias is None else sums + bias, activation, False)
            state[row, : before + drafts] = inputs[-(before + drafts) :]
        return out

    def scan(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        steps: Tensor,
        betas: Tensor | None,
        recurrence: Recurrence,
        state: Tensor,
        layout: StateLayout,
        journal: Tensor | None = None,
    ) -> Tensor:
        """The gated delta rule or, without `betas`, Mamba 2, one token at a time -> [tokens, heads, value_size].

        `q` and `k` are [tokens, key_heads, key_size], `v` is [tokens, heads, value_size], and `steps` and `betas` are
        [tokens, heads], all with any stride between tokens. Neighbouring heads share a key head. `state` is
        [rows, heads, key_size, value_size] float32, with any stride between rows. The order of elements within its
        last two dimensions is the back end's own. Arithmetic is in float32.

        Drafts need a `journal`, [rows, heads, max_drafts, key_size + value_size + 1] float32. They leave the state as
        it is, and each gets an entry there with the key, update and decay that change the state if it is accepted.
        """
        q, k = (x.float().repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
        if betas is not None:
            q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
            q = q * q.shape[2] ** -0.5
        steps = F.softplus(steps.float() + recurrence.step_bias)
        decays = torch.exp(-recurrence.rates * steps)
        out = v.new_zeros(v.shape)
        for first, end, row, accepted, drafts in _sequences(layout):
            memory = state[row]
            first_draft = end - drafts
            for t in range(first - accepted, end):
                if t == first_draft:
                    memory = memory.clone()
                if t < first:
                    assert journal is not None
                    key, update, decay = journal[row, :, t - first + accepted].split([k.shape[2], v.shape[2], 1], 1)
                    memory *= decay[:, None]
                    memory += key[:, :, None] * update[:, None]
                    continue
                memory *= decays[t, :, None, None]
                if betas is None:
                    update = v[t] * steps[t, :, None]
                else:
                    update = (v[t] - (memory * k[t, :, :, None]).sum(1)) * betas[t, :, None].float().sigmoid()
                memory += k[t, :, :, None] * update[:, None]
                recalled = (memory * q[t, :, :, None]).sum(1)
                out[t] = recalled if recurrence.skip is None else recalled + recurrence.skip[:, None] * v[t]
                if t >= first_draft:
                    assert journal is not None
                    journal[row, :, t - first_draft] = torch.cat([k[t], update, decays[t, :, None]], 1)
        return out


def _sequences(layout: StateLayout) -> Iterator[tuple[int, int, int, int, int]]:
    """The first token, the end, the row, `accepted` and `drafts` of each sequence that has tokens and is no padding."""
    for index, (first, end) in enumerate(pairwise(layout.query_starts.tolist())):
        row = int(layout.rows[index])
        if not row or first == end:
            continue
        if layout.accepted is None or layout.drafts is None:
            yield first, end, row, 0, 0
        else:
            yield first, end, row, int(layout.accepted[index]), int(layout.drafts[index])
