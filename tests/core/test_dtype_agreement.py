"""Cores and workers that start later, or on other machines, take the type that "auto" first came to."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tercet.core.client.ray_driver import RayDriver
from tercet.core.config import EngineConfig
from tercet.core.protocol import steps
from tercet.core.protocol.lifecycle import CoreArguments
from tercet.core.protocol.provenance import Provenance
from tercet.core.supervisor import Workers
from tercet.core.transport.processes import private_folder
from tests.core.scripted import make_info


def test_later_workers_are_told_the_type_of_the_first(monkeypatch):
    sent = []
    monkeypatch.setattr(Workers, "send", lambda _, message: sent.append(message))
    monkeypatch.setattr(Workers, "_spawn", lambda *_: None)
    provenance = Provenance()
    for generation in range(2):
        arguments = CoreArguments(EngineConfig(model="m"), private_folder(), 0, None, provenance)
        workers = Workers(arguments, generation)
        workers._register(b"worker", steps.Register(0))
        workers._note_ready(0, steps.Ready(make_info(), provenance=Provenance(dtype="float32")))
        provenance = workers.provenance
        workers.router.close()
        shutil.rmtree(arguments.folder)
    assert [load.config.dtype for load in sent] == ["auto", "float32"]


class Actor:
    """On a machine where "auto" is `auto`. It notes the type of each core that it starts."""

    def __init__(self, auto):
        self.auto, self.events = auto, []
        self.next_core = SimpleNamespace(remote=self._next_core)
        self.end_core = SimpleNamespace(remote=lambda: self.events.append("ended"))

    def _next_core(self, _, provenance):
        self.events.append(provenance.dtype or self.auto)
        return "endpoint", Provenance(dtype=self.events[-1])


@pytest.mark.parametrize(
    ("machines", "events"),
    [
        (["bfloat16", "bfloat16"], [["bfloat16"], ["bfloat16"]]),
        (["bfloat16", "float32"], [["bfloat16", "ended", "float32"], ["float32"]]),
    ],
)
def test_replicas_on_unlike_machines_agree(monkeypatch, machines, events):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(get=lambda result: result))
    with monkeypatch.context() as patch:  # the driver takes standard output for its reports
        patch.setattr("os.dup", lambda _: -1)
        patch.setattr("os.dup2", lambda *_: None)
        driver = RayDriver(EngineConfig(model="m", data_parallel_size=2), "")
    actors = [Actor(auto) for auto in machines]
    with ThreadPoolExecutor(2) as pool:
        cores = list(pool.map(driver._first_core, actors))
    assert [actor.events for actor in actors] == events
    assert {provenance.dtype for _, provenance in cores} == {events[0][-1]}
