"""One engine in a process of its own: `engine.py PACKAGE FOLDER OPTIONS`.

Tercet and vLLM have the same Python interface, so the package's name is all that differs. Each line of the input is a
workload and a seed, and is answered by a line of JSON. A first line tells that the engine has started.
"""

import importlib
import json
import os
import sys
import time
from pathlib import Path

from benchmarks.versus_vllm.workloads import Load


def run(package, llm, load, prompts):
    params = package.SamplingParams(**load.settings, max_tokens=load.output_tokens, ignore_eos=True)
    began = time.perf_counter()
    results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
    seconds = time.perf_counter() - began
    outputs = [output.token_ids for result in results for output in result.outputs]
    if [len(ids) for ids in outputs] != [load.output_tokens] * load.samples:
        raise SystemExit("The engine did not make all the tokens that were asked for.")
    return {"seconds": seconds, "first_tokens": [ids[0] for ids in outputs]}


def main():
    name, folder, options = sys.argv[1:]
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what an engine prints goes to the log
    vocab_size = json.loads(Path(folder, "config.json").read_text())["vocab_size"]

    began = time.perf_counter()
    package = importlib.import_module(name)
    llm = package.LLM(folder, **json.loads(options))
    print(json.dumps({"seconds": time.perf_counter() - began, "version": package.__version__}), file=replies)

    for line in sys.stdin:
        fields, seed = json.loads(line)
        load = Load(*fields)
        print(json.dumps(run(package, llm, load, load.prompts(vocab_size, seed))), file=replies)


if __name__ == "__main__":
    main()
