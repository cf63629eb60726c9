"""Starting and stopping the engine of an offered model."""

import contextlib
import gc
from collections.abc import Iterator

from tercet.frontend.engine.handle import Engine
from tercet.frontend.http.logs import logging_stats
from tercet.frontend.http.models.offers import ModelOffer
from tercet.frontend.http.server_config import ServerConfig
from tercet.frontend.terminal import describe, say, start_engine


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
        engine = start_engine(options)
    logged_name = None if memory_share is None else offer.names[0]
    with engine, logging_stats(engine, config, logged_name):
        gc.freeze()  # or a large body would set off full collections, each through all of transformers
        yield engine
