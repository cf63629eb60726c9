"""The time to a long prompt's first token in a restarted engine that has its KV on disk, against computing it.

    python -m benchmarks.offloading [--model NAME] [--tokens 4000] [--rounds 3] [--folder FOLDER]

Each round starts three engines in turn, and gives each the same new prompt. The first does not offload. The second
writes the folder, and is killed a second after its reply. The third reads it, after the files have been dropped from
the system's page cache, unless --page-cache is given. All three must give the same token and logprob.
"""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.rounds import ratios, spread
from tercet import LLM, SamplingParams
from tercet.frontend.tools.bench.workloads import CHAT

FIRST_TOKEN = SamplingParams(temperature=0, max_tokens=1, logprobs=0)


def first_token(llm, prompt):
    """Its seconds, and the result."""
    llm.generate([prompt[:8]], FIRST_TOKEN)  # too short to be cached
    began = time.perf_counter()
    (result,) = llm.generate([prompt], FIRST_TOKEN)
    return time.perf_counter() - began, result


def drop_from_page_cache(folder):
    for path in Path(folder).rglob("*.kv"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_round(options, folder):
    """The seconds of the three engines."""
    prompt = random.choices(range(10, 380), k=options.tokens)
    offloading = {"kv_offloading_size": 64, "kv_offloading_dir": folder}
    with LLM(options.model) as llm:
        plain, expected = first_token(llm, prompt)
    with LLM(options.model, **offloading) as llm:
        writing, written = first_token(llm, prompt)
        time.sleep(1)
        for process in reversed(psutil.Process().children(recursive=True)):
            process.kill()
    if not options.page_cache:
        drop_from_page_cache(folder)
    with LLM(options.model, **offloading) as llm:
        reading, read = first_token(llm, prompt)
        megabytes = llm.stats().total.offload_loaded_bytes / 1e6
    assert expected.outputs == written.outputs == read.outputs
    print(f"{plain:.3f} s, {writing:.3f} s, {reading:.3f} s; {read.num_cached_tokens:,} tokens in {megabytes:.0f} MB")
    return plain, writing, reading


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=CHAT)
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="a folder on the disk to measure; the default is the temporary one")
    parser.add_argument("--page-cache", action="store_true")
    options = parser.parse_args()
    rounds = []
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            rounds.append(run_round(options, folder))
    plain, writing, reading = zip(*rounds, strict=True)
    print(f"computed:         {spread(plain, 3)} s")
    print(f"while offloading: {ratios(writing, plain)} times as long")
    print(f"after a restart:  {spread(reading, 3)} s, {ratios(plain, reading)} times sooner")


if __name__ == "__main__":
    main()
