"""`python -m tercet.core ARGUMENTS`, as `CoreProcess` starts it.

Each line of standard output is a `CoreReport`.
"""

import contextlib
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import msgspec

from tercet.core.loop import Core
from tercet.core.protocol.controls import UPDATE_FOLDER_PREFIX, WeightVersion
from tercet.core.protocol.errors import CheckpointChangedError, EngineError
from tercet.core.protocol.lifecycle import GAVE_UP, CoreArguments, CoreReport
from tercet.core.transport.log_format import configure_logging
from tercet.core.transport.processes import was_told_to_stop, when_parent_ends

STOP = signal.SIGUSR2  # how the thread that watches the parent interrupts the main one


def send(report: CoreReport) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, msgspec.json.encode(report) + b"\n")


def remove_updates(weights: WeightVersion) -> None:
    """The copies that a parent has written, and was killed before it could remove."""
    folder = Path(weights.updates[-1][0].path).parent
    if folder.name.startswith(UPDATE_FOLDER_PREFIX):
        for update in folder.parent.glob(f"{UPDATE_FOLDER_PREFIX}*"):
            shutil.rmtree(update, ignore_errors=True)
        with contextlib.suppress(OSError):
            folder.parent.rmdir()


def main(arguments: CoreArguments) -> None:
    configure_logging()
    signal.signal(STOP, lambda *_: sys.exit())
    main_thread = threading.get_ident()
    when_parent_ends(lambda: signal.pthread_kill(main_thread, STOP))
    core = Core(arguments)
    ending = CoreReport(cause="The engine's core has crashed.")
    is_orphan = False
    try:
        core.start()
        send(CoreReport(core.provenance))
        core.run()
    except EngineError as error:
        ending.cause = str(error)
        ending.checkpoint_changed = isinstance(error, CheckpointChangedError)
        sys.exit(GAVE_UP)
    except SystemExit:
        ending.cause = "The engine was shut down."
        is_orphan = not was_told_to_stop()
    finally:
        signal.signal(STOP, lambda *_: None)
        core.close(ending.cause)
        shutil.rmtree(arguments.folder, ignore_errors=True)
        if is_orphan and arguments.adapter_store:  # a parent that lives needs it for the next core
            shutil.rmtree(arguments.adapter_store, ignore_errors=True)
        # With zmq_controls they may be a client's, which other cores use too.
        if is_orphan and core.provenance.weights is not None and not arguments.config.zmq_controls:
            remove_updates(core.provenance.weights)
        send(ending)


if __name__ == "__main__":
    main(msgspec.json.decode(sys.argv[1], type=CoreArguments))
