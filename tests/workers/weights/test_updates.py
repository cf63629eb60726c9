"""New weights and sleep. The oracle is an engine that was started with those weights, and it must agree to the bit."""

import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tercet.checkpoints.snapshots import write_tensors
from tercet.core.protocol.controls import LoadWeights, Pause, ResetPrefixCache, Sleep, Unpause, WakeUp
from tercet.workers.weights.objects import objects_in
from tests.checkpoints import tiny_checkpoint
from tests.gpu.scenarios import adapter_styles
from tests.heads import head_options
from tests.workers.step.test_runner import restore_torch  # noqa: F401
from tests.workers.weights.engine import PROMPT, Engine
from tests.workers.weights.every_family import check
from tests.workers.weights.updates import version_of

NORM, TABLE = "model.norm.weight", "model.embed_tokens.weight"


@cache
def changed(original, dtype=torch.float32):
    folder = Path(shutil.copytree(original, f"{original}-changed-{dtype}"))
    generator = torch.Generator().manual_seed(0)
    tensors = load_file(folder / "model.safetensors")
    moved = {name: (x * (1 + torch.rand(x.shape, generator=generator))).to(dtype) for name, x in tensors.items()}
    save_file(moved, folder / "model.safetensors")
    return folder


@cache
def fresh_answer(folder, prompt=tuple(PROMPT), max_tokens=8):
    return Engine(folder).answer(prompt, max_tokens)


@pytest.fixture
def old():
    return Path(tiny_checkpoint("llama"))


@pytest.fixture
def new(old):
    return changed(old)


def test_a_folder_and_a_live_model_give_the_bits_of_a_fresh_start(tmp_path):
    """Mixtral's live names are not those of its files. `make test-updates` does this for every family."""
    assert not check(tiny_checkpoint("mixtral"), tmp_path)


def test_an_update_keeps_the_graphs_and_no_cached_block(old, new, tmp_path):
    engine = Engine(old)
    before, graphs = engine.answer(), engine.runner.model_runner.graphs
    assert engine.control(LoadWeights(version_of(tmp_path, new))) is None
    key = engine.ask()
    assert engine.tokens(key) == fresh_answer(new) != before
    assert (engine.cached[key], engine.versions) == (0, {key: [(0, "new")]})
    assert engine.runner.model_runner.graphs is graphs


def test_wider_weights_are_not_rounded_to_the_checkpoints_type(old, new, tmp_path):
    engine = Engine(changed(old, torch.bfloat16))
    engine.answer()
    engine.control(LoadWeights(version_of(tmp_path, new)))
    assert engine.answer() == fresh_answer(new)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"model.nrom.weight": torch.ones(64)}, "no tensor model.nrom.weight"),
        ({NORM: torch.ones(63)}, "has the shape [63]"),
        ({NORM: torch.ones(64, dtype=torch.int32)}, "float type"),
        ({"norm.weight": torch.ones(64)}, "given twice"),
    ],
)
def test_a_fault_in_one_tensor_changes_none_and_stops_no_request(old, new, tmp_path, fault, cause):
    engine = Engine(old)
    running = engine.ask()
    version = version_of(tmp_path, load_file(new / "model.safetensors") | fault)
    assert cause in engine.control(LoadWeights(version, "abort"))
    assert engine.tokens(running) == engine.answer() == fresh_answer(old)


def test_a_folder_of_another_config_is_refused(old, new, tmp_path):
    other = Path(shutil.copytree(new, tmp_path / "other"))
    (other / "config.json").write_text('{"rope_theta": 7.0}')
    assert "7.0 as its rope_theta" in Engine(old).control(LoadWeights(version_of(tmp_path, other)))


def test_subsets_add_up_also_in_a_new_worker_and_a_tied_table_has_two_names(old, new, tmp_path):
    tensors = load_file(new / "model.safetensors")
    mixed = Path(shutil.copytree(old, tmp_path / "mixed"))
    save_file(
        load_file(old / "model.safetensors") | {name: tensors[name] for name in (NORM, TABLE)},
        mixed / "model.safetensors",
    )
    engine = Engine(old)
    engine.control(LoadWeights(version_of(tmp_path, {NORM: tensors[NORM]}, {"lm_head.weight": tensors[TABLE]})))
    assert engine.answer() == fresh_answer(mixed)
    engine.crash()
    assert engine.answer() == fresh_answer(mixed)


def test_once_the_first_checkpoint_is_written_over_only_whole_updates_and_no_waking_can_do(old, new, tmp_path):
    own = Path(shutil.copytree(old, tmp_path / "own"))
    engine = Engine(own)
    shutil.copy(new / "model.safetensors", own)
    assert "has changed" in engine.control(LoadWeights(version_of(tmp_path, {NORM: torch.ones(64)})))
    engine.control(Sleep(2))
    assert "sleeps on" in engine.control(WakeUp())
    assert engine.scheduler.controls.activity.is_sleeping
    shutil.rmtree(own)
    assert engine.control(LoadWeights(version_of(tmp_path, new))) is engine.control(WakeUp()) is None
    assert engine.answer() == fresh_answer(new)


def test_random_weights_take_only_a_whole_update(old, new, tmp_path):
    engine = Engine(old, load_format="dummy")
    assert "must be complete" in engine.control(LoadWeights(version_of(tmp_path, {NORM: torch.ones(64)})))
    engine.control(LoadWeights(version_of(tmp_path, new)))
    assert engine.answer() == fresh_answer(new)


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
def test_the_mode_decides_what_becomes_of_a_running_request(old, new, tmp_path, mode):
    engine = Engine(old)
    running = engine.ask(max_tokens=20)
    engine.advance(4)
    engine.scheduler.controls.add(LoadWeights(version_of(tmp_path, new), mode), lambda _: None)
    engine.advance(6)
    later = engine.ask()
    tokens, whole = engine.tokens(running), fresh_answer(old, max_tokens=20)
    assert engine.tokens(later) == fresh_answer(new)
    if mode == "keep":
        ((count, _),) = engine.versions[running]
        prompt = (*PROMPT, *(token for token, _ in whole[:count]))
        assert 0 < count < 20 and tokens == whole[:count] + fresh_answer(new, prompt, 20 - count)
    else:
        assert running not in engine.versions and tokens == whole[: len(tokens)]
        assert engine.heard[running].endings[0][0] == {"abort": "abort", "wait": "length"}[mode]


@pytest.mark.parametrize("moves", range(6))
def test_a_worker_that_dies_at_any_point_of_an_update_comes_back_with_it(old, new, tmp_path, moves):
    engine, answers = Engine(old), []
    engine.ask(max_tokens=2)
    engine.advance()
    engine.scheduler.controls.add(LoadWeights(version_of(tmp_path, new)), answers.append)
    engine.advance(moves)
    engine.plan()
    engine.crash()
    engine.control(Unpause())  # which waits for its turn
    assert (engine.answer(), answers) == (fresh_answer(new), [None])


@pytest.mark.parametrize("in_folder", [False, True])
def test_no_offloaded_block_crosses_versions_but_sleep_keeps_them(old, new, tmp_path, in_folder):
    engine = Engine(old, kv_offloading_size=0.01, kv_offloading_dir=str(tmp_path) if in_folder else None)
    engine.answer()
    engine.control(Sleep(2)), engine.control(WakeUp())
    assert engine.tokens(key := engine.ask()) == fresh_answer(old) and engine.cached[key] == 48
    engine.control(LoadWeights(version_of(tmp_path, new)))
    assert engine.tokens(key := engine.ask()) == fresh_answer(new) and engine.cached[key] == 0


def test_a_dora_adapter_follows_its_base(old, new, tmp_path):
    adapter = adapter_styles(old)[2]["adapter"]
    engine = Engine(old, enable_lora=True)
    engine.answer(adapter=adapter)
    engine.control(LoadWeights(version_of(tmp_path, new)))
    assert engine.answer(adapter=adapter) == Engine(new, enable_lora=True).answer(adapter=adapter)


def test_an_mtp_head_takes_its_new_weights(tmp_path):
    folder, options, _ = head_options("qwen3_5")
    engine, fresh = (Engine(each, **options) for each in (folder, changed(Path(folder))))
    engine.answer()
    engine.control(LoadWeights(version_of(tmp_path, changed(Path(folder)))))
    ours, theirs = (objects_in(each.runner.proposer.head, torch.Tensor) for each in (engine, fresh))
    assert all(torch.equal(*pair) for pair in zip(ours, theirs, strict=True))
    assert engine.answer() == fresh.answer()


@pytest.mark.parametrize("level", [0, 1, 2])
def test_requests_that_are_kept_go_on_after_sleep_and_a_crash_in_it(level):
    folder = tiny_checkpoint("granite")
    engine = Engine(folder, speculative_config={"model": tiny_checkpoint("qwen3")}) if level == 2 else Engine(folder)
    running = engine.ask(max_tokens=20)
    engine.advance(3)
    engine.control(Sleep(level, "keep"))
    count = len(engine.heard[running].tokens[0])
    if level == 1:
        engine.crash()
    if level:
        engine.control(WakeUp(["weights"]))
    engine.advance(5)
    assert len(engine.heard[running].tokens[0]) == count
    engine.control(WakeUp(["kv_cache"]))
    assert engine.tokens(running) == fresh_answer(folder, max_tokens=20)


def test_level_two_discards_the_pages_of_the_weights_and_the_cache(old):
    engine = Engine(old)
    engine.answer()
    held = [engine.runner.model_runner.pools.kv, *(weight.data for weight in engine.runner.model.source.packed)]
    before = [int(tensor.count_nonzero()) for tensor in held]
    engine.control(Sleep(2))
    after = [int(tensor.count_nonzero()) for tensor in held]
    assert after[0] == 0 < before[0] and sum(after[1:]) < 0.1 * sum(before[1:])
    engine.control(WakeUp())
    assert engine.answer() == fresh_answer(old)


def test_a_pause_keeps_the_cache_if_asked_and_a_reset_may_take_running_requests(old):
    engine = Engine(old)
    engine.answer()
    for clear_cache, cached in ((False, 48), (True, 0)):
        engine.control(Pause("wait", clear_cache))
        key = engine.ask()
        engine.advance(3)
        assert key not in engine.cached
        engine.control(Unpause())
        assert engine.tokens(key) == fresh_answer(old) and engine.cached[key] == cached
    key = engine.ask()
    engine.advance(3)
    computed = engine.counts["prompt_tokens"]
    engine.control(ResetPrefixCache(reset_running_requests=True))
    assert engine.tokens(key) == fresh_answer(old) and engine.counts["prompt_tokens"] > computed + len(PROMPT)


def test_tensors_are_written_one_at_a_time_whatever_their_types_and_strides(tmp_path):
    given = {"odd": torch.ones(3, dtype=torch.bfloat16), "turned": torch.rand(3, 5).T, "scalar": torch.tensor(2.0)}
    given |= {f"{'long' * 200}{number}": torch.full([2], float(number)) for number in range(100)}

    def through_one_buffer():
        buffer = torch.empty(2)
        for name, tensor in given.items():
            yield name, buffer.copy_(tensor) if tensor.shape == buffer.shape else tensor

    (folder := tmp_path / "new").mkdir()
    (tmp_path / "0.safetensors").write_bytes(b"longer than what is written over it" * 5000)
    write_tensors(through_one_buffer(), folder, spare=tmp_path)
    found = {name: tensor for path in folder.iterdir() for name, tensor in load_file(path).items()}
    assert found.keys() == given.keys() and all(torch.equal(found[name], given[name]) for name in given)
