"""One toy task gives the same from every driver."""

import asyncio
import threading
from concurrent.futures import Future

import pytest

from tercet import GenerationError, InvalidRequestError, SamplingParams
from tercet.frontend.engine import window
from tercet.frontend.engine.task import Compute, Submit, TaskRun, Wait
from tests.frontend.scripted import scripted_engine

FAILS, HANGS = 70, 71  # as prompts


def echoing():
    engine, core = scripted_engine()

    def answer(request):
        if request.prompt_token_ids == [FAILS]:
            core.finish(GenerationError("It failed."), request.id)
        elif request.prompt_token_ids != [HANGS]:
            core.emit(request.prompt_token_ids, request=request.id)
            core.finish(request=request.id)

    core.on_submit = answer
    return engine, core


def prompts(engine, *token_ids):
    return [engine.prepare([token_id], SamplingParams()) for token_id in token_ids]


def blocking(engine, task):
    return TaskRun(task, engine.submit).result()


def on_a_loop(engine, task):
    return asyncio.run(TaskRun(task, engine.submit).wait())


def in_a_window(engine, task):
    (outcome,) = window.as_completed(engine, [task])
    return outcome.result()


def in_a_window_on_a_loop(engine, task):
    async def tasks():
        yield task

    async def run():
        return [outcome.result() async for outcome in window.as_completed_async(engine, tasks())]

    return asyncio.run(run())[0]


every_driver = pytest.mark.parametrize("drive", [blocking, on_a_loop, in_a_window, in_a_window_on_a_loop])


@every_driver
def test_each_step_gets_its_answer(drive):
    engine, _ = echoing()
    later = Future()

    def task():
        requests = yield Compute(lambda: prompts(engine, 80, 81))
        outputs = yield Submit(requests)
        yield "a delta"
        threading.Timer(0.01, later.set_result, [82]).start()
        outputs += yield Submit(prompts(engine, (yield Wait(later))))
        outputs += yield Submit([])
        return [output.outputs[0].token_ids for output in outputs]

    assert drive(engine, task()) == [[80], [81], [82]]


@every_driver
def test_a_failure_aborts_its_step_and_the_task_may_go_on(drive):
    engine, core = echoing()

    def task():
        with pytest.raises(GenerationError, match="It failed"):
            yield Submit(prompts(engine, FAILS, HANGS))
        assert (1, None) in core.aborts
        (output,) = yield Submit(prompts(engine, 80))
        yield Compute(lambda: engine.prepare(output.outputs[0].token_ids * 1000, SamplingParams()))

    with pytest.raises(InvalidRequestError, match="1,000 tokens"):
        drive(engine, task())


def test_streamed_deltas_name_their_place_and_leaving_closes_the_task():
    engine, core = echoing()
    closed = []

    def task():
        try:
            yield Submit(prompts(engine, HANGS, 80, 81), stream=True)
        finally:
            closed.append(True)

    async def read():
        seen = {}
        with TaskRun(task(), engine.submit) as run:
            async for delta in run:
                seen[delta.index] = delta.outputs[0].token_ids
                if len(seen) == 2:
                    break
        assert closed and core.aborts == [(0, None)]
        return seen

    assert asyncio.run(read()) == {1: [80], 2: [81]}


def test_a_window_opens_only_a_few_tasks_that_wait():
    engine, _ = echoing()
    futures = []

    def task():
        futures.append(Future())
        if len(futures) == window.MAX_PAUSED_TASKS:
            threading.Timer(0.05, futures[3].set_result, [None]).start()
        yield Wait(futures[-1])

    outcomes = window.as_completed(engine, iter(task, None))
    assert (next(outcomes).place, len(futures)) == (3, window.MAX_PAUSED_TASKS)
    outcomes.close()
    assert all(future.done() for future in futures)
