"""What drafts gain at best and cost at worst on SmolLM2-135M-Instruct. Engines with and without them take turns.

    python -m benchmarks.lookup_drafts rewrite
    python -m benchmarks.lookup_drafts wrong
    python -m benchmarks.lookup_drafts wrong-batch

In `rewrite` the model is shown a file, and writes it again with one name changed. In the other two, every draft is
wrong: the requests may use only a few tokens, so a match is nearly always found, and may repeat no run of three, so
what followed the match is banned. Times are those of whole requests, prompts included, and nothing is cached.
"""

import argparse
import random
import time
from typing import NamedTuple

from benchmarks.rounds import ratios
from tercet import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FEW_TOKENS = list(range(1000, 1016))
FILE = '''import csv
from dataclasses import dataclass


@dataclass
class Item:
    name: str
    price: float
    quantity: int


def read_items(path):
    """Read one item from each row of a CSV file."""
    items = []
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            items.append(Item(row["name"], float(row["price"]), int(row["quantity"])))
    return items


def total_value(items):
    return sum(item.price * item.quantity for item in items)


def running_low(items, threshold=5):
    """The names of the items that should be ordered again."""
    return sorted(item.name for item in items if item.quantity < threshold)


def report(path):
    items = read_items(path)
    print(f"{len(items)} items, worth {total_value(items):.2f}")
    for name in running_low(items):
        print("Order more of", name)
'''


class Case(NamedTuple):
    prompts: list[list[int]]
    params: SamplingParams


def rewrite(llm, round_):
    task = f"```python\n{FILE}```\n\nRename the function total_value to stock_value, and write out the whole file."
    tokenizer = llm.get_tokenizer()
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": task}], add_generation_prompt=True, tokenize=False
    )
    return Case([tokenizer.encode(text + "```python\n")], SamplingParams(temperature=0, max_tokens=300, stop="```"))


def always_wrong(round_, count, prompt_length, max_tokens):
    rng = random.Random(round_)
    prompts = [rng.choices(FEW_TOKENS, k=prompt_length) for _ in range(count)]
    bans = {"allowed_token_ids": FEW_TOKENS, "no_repeat_ngram_size": 3}
    return Case(prompts, SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **bans))


CASES = {
    "rewrite": rewrite,
    "wrong": lambda llm, round_: always_wrong(round_, count=1, prompt_length=64, max_tokens=128),
    "wrong-batch": lambda llm, round_: always_wrong(round_, count=32, prompt_length=8, max_tokens=32),
}


def run(llm, case, salt):
    """The answers, and the seconds that they took."""
    # Each prompt has its own salt, as another's answer could hold a right guess.
    prompts = [{"prompt_token_ids": ids, "cache_salt": f"{salt} {key}"} for key, ids in enumerate(case.prompts)]
    began = time.perf_counter()
    results = llm.generate(prompts, case.params)
    return [result.outputs[0].token_ids for result in results], time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    sizes = {"max_model_len": 1024, "max_num_seqs": 32, "num_kv_blocks": 256}
    with LLM(MODEL, **sizes) as plain, LLM(MODEL, speculative_config={"method": "suffix"}, **sizes) as drafting:
        seconds = {plain: [], drafting: []}
        for round_ in range(options.rounds):
            case = CASES[options.case](plain, round_)
            answers = {}
            for llm in reversed(seconds) if round_ % 2 else seconds:
                answers[llm], taken = run(llm, case, round_)
                seconds[llm].append(taken)
            assert answers[plain] == answers[drafting]
        counts = drafting.stats().total
    steps = counts.generated_tokens - counts.accepted_draft_tokens
    print(f"{counts.accepted_draft_tokens:,} of {counts.draft_tokens:,} draft tokens were right.")
    print(f"A sequence got {counts.generated_tokens / steps:.2f} tokens a step.")
    print(f"With drafts it ran at {ratios(seconds[plain], seconds[drafting])} times the speed.")


if __name__ == "__main__":
    main()
