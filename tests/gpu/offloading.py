"""Offloading on the pretend card: every copy is made by another thread, on a side stream, through pinned memory."""

import contextlib
import random
import threading
from collections import Counter
from unittest.mock import patch

import torch
from torch import Tensor

from tercet.workers.offload import Offloader
from tercet.workers.offload.copier import Copier
from tercet.workers.offload.stores import MemoryStore
from tests.checkpoints import tiny_checkpoint
from tests.core.offloading import OffloadSimulation
from tests.core.simulation import request
from tests.gpu.pretend import PretendCard
from tests.gpu.scenarios import Worker


class PretendStream:
    current = threading.local()

    def __init__(self, device):
        self.has_work = False

    def synchronize(self):
        assert threading.current_thread() is not threading.main_thread(), "The step loop waits for a copy."
        self.has_work = False


@contextlib.contextmanager
def watched_copies(counts):
    """A fault in a copy's thread shows as a failure of its entry, and in the log."""
    pinned, one_at_a_time = [], threading.Lock()

    def pin(tensor):
        pinned.append(tensor)
        return tensor

    def watched(copy):
        def run(copier, entry):
            assert any(copier._buffer is tensor for tensor in pinned), "The buffer is not pinned."
            copier._stream.has_work = True
            with one_at_a_time, PretendCard() as card, card.step():  # a dispatch mode holds for one thread
                copy(copier, entry)
            assert PretendStream.current.stream is copier._stream, "The copy is on the steps' stream."
            assert not copier._stream.has_work, "The bytes are used before they have arrived."
            counts[copy.__name__] += card.counts["copies"]

        return run

    with (
        patch.object(Tensor, "pin_memory", pin),
        patch.object(torch.cuda, "Stream", PretendStream),
        patch.object(torch.cuda, "set_stream", lambda stream: setattr(PretendStream.current, "stream", stream)),
        patch.multiple(Copier, copy_in=watched(Copier.copy_in), copy_out=watched(Copier.copy_out)),
    ):
        yield


def save_and_load(family):
    card, store, counts = PretendCard(), MemoryStore(1 << 26), Counter()
    asked = request(0, random.Random(0).choices(range(6, 380), k=100), temperature=0, max_tokens=3, ignore_eos=True)
    with card.plugged_in(), watched_copies(counts):
        worker = Worker(tiny_checkpoint(family), lambda step: card.step(), dtype="bfloat16")
        for expected_hit in (0, 96):
            engine = OffloadSimulation(worker.info, worker, start_offloader=lambda: Offloader(worker.runner, store))
            engine.run(asked)
            assert (engine.cached[0], engine.offload_counts.offload_failures) == (expected_hit, 0)
    return f"{counts['copy_out']} copies out and {counts['copy_in']} in, all on side streams"


def cases():
    for family in ("llama", "gemma4", "qwen3_next"):
        yield f"offloading: {family}", lambda family=family: save_and_load(family)
