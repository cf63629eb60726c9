"""Writing to a person's terminal. Text from models, files and servers goes through here, and stays text."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from tercet.core.config import EngineConfig
from tercet.core.protocol.messages import EngineInfo, Stats
from tercet.core.protocol.pooling import tasks_of

if TYPE_CHECKING:
    from tercet.frontend.engine.handle import Engine

# Control characters but tab and newline, spelled out one by one, so that it does not matter where a stream is cut.
VISIBLE = {code: f"\\x{code:02x}" for code in (*range(9), *range(11, 32), *range(127, 160))} | {ord("\r"): ""}


def say(message: str) -> None:
    print(message.translate(VISIBLE), file=sys.stderr, flush=True)


def show(text: str) -> None:
    """Write to standard output at once. Files and pipes get the text as it is."""
    if sys.stdout.isatty():
        text = text.translate(VISIBLE)
    sys.stdout.write(text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))
    sys.stdout.flush()


@contextlib.contextmanager
def loading() -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    # Drawn seldom, so that the hub's download bars, which the worker draws on the same line, stay readable.
    columns = "Loading", TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, refresh_per_second=1, redirect_stderr=False) as progress:
        progress.add_task("")
        yield


@contextlib.contextmanager
def progress_bar(engine: "Engine | None", total: int, done: int) -> Iterator[Callable[[], None]]:
    """Gives the function to call as each row ends."""
    if engine is None or not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        "rows, {task.fields[speed]:,.0f} tokens/s,",
        TimeRemainingColumn(),
        "left",
    )
    progress = Progress(
        *columns,
        console=Console(stderr=True),
        refresh_per_second=2,
        speed_estimate_period=600,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )
    with progress:
        task, start = progress.add_task("", total=total, completed=done, speed=0), time.monotonic()

        def on_step(stats: Stats) -> None:
            progress.update(task, speed=stats.total.generated_tokens / (time.monotonic() - start))

        unsubscribe = engine.subscribe(on_step)
        try:
            yield lambda: progress.advance(task)
        finally:
            unsubscribe()


def describe(info: EngineInfo) -> str:
    cache = f"KV cache of {info.num_kv_blocks * info.block_size:,} tokens ({_size(info.kv_bytes)})"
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
