"""Starting and stopping the engine of an offered model."""

import contextlib
import gc
import threading
from collections.abc import Iterator

from msgspec.structs import replace

from tercet.frontend.engine.handle import Engine
from tercet.frontend.http.logs import logging_stats
from tercet.frontend.http.models.offers import ModelOffer
from tercet.frontend.http.server_config import ServerConfig
from tercet.frontend.terminal import describe, say, start_engine

COLLECT_AFTER_SECONDS = 1.0  # by when the table and the last reply have let go of an engine


@contextlib.contextmanager
def open_engine(config: ServerConfig, offer: ModelOffer, memory_share: float | None = None) -> Iterator[Engine]:
    """`memory_share` is None for the one model of a server."""
    options = offer.engine
    if offer.connect:
        engine = Engine.connect(
            offer.connect,
            keys=options.zmq_keys,
            tokenizer=options.tokenizer,
            trust_remote_code=options.trust_remote_code,
        )
        say(describe(engine.info))
    else:
        if not offer.has_own_memory_limit:
            options = replace(options, kv_cache_share=memory_share)
        engine = start_engine(options)
    logged_name = None if memory_share is None else offer.names[0]
    with engine, logging_stats(engine, config, logged_name):
        gc.freeze()  # or a large body would set off full collections, each through all of transformers
        yield engine
    if memory_share is not None:
        collector = threading.Timer(COLLECT_AFTER_SECONDS, _collect_frozen)
        collector.daemon = True
        collector.start()


def _collect_frozen() -> None:
    """An engine and its tokenizer are in cycles, which would stay frozen for good."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
