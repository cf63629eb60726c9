"""Drafts from a sequence's own text, and from earlier answers."""

import random
from functools import cache
from types import SimpleNamespace

import pytest

from tercet.core.config import EngineConfig
from tercet.core.protocol.controls import ResetPrefixCache
from tercet.core.protocol.steps import Step
from tercet.workers.step.answers import AnswerStore
from tercet.workers.step.lookup import lookup_proposer
from tests.core.simulation import request
from tests.workers.step.test_drafts import STYLES, cramped_run, requests
from tests.workers.step.test_runner import Worker, prompts, restore_torch  # noqa: F401

SUFFIX = {"speculative_config": {"method": "suffix"}}
COUNTING = list(range(100, 140))


def guess(tokens, answers=(), **settings):
    """With room for six tokens, and under the salt "ours"."""
    proposer, written = lookup_proposer(EngineConfig(model="m", speculative_config=settings).speculation), []
    proposer.allocate(SimpleNamespace(sequences={0: SimpleNamespace(token_ids=tokens)}, write=written.extend), 0, 1, [])
    proposer.observe(Step(joins=[SimpleNamespace(seq_id=0, salt=b"ours")], answers=list(answers)), None)
    assert proposer.propose([0], [6], None).lengths == [len(written)]
    assert [edit[:2] for edit in written] == [(0, len(tokens) + offset) for offset in range(len(written))]
    return [token for _, _, token in written]


@pytest.mark.parametrize(
    ("lookup", "tokens", "draft"),
    [
        ((3, 16), [1, 2, 3, 4, 5, 6, 1, 2, 3], [4, 5]),
        ((3, 16), [1, 2, 3, 4, 5, 6, 2, 3], []),
        ((2, 2), [1, 2, 3, 4, 5, 6, 2, 3], [4, 5, 6, 2, 3, 4]),
        ((1, 4), [7, 1, 2, 8, 9, 2, 5, 1, 2], [8, 9, 2, 5]),  # the longest match, and not the latest
        ((3, 16), [70_000] * 6, [70_000] * 6),
        ((3, 16), [1, 1], []),
    ],
)
def test_what_ngram_guesses(lookup, tokens, draft):
    assert guess(tokens, method="ngram", prompt_lookup_min=lookup[0], prompt_lookup_max=lookup[1]) == draft


@pytest.mark.parametrize(
    ("tokens", "answers", "settings", "draft"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 1, 2, 3], [], {}, [4, 5, 6]),  # a token for each that matches
        ([1, 2, 3, 4, 5, 6, 7, 1, 2, 3], [], {"max_spec_factor": 0.5}, [4]),
        ([1, 2, 3, 4, 9, 1, 2, 3, 5, 8, 1, 2, 6, 7, 1, 2], [], {}, [3, 5]),  # the majority, and then the latest
        ([1, 2, 3, 4, 9, 1, 2, 3, 5, 8, 1, 2, 6, 7, 1, 2], [], {"min_token_prob": 0.5}, [3]),
        (COUNTING[:9], [COUNTING], {}, COUNTING[9:15]),
        (COUNTING[:9], [COUNTING], {"max_tree_depth": 8}, COUNTING[9:13]),
        (COUNTING[:9], [COUNTING[:11]], {}, COUNTING[9:11]),  # never on into another answer
        (COUNTING[:9], [COUNTING], {"max_cached_requests": 0}, []),
        (COUNTING[:9], [COUNTING, [1, 2, 3]], {"max_cached_requests": 1}, []),
        ([2, 3, 9, 1, 2, 3], [[1, 2, 3, 4]], {}, [4]),  # the longest match, wherever it is
        ([0, 1, 2, 3, 9, 0, 1, 2, 3], [[1, 2, 3, 4]], {}, [9, 0, 1, 2]),
        ([1, 2, 3, 4], [[1, 2, 3, 4, 5], *[[3, 4, 6]] * 40], {}, [5]),  # behind many shorter ones
        ([0xD800, 0xDC00], [[0xD800, 0xDC00, 250_000]], {}, [250_000]),  # as characters, these are surrogates
    ],
)
def test_what_suffix_guesses(tokens, answers, settings, draft):
    settings = {f"suffix_decoding_{name}": value for name, value in settings.items()}
    assert guess(tokens, [(b"ours", answer) for answer in answers], method="suffix", **settings) == draft


def test_the_store_keeps_the_latest_answers_that_fit_and_never_shows_another_salts():
    """It is so small that hashes collide all the time."""
    rng, store, added = random.Random(0), AnswerStore(max_answers=5, capacity=64), []
    for _ in range(300):
        salt, text = rng.choice([b"a", b"b"]), "".join(rng.choices("tuvwxyz", k=rng.choice([3, 9, 30, 90])))
        store.add(salt, text)
        added = [*added, (salt, text[-64:])][-5:]
        while sum(len(each) for _, each in added) > 64:
            del added[0]
        assert (text[-64:], len(text[-64:]) - 1) in store.candidates(salt, text[:-1])
        for other in (b"a", b"b"):
            assert all((other, answer) in added for answer, _ in store.candidates(other, text[:-1]))
        assert sum(owner is not None for owner in store._owners) == sum(len(each) for _, each in added)


@cache
def suffix_worker(family):
    return Worker(family, ops_backend="cpu", **SUFFIX)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_an_answer_is_drafted_from_an_earlier_one_with_the_same_salt_only(family):
    worker, (ids,) = suffix_worker(family), prompts([9])
    worker.forget_images = worker.runner.forget_cached
    simulation = worker.simulation(**SUFFIX)

    def asked(key, salt):
        return request(key, ids, cache_salt=salt, temperature=2, seed=0, max_tokens=40, ignore_eos=True)

    def accepted(key, salt):
        simulation.counts.clear()
        assert simulation.run(asked(key, salt))[key] == plain
        return simulation.counts["accepted_draft_tokens"]

    plain = worker.simulation().run(asked(0, "ours"))[0]
    assert accepted(1, "ours") == accepted(2, "theirs") == accepted(3, "") == 0
    assert accepted(4, "ours") > 25
    simulation.scheduler.controls.add(ResetPrefixCache(), lambda error: None)
    assert accepted(5, "ours") == 0


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_suffix_drafts_change_no_bit_after_preemption_or_a_crash(family):
    worker, asked = suffix_worker(family), requests(STYLES)
    plain, drafting = worker.simulation().run(*asked), worker.simulation(**SUFFIX)
    assert drafting.run(*asked) == plain
    again = cramped_run(worker, asked)  # with the answers of the run before
    assert again.heard == plain and again.counts["accepted_draft_tokens"] > drafting.counts["accepted_draft_tokens"]
    worker.runner.sampler.constraints.close()
    worker.runner.forget_cached()


def test_an_answer_that_a_stop_string_aborts_is_kept_and_other_methods_send_none():
    for options, kept in ((SUFFIX, 1), ({"num_speculative_tokens": 2}, 0)):
        simulation = suffix_worker("llama").simulation(**options)
        simulation.add(request(0, [7], temperature=2, seed=0, max_tokens=40, ignore_eos=True))
        simulation.advance(9)
        simulation.scheduler.abort("client", 0)
        answer = [token for token, _ in simulation.run(request(1, [8], max_tokens=1))[0].tokens[0]]
        assert [ids for step in simulation.steps for _, ids in step.answers] == [answer] * kept


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"method": "suffix", "model": "m"}, "model"),
        ({"method": "suffix", "prompt_lookup_max": 4}, "go with the method 'ngram'"),
        ({"method": "ngram", "suffix_decoding_max_tree_depth": 8}, "go with the method 'suffix'"),
        ({"method": "suffix", "suffix_decoding_min_token_prob": 2}, "suffix_decoding_min_token_prob"),
        ({"method": "suffix", "suffix_decoding_max_spec_factor": 0.01}, "leave no room for a draft"),
    ],
)
def test_bad_settings_are_refused(config, cause):
    with pytest.raises(ValueError, match=cause):
        EngineConfig.from_options(model="m", speculative_config=config)
