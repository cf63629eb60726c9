"""Changes that the fuzzers share: to a number, to a run of bytes or text, and to a nested value."""

BOUNDARIES = [0, 1, 2, 3, 5, 12, 32, 33, 127, 128, 255, 256, 4096, 65535, 65536, 2**20, 2**24, 2**27]
BOUNDARIES += [2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**40, 2**63 - 1, 2**63, 2**64 - 1]
INTEGERS = [*BOUNDARIES, -1, -2, -(2**31), -(2**63)]
FLOATS = [0.0, -0.0, 0.5, 1.0, -1.0, 2.0, 1e-40, 1e-6, 1e6, 3e38, float("inf"), float("-inf"), float("nan")]
TEXTS = ["", " ", "\0", "0", "a b c", "é▁\U0001f600", "{{", "%s{0}", "../x", "a" * 300, "a" * 100_000]


def damaged(rng, data):
    """Bytes or text, with its end cut off, or a stretch left out, doubled or moved."""
    start = rng.randint(0, len(data))
    end = start + rng.choice([1, 1, 2, 4, 8, 16, 64, 4096])
    before, stretch, after = data[:start], data[start:end], data[end:]
    return rng.choice([before, before + after, before + stretch + stretch + after, before + after + stretch])


def overwritten(rng, data):
    """Bytes of the same length, with a few others among them."""
    start = rng.randint(0, len(data))
    size = rng.choice([1, 1, 2, 4, 16])
    new = rng.choice([rng.randbytes(size), bytes(size), b"\xff" * size])
    return (data[:start] + new + data[start + size :])[: len(data)]


def any_value(rng):
    value = rng.choice(rng.choice([INTEGERS, FLOATS, TEXTS, [True, False]]))
    return rng.choice([value, value, value, [], [value], [value] * 4, [[value]]])


def mutated(rng, value, other=any_value):
    """A copy with one part changed: mostly to another value of its type, and else to what `other` draws."""
    if rng.random() < 0.15:
        return other(rng)
    match value:
        case bool():
            return not value
        case int():
            near = [it for it in (value - 1, value + 1, value * 2, value // 2) if min(INTEGERS) <= it <= max(INTEGERS)]
            return rng.choice(rng.choice([INTEGERS, near]))
        case float():
            return rng.choice(FLOATS)
        case str():
            return rng.choice([damaged(rng, value), rng.choice(TEXTS)])
        case bytes():
            return rng.choice([damaged, overwritten])(rng, value)
        case [_, *_] if rng.random() < 0.4:
            return damaged(rng, value)
        case [_, *_]:
            at = rng.randrange(len(value))
            return [*value[:at], mutated(rng, value[at], other), *value[at + 1 :]]
        case dict() if value:
            key = rng.choice(list(value))
            if rng.random() < 0.15:
                return {name: item for name, item in value.items() if name != key}
            return value | {key: mutated(rng, value[key], other)}
    return other(rng)
