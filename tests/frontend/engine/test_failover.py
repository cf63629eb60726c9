"""Scripted cores that die and return under one frontend."""

import random
import time

import pytest
from msgspec.structs import replace

from tercet import EngineError, GenerationError, QueueFullError, SamplingParams
from tercet.core.client.connection import NoAnswerError
from tercet.core.client.launchers import RunningCores
from tercet.core.protocol.controls import ResetPrefixCache
from tercet.core.protocol.messages import Adapter, Resume, SampleSoFar
from tercet.frontend.engine import backlog, replicas
from tercet.frontend.engine.handle import Engine
from tercet.frontend.http.metrics import ServerMetrics
from tests.frontend.scripted import ScriptedCore, engine_info, tokenizer_named
from tests.helpers import wait_until

TOKENIZER = tokenizer_named("tiny")
A, B, STOP = TOKENIZER.convert_tokens_to_ids(["a", "b", "#"])
INFO = engine_info(TOKENIZER)


class Cluster:
    def __init__(self):
        self.infos, self.cores, self.engine = {}, {}, None  # a core answers if it has an info

    def connect(self, endpoint, after_outputs, on_end, **_):
        if (info := self.infos.get(int(endpoint))) is None:
            time.sleep(0.005)
            raise NoAnswerError("No core answered.")
        self.cores[int(endpoint)] = ScriptedCore(info, after_outputs, on_end)
        return self.cores[int(endpoint)]

    def start(self, *infos, seed=None, **traits):
        self.infos, launcher = dict(enumerate(infos)), RunningCores(list(map(str, range(len(infos)))))
        vars(launcher).update(traits)
        self.engine = Engine(replicas.Replicas(launcher, seed=seed), TOKENIZER, None, False)

    def submit(self, **params):
        return self.engine.submit(self.engine.prepare("Hello", SamplingParams(**params)))

    def states(self):
        return [replica.state for replica in self.engine.stats().result().replicas]

    def kill(self, number):
        self.infos[number] = None
        self.cores[number].die()
        wait_until(lambda: not self.engine._replicas._all[number].load)
        self.engine._replicas.backlog.review()  # which waits for the handover to end

    def revive(self, number):
        self.infos[number] = INFO
        wait_until(lambda: self.states()[number] == "ready")


@pytest.fixture
def cluster(monkeypatch):
    cluster = Cluster()
    monkeypatch.setattr(replicas, "Connection", cluster.connect)
    for name in ("GRACE_SECONDS", "RETRY_SECONDS", "REVIEW_SECONDS"):
        monkeypatch.setattr(replicas, name, 0.01)
    yield cluster
    if cluster.engine is not None:
        cluster.engine.close()


def test_another_core_gets_the_seed_and_the_samples_that_go_on(cluster):
    cluster.start(INFO, INFO, seed=7)
    stream, (first, second) = cluster.submit(n=3, stop="#"), (cluster.cores[0], cluster.cores[1])
    first.emit([A, A], index=0)
    first.emit([B, STOP], index=1)
    stream.on_sampler_state(0, 2.5)
    cluster.kill(0)
    (before,), (after,) = first.requests, second.requests
    assert after.params == before.params and before.params.seed == random.Random(7).getrandbits(63)
    assert after.resume == Resume([SampleSoFar(0, [A, A], 2.5), SampleSoFar(2, [])])
    assert after.priority < before.priority
    second.emit([B], index=0)
    second.finish()
    assert [output.text for output in stream.result().outputs] == ["aab", "b", ""]


def test_requests_for_one_adapter_stay_together(cluster):
    cluster.start(*[replace(INFO, adapters=[Adapter(name, f"/{place}", name) for name in "xy"]) for place in "ab"])
    prepared = [cluster.engine.prepare("Hi", SamplingParams(), lora_request=name) for name in "xxyxyy"]
    assert [cluster.engine.submit(each).replica for each in prepared] == [0, 0, 1, 0, 1, 1]


def test_a_chat_stays_at_a_busy_replica_that_alone_has_it(cluster):
    cluster.start(INFO, INFO)
    chat = cluster.engine.prepare([A] * 64, SamplingParams())
    for _ in range(20):
        cluster.submit()
    assert [cluster.engine.submit(chat).replica for _ in range(12)] == [0] * 10 + [1] * 2


def test_requests_that_were_ending_do_not_move(cluster):
    cluster.start(INFO, None)
    aborted, stopped = cluster.submit(), cluster.submit(stop="#")
    aborted.abort()
    cluster.cores[0].emit([A, STOP], request=1)
    cluster.kill(0)
    assert [stream.result().outputs[0].finish_reason for stream in (aborted, stopped)] == ["abort", "stop"]


def test_a_core_that_returns_is_used_again_and_its_counts_go_on(cluster):
    cluster.start(INFO, INFO)
    cluster.engine.subscribe(lambda _: None)
    cluster.submit(), cluster.submit()
    assert cluster.engine.stats().result().total.generated_tokens == 2
    cluster.kill(0)
    assert cluster.states() == ["down", "ready"] and cluster.engine.has_ready_replica and not cluster.engine.error
    text = ServerMetrics().render({"m": cluster.engine.stats().result().replicas}).decode()
    for line in ('replica_ready{engine="0",model_name="m"} 0', 'num_requests_running{engine="1",model_name="m"} 2'):
        assert f"tercet:{line}.0" in text
    cluster.revive(0)
    assert cluster.submit().replica == 0 and cluster.cores[0].subscribers
    stats = cluster.engine.stats().result()
    assert [(each.losses, each.total.generated_tokens) for each in stats.replicas] == [(1, 2), (0, 2)]


def test_requests_wait_for_a_core_but_not_without_limit(cluster):
    cluster.start(*[replace(INFO, max_queued_requests=2)] * 2, patience=0.5)
    cluster.kill(0), cluster.kill(1)
    wait_until(lambda: [each.losses for each in cluster.engine.stats().result().replicas] == [1, 1])
    waiting, aborted, excess = cluster.submit(), cluster.submit(), cluster.submit()
    aborted.abort()
    assert isinstance(excess.error, QueueFullError) and aborted.done and not waiting.done
    with pytest.raises(EngineError, match=r"none has returned in 0\.5 s"):
        waiting.result()
    assert isinstance(cluster.submit().error, EngineError)
    cluster.revive(1)
    assert not cluster.submit().done and len(cluster.cores[1].open) == 1


def test_a_moved_request_waits_out_a_queue_that_others_have_filled(cluster):
    cluster.start(INFO, INFO)
    stream = cluster.submit()
    cluster.kill(0)
    cluster.cores[1].finish(QueueFullError("full"))
    wait_until(lambda: cluster.cores[1].open)
    assert not stream.done


def test_a_request_moves_only_so_often(cluster):
    cluster.start(INFO, restarts=True)
    first = cluster.submit()
    for losses in range(backlog.MAX_LOSSES):
        wait_until(lambda: cluster.cores[0].open)
        if losses == 1:
            later = cluster.submit()
        assert not first.done
        cluster.kill(0), cluster.revive(0)
    with pytest.raises(GenerationError, match="8 cores were lost"):
        first.result()
    wait_until(lambda: list(cluster.cores[0].open) == [1])
    assert not later.done


def test_a_control_waits_for_every_core_that_is_up(cluster):
    cluster.start(INFO, INFO, None)
    done = cluster.engine._replicas.control(ResetPrefixCache())
    cluster.cores[0].controls[0].set_exception(EngineError("It has died."))
    assert not done.done()
    cluster.cores[1].controls[0].set_result(None)
    assert "died" in str(done.exception(0))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_digest": "other"}, "weights or its config"),
        ({"dtype": "float16"}, "its dtype is float16"),
        ({"adapters": []}, "its adapters"),
    ],
)
def test_a_core_with_another_model_is_refused_at_the_start_and_on_its_return(cluster, caplog, change, cause):
    with pytest.raises(EngineError, match=cause):
        cluster.start(INFO, replace(INFO, **change))
    cluster.start(INFO, replace(INFO, model="a copy", max_model_len=100))
    assert cluster.engine.info.max_model_len == 100
    cluster.kill(1)
    cluster.infos[1] = replace(INFO, **change)
    wait_until(lambda: cause in caplog.text)
    assert cluster.states() == ["ready", "down"]
