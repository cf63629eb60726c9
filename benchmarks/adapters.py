"""The speed of a workload whose requests are spread over several LoRA adapters, against the plain model's.

    python -m benchmarks.adapters FOLDER [--adapters 8] [--rank 16] [--rounds 5]

peft saves random adapters of all linear layers in FOLDER, unless they are there. With --rounds 0, that is all.
The plain speed is that of an engine without enable_lora. The two engines take turns.
"""

import argparse
import random
import time
from pathlib import Path

from benchmarks.rounds import ratios, spread
from tercet import LLM
from tercet.frontend.tools.bench.workloads import CHAT, COMMON, PRESETS, Workload


def save_adapter(folder, rank):
    import peft
    import transformers

    config = peft.LoraConfig(r=rank, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(CHAT), config).save_pretrained(folder)


def tokens_per_second(llm, names, **changes):
    workload = Workload(**COMMON | PRESETS["mixed"][1] | changes, seed=random.getrandbits(32))
    prompts, lengths = zip(*workload.requests(), strict=True)
    adapters = [names[place % len(names)] for place in range(len(prompts))]
    began = time.perf_counter()
    results = llm.generate(prompts, list(map(workload.params, lengths)), lora_request=adapters)
    return sum(len(result.outputs[0].token_ids) for result in results) / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    for name, default in {"adapters": 8, "rank": 16, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    names = [f"rank-{options.rank}-{index}" for index in range(options.adapters)]
    for name in names:
        if not (options.folder / name).is_dir():
            save_adapter(options.folder / name, options.rank)
    if not options.rounds:
        return
    with LLM(CHAT) as plain, LLM(CHAT, lora_modules=[f"{name}={options.folder / name}" for name in names]) as adapted:
        cases = {"plain": (plain, [None]), f"{len(names)} adapters": (adapted, names), "none asked": (adapted, [None])}
        for case in cases.values():
            tokens_per_second(*case, input_len=[4], output_len=[1, 32])
        speeds = {name: [] for name in cases}
        for turn in range(options.rounds):
            for name in reversed(cases) if turn % 2 else cases:
                speeds[name].append(tokens_per_second(*cases[name]))
    for name, runs in speeds.items():
        print(f"{name:12}{spread(runs, 0)} tokens/s, {ratios(runs, speeds['plain'])} of plain")


if __name__ == "__main__":
    main()
