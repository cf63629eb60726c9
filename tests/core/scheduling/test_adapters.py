"""More adapters than the workers hold, on the scripted worker."""

import random

import pytest
from msgspec.structs import replace

from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import Adapter
from tercet.core.protocol.steps import NO_ADAPTER
from tests.core.scripted import ScriptedWorker, make_info
from tests.core.simulation import Simulation, request

NAMED = Adapter("named", "folder", "its digest")
INFO = make_info(adapters=[NAMED], num_kv_blocks=24)


class AdaptedWorker(ScriptedWorker):
    """A prompt's first token says which adapter it asked for. Every row must find that one at its index."""

    def __init__(self):
        super().__init__(INFO)
        self.adapters, self.loads = {NO_ADAPTER: "4"}, []

    def restarted(self):
        return AdaptedWorker()

    def load_adapter(self, load):
        self.adapters[load.index] = load.adapter.digest
        self.loads.append(load.adapter.digest)
        return "It is broken." if load.adapter.digest == "9" else None

    def run(self, step):
        result = super().run(step)
        for sequence in map(self.sequences.get, step.seq_ids):
            assert self.adapters[sequence.join.adapter_index] == str(sequence.tokens[0]) or not sequence.tokens[0]
        return result


def asking(key, number, max_tokens=4, **more):
    """Adapter 4 is none."""
    adapter = None if number == 4 else Adapter("a", "path", str(number))
    return replace(request(key, [number] * 6, max_tokens=max_tokens, ignore_eos=True, **more), adapter=adapter)


def test_a_busy_adapter_starves_no_other_and_a_waiting_one_holds_up_nobody():
    simulation = Simulation(INFO, AdaptedWorker(), max_loras=1)
    simulation.add(asking("long", 5, 20))
    simulation.advance(3)
    simulation.add(asking("rare", 6), asking("plain", 4))
    for key in range(40):
        simulation.add(asking(key, 5))
        simulation.advance()
    simulation.run()
    assert simulation.finish_order[:3] == ["plain", "long", "rare"]
    assert simulation.worker.loads == ["5", "6", "5"]


@pytest.mark.parametrize("seed", range(20))
def test_every_request_ends_with_its_own_adapter(seed):
    rng = random.Random(seed)
    simulation, broken = Simulation(INFO, AdaptedWorker(), max_loras=rng.randint(1, 3)), set()
    for key in range(60):
        number = rng.choice([4, 5, 5, 6, 7, 8, 9])
        broken |= {key} if number == 9 else set()
        simulation.add(asking(key, number, rng.randint(1, 20), priority=rng.randint(0, 1), n=rng.randint(1, 2)))
        simulation.advance(rng.randint(0, 3))
        if rng.random() < 0.1:
            simulation.scheduler.abort("client", victim := rng.randint(0, key))
            simulation.listen()
            broken -= set() if simulation.heard[victim].error else {victim}
        if key in (20, 21, 40):
            simulation.crash()
    heard = simulation.run()
    assert {key for key in range(60) if heard[key].error} == broken
    assert simulation.scheduler.queues.resources[0].num_free == simulation.scheduler._config.max_loras


@pytest.mark.parametrize(
    ("info", "adapter", "message"),
    [
        (make_info(), NAMED, "Start it with enable_lora"),
        (INFO, Adapter("other"), "There is no adapter 'other'"),
        (INFO, Adapter("named", "elsewhere"), "needs its digest"),
    ],
)
def test_refusals(info, adapter, message):
    with pytest.raises(InvalidRequestError, match=message):
        Simulation(info).add(replace(asking(0, 4), adapter=adapter))
