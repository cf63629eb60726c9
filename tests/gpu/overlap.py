"""For the dry run: how often the host waits before it launches a step with drafts, and what is replayed."""

from unittest.mock import patch

from tercet.workers.sampling import Sampler
from tercet.workers.step.model_runner import ModelRunner
from tests import heads
from tests.checkpoints import tiny_checkpoint
from tests.core.simulation import request
from tests.gpu.pretend import PretendCard
from tests.gpu.scenarios import RANDOM, Worker
from tests.workers.step.overlap import Overlapping

DRAFTS = {"num_speculative_tokens": 3}


def count_waits(model, speculation, *, overlaps):
    """Every download from the pretended card is zeros, so the host finds all drafts right."""
    card = PretendCard()
    with card.plugged_in():
        worker = Worker(model, None, dtype="bfloat16", speculative_config=speculation, **DRAFTS)
        simulation = Overlapping(worker.info, worker, lambda step: card.step(), **DRAFTS)
        styles = [{"temperature": 0}, RANDOM, RANDOM | {"top_p": 0.9}]
        simulation.add(
            *(request(key, [7] * 9, max_tokens=60, ignore_eos=True, **each) for key, each in enumerate(styles))
        )
        simulation.advance(3)  # the prompts
        with (
            patch.object(ModelRunner, "_inputs", side_effect=AssertionError("A pass is not replayed.")),
            patch.object(Sampler, "sample", side_effect=AssertionError("The sampler is not replayed.")),
        ):
            simulation.run()
    steps, waits = simulation.tally["steps"], simulation.tally["waits"]
    assert steps > 10 and simulation.counts["accepted_draft_tokens"]
    if overlaps:
        assert waits == 0 and simulation.tally["shifted"] > 10, simulation.tally
    else:
        assert waits > 10, simulation.tally
    return f"{waits} waits before {steps} steps with drafts, all replayed"


def with_draft_model(family):
    return count_waits(tiny_checkpoint(family), {"model": tiny_checkpoint("qwen3")}, overlaps=True)


def with_own_head(family):
    return count_waits(heads.with_mtp(family)[0], {"method": "mtp"}, overlaps=True)


def with_dflash(family):
    return count_waits(tiny_checkpoint(family), {"model": heads.dflash(family, version=2)[0]}, overlaps=True)


def cases():
    yield "overlap: a draft model", lambda: with_draft_model("gemma4")
    yield "overlap: a hybrid's MTP head", lambda: with_own_head("qwen3_5")
    yield "overlap: DFlash", lambda: with_dflash("qwen3")
    yield "overlap: suffix", lambda: count_waits(tiny_checkpoint("llama"), {"method": "suffix"}, overlaps=False)
