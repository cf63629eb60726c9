"""What one request at the limits of docs/limits.md costs other callers: `python -m benchmarks.isolation [NAME ...]`.

It serves SmolLM2-135M. While each request runs, for at most 20 s, another caller keeps a stream open and asks for
`/health`. The table has that caller's longest waits, and the memory that the server's processes gained together.
"""

import contextlib
import itertools
import json
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

from benchmarks.serving import family, random_ids, server

PATIENCE = 20  # seconds, after which a request is abandoned
VOCABULARY = range(49152)
COMPLETIONS = "/v1/completions"
JSON = {"Content-Type": "application/json"}


def completion(**fields):
    return COMPLETIONS, {"prompt": "Once", "max_tokens": 8, "ignore_eos": True} | fields


def constrained(**constraint):
    return completion(structured_outputs=constraint, max_tokens=40, ignore_eos=False)


def words(count):
    return ["".join(random.choices("abcdefghij", k=8)) for _ in range(count)]


def chained_schema(count):
    links = {f"d{n}": {"type": "object", "properties": {"next": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{count}": {"type": "null"}}}


REQUESTS = {
    "nothing unusual": completion,
    "128 samples": lambda: completion(n=128, logprobs=20, top_p=0.9),
    "128 beams": lambda: completion(best_of=128, use_beam_search=True, logprobs=20),
    "4,096 sequences": lambda: completion(prompt=[[7]] * 2048, n=2, max_tokens=1),
    "a full context": lambda: completion(prompt=random_ids(8000)),
    "prompt logprobs": lambda: completion(prompt=random_ids(1000), echo=True, logprobs=20, n=128, max_tokens=1),
    "stop strings": lambda: completion(n=128, stop=["a" * 1020 + word[:4] for word in words(64)]),
    "bad words": lambda: completion(n=128, bad_words=words(4096), bad_token_ids=[random_ids(64) for _ in range(4096)]),
    "DRY breakers": lambda: completion(n=128, dry_multiplier=1, dry_sequence_breakers=words(4096)),
    "logit bias": lambda: completion(n=128, logit_bias=dict.fromkeys(VOCABULARY, 1), allowed_token_ids=[*VOCABULARY]),
    "a long text": lambda: completion(prompt="word " * 6_000_000),
    "many values": lambda: completion(unknown=[{}] * 1_000_000),
    "messages": lambda: ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a " * 900}] * 16_384}),
    "tokenize": lambda: ("/tokenize", {"prompt": "a " * 1_499_000}),
    "tokenize digits": lambda: ("/tokenize", {"prompt": "1" * 4_000_000}),
    "detokenize": lambda: ("/detokenize", {"tokens": random_ids(2**20)}),
    "a first schema": lambda: constrained(json={"type": "object", "properties": {"name": {"type": "string"}}}),
    "a deep schema": lambda: constrained(json=chained_schema(11_000)),
    "a wide choice": lambda: constrained(choice=words(80_000)),
    "a runaway regex": lambda: constrained(regex="a?" * 50_000),
    "an ambiguous grammar": lambda: constrained(grammar="start: text\ntext: text text | /[a-z ]/"),
}


def token_times(url, done):
    times = []
    while not done.is_set():
        with httpx.stream("POST", url + COMPLETIONS, json=completion(max_tokens=500, stream=True)[1], timeout=60) as r:
            for _ in itertools.takewhile(lambda _: not done.is_set(), r.iter_lines()):
                times.append(time.perf_counter())
    return [*times, time.perf_counter()]


def health_waits(url, done):
    with httpx.Client(timeout=60) as http:
        return [http.get(f"{url}/health").elapsed.total_seconds() for _ in iter(lambda: done.wait(0.1), True)]


def resident(process):
    total = 0
    for each in family(process.pid):
        with contextlib.suppress(psutil.NoSuchProcess):  # a constraint's process may end meanwhile
            total += each.memory_info().rss
    return total


def sizes(process, done):
    return [resident(process) for _ in iter(lambda: done.wait(0.1), True)]


def send(url, content):
    try:
        with httpx.stream("POST", url, content=content, headers=JSON, timeout=PATIENCE) as reply:
            for _ in reply.iter_raw():
                pass
            return reply.status_code
    except httpx.ReadTimeout:
        return "left"


def measure(process, url, path, body):
    content, done = json.dumps(body).encode(), threading.Event()
    with ThreadPoolExecutor() as pool:
        tokens, health = pool.submit(token_times, url, done), pool.submit(health_waits, url, done)
        time.sleep(1)
        before, memory = resident(process), pool.submit(sizes, process, done)
        try:
            outcome = send(url + path, content)
            time.sleep(1)
        finally:
            done.set()
    pause = max(later - earlier for earlier, later in itertools.pairwise(tokens.result()))
    return outcome, pause, max(health.result()), (max(memory.result()) - before) / 1e9


def main():
    with server() as (process, url, _):
        print(f"{'request':22}{'status':>7}{'stream, s':>11}{'health, s':>11}{'added GB':>10}")
        for name in sys.argv[1:] or REQUESTS:
            print("{:22}{:>7}{:11.2f}{:11.2f}{:10.2f}".format(name, *measure(process, url, *REQUESTS[name]())))


if __name__ == "__main__":
    main()
