"""`python -m tercet.core CONFIG FOLDER REPLICA`, as `CoreProcess` starts it.

Standard output reports to the parent, a line of JSON each: null once the engine is ready, and the cause when it ends.
"""

import contextlib
import os
import shutil
import signal
import sys
import threading

import msgspec

from tercet.core.client.launch import GAVE_UP
from tercet.core.config import EngineConfig
from tercet.core.loop import Core
from tercet.core.protocol.errors import EngineError
from tercet.core.transport.processes import configure_logging, when_parent_ends

STOP = signal.SIGUSR2  # how the thread that watches the parent interrupts the main one


def report(cause: str | None) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, msgspec.json.encode(cause) + b"\n")


def main(config: str, folder: str, replica: str) -> None:
    configure_logging()
    signal.signal(STOP, lambda *_: sys.exit())
    main_thread = threading.get_ident()
    when_parent_ends(lambda: signal.pthread_kill(main_thread, STOP))
    core = Core(msgspec.json.decode(config, type=EngineConfig), folder, int(replica))
    cause = "The engine's core has crashed."
    try:
        core.start()
        report(None)
        core.run()
    except EngineError as error:
        cause = str(error)
        sys.exit(GAVE_UP)
    except SystemExit:
        cause = "The engine was shut down."
    finally:
        signal.signal(STOP, lambda *_: None)
        core.close(cause)
        shutil.rmtree(folder, ignore_errors=True)
        report(cause)


if __name__ == "__main__":
    main(*sys.argv[1:])
