"""What a trainer's round costs beside generating: the time of an update, and the memory that sleep gives back.

    python -m benchmarks.training [--model NAME] [--dtype float32] [--rounds 5] [--tokens 16000]

Updates come from transformers' model in --dtype, and from the folder that it saves. Their times stand beside that of
starting the engine, and that of merely writing as many bytes to the temporary folder. Before each sleep, --tokens
tokens fill the KV cache. Memory is the workers' resident set on a CPU, and what the driver counts on a GPU.
"""

import argparse
import random
import tempfile
import time

import psutil
import torch
import transformers

from benchmarks.rounds import ratios, spread
from tercet import LLM, SamplingParams
from tercet.frontend.tools.bench.workloads import CHAT

PROMPT_TOKENS = 128
ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1, logprobs=0)


def timed(function, *arguments, **options):
    began = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - began


def write_plainly(model):
    with tempfile.TemporaryFile() as file:
        for parameter in model.parameters():
            file.write(parameter.detach().view(-1).view(torch.uint8).numpy().data)


def used_bytes():
    if torch.cuda.is_available():
        free, total = torch.cuda.mem_get_info()
        return total - free
    return sum(process.memory_info().rss for process in psutil.Process().children(recursive=True))


def measure_updates(llm, model, rounds, start_seconds):
    print(f"first update:      {timed(llm.load_weights, model.named_parameters()):.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        times = [
            (
                timed(llm.load_weights, model.named_parameters()),
                timed(llm.load_weights, folder),
                timed(write_plainly, model),
            )
            for _ in range(rounds)
        ]
    tensors, folders, writes = zip(*times, strict=True)
    for label, seconds in (("from tensors: ", tensors), ("from a folder:", folders)):
        faster = ratios([start_seconds] * rounds, seconds)
        print(f"{label}     {spread(seconds, 2)} s, {ratios(seconds, writes)} plain writes; a start takes {faster}")


def measure_sleep(llm, level, tokens):
    prompts = [random.choices(range(10, 380), k=PROMPT_TOKENS) for _ in range(tokens // PROMPT_TOKENS)]
    before = llm.generate(prompts, ONE_TOKEN)[0].outputs
    stats, awake = llm.stats(), used_bytes()
    sleeping = timed(llm.sleep, level)
    given_back = awake - used_bytes()
    waking = timed(llm.wake_up)
    assert llm.generate(prompts[:1], ONE_TOKEN)[0].outputs == before
    taken = stats.weight_bytes + stats.kv_bytes
    print(
        f"level {level}:           {given_back / 1e6:,.0f} MB given back, {given_back / taken:.0%} of the "
        f"{taken / 1e6:,.0f} MB of weights and cache; asleep in {sleeping:.2f} s, awake in {waking:.2f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=CHAT)
    parser.add_argument("--dtype", default="float32", help="of the trainer's model")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=16000)
    options = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    began = time.perf_counter()
    with LLM(options.model, num_kv_blocks=options.tokens // 16, max_model_len=2 * PROMPT_TOKENS) as llm:
        start_seconds = time.perf_counter() - began
        print(f"start:             {start_seconds:.2f} s")
        measure_updates(llm, model, options.rounds, start_seconds)
        for level in (1, 2):
            measure_sleep(llm, level, options.tokens)


if __name__ == "__main__":
    main()
