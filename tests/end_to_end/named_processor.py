"""A logits processor that a worker imports by name."""


def only_even_ids(output_ids, logits):
    logits[1::2] = -float("inf")
    return logits
