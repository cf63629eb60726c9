"""Traffic to four models of one server that has room for three, while they are unloaded, updated and killed.

`python -m tests.soak_models [REQUESTS ROUNDS]` runs it. Two of the models have one checkpoint and one folder of
offloaded KV, and only one of those sleeps and takes new weights. Two others take turns in the third place. Every output
is compared with that of an undisturbed engine that has the weights which the reply names.
"""

import contextlib
import itertools
import json
import os
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file

from tercet import LLM, SamplingParams
from tests import forks
from tests.checkpoints import tiny_checkpoint
from tests.combinations import with_other_weights
from tests.frontend.http.servers import server_process
from tests.frontend.training.sender import Sender, build_stand_in
from tests.helpers import cores, is_gone, wait_until, workers
from tests.soak import EVERY_FEATURE, SIZES, calling, draw_cases

GENERATE = "/inference/v1/generate"
CALLERS = 6  # for each of the two models that stay
VISIT = 8  # requests in a row to one visitor
PATIENCE = 120  # seconds


def undisturbed(cases, **options):
    with LLM(device="cpu", enable_prefix_caching=False, num_kv_blocks=64, **options) as llm:
        if options.get("convert") == "embed":
            return [llm.embed([ids])[0].outputs.embedding for ids, _ in cases]
        results = [llm.generate([ids], SamplingParams(**params))[0] for ids, params in cases]
    return [[output.token_ids for output in result.outputs] for result in results]


class ModelsSoak:
    def __init__(self, server, sender, checkpoints, cases, expected):
        """The version N of "trained" has the weights of `checkpoints[N % 2]`, and `expected` is by name and N % 2."""
        self.server, self.sender, self.checkpoints = server, sender, checkpoints
        self.cases, self.expected = cases, expected
        self.done, self.events = Counter(), Counter()
        self.version = 0
        self.visits = itertools.cycle(["visitor"] * VISIT + ["embedder"] * VISIT)

    def ask(self, name, rng):
        case = rng.randrange(len(self.cases))
        ids, params = self.cases[case]
        if name == "embedder":
            (found,) = self.server.ok("/v1/embeddings", model=name, input=ids)["data"]
            assert found["embedding"] == self.expected[name, 0][case]
        elif rng.random() < 0.1:
            with self.server.open("/v1/completions", model=name, prompt=ids, stream=True, **params):
                time.sleep(rng.random() / 50)
            return
        else:
            oldest = self.version if name == "trained" else 0
            choices = self.server.ok(GENERATE, model=name, token_ids=ids, sampling_params=params)["choices"]
            (version,) = {int(span["version"]) for choice in choices for span in choice["weight_versions"]}
            assert version >= oldest and (name == "trained" or version == 0)
            assert [choice["token_ids"] for choice in choices] == self.expected[name, version % 2][case], (name, case)
        self.done[name] += 1

    def visit(self, rng):
        self.ask(next(self.visits), rng)

    def count(self, metric, name):
        families = text_string_to_metric_families(self.server.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"tercet:{metric}"]
        return int(sum(sample.value for sample in samples if sample.labels["model_name"] == name))

    def core_of(self, name):
        (replica,) = self.server.get(f"/stats?model={name}").json()["replicas"]
        path = replica["endpoint"].removeprefix("ipc://")
        for core in cores(self.server.process.pid):
            with contextlib.suppress(psutil.Error):  # a visitor's may end meanwhile
                if path in (link.laddr for link in core.net_connections("unix")):
                    return core
        raise AssertionError(f"{name} has no core")

    def kill(self, name, victim):
        metric = {"core": "replica_losses_total", "worker": "worker_restarts_total"}[victim]
        before, core = self.count(metric, name), self.core_of(name)
        (core if victim == "core" else workers(core)[0]).kill()
        wait_until(lambda: self.count(metric, name) == before + 1, PATIENCE)
        self.events[f"kills of a {victim}"] += 1

    def reload_the_twin(self):
        before, core = self.count("model_loads_total", "twin"), self.core_of("twin")
        self.server.ok("/models/unload", model="twin")
        wait_until(lambda: is_gone(core) and self.count("model_loads_total", "twin") > before, PATIENCE)
        self.events["unloads"] += 1

    def update(self):
        tensors = load_file(Path(self.checkpoints[(self.version + 1) % 2], "model.safetensors"))
        self.server.ok("/start_weight_update?model=trained")
        assert self.sender.send(tensors).status_code == 200
        assert self.server.ok("/finish_weight_update?model=trained")["weight_version"] == str(self.version + 1)
        self.version += 1
        self.events["updates"] += 1

    def sleep(self, meanwhile):
        self.server.ok("/sleep?model=trained&level=2&mode=keep")
        meanwhile()
        goal = self.done["twin"] + 2 * CALLERS
        wait_until(lambda: self.done["twin"] >= goal, PATIENCE)
        asleep = [self.server.get(f"/is_sleeping?model={name}").json()["is_sleeping"] for name in ("trained", "twin")]
        assert asleep == [True, False]
        self.server.ok("/wake_up?model=trained")
        self.events["sleeps"] += 1

    def storm(self, requests, rounds):
        """Before and after each disturbance, both models that stay answer their share of the requests."""
        disturbances = rounds * [
            self.update,
            partial(self.kill, "trained", "core"),
            partial(self.kill, "twin", "worker"),
            partial(self.sleep, self.reload_the_twin),
            partial(self.kill, "twin", "core"),
            partial(self.sleep, partial(self.kill, "trained", "worker")),
        ]
        share = max(requests // (len(disturbances) + 1) // 2, 2 * CALLERS)
        calls = [self.visit, *[partial(self.ask, "trained"), partial(self.ask, "twin")] * CALLERS]
        with calling(calls, seed=0) as wait_for:

            def answer(**counts):
                goal = self.done + Counter(counts)
                wait_for(lambda: self.done >= goal, PATIENCE)

            for disturb in disturbances:
                answer(trained=share, twin=share)
                disturb()
            answer(trained=share, twin=share, visitor=1, embedder=1)

        def is_at_rest():
            loaded = self.server.stats()["models"].values()
            is_busy = any(stats["used_blocks"] + stats["running"] + stats["waiting"] for stats in loaded)
            return not is_busy and len(cores(self.server.process.pid)) == len(loaded) == 3

        wait_until(is_at_rest)


def soak_models(requests, rounds, folder):
    hybrid, cases = tiny_checkpoint("qwen3_5"), draw_cases(24)
    checkpoints = hybrid, with_other_weights(hybrid, folder / "other")
    visitor, embedder = {"model": tiny_checkpoint("gpt2")}, {"model": tiny_checkpoint("llama"), "convert": "embed"}
    expected = {("visitor", 0): undisturbed(cases, **visitor), ("embedder", 0): undisturbed(cases, **embedder)}
    for number, checkpoint in enumerate(checkpoints):
        expected["trained", number] = undisturbed(cases, model=checkpoint, kv_cache_dtype="fp8")
    expected["twin", 0] = expected["trained", 0]
    assert expected["trained", 0] != expected["trained", 1]

    staying = EVERY_FEATURE | SIZES | {"model": hybrid, "kv_offloading_dir": str(folder / "kv"), "keep_alive": -1}
    staying["num_kv_blocks"] = 24  # as these have fewer callers
    models = {"trained": staying, "twin": staying, "visitor": visitor, "embedder": embedder}
    (config := folder / "models.yaml").write_text(json.dumps({"models": models}))
    flags = ["--config", config, "--device", "cpu", "--models-max", "3", "--disable-log-stats"]
    flags += ["--enable-training-routes", "--weight-transfer-config", '{"backend": "nccl"}']
    os.environ["TERCET_NCCL_LIBRARY"] = build_stand_in(folder)
    with server_process(folder / "log", *flags) as server:
        server.timeout = PATIENCE
        sender = Sender(server, folder, buffer_bytes=1 << 16, model="trained")
        run = ModelsSoak(server, sender, checkpoints, cases, expected)
        run.storm(requests, rounds)
        loads = {name: run.count("model_loads_total", name) for name in models}
        preemptions = {name: run.count("num_preemptions_total", name) for name in ("trained", "twin")}
        family = psutil.Process(server.process.pid).children(recursive=True)
    wait_until(lambda: all(map(is_gone, family)))
    assert "Traceback" not in server.log.read_text(), server.log.read_text()
    assert loads["trained"] == 1 and all(preemptions.values()), (loads, preemptions)
    print(f"{run.done.total()} outputs compared {dict(run.done)}, {dict(run.events)}")
    print(f"Loads {loads}, preemptions {preemptions}")


if __name__ == "__main__":
    forks.install()
    with tempfile.TemporaryDirectory() as name:
        soak_models(*map(int, sys.argv[1:] or (1500, 3)), Path(name))
