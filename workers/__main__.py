"""`python -m tercet.workers ENDPOINT RANK`: one worker, started by a core or, on another machine, by torchrun."""

import argparse
import logging
import os
import threading

from tercet.core.protocol.errors import EngineError
from tercet.core.protocol.steps import Failed
from tercet.core.transport.contexts import collector_paused
from tercet.core.transport.log_format import configure_logging
from tercet.core.transport.processes import when_parent_ends
from tercet.workers.process.link import Link

log = logging.getLogger("tercet.workers")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tercet.workers", description="Join a core as one of its workers.")
    parser.add_argument("endpoint", help="the core's worker_endpoint")
    parser.add_argument("rank", type=int, help="this worker's rank; under torchrun, that of its first worker")
    parser.add_argument("--keys", help="a folder of CURVE keys, if the core has zmq_keys")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    configure_logging()
    if arguments.child:
        when_parent_ends(lambda: os._exit(0))
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)  # the group meets at rank 0, not at torchrun's agent

    rank = arguments.rank + int(os.environ.get("RANK", 0))
    try:
        link = Link(arguments.endpoint, rank, arguments.keys, rejoin=not arguments.child)
    except EngineError as error:
        parser.exit(1, f"{error}\n")
    try:
        with collector_paused():  # slow imports, so only after the core has heard from us
            from tercet.workers.device import share_cpus
            from tercet.workers.process.worker import Worker

        share_cpus()
        Worker(link, rank).run()
    except Exception as error:
        expected = link.loading and isinstance(error, ValueError | OSError | MemoryError)
        log.log(logging.DEBUG if expected else logging.ERROR, "Worker %d failed.", rank, exc_info=True)
        link.send(Failed(str(error) if expected else f"Worker {rank} failed: {type(error).__name__}: {error}"))
    threading.Event().wait()  # the core ends this process, once it has the message


if __name__ == "__main__":
    main()
