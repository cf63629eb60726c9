"""Runs the fuzzers under a cap on memory and on the time for one input, and prints each kind of finding once."""

import argparse
import faulthandler
import itertools
import logging
import resource
import signal
import sys
import time
import traceback
from collections import Counter

import psutil

from tests.fuzz import PARSERS, attempt

MAX_EXTRA_BYTES = 512 << 20
MAX_INPUT_SECONDS = 3  # of the processor's time
MAX_STUCK_SECONDS = 120  # by the clock, for an input that blocks or that loops where no signal is handled


class TooSlow(BaseException):
    """It is no `Exception`, or a parser might take it for a fault of its input."""


def interrupt(signal_number, frame):
    raise TooSlow(f"one input took over {MAX_INPUT_SECONDS} s")


def cap_memory(most):
    resource.setrlimit(resource.RLIMIT_DATA, (most, resource.getrlimit(resource.RLIMIT_DATA)[1]))


def timed_attempt(parser, seed):
    faulthandler.dump_traceback_later(MAX_STUCK_SECONDS, exit=True)
    signal.setitimer(signal.ITIMER_PROF, MAX_INPUT_SECONDS)
    try:
        return attempt(parser, seed)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        faulthandler.cancel_dump_traceback_later()


def fuzz(parser, first_seed, seconds):
    """Returns whether it found nothing."""
    attempt(parser, 0)  # the imports count against neither cap
    cap_memory(psutil.Process().memory_info().data + MAX_EXTRA_BYTES)
    outcomes, places = Counter(), set()
    began = time.process_time()
    for seed in itertools.count(first_seed):
        try:
            outcomes[timed_attempt(parser, seed)] += 1
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a panic in Rust is no `Exception` either
            outcomes["FAILED"] += 1
            frames = [it for it in traceback.extract_tb(error.__traceback__) if it.filename != __file__]
            place = type(error).__name__, frames[-1].filename, frames[-1].lineno
            if place not in places:
                places.add(place)
                print(f"{parser}, seed {seed}: {error!r:.400}\n{''.join(traceback.format_list(frames[-3:]))}")
        if (spent := time.process_time() - began) >= seconds:
            break
    cap_memory(resource.getrlimit(resource.RLIMIT_DATA)[1])
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common())
    print(f"{parser}: {outcomes.total():,} inputs from seed {first_seed} in {spent:.0f} s: {counts}.", flush=True)
    return not places


def main():
    command = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    command.add_argument("parser", nargs="?", choices=PARSERS, help="by default, each in turn")
    command.add_argument("--seconds", type=float, default=120, help="for each parser; with 0, one input is tried")
    command.add_argument("--seed", type=int, default=0, help="that of the first input")
    options = command.parse_args()
    faulthandler.enable()
    logging.disable(logging.WARNING)
    signal.signal(signal.SIGPROF, interrupt)
    parsers = [options.parser] if options.parser else PARSERS
    passed = [fuzz(parser, options.seed, options.seconds) for parser in parsers]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
