"""Writing to a person's terminal. Text from models, files and servers goes through here, and stays text."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING

from tercet.core.config import EngineConfig
from tercet.core.protocol.errors import TercetError
from tercet.core.protocol.messages import EngineInfo, Stats
from tercet.core.protocol.pooling import tasks_of
from tercet.core.transport.contexts import every

if TYPE_CHECKING:
    from tercet.frontend.engine.handle import Engine

log = logging.getLogger(__name__)

LINE_SECONDS = 10.0  # between the lines that stand for a bar in a file
# Control characters but tab and newline, spelled out one by one, so that it does not matter where a stream is cut.
VISIBLE = {code: f"\\x{code:02x}" for code in (*range(9), *range(11, 32), *range(127, 160))} | {ord("\r"): ""}


def say(message: str) -> None:
    """To standard error, and in a server as a line of its log."""
    if os.environ.get("TERCET_LOG_FORMAT"):
        log.info("%s", message.translate(VISIBLE))
    else:
        print(message.translate(VISIBLE), file=sys.stderr, flush=True)


def show(text: str) -> None:
    """Write to standard output at once. Files and pipes get the text as it is."""
    if sys.stdout.isatty():
        text = text.translate(VISIBLE)
    sys.stdout.write(text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))
    sys.stdout.flush()


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """A word on a terminal, which the workers' bars then draw over."""
    if not sys.stderr.isatty() or os.environ.get("TERCET_LOG_FORMAT"):
        yield
        return
    print("Starting", end="\r", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress_bar(engine: "Engine | None", total: int, done: int) -> Iterator[Callable[[], None]]:
    """Gives the function to call as each row ends."""
    if engine is None or not sys.stderr.isatty():
        with _progress_lines(engine, total, done) as advance:
            yield advance
        return
    from tqdm import tqdm

    with tqdm(total=total, initial=done, unit="row", leave=False, mininterval=0.5, miniters=0, smoothing=0) as bar:
        start = time.monotonic()

        def on_step(stats: Stats) -> None:
            speed = stats.total.generated_tokens / (time.monotonic() - start)
            bar.set_postfix_str(f"{speed:,.0f} tokens/s", refresh=False)
            bar.update(0)

        unsubscribe = engine.subscribe(on_step)
        try:
            yield bar.update
        finally:
            unsubscribe()


@contextlib.contextmanager
def _progress_lines(engine: "Engine | None", total: int, done_before: int) -> Iterator[Callable[[], None]]:
    start, done = time.monotonic(), done_before

    def advance() -> None:
        nonlocal done
        done += 1

    def report() -> None:
        with contextlib.suppress(TercetError, TimeoutError):  # the run itself will say what is wrong
            tokens = engine.stats().result(LINE_SECONDS).total.generated_tokens if engine else 0
            seconds, new = time.monotonic() - start, done - done_before
            left = f", {timedelta(seconds=round((total - done) * seconds / new))} left" if new else ""
            say(f"{done:,} of {total:,} rows, {tokens / seconds:,.0f} tokens/s{left}")

    with every(LINE_SECONDS, report):
        yield advance


def describe(info: EngineInfo) -> str:
    cache = f"KV cache of {info.num_kv_blocks * info.block_size:,} tokens ({_size(info.kv_bytes)})"
    if info.kv_cache_dtype:
        cache += f" in {info.kv_cache_dtype}"
    return (
        f"{info.model} on {info.device}: {info.ops_backend} back end, {info.dtype}, "
        f"context of {info.max_model_len:,} tokens, "
        + (f"to {' and '.join(tasks_of(info))}" if info.pooling else cache)
    )


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def start_engine(config: EngineConfig) -> "Engine":
    from tercet.frontend.engine.handle import Engine

    with loading():
        engine = Engine.start(config)
    say(describe(engine.info))
    return engine
