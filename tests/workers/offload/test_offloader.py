"""The real scheduler, runner and offloader in one process, on tiny checkpoints."""

import resource
import shutil
import signal
import threading

import pytest
from msgspec.structs import replace

from tercet.core.config import EngineConfig
from tercet.core.protocol.controls import ResetPrefixCache
from tercet.core.protocol.steps import BLOCKS, CacheEntry, Offload, Step
from tercet.workers.offload import Offloader, fetcher, setup, start_offloader
from tercet.workers.offload.stores import MemoryStore
from tests import pooling_checkpoints
from tests.checkpoints import tiny_checkpoint
from tests.core.offloading import OffloadSimulation
from tests.core.simulation import request
from tests.gpu.scenarios import CHECKPOINTS, requests_for
from tests.helpers import wait_until
from tests.workers.loader.test_digests import flip
from tests.workers.step.test_runner import Worker, asked, prompts, restore_torch  # noqa: F401

SMALL = {"ops_backend": "cpu", "num_kv_blocks": 64, "max_num_seqs": 4, "skip_tokenizer_init": True}
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
(PROMPT,) = prompts([100])


class Engine(OffloadSimulation):
    """A new core, and a worker whose pools hold nothing of use."""

    def __init__(self, worker, store=None, **options):
        def start():
            if store is None:
                return start_offloader(worker.runner, worker.info, rank=0)
            return Offloader(worker.runner, store)

        super().__init__(worker.info, worker.restarted(), start_offloader=start, **options)


def worker_on(folder, family="llama", model=None, **options):
    offloading = {"kv_offloading_size": 0.1, "kv_offloading_dir": str(folder)}
    return Worker(family, model, **SMALL | offloading | options)


def cached_after(worker, each, expected, store=None):
    engine = Engine(worker, store)
    assert engine.run(each) == expected
    return engine.cached[each.id]


@pytest.mark.parametrize(
    "family", ["llama", "gemma4", "deepseek_v3", "qwen3_next", "granite", "lfm2", "t5", "qwen3_vl with images"]
)
def test_a_new_engine_gives_the_same_bits_from_the_folder(family, tmp_path):
    worker = worker_on(tmp_path, model=CHECKPOINTS[family]())
    each = asked(family, 0, PROMPT, **GREEDY)
    if "images" in family:
        each = requests_for(worker.info)[2]
    first = Engine(worker)
    expected = first.run(each)
    assert first.run(replace(each, id="warm"))["warm"] == expected[each.id]
    del expected["warm"]

    later = Engine(worker)
    assert later.run(each) == expected
    assert later.counts["offload_hits"] == first.cached["warm"] >= 48
    assert later.counts["encoder_runs"] == later.offload_counts.offload_saved_bytes == 0


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_a_chats_next_turn_goes_on_from_output_that_was_drafted(family, tmp_path):
    drafts = {"speculative_config": {"model": str(tiny_checkpoint(family))}, "num_speculative_tokens": 4}
    worker = worker_on(tmp_path, family, **drafts)
    heard = Engine(worker, **drafts).run(request(0, PROMPT, **GREEDY | {"max_tokens": 40}))
    turn = request(0, PROMPT + [token for token, _ in heard[0].tokens[0]], **GREEDY | {"max_tokens": 20})
    expected = worker.restarted().simulation().run(turn)

    worker.runner.proposer._is_filled[:] = True  # as other prompts would leave it
    later = Engine(worker, **drafts)
    assert later.run(turn) == expected
    assert later.cached[0] == 128
    assert later.counts["accepted_draft_tokens"] >= later.counts["draft_tokens"] - 4 > 0  # it drafts for itself


def test_blocks_of_8_bit_floats_return_to_a_cache_of_their_own_type_alone(tmp_path):
    worker, each = worker_on(tmp_path, kv_cache_dtype="fp8"), request(0, PROMPT, **GREEDY)
    assert cached_after(worker, each, Engine(worker).run(each)) == 96
    other = worker_on(tmp_path, kv_cache_dtype="fp8_e5m2")
    assert cached_after(other, each, other.simulation().run(each)) == 0


def test_a_cache_of_eight_bits_is_offloaded_as_it_is(tmp_path):
    worker, each = worker_on(tmp_path, kv_cache_dtype="fp8"), request(0, PROMPT, **GREEDY)
    assert cached_after(worker, each, Engine(worker).run(each)) == 96


def test_memory_gives_back_what_the_pool_has_evicted():
    worker = Worker("llama", **SMALL | {"num_kv_blocks": 8, "kv_offloading_size": 0.01})
    engine = Engine(worker)
    for key, ids in enumerate([PROMPT, PROMPT[::-1], PROMPT]):
        heard = engine.run(request(key, ids, **GREEDY))
    assert heard[2] == heard[0] and engine.cached[2] == 96 and engine.counts["offload_hits"] >= 80


def test_a_store_that_is_too_small_keeps_the_start_of_a_prompt(tmp_path):
    worker, each = worker_on(tmp_path), request(0, PROMPT, **GREEDY)
    block = worker.runner.model_runner.pools.kv[:, 0].nbytes
    store = MemoryStore(int(3.9 * block))
    assert cached_after(worker, each, Engine(worker, store).run(each), store) == 48


def test_the_identity_covers_weights_types_layouts_and_kernels(tmp_path, monkeypatch):
    def identity(model=None, rank=0, **options):
        return setup.identity(worker_on(tmp_path, model=model, **options).runner, rank)

    copy = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "copy")
    usual = identity()
    assert identity(str(copy), num_kv_blocks=32, max_num_seqs=2, enforce_eager=True, seed=3) == usual
    flip(copy / "model.safetensors", -5000)
    others = [identity(str(copy)), identity(rank=1)]
    changes = {"dtype": "float16", "block_size": 32, "ops_backend": "reference", "quantization": "int8"}
    changes["kv_cache_dtype"] = "fp8"
    changes["kv_cache_dtype"] = "fp8"
    others += [identity(**{name: value}) for name, value in changes.items()]
    others.append(identity(hf_overrides={"rms_norm_eps": 0.1}))
    runner = worker_on(tmp_path).runner
    monkeypatch.setattr(runner.ops, "variant", "another")
    others.append(setup.identity(runner, 0))
    monkeypatch.setattr(setup, "_code_digest", lambda: b"another release")
    others.append(identity())
    assert len({usual, *others}) == 1 + len(others)
    assert set(EngineConfig.__struct_fields__) >= setup.NEUTRAL_OPTIONS


def test_torn_files_shorten_the_hit_and_are_written_again(tmp_path):
    worker, each = worker_on(tmp_path), request(0, PROMPT, **GREEDY)
    expected = Engine(worker).run(each)
    by_use = sorted(tmp_path.rglob("*.kv"), key=lambda file: -file.stat().st_mtime_ns)  # the prompt's start first
    for file in by_use[2], by_use[4]:
        flip(file, 100)
    engine = Engine(worker)
    assert engine.run(each) == expected
    assert (engine.cached[0], engine.offload_counts.offload_failures) == (32, 2)
    assert cached_after(worker, each, expected) == 96


def test_a_full_disk_fails_no_request(tmp_path, caplog):
    worker, each = worker_on(tmp_path), request(0, PROMPT, **GREEDY)
    expected = worker.simulation().run(each)
    engine = Engine(worker)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))  # a write then fails halfway, as on a full disk
    try:
        heard = engine.run(each)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert heard == expected and engine.offload_counts.offload_failures >= 6
    assert [file.name for file in engine.offloader.store.folder.iterdir()] == ["ledger"]
    assert caplog.text.count("Cannot offload KV") == 1
    assert [cached_after(worker, each, expected) for _ in range(2)] == [0, 96]


class HungStore(MemoryStore):
    """One of its methods blocks until `go_on` is set."""

    def __init__(self):
        super().__init__(1 << 26)
        self.go_on, self.is_blocked = threading.Event(), threading.Event()

    def hang(self, name):
        method = getattr(self, name)

        def blocked(*arguments):
            self.is_blocked.set()
            self.go_on.wait()
            return method(*arguments)

        setattr(self, name, blocked)


@pytest.mark.parametrize("method", ["has", "read"])
def test_a_store_that_hangs_is_given_up_and_writes_nothing_late(method, tmp_path, monkeypatch):
    worker, each, store = worker_on(tmp_path), request(0, PROMPT, **GREEDY), HungStore()
    expected = Engine(worker, store).run(each)
    monkeypatch.setattr(fetcher, "PATIENCE_SECONDS", 0.2)
    store.hang(method)
    engine = Engine(worker, store)
    try:
        assert engine.run(each) == expected and engine.cached[0] == 0
        kv = worker.runner.model_runner.pools.kv.fill_(7)
    finally:
        store.go_on.set()
    wait_until(lambda: not engine.offloader._fetcher._is_hung())
    assert (kv == 7).all()


def test_steps_go_on_while_a_save_hangs(tmp_path):
    worker, each, store = worker_on(tmp_path), request(0, PROMPT, **GREEDY), HungStore()
    store.hang("write")
    engine = Engine(worker, store)
    engine.add(each)
    while not engine.heard[0].finished:
        engine.advance()
    assert store.is_blocked.wait(30) and not store._entries
    store.go_on.set()
    assert cached_after(worker, each, engine.run(), store) == 96


def test_a_copy_of_a_block_that_is_withdrawn_meanwhile_is_thrown_away(tmp_path):
    store = HungStore()
    store.hang("refresh")
    offloader = Offloader(worker_on(tmp_path).runner, store)
    entries = [CacheEntry(BLOCKS, bytes([block]), block) for block in (1, 2, 3)]
    offloader.obey(0, Offload(entries))
    assert store.is_blocked.wait(30)
    offloader.before_step(Step(withdrawn=[(BLOCKS, 1), (BLOCKS, 3)]))  # one has begun, and one has not
    store.go_on.set()
    wait_until(offloader.take_answers)
    assert list(store._entries) == [entries[1].key]


def test_a_reset_deletes_the_files_before_it_is_answered(tmp_path):
    worker, each, answers = worker_on(tmp_path), request(0, PROMPT, **GREEDY), []
    engine = Engine(worker)
    engine.run(each)
    engine.scheduler.controls.add(
        ResetPrefixCache(), lambda error: answers.append((error, list(tmp_path.rglob("*.kv"))))
    )
    while not answers:
        engine.advance()
    assert answers == [(None, [])]


def test_pairings_that_cannot_work_are_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="kv_offloading_dir needs kv_offloading_size"):
        EngineConfig(model="m", kv_offloading_dir="folder")
    with pytest.raises(ValueError, match=r"kv_offloading_size .* needs enable_prefix_caching"):
        EngineConfig(model="m", kv_offloading_size=1, enable_prefix_caching=False)
    (tmp_path / "file").touch()
    cases = {
        "Cannot use kv_offloading_dir": worker_on(tmp_path / "file"),
        "kv_offloading_size asks for 1,000,000.0 GiB": Worker("llama", **SMALL, kv_offloading_size=1e6),
        "no KV to offload": worker_on(tmp_path, model=pooling_checkpoints.CHECKPOINTS["every module"]()),
    }
    for message, worker in cases.items():
        with pytest.raises(ValueError, match=message):
            start_offloader(worker.runner, worker.info, rank=0)
