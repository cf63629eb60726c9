"""Servers of SmolLM2-1.7B with and without drafts, taking turns. docs/performance.md says how to start them.

    python -m benchmarks.drafts plain=http://127.0.0.1:8000 drafts=http://127.0.0.1:8001 [--cases prose code]

Times are those of whole requests, prompts included.
"""

import argparse
import json
import random
import time
from functools import partial
from urllib.request import Request, urlopen

import numpy as np

from benchmarks.rounds import ratios, spread
from tercet.frontend.tools.bench.run import bench_server
from tercet.frontend.tools.bench.workloads import COMMON, LARGE, Workload

MAX_TOKENS = 128
ROUNDS = 5
QUESTIONS = {  # one for each round
    "prose": [
        "Explain why the sky is blue.",
        "Write a short story about a lighthouse keeper.",
        "Describe how bread is made.",
        "What were the causes of the French Revolution?",
        "Give advice to someone who is moving to a new city.",
    ],
    "code": [
        "Write a Python function that merges two sorted lists.",
        "Write a C function that reverses a string.",
        "Write a JavaScript function that counts the words in a text.",
        "Write a Python class for a queue.",
        "Write a Java method for binary search.",
    ],
}
RANDOM_PROMPTS = {
    "random": {"num_prompts": 1, "input_len": [64], "output_len": [96], "max_concurrency": 1},
    "crowd": {"num_prompts": 32, "input_len": [4], "output_len": [16]},
}


def answer(question, url):
    """The tokens, and the seconds that they took."""
    messages = [{"role": "user", "content": question}]
    body = {"model": LARGE, "messages": messages, "temperature": 0, "max_tokens": MAX_TOKENS}
    request = Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
    began = time.perf_counter()
    with urlopen(request) as reply:
        return json.load(reply)["usage"]["completion_tokens"], time.perf_counter() - began


def complete(workload, url):
    tokens = sum(count for _, count in workload.requests())
    return tokens, tokens / bench_server(url, LARGE, None, workload)["output_tokens_per_second"]


def tasks(case):
    if case in QUESTIONS:
        return [partial(answer, question) for question in QUESTIONS[case]]
    workloads = (Workload(**COMMON | RANDOM_PROMPTS[case], seed=random.getrandbits(32)) for _ in range(ROUNDS))
    return [partial(complete, workload) for workload in workloads]


def report(title, results):
    speeds = {name: [tokens / seconds for tokens, seconds in runs] for name, runs in results.items()}
    for name, own in speeds.items():
        ratio = ratios(own, next(iter(speeds.values())))
        print(f"{title:16}{name:20}{spread(own, 1)} tokens/s, {ratio} times the first", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--cases", nargs="+", choices=[*QUESTIONS, *RANDOM_PROMPTS], default=[*QUESTIONS])
    options = parser.parse_args()
    urls = dict(server.split("=", 1) for server in options.servers)
    by_case = {}
    for case in options.cases:
        results = by_case[case] = {name: [] for name in urls}
        for turn, task in enumerate(tasks(case)):
            for name in reversed(urls) if turn % 2 else urls:
                results[name].append(task(urls[name]))
        report(case, results)
    if QUESTIONS.keys() <= by_case.keys():  # the tokens and the seconds of each round, summed
        sums = {name: np.sum([by_case[case][name] for case in QUESTIONS], axis=0) for name in urls}
        report(" and ".join(QUESTIONS), sums)


if __name__ == "__main__":
    main()
