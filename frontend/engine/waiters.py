"""Waking those who wait for a stream: threads by a callback, and tasks by a future. Any thread may do it."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable

log = logging.getLogger(__name__)

Waiter = asyncio.Future[None] | Callable[[], object]


def drained(waiters: list[Waiter]) -> list[Waiter]:
    taken = []
    while waiters:
        try:
            taken.append(waiters.pop(0))
        except IndexError:  # another thread took it
            break
    return taken


def release(waiters: list[Waiter]) -> None:
    if not waiters:
        return
    futures: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for waiter in waiters:
        if isinstance(waiter, asyncio.Future):
            futures[waiter.get_loop()].append(waiter)
            continue
        try:
            waiter()
        except Exception:
            log.exception("A request's callback failed.")
    for loop, waiting in futures.items():
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_resolve, waiting)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
