"""`python -m tercet.workers.constraints FD`: the fork server, and the process that it forks for each constraint.

The server reads a tokenizer from its standard input and builds the tables once. Then, for each socket that the worker
passes over the socket FD, it forks a process that serves that socket. All of them end when their socket closes.
"""

import contextlib
import ctypes
import gc
import os
import resource
import signal
import socket
import sys
import threading
import time
from functools import cached_property

import msgspec
from llguidance import LLExecutor, LLMatcher

from tercet.core.protocol.params import Constraint
from tercet.core.transport.machine import usable_cpus
from tercet.workers.constraints.grammar import GrammarTokenizer, compile_constraint, matcher_error
from tercet.workers.constraints.memory_limit import MemoryLimit
from tercet.workers.constraints.messages import Compile, CursorMove, MaskRequest, Reply, mask_bytes, receive, send

MASK_THREADS = 8
ROWS_FOR_THREADS = 8  # fewer masks are not worth waking threads for


class Matchers:
    """The sequences that follow one constraint, by cursor id."""

    def __init__(self, start: LLMatcher, tokenizer: GrammarTokenizer) -> None:
        self._start, self._tokenizer = start, tokenizer
        self._matchers: dict[int, LLMatcher] = {}

    def answer(self, request: MaskRequest, reply: Reply) -> None:
        for cursor_id, parent_id in request.forks:
            if parent_id in self._matchers:
                self._matchers[cursor_id] = self._matchers[parent_id].deep_copy()
        for cursor_id in request.dropped:
            self._matchers.pop(cursor_id, None)

        matchers = []
        moved: set[int] = set()
        for move in request.moves:
            matchers.append(self._advance(move, is_repeat=move.cursor_id in moved))
            moved.add(move.cursor_id)
        for row, (matcher, move) in enumerate(zip(matchers, request.moves, strict=True)):
            if matcher.is_error() and self._tokenizer.unknown_id in move.token_ids + move.draft_ids:
                reply.errors[row] = "the constraint needs a character that this model's tokenizer cannot write."
        reply.masks = self._masks(matchers)
        for row, matcher in enumerate(matchers):
            if matcher.is_error():
                reply.errors.setdefault(row, matcher_error(matcher))
            reply.complete.append(matcher.is_accepting())

    def _advance(self, move: CursorMove, is_repeat: bool) -> LLMatcher:
        """A cursor repeats without drafts where the draft is an end id. The threads need a matcher for each row."""
        if (matcher := self._matchers.get(move.cursor_id)) is None:
            matcher = self._matchers[move.cursor_id] = self._start.deep_copy()
            if self._tokenizer.opens_with_space and move.continues_text:
                matcher.consume_tokens(self._tokenizer.tables.greedy_tokenize(" "))
        matcher.consume_tokens(move.token_ids)
        if move.draft_ids or is_repeat:  # on a copy, as not every grammar can be rolled back
            matcher = matcher.deep_copy()
            matcher.consume_tokens(move.draft_ids)
        return matcher

    def _masks(self, matchers: list[LLMatcher]) -> bytes:
        size = mask_bytes(self._tokenizer.tables.vocab_size)
        masks = bytearray(size * len(matchers))
        address = ctypes.addressof(ctypes.c_char.from_buffer(masks))
        if len(matchers) >= ROWS_FOR_THREADS:
            rows = [(matcher, row) for row, matcher in enumerate(matchers)]
            self._threads.unsafe_compute_mask_ptr(rows, address, size, len(matchers))
        else:
            for row, matcher in enumerate(matchers):
                matcher.unsafe_compute_mask_ptr(address + row * size, size)
        byte, bit = divmod(self._tokenizer.tables.eos_token, 8)
        for row in range(len(matchers)):  # which ids end the output is for each request to say
            masks[row * size + byte] &= ~(1 << bit)
        return bytes(masks)

    @cached_property
    def _threads(self) -> LLExecutor:
        return LLExecutor(min(MASK_THREADS, usable_cpus()))


def serve(connection: socket.socket, tokenizer: GrammarTokenizer | str) -> None:
    """Compile one constraint and compute its masks. The process ends if it passes a limit."""
    order = receive(connection, Compile)
    limits = order.limits
    memory = MemoryLimit(limits.memory_bytes)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_STACK, (limits.stack_bytes,) * 2)
    threading.Thread(target=_end_if_abandoned, args=(connection,), daemon=True).start()
    signal.setitimer(signal.ITIMER_PROF, limits.compile_seconds)
    try:
        if isinstance(tokenizer, str):
            raise ValueError(tokenizer)
        with memory.watched():
            start = compile_constraint(msgspec.convert(order.constraint, Constraint), tokenizer)
        matchers = Matchers(start, tokenizer)
    except MemoryError:
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        send(connection, Reply(0, {0: str(error)[:350].encode(errors="replace").decode()}))
        return
    send(connection, Reply(memory.check()))

    spare_seconds = limits.spare_seconds
    while True:
        request = receive(connection, MaskRequest)
        tokens = sum(len(move.token_ids) + len(move.draft_ids) for move in request.moves)
        allowed = spare_seconds + len(request.moves) * limits.mask_seconds + tokens * limits.token_seconds
        signal.setitimer(signal.ITIMER_PROF, allowed)
        began, reply = time.process_time(), Reply(memory.check())
        matchers.answer(request, reply)
        spare_seconds = min(limits.spare_seconds, allowed - (time.process_time() - began))
        if spare_seconds < 0:  # the timer counts in ticks, and may have missed it
            return
        send(connection, reply)


def _end_if_abandoned(connection: socket.socket) -> None:
    """Watch the socket until the first mask is asked for. The worker closes it when nobody waits any more."""
    with contextlib.suppress(OSError):
        if connection.recv(1, socket.MSG_PEEK):
            return
    os._exit(0)


def main() -> None:
    # A signal to the whole group must leave these processes to the requests that are being drained.
    # Ignoring SIGCHLD has the kernel reap the children.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    worker = socket.socket(fileno=int(sys.argv[1]))
    tokenizer: GrammarTokenizer | str
    try:
        tokenizer = GrammarTokenizer(*msgspec.msgpack.decode(sys.stdin.buffer.read()))
    except BaseException as error:  # a panic in Rust is no Exception
        tokenizer = f"llguidance cannot use this model's tokenizer: {error}"
    gc.freeze()  # or a collection would copy the pages that the children share

    while descriptors := socket.recv_fds(worker, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection, contextlib.suppress(OSError):
            if os.fork() == 0:
                try:
                    worker.close()
                    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a panic's message quotes the caller's grammar
                    serve(connection, tokenizer)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main()
