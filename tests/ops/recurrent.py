"""What holds for the recurrent operations of every back end."""

import math

import torch

from tercet.ops import StateLayout

MAX_DRAFTS = 3
TOKENS = 12
# Each step of two sequences, as (accepted, tokens, drafts). The second's drafts come one at a time, as a draft model's.
STEPS = [
    [(0, 4, 3), (0, 2, 0)],
    [(3, 3, 2), (0, 1, 1)],
    [(0, 4, 3), (1, 1, 2)],
    [(0, 0, 0), (2, 1, 3)],
    [(1, 1, 0), (2, 2, 0)],
    [(0, 2, 1), (0, 2, 2)],
]


def check_drafts(run, inputs, states):
    """Drafts that are taken back leave the same bits as if they had never been.

    `run(*inputs, *states, layout)` is the operation. `inputs` have 3 * TOKENS tokens: those of two sequences, and wrong
    ones. `states` are their shapes, with room for MAX_DRAFTS.
    """
    device = inputs[0].device

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    def fresh():
        state, *journal = (torch.full((3, *shape), math.nan, device=device) for shape in states)
        state[1:] = 0
        return state, *journal

    def step(tokens, stored, starts, rows, accepted, drafts):
        given = [None if x is None else x[tokens] for x in inputs]
        return run(*given, *stored, StateLayout(ints(starts), ints(rows), ints(accepted), ints(drafts)))

    expected = step(list(range(2 * TOKENS)), fresh(), [0, TOKENS, 2 * TOKENS], [2, 1], [0, 0], [0, 0])
    stored = fresh()
    settled = [0, TOKENS]  # the next token that each state lacks
    for index, sequences in enumerate(STEPS):
        tokens, starts = [], [0]
        for sequence, (accepted, count, drafts) in enumerate(sequences):
            start = settled[sequence] + accepted
            settled[sequence] = start + count - drafts
            later = [each[sequence] for each in STEPS[index + 1 :] if each[sequence][1]]
            right_end = settled[sequence] + (later[0][0] if later else drafts)
            tokens += [at if at < right_end else 2 * TOKENS + at % TOKENS for at in range(start, start + count)]
            starts.append(len(tokens))
        accepted, _, drafts = ([*column, 0] for column in zip(*sequences, strict=True))
        tokens.append(2 * TOKENS)  # of padding
        out = step(tokens, stored, [*starts, len(tokens)], [2, 1, 0], accepted, drafts)
        right = [place for place, token in enumerate(tokens) if token < 2 * TOKENS]
        assert torch.equal(out[right], expected[[tokens[place] for place in right]]), index
        assert not out[-1].any() and all(each[0].isnan().all() for each in stored)
