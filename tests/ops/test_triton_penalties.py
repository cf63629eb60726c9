"""The penalties' kernels against the reference, and the reference against their definition."""

import math

import torch

from tests.ops.test_triton import DEVICE, REFERENCE, kernels

VOCAB, LENGTH = 4200, 4500  # each more than one round of its kernel's programs
# seq_id, end, count, generated
SPANS = [(2, LENGTH, LENGTH, 700), (0, 40, 9, 9), (0, 41, 41, 0), (1, 1, 1, -3), (1, 300, 20, 5)]
# repetition, frequency, presence
AMOUNTS = [(1.3, 0.1, 0.4), (1, -0.5, 2), (0.7, 1, 1), (1, 0, 0), (2, 0, -1)]


def test_penalties_have_the_bits_of_the_reference():
    torch.manual_seed(0)
    history = torch.randint(VOCAB - 150, VOCAB, (3, LENGTH), dtype=torch.int32)
    history[0, 41:] = 2**30  # what lies past an end is never read
    history[2, 0] = 5  # the furthest token, which stands nowhere else
    logits = torch.randn(len(SPANS), VOCAB)
    logits[:, -2] = -math.inf

    defined = logits.double()
    for row, ((seq_id, end, count, generated), amounts) in enumerate(zip(SPANS, AMOUNTS, strict=True)):
        (scale, frequency, presence), recent = amounts, history[seq_id, end - count : end].flip(0).tolist()
        for token in set(recent):
            times = recent[: max(generated, 0)].count(token)
            defined[row, token] *= scale if defined[row, token] < 0 else 1 / scale
            defined[row, token] -= times * frequency + min(times, 1) * presence

    spans, amounts = torch.tensor(SPANS, dtype=torch.int32), torch.tensor(AMOUNTS)
    arguments = [tensor.to(DEVICE) for tensor in (history, spans, amounts)]
    expected, actual = logits.to(DEVICE, copy=True), logits.to(DEVICE, copy=True)
    REFERENCE.penalize(expected, *arguments, LENGTH)
    kernels().penalize(actual, *arguments, LENGTH)
    torch.testing.assert_close(expected.cpu(), defined.float())
    assert torch.equal(actual, expected)
