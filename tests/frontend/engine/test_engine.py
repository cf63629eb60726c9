"""Streams, windows and replicas, over a scripted core."""

import asyncio
import itertools
import sys
import threading
from unittest import mock

import pytest

from tercet import LLM, AsyncLLM, EngineError, GenerationError, InvalidRequestError, QueueFullError, SamplingParams
from tercet.core.protocol.controls import Activity, Sleep
from tercet.core.protocol.messages import TokenLogprobs
from tests.frontend.scripted import scripted_engine, tokenizer_named

A, B, C, STOP = tokenizer_named("tiny").convert_tokens_to_ids(["a", "b", "c", "#"])


def start(**params):
    engine, core = scripted_engine()
    core.engine = engine  # or it would be collected, and close
    return engine.submit(engine.prepare("Hello", SamplingParams(**params))), core


def echo(core, request):
    """Answer with the prompt's last token."""
    core.emit(request.prompt_token_ids[-1:], request=request.id)
    core.end(request=request.id)
    core.finish(request=request.id)


def test_a_slow_reader_gets_merged_deltas_and_stops_are_found_meanwhile():
    stream, core = start(stop="#", logprobs=1)
    for token in (A, B, STOP, C):
        core.emit([token])
    assert core.aborts == [(0, 0)]
    core.end("abort")
    core.finish()
    [delta] = stream
    [output] = delta.outputs
    assert (output.text, output.token_ids, output.finish_reason) == ("ab", [A, B, STOP], "stop")
    assert (len(output.logprobs), output.cumulative_logprob, delta.num_generated_tokens) == (3, -3, 3)
    assert [(id_, entry.rank) for id_, entry in output.logprobs[0].items()] == [(A, 2), (7, 1)]
    assert stream.submitted_at <= stream.started_at <= stream.first_token_at <= stream.finished_at


def test_best_of_is_ranked_after_the_cut_at_a_stop_string():
    stream, core = start(n=2, best_of=3, stop="#")
    core.emit([A, A, A], index=0)
    core.emit([B, STOP], index=1)
    core.emit([C] * 9, index=1, logprob=-50)  # on its way before the core heard
    core.emit([C] * 4, index=2)
    for index in range(3):
        core.end(index=index)
    core.finish()
    [result] = stream
    assert [(output.index, output.text) for output in result.outputs] == [(0, "b"), (1, "aaa")]
    assert (result.num_generated_tokens, core.aborts) == (9, [(0, 1)])


def test_a_models_own_stop_strings_need_no_tokenizer():
    engine, _ = scripted_engine(None, stop_strings=["END"])
    assert engine.prepare([A], SamplingParams()).params.stop is None


def test_no_blocking_call_waits_for_an_engine_that_is_asleep():
    engine, _ = scripted_engine()
    engine._replicas.controller.activity = Activity().after(Sleep())
    llm = LLM._over(engine)
    for call in (llm.generate, llm.stream, llm.embed, llm.read_pages, llm.transcribe, llm.stream_transcription):
        with pytest.raises(InvalidRequestError, match="asleep"):
            call("a")


def test_beams_keep_their_order_and_stop_strings_cut_their_text():
    stream, core = start(n=2, best_of=3, use_beam_search=True, stop="#")
    for index, (tokens, score) in enumerate([([A, A, STOP, B], -1.0), ([C], -2.0)]):
        core.emit(tokens, index=index)
        core.end(index=index, score=score)
    core.finish()
    found = [(output.text, output.score, output.finish_reason) for output in stream.result().outputs]
    assert (found, core.aborts) == ([("aa", -1, "stop"), ("c", -2, "length")], [])


def test_prompt_logprobs_come_once_with_an_entry_for_each_token():
    stream, core = start(prompt_logprobs=0)
    prompt = stream.prepared.prompt_token_ids
    for _ in prompt[1:]:
        stream.on_prompt_logprobs([TokenLogprobs(-1.0, 3, [], [])])
    reader = iter(stream)
    core.emit([A])
    assert [entry and list(entry) for entry in next(reader).prompt_logprobs] == [None, *([id_] for id_ in prompt[1:])]
    core.emit([A])
    assert next(reader).prompt_logprobs is None


def test_a_failure_comes_after_the_tokens_before_it():
    stream, core = start()
    core.emit([A])
    core.finish(GenerationError("bad logits"))
    reader = iter(stream)
    assert next(reader).outputs[0].text == "a"
    for read in (reader.__next__, stream.result, lambda: asyncio.run(stream.wait())):
        with pytest.raises(GenerationError, match="bad logits"):
            read()


def test_every_way_of_leaving_aborts():
    stream, core = start()
    core.emit([A])
    for _ in stream:
        break
    assert core.aborts == [(0, None)]

    for wait in (lambda stream: stream.wait(), lambda stream: anext(aiter(stream))):
        stream, core = start()

        async def leave(waiting):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(waiting, 0.001)

        asyncio.run(leave(wait(stream)))
        assert core.aborts == [(0, None)]
        core.finish()  # the loop has closed, which must not harm the connection's thread
        assert stream.result().outputs[0].finish_reason == "abort"


def test_an_id_is_refused_only_while_it_is_open():
    engine, core = scripted_engine()
    prepared = engine.prepare("Hello", SamplingParams())
    engine.submit(prepared, request_id="mine")
    with pytest.raises(InvalidRequestError, match="already has the id"):
        engine.submit(prepared, request_id="mine")
    engine.abort("unknown")
    engine.abort("mine")
    assert core.aborts == [(0, None)]
    core.finish()
    assert not engine._streams
    engine.submit(prepared, request_id="mine")


def test_one_step_wakes_a_loop_once():
    engine, core = scripted_engine()

    async def main():
        streams = [engine.submit(engine.prepare("Hello", SamplingParams())) for _ in range(20)]
        reads = asyncio.gather(*(anext(aiter(stream)) for stream in streams))
        await asyncio.sleep(0)
        loop = asyncio.get_running_loop()
        with mock.patch.object(loop, "call_soon_threadsafe", wraps=loop.call_soon_threadsafe) as call:
            for stream in streams:
                stream.on_token(0, A, -1.0, None)
            core.after_outputs()
        assert call.call_count == 1
        assert len(await reads) == 20

    asyncio.run(main())


@pytest.mark.parametrize("blocking", [True, False])
def test_a_reader_that_races_the_writer_loses_nothing(blocking):
    stream, core = start(n=2)

    def write():
        for _ in range(3000):
            core.emit([A], index=0)
            core.emit([B, C], index=1)
        core.end(index=0)
        core.end(index=1)
        core.finish()

    async def read():
        return [delta async for delta in stream]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        threading.Timer(0.01, write).start()
        deltas = list(stream) if blocking else asyncio.run(read())
    finally:
        sys.setswitchinterval(interval)
    texts = ["".join(o.text for delta in deltas for o in delta.outputs if o.index == index) for index in range(2)]
    assert texts == ["a" * 3000, "bc" * 3000]
    assert [delta.finished for delta in deltas] == [False] * (len(deltas) - 1) + [True]


def test_a_bad_prompt_raises_before_any_is_queued():
    engine, core = scripted_engine()
    with pytest.raises(InvalidRequestError, match=r"Prompt 1: The prompt has 600 tokens but this model takes 512"):
        LLM._over(engine).generate(["a", [A] * 600, "b"])
    with pytest.raises(InvalidRequestError, match="2 prompts but 1 SamplingParams"):
        LLM._over(engine).generate(["a", "b"], [SamplingParams()])
    assert not core.requests


def test_every_method_takes_the_same_options():
    engine, core = scripted_engine()
    core.on_submit = lambda request: echo(core, request)
    llm, other, options = LLM._over(engine), AsyncLLM._over(engine), {"priority": 3, "cache_salt": "mine"}
    chat = [{"role": "user", "content": "a"}]

    async def main():
        await other.generate("a", **options)
        await other.chat(chat, **options)
        return [result async for result in other.stream("a", **options)], [
            result async for result in other.as_completed([chat], **options)
        ]

    asyncio.run(main())
    for method, prompt in ((llm.generate, "a"), (llm.chat, chat), (llm.stream, chat), (llm.as_completed, ["a"])):
        list(method(prompt, **options))
    assert [(request.priority, request.cache_salt) for request in core.requests] == [(3, "mine")] * 8
    with pytest.raises(TypeError, match=r"A prompt takes .* not tools"):
        llm.stream("a", tools=[])


def test_ctrl_c_aborts_what_the_call_queued():
    engine, core = scripted_engine()
    with mock.patch("queue.SimpleQueue") as ended, pytest.raises(KeyboardInterrupt):
        ended().get.side_effect = KeyboardInterrupt
        LLM._over(engine).generate(["a", "b", "c"])
    assert core.aborts == [(0, None), (1, None), (2, None)]


def test_prompts_are_read_only_a_little_ahead():
    engine, core = scripted_engine(max_num_seqs=2)
    core.on_submit = lambda request: request.id == 7 and threading.Timer(0.05, echo, (core, request)).start()
    results = LLM._over(engine).as_completed(itertools.repeat("a"))
    assert (next(results).index, len(core.requests)) == (7, 8)
    results.close()
    assert len(core.aborts) == 7


def test_requests_beyond_the_byte_budget_wait_their_turn(monkeypatch):
    monkeypatch.setattr("tercet.frontend.engine.window.MAX_BYTES_IN_FLIGHT", 100)
    engine, core = scripted_engine()
    most = []
    core.on_submit = lambda request: (most.append(len(core.open)), threading.Timer(0.01, echo, (core, request)).start())
    assert [result.outputs[0].text for result in LLM._over(engine).generate(list("abcdef"))] == list("abcdef")
    assert max(most) <= 2


def test_a_progress_bar_is_shown_only_on_request(capsys):
    engine, core = scripted_engine()
    core.on_submit = lambda request: echo(core, request)
    for shown in (False, True):
        assert len(LLM._over(engine).generate(["a", "b"], use_tqdm=shown)) == 2
        assert ("100%" in capsys.readouterr().err) == shown


def test_a_queue_that_others_have_filled_is_an_error():
    engine, core = scripted_engine()
    core.on_submit = lambda request: core.finish(QueueFullError("full"), request.id)
    with pytest.raises(QueueFullError, match="Prompt 0: full"):
        LLM._over(engine).generate(["a", "b"])


def test_held_requests_go_by_priority_and_can_be_aborted_or_fail():
    engine, core = scripted_engine(max_queued_requests=1)
    streams = [
        engine.submit(engine.prepare("a", SamplingParams(), priority=priority), wait_for_room=True)
        for priority in (0, 5, -5, 0, 9)
    ]
    assert list(core.open) == [0]
    streams[3].abort()
    assert streams[3].result().outputs[0].finish_reason == "abort"
    core.finish(request=0)
    assert list(core.open) == [2]
    core.submit = mock.Mock(side_effect=EngineError("closed"))
    core.finish(EngineError("closed"), request=2)
    assert [type(stream.error) for stream in streams if stream.done].count(EngineError) == 3


def test_a_replica_that_is_restarting_gets_requests_only_if_all_are():
    engine, *cores = scripted_engine(replicas=2)
    prepared = engine.prepare([A] * 64, SamplingParams())
    engine.submit(prepared)  # so the first has its prefix
    cores[0].recovering = True
    for _ in range(9):
        engine.submit(prepared)
    assert [len(core.requests) for core in cores] == [1, 9]
    cores[1].recovering = True
    engine.submit(prepared)
    assert [len(core.requests) for core in cores] == [2, 9]


def test_async_results_do_not_wait_for_the_next_prompt():
    engine, core = scripted_engine()
    core.on_submit = lambda request: echo(core, request)

    async def main():
        answered = asyncio.Event()

        async def prompts():
            yield "a"
            await answered.wait()
            yield "b"

        return [(answered.set(), r.outputs[0].text)[1] async for r in AsyncLLM._over(engine).as_completed(prompts())]

    assert asyncio.run(asyncio.wait_for(main(), 10)) == ["a", "b"]


def test_replicas_are_chosen_by_prefix_until_one_is_too_busy():
    engine, *cores = scripted_engine(replicas=2)

    def send(prompts):
        for prompt in prompts:
            engine.submit(engine.prepare(prompt, SamplingParams()))
        return [len(core.requests) for core in cores]

    assert send([[A] * 64 + [tail] for tail in (A, B, C)]) == [3, 0]
    assert send([[B] * 64, [B] * 70]) == [3, 2]
    assert send([[C]] * 3) == [4, 4]
    busy, idle = send([[A] * 64] * 40)
    assert abs(busy - idle) <= 5
    stats = engine.stats().result()
    assert (stats.running, stats.total.generated_tokens) == (48, 48)

    seen = []
    cancel = engine.subscribe(seen.append)
    cores[0].subscribers[0](cores[0].stats().result())
    assert [(stats.running, stats.step.generated_tokens) for stats in seen] == [(48, busy)]
    cancel()
    assert not any(core.subscribers for core in cores)
