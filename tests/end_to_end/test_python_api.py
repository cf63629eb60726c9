"""`LLM` and `AsyncLLM`, through the real processes."""

import asyncio
import functools
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

import tercet
from tercet import LLM, AsyncLLM, Client, EngineError, InvalidRequestError, SamplingParams
from tercet.core.transport.contexts import collector_paused
from tercet.frontend.outputs import accumulate
from tercet.testing import Reference, check_outputs_equal
from tests.checkpoints import CORPUS, tiny_checkpoint
from tests.helpers import free_port, wait_until

PROMPTS = [CORPUS[:length] for length in (5, 40, 120)]
GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=2, prompt_logprobs=1)
ENDLESS = SamplingParams(n=3, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello"}]


def until_idle(llm):
    wait_until(lambda: (stats := llm.stats()).running + stats.waiting + stats.used_blocks == 0)
    wait_until(lambda: not llm._engine._streams)


@pytest.fixture(scope="module")
def shared():
    """An engine with a short queue, and the endpoint where others may join it."""
    endpoint = f"tcp://127.0.0.1:{free_port()}"
    limits = {"max_queued_requests": 8, "max_queued_bytes": 15_000}
    with LLM(Path(tiny_checkpoint("llama")), device="cpu", zmq=endpoint, **limits) as llm:
        yield llm, endpoint


def test_the_public_names_load_no_heavy_library_and_are_documented():
    script = "from tercet import LLM, Client; import sys; print({'torch', 'transformers', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    assert all(getattr(tercet, name) and re.search(rf"`{name}\b", page) for name in tercet.__all__)


def test_completions_and_chats_equal_transformers(tiny_llm):
    reference = Reference(tiny_checkpoint("llama"))
    results = tiny_llm.generate(PROMPTS, GREEDY)
    check_outputs_equal(reference.generate(PROMPTS, GREEDY), results, tolerance=1e-3)
    check_outputs_equal(reference.chat(HELLO, GREEDY), tiny_llm.chat(HELLO, GREEDY), tolerance=1e-3)
    assert [(result.index, result.prompt) for result in results] == list(enumerate(PROMPTS))
    assert tiny_llm.generate(results[0].prompt_token_ids, GREEDY)[0].outputs == results[0].outputs
    assert tiny_llm.generate([]) == []


def test_deltas_join_to_the_whole(tiny_llm):
    params = replace(GREEDY, temperature=1, seed=1, n=3, stop=["e ", "th"])
    [whole] = tiny_llm.chat(HELLO, params)
    joined = functools.reduce(accumulate, tiny_llm.stream(HELLO, params))
    assert (joined.outputs, joined.prompt_logprobs, joined.finished) == (whole.outputs, whole.prompt_logprobs, True)


def test_a_stop_string_cuts_tokens_logprobs_and_usage(smollm):
    params = SamplingParams(temperature=0, max_tokens=200, logprobs=0, stop=", 7")
    [result] = smollm.generate("1, 2, 3, 4,", params)
    [output] = result.outputs
    assert (output.text, output.finish_reason, output.stop_reason) == (" 5, 6", "stop", ", 7")
    assert smollm.get_tokenizer().decode(output.token_ids) == " 5, 6, 7"
    assert len(output.token_ids) == len(output.logprobs) == result.num_generated_tokens
    until_idle(smollm)


def test_a_prompt_may_only_be_scored(tiny_llm):
    [result] = tiny_llm.generate(PROMPTS[1], SamplingParams(max_tokens=0, prompt_logprobs=1))
    assert (result.outputs[0].text, result.outputs[0].finish_reason, result.num_generated_tokens) == ("", "length", 0)
    assert len(result.prompt_logprobs) == len(result.prompt_token_ids)


def test_leaving_or_aborting_frees_everything(tiny_llm):
    generated = tiny_llm.stats().total.generated_tokens
    for _ in range(10):
        for _ in tiny_llm.stream("Hello", ENDLESS):
            break
    deltas = tiny_llm.stream("Hello", ENDLESS, "mine")
    next(deltas)
    tiny_llm.abort("mine")
    assert [output.finish_reason for delta in deltas for output in delta.outputs].count("abort") == 3
    until_idle(tiny_llm)
    assert tiny_llm.stats().total.generated_tokens - generated < 11 * 3 * 250


def test_ctrl_c_aborts_the_call_and_leaves_the_engine_well(tiny_llm):
    once = threading.Lock()
    cancel = tiny_llm.subscribe(lambda _: once.acquire(blocking=False) and os.kill(os.getpid(), signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    try:
        # Python drops an interrupt that lands in a finalizer, and other tests' garbage has some.
        with collector_paused(), pytest.raises(KeyboardInterrupt):
            tiny_llm.generate(PROMPTS * 20, ENDLESS)
    finally:
        cancel()
        signal.signal(signal.SIGINT, handler)
    until_idle(tiny_llm)
    with pytest.raises(InvalidRequestError, match="Prompt 1"):
        tiny_llm.generate(["a", CORPUS * 10, "b"])
    assert [result.prompt for result in tiny_llm.generate(["c"], GREEDY)] == ["c"]


def test_more_prompts_than_the_queue_holds_are_fed_gradually(tiny_llm, shared):
    llm, _ = shared
    prompts = [CORPUS[start : start + length] for length in (3, 250) for start in range(20)]  # by count, then by bytes
    expected = [result.outputs for result in tiny_llm.generate(prompts, GREEDY)]
    assert [result.outputs for result in llm.generate(prompts, GREEDY)] == expected
    assert {r.index: r.outputs for r in llm.as_completed(iter(prompts), GREEDY)} == dict(enumerate(expected))


def test_threads_and_tasks_share_a_short_queue(tiny_llm, shared):
    llm, _ = shared
    prompts = [CORPUS[start : start + length] for start in range(20) for length in (3, 250)]
    params = SamplingParams(temperature=0, max_tokens=3)
    expected = [result.outputs for result in tiny_llm.generate(prompts, params)]

    async def tasks():
        other = AsyncLLM._over(llm._engine)
        return await asyncio.gather(*(other.generate(prompt, params) for prompt in prompts))

    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(llm.generate, prompts, params) for _ in range(3)] + [pool.submit(asyncio.run, tasks())]
        assert [[result.outputs for result in call.result()] for call in calls] == [expected] * 4


def test_a_subscriber_may_use_the_engine(shared):
    llm, endpoint = shared
    other, seen = LLM.connect(endpoint), []

    def callback(_):
        seen.extend([other.stats().state, other.generate(["a"], GREEDY)[0].outputs])
        other.close()
        seen.append("closed")

    other.subscribe(callback)
    other.stats()  # by its answer, the core has the subscription
    expected = llm.generate(["a"], GREEDY)[0].outputs
    wait_until(lambda: "closed" in seen)
    assert seen == ["ready", expected, "closed"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_is_told_that_the_engine_is_not_its_own(shared):
    llm, endpoint = shared
    client, other = Client(endpoint), AsyncLLM._over(llm._engine)
    stream = llm.stream("a", SamplingParams(max_tokens=400, ignore_eos=True))
    tokens = client.stream([5], SamplingParams(max_tokens=9, ignore_eos=True))
    first, _ = next(stream), next(tokens)
    calls = [
        lambda: llm.generate("a"),
        lambda: next(llm.stream("a")),
        lambda: list(tokens),
        lambda: llm.subscribe(print),
        lambda: asyncio.run(other.generate("a")),
        lambda: asyncio.run(other.stats()),
        lambda: client.generate([5]),
        llm.stats,
        client.stats,
    ]

    def child():
        for call in calls:
            with pytest.raises(EngineError, match="forked"):
                call()
        stream.close(), client.close(), llm.close()  # none of which may reach the parent's
        with Client(endpoint) as own:
            assert own.generate([5], SamplingParams(max_tokens=1)).outputs

    fork = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    fork.start()
    fork.join(20)
    assert fork.exitcode == 0
    assert sum(len(delta.outputs[0].token_ids) for delta in (first, *stream)) == 400
    assert list(tokens)[-1].finish_reason == "length"
    client.close()


def test_asyncio_over_a_connection(shared):
    llm, endpoint = shared
    expected = [result.outputs for result in llm.generate(PROMPTS, GREEDY)]

    async def main():
        async with AsyncLLM.connect(endpoint) as other:
            awaited = await asyncio.gather(*(other.generate(prompt, GREEDY) for prompt in PROMPTS))
            assert [result.outputs for result in awaited] == expected
            growing = [result async for result in other.generate(PROMPTS[0], GREEDY, "one")]
            assert all(expected[0][0].text.startswith(result.outputs[0].text) for result in growing)
            assert (growing[-1].outputs, growing[-1].request_id, growing[-1].finished) == (expected[0], "one", True)
            assert "".join([d.outputs[0].text async for d in other.stream(PROMPTS[0], GREEDY)]) == expected[0][0].text
            assert (await other.chat(HELLO, GREEDY)).outputs == llm.chat(HELLO, GREEDY)[0].outputs
            ended = {result.index: result.outputs async for result in other.as_completed(PROMPTS * 9, GREEDY)}
            assert ended == dict(enumerate(expected * 9))
            with pytest.raises(InvalidRequestError, match="an engine that you started"):
                await other.generate("a", SamplingParams(logits_processors=[lambda _, logits: logits]))

            async for result in other.generate("a", ENDLESS, "cut"):
                await other.abort(result.request_id)
            assert [output.finish_reason for output in result.outputs] == ["abort"] * 3

            task = asyncio.create_task(other.generate("a", ENDLESS, "long"))
            while not (await other.stats()).running:
                pass
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            until_idle(llm)
        with pytest.raises(EngineError, match="closed"):
            await other.generate("a")

    asyncio.run(main())
    assert llm.generate(PROMPTS[0], GREEDY)[0].outputs == expected[0]


def test_replicas_share_the_work_and_keep_a_prefix_together(tiny_llm):
    prompts = [CORPUS[start : start + 200] for start in range(6)]
    params = replace(GREEDY, prompt_logprobs=None)
    with LLM(tiny_checkpoint("llama"), device="cpu", data_parallel_size=2, seed=0) as llm:
        results = llm.generate(prompts, params)
        assert [r.outputs for r in results] == [r.outputs for r in tiny_llm.generate(prompts, params)]
        assert all(replica.total.generated_tokens for replica in llm.stats().replicas)
        assert llm.stats().total.generated_tokens == 6 * 24
        assert all(llm.generate(prompt, params)[0].num_cached_tokens >= 64 for prompt in prompts)

        samples = llm.generate(["Hello"] * 8, SamplingParams(temperature=1, min_tokens=24, max_tokens=24))
        assert len({tuple(result.outputs[0].token_ids) for result in samples}) == 8  # the replicas share no seed


def test_ctrl_c_while_starting_leaves_no_process(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("tercet.frontend.engine.handle.load_tokenizer", interrupted)
    before = psutil.Process().children(recursive=True)
    with pytest.raises(KeyboardInterrupt):
        LLM(tiny_checkpoint("llama"), data_parallel_size=2)
    assert psutil.Process().children(recursive=True) == before


def test_the_prefix_cache_can_be_reset(tiny_llm):
    def run():
        (result,) = tiny_llm.generate([[9, 8, 7] * 20], SamplingParams(temperature=0, max_tokens=4))
        return result.num_cached_tokens, result.outputs[0].token_ids

    _, tokens = run()
    assert run() == (48, tokens)
    assert tiny_llm.reset_prefix_cache()
    assert run() == (0, tokens)
