"""The `tercet` command: how it ends, whatever happens."""

import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from tercet.frontend.cli.signals import end_on_signal


def main() -> int:
    end_on_signal(signal.SIGTERM, _terminate, 128 + signal.SIGTERM)
    end_on_signal(signal.SIGINT, signal.default_int_handler, 128 + signal.SIGINT)
    try:
        return run(sys.argv[1:])
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):  # Python would report these if they came as it shuts down
            signal.signal(number, signal.SIG_DFL)
        for stream in (sys.stdout, sys.stderr):  # and likewise what it could not write
            with contextlib.suppress(OSError, AttributeError), open(os.devnull, "w") as nowhere:
                try:
                    stream.flush()
                except OSError:
                    os.dup2(nowhere.fileno(), stream.fileno())


def run(words: Sequence[str]) -> int:
    """Run a command line and return its exit status. A fault that is not Tercet's own becomes one line."""
    from tercet.core.protocol.errors import TercetError
    from tercet.frontend.cli.commands import dispatch
    from tercet.frontend.cli.flags import UsageError
    from tercet.frontend.terminal import say

    try:
        status = dispatch(words)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        raise
    except OSError as error:
        say(f"tercet: {error.filename}: {error.strerror}." if error.filename else f"tercet: {error.strerror or error}")
        return 1
    except UnicodeDecodeError:
        say("tercet: A file or the standard input is not UTF-8 text. Save it as UTF-8.")
        return 1
    except (TercetError, UsageError) as error:
        say(f"tercet: {error}")
        return 2 if isinstance(error, UsageError) else 1


def _terminate(number: int, _frame: object) -> NoReturn:
    signal.signal(number, lambda *_: None)  # a service manager may send it twice, which must not cut the drain
    raise SystemExit(128 + number)
