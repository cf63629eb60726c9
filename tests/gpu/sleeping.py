"""Updates and sleep on the pretend card: an update captures nothing, and no graph from before a sleep is replayed."""

import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

from tercet.core.protocol.controls import Activity, Sleep, WakeUp
from tercet.ops.triton import TritonOps
from tercet.workers.models.fit import WeightSizes
from tercet.workers.weights.keeper import WeightKeeper
from tercet.workers.weights.objects import objects_in
from tests.checkpoints import tiny_checkpoint
from tests.gpu.pretend import Fault, PretendCard
from tests.gpu.scenarios import RANDOM, Worker, requests_for
from tests.heads import head_options
from tests.workers.weights.updates import version_of


def update_and_sleep(folder, **options):
    card, graphs = PretendCard(), []  # those that may be replayed

    def capture(ops, forward):
        replay = card._capture(forward)
        graphs.append(replay)

        def checked():
            if replay not in graphs:
                raise Fault("A graph is replayed whose addresses are out of date.")
            return replay()

        return checked

    def serve():
        worker.serve(requests_for(worker.info, [RANDOM] * 3), num_speculative_tokens=drafts)

    def device_bytes():
        storages = {tensor.untyped_storage() for tensor in objects_in(worker.runner, torch.Tensor) if tensor.is_meta}
        return sum(storage.nbytes() for storage in storages)

    drafts = options.get("num_speculative_tokens", 0)
    with card.plugged_in(), patch.object(TritonOps, "capture", capture), tempfile.TemporaryDirectory() as scratch:
        worker = Worker(folder, lambda _: card.step(), dtype="bfloat16", **options)
        keeper, captured = WeightKeeper(worker.runner), len(graphs)
        version = version_of(scratch, Path(folder))
        assert keeper.check(version) is None
        keeper.load(version)
        assert len(graphs) == captured > 0
        serve()
        on_host = WeightSizes(worker.info.weight_bytes, worker.runner.model.expert_layers).on_host
        on_card = worker.info.weight_bytes - on_host + worker.info.kv_bytes
        for level in (1, 2):
            awake, asleep = device_bytes(), Activity().after(Sleep(level))
            assert keeper.set_activity(asleep) is None
            given_back = (awake - device_bytes()) / on_card
            graphs.clear()
            assert keeper.set_activity(asleep.after(WakeUp(["weights"]))) is keeper.set_activity(Activity()) is None
            assert given_back > 0.9 and device_bytes() == awake, given_back
            serve()
    return f"an update kept all {captured} graphs; sleep gave back {given_back:.0%} of the weights and the cache"


def cases():
    for name in ("llama", "qwen3_next"):
        yield f"sleep: {name}", lambda name=name: update_and_sleep(tiny_checkpoint(name))
    yield "sleep: fp8", lambda: update_and_sleep(tiny_checkpoint("mixtral"), quantization="fp8")
    yield "sleep: experts on the host", lambda: update_and_sleep(tiny_checkpoint("mixtral"), n_cpu_moe=1)

    def with_head():
        folder, drafts, _ = head_options("eagle3")
        return update_and_sleep(folder, num_speculative_tokens=4, **drafts)

    yield "sleep: a head", with_head
