"""A running request: the connection's thread writes it, and one reader, blocking or async, takes what is new.

No lock joins the two. The writer only appends, and sets the field that announces a change last.
"""

import asyncio
import functools
import os
import threading
import time
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Self

from tercet.core.protocol import messages as wire
from tercet.core.protocol.controls import FIRST_VERSION
from tercet.core.protocol.errors import TercetError
from tercet.core.transport.processes import refuse_fork
from tercet.frontend.engine.detokenizer import Vocabulary
from tercet.frontend.engine.sample import Sample, as_logprobs
from tercet.frontend.engine.waiters import Waiter, drained, release
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.outputs import CompletionOutput, Logprobs, RequestMetrics, RequestOutput


class Stream:
    """Iterate over it, with `for` or `async for`, for deltas. `result` and `wait` give the whole.

    Leaving any of these early aborts the request, as does leaving a `with` block. A failed request
    raises its `TercetError`. The last delta has `finished` set. Beams, and samples that are ranked,
    come in that one delta.
    """

    def __init__(
        self,
        request_id: str,
        prepared: PreparedRequest,
        vocabulary: Vocabulary | None,
        abort: Callable[[int | None], None],
        experts_info: wire.RoutedExpertsInfo | None = None,
    ) -> None:
        self.request_id = request_id
        self.prepared = prepared
        self.done = False
        self.error: TercetError | None = None
        self.num_cached_tokens = 0
        self.num_generated_tokens = 0
        self.weight_version = FIRST_VERSION
        self.submitted_at = time.monotonic()
        self.started_at: float | None = None
        self.first_token_at: float | None = None
        self.finished_at: float | None = None
        self.replica = 0  # the last that it was sent to
        self.changed: set[Stream] = set()  # its writer's streams that `wake` has yet to look at

        params = prepared.resolved
        self._vocabulary = vocabulary
        self._abort = abort
        self._pid = os.getpid()
        end_ids = frozenset(params.end_token_ids)
        self._samples = [Sample(index, prepared, vocabulary, end_ids) for index in range(params.best_of or 1)]
        self._beams = bool(params.use_beam_search)
        self._ranked = self._beams or len(self._samples) > params.n
        self._prompt_logprobs: list[Logprobs | None] | None = None
        if params.prompt_logprobs is not None:
            self._prompt_logprobs = [None]  # nothing predicts the first token
        self._experts_info = experts_info
        self._prompt_experts: bytes | None = None
        self._vector: bytes | None = None
        self._unread = self._samples  # those whose end no delta has held
        self._fresh = False  # a step has changed it since the last delta
        self._first_delta = True
        self._readers: list[Waiter] = []  # woken by any change
        self._finishers: list[Waiter] = []  # woken at the end

    def abort(self) -> None:
        """End the request. Readers get what it has so far, with the finish reason "abort"."""
        if not self.done:
            self._abort(None)

    def __enter__(self) -> Self:
        refuse_fork(self._pid)
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    # A waiter is listed before its condition is looked at, so that no change slips between the two.

    def __iter__(self) -> Generator[RequestOutput, None, None]:
        with self:
            while True:
                if not self._fresh:
                    refuse_fork(self._pid)
                    woken = threading.Event()
                    self._readers.append(woken.set)
                    if not self._fresh and not self.done:
                        woken.wait()
                if (delta := self._delta()) is not None:
                    yield delta
                    if delta.finished:
                        return

    async def __aiter__(self) -> AsyncGenerator[RequestOutput, None]:
        loop = asyncio.get_running_loop()
        with self:
            while True:
                if not self._fresh:
                    woken = loop.create_future()
                    self._readers.append(woken)
                    if not self._fresh and not self.done:
                        await woken
                if (delta := self._delta()) is not None:
                    yield delta
                    if delta.finished:
                        return

    def poll(self, on_change: Callable[[], object]) -> RequestOutput | None:
        """The next delta, if there is one yet. `on_change` is called once, on another thread, when more has come."""
        self._readers.append(on_change)
        return self._delta()

    def result(self) -> RequestOutput:
        """Block until the end, and return the whole output, whatever was read as deltas."""
        woken = threading.Event()
        with self:
            self.add_done_callback(lambda _: woken.set())
            woken.wait()
        return self.snapshot()

    async def wait(self) -> RequestOutput:
        """As `result`, without blocking the loop."""
        with self:
            woken = asyncio.get_running_loop().create_future()
            self._finishers.append(woken)
            if not self.done:
                await woken
        return self.snapshot()

    def add_done_callback(self, callback: Callable[["Stream"], object]) -> None:
        """Call back once at the end, failed or not: on the connection's thread, or at once if it has ended."""
        self._finishers.append(lambda: callback(self))
        if self.done:
            release(drained(self._finishers))

    def snapshot(self) -> RequestOutput:
        """The whole output so far."""
        done = self.done
        if done and self.error is not None:
            raise self.error
        outputs = []
        if not self._ranked:
            outputs = [self._completion(sample, 0) for sample in self._samples]
        elif done:
            outputs = [self._completion(sample, 0) for sample in self._best()]
            for index, output in enumerate(outputs):
                output.index = index
        return self._output(outputs, done, self._prompt_logprobs)

    def _completion(self, sample: Sample, start: int) -> CompletionOutput:
        output = sample.since(start)
        if output.finish_reason and (info := self._experts_info) and self._prompt_experts is not None:
            import numpy as np  # which most frontends never need

            values = bytearray().join([self._prompt_experts, *sample.routed_experts[: len(sample.token_ids)]])
            numbers = np.frombuffer(values, np.dtype(info.dtype).newbyteorder("<"))
            output.routed_experts = numbers.reshape(-1, info.num_layers, info.per_token)
        return output

    def _best(self) -> list[Sample]:
        if self._beams:  # the core has ranked them, and may have found fewer than were asked for
            ranked = [sample for sample in self._samples if sample.score is not None] or self._samples
        else:
            ranked = sorted(self._samples, key=lambda sample: -sample.sums[-1])
        return ranked[: self.prepared.resolved.n]

    def _delta(self) -> RequestOutput | None:
        self._fresh = False
        done = self.done
        if self._ranked:
            return self.snapshot() if done else None
        outputs = []
        for sample in self._unread:
            output = self._completion(sample, sample.num_read)
            if output.finish_reason:
                if len(self._unread) == 1 and not done:  # the last end is delivered together with `finished`
                    break
                self._unread = [other for other in self._unread if other is not sample]
            elif not output.token_ids:
                continue
            sample.num_read += len(output.token_ids)
            outputs.append(output)
        if not outputs:  # so the tokens that came before a failure are not lost
            if done and self.error is not None:
                raise self.error
            return None
        finished = done and self.error is None
        if not self._first_delta:
            return self._output(outputs, finished, None)
        self._first_delta = False
        return self._output(outputs, finished, self._prompt_logprobs)

    def _output(
        self, outputs: list[CompletionOutput], finished: bool, prompt_logprobs: list[Logprobs | None] | None
    ) -> RequestOutput:
        prepared = self.prepared
        return RequestOutput(
            self.request_id,
            prepared.prompt,
            prepared.prompt_token_ids,
            prepared.encoder_prompt_token_ids,
            prompt_logprobs,
            self.num_cached_tokens,
            outputs,
            finished,
            self.num_generated_tokens,
            prepared.num_truncated_tokens,
            prepared.image_size,
            prepared.model_image_size,
            vector=self._vector,
            metrics=self._metrics() if finished else None,
            weight_version=self.weight_version,
        )

    def _metrics(self) -> RequestMetrics:
        metrics = RequestMetrics(
            arrival_time=time.time() - (time.monotonic() - self.submitted_at),
            queued_ts=self.submitted_at,
            scheduled_ts=self.started_at or 0.0,
            first_token_ts=0.0,
            last_token_ts=0.0,
            first_token_latency=0.0,
            num_generation_tokens=self.num_generated_tokens,
        )
        if self.first_token_at is not None:
            metrics.first_token_ts = self.first_token_at
            metrics.last_token_ts = self.finished_at or 0.0
            metrics.first_token_latency = self.first_token_at - self.submitted_at
        return metrics

    def so_far(self) -> wire.Resume | None:
        """What another core needs to go on, or None if every sample has ended. Call it while nothing writes."""
        unended = [sample for sample in self._samples if not sample.finish_reason]
        if not unended:
            return None
        num_scored = len(self._prompt_logprobs or [None]) - 1
        if self._beams:  # they begin again
            return wire.Resume([], num_scored)
        samples = [wire.SampleSoFar(each.index, each.token_ids, each.sampler_state) for each in unended]
        return wire.Resume(samples, num_scored)

    # The `Listener`, called on the connection's thread.

    def on_start(self, num_cached_tokens: int) -> None:
        if self.started_at is None:  # and not again on another core
            self.num_cached_tokens = num_cached_tokens
            self.started_at = time.monotonic()

    def on_version(self, weight_version: str) -> None:
        if weight_version == self.weight_version:  # another core tells it again
            return
        for sample in self._samples:
            if sample.token_ids:
                versions = list(sample.versions or [(0, self.weight_version)])
                if not sample.finish_reason:
                    versions.append((len(sample.token_ids), weight_version))
                sample.versions = versions
        self.weight_version = weight_version

    def on_prompt_logprobs(self, entries: list[wire.TokenLogprobs]) -> None:
        if (scored := self._prompt_logprobs) is not None:
            ids = self.prepared.prompt_token_ids[len(scored) : len(scored) + len(entries)]
            scored.extend(map(functools.partial(as_logprobs, self._vocabulary), ids, entries))

    def on_prompt_experts(self, values: bytes) -> None:
        if self._prompt_experts is None:  # and not again from another core
            self._prompt_experts = values

    def on_routed_experts(self, index: int, values: bytes) -> None:
        self._samples[index].routed_experts.append(values)

    def on_token(self, index: int, token_id: int, logprob: float, details: wire.TokenLogprobs | None) -> None:
        sample = self._samples[index]
        if sample.finish_reason:  # computed before the core heard of the stop string
            return
        if self.first_token_at is None:
            self.first_token_at = time.monotonic()
        self.num_generated_tokens += 1
        sample.add(token_id, logprob, details)
        if sample.finish_reason and not self._beams:
            self._abort(index)
        self.changed.add(self)

    def on_sampler_state(self, index: int, state: float) -> None:
        self._samples[index].sampler_state = state

    def on_vector(self, values: bytes) -> None:
        self._vector = values

    def on_end(self, ended: wire.Ended) -> None:
        sample = self._samples[ended.index]
        sample.score = ended.score
        sample.end(ended.finish_reason, ended.stop_token_id)
        self.changed.add(self)

    def on_finish(self, error: TercetError | None) -> None:
        if error is None:
            for sample in self._samples:
                sample.end("abort")
        self.error = error
        self.finished_at = time.monotonic()
        self.done = True
        self.changed.add(self)


def wake(changed: set[Stream]) -> None:
    """Wake the readers of the streams that a step has changed, with one call into each event loop."""
    waiters: list[Waiter] = []
    for stream in changed:
        stream._fresh = True
        try:
            while stream._readers:
                waiters.append(stream._readers.pop())
        except IndexError:  # it is between two cores, and the thread that aborted it wakes it too
            pass
        if stream.done:
            waiters += drained(stream._finishers)
    changed.clear()
    release(waiters)
