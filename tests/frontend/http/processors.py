"""Logits processors that the test servers offer by name. Their workers import this module."""

import time

MARK = "<unk>"
MARK_ID, EOS_ID = 3, 2
SAY, SLOW, NAP, FAIL = NAMES = [f"{__name__}:{name}" for name in ("say", "slow", "nap", "fail")]


def say(prompt_ids, output_ids, logits):
    """Generate what stands between the prompt's last two marks, and stop."""
    start, end = [at for at, token in enumerate(prompt_ids) if token == MARK_ID][-2:]
    script = [*prompt_ids[start + 1 : end], EOS_ID]
    logits[script[min(len(output_ids), len(script) - 1)]] += 1e4
    return logits


def slow(output_ids, logits):
    time.sleep(0.01)
    return logits


def nap(output_ids, logits):
    time.sleep(0.001)
    return logits


def fail(output_ids, logits):
    if len(output_ids) == 3:
        raise RuntimeError("no fourth token")
    return slow(output_ids, logits)
