"""What drafts gain at best and cost at worst on SmolLM2-135M-Instruct. Engines with and without them take turns.

    python -m benchmarks.lookup_drafts rewrite
    python -m benchmarks.lookup_drafts wrong
    python -m benchmarks.lookup_drafts wrong-batch

In `rewrite` the model is shown a file, and is asked for it again with one name changed. The answer is cut at the
file's length. In the other two, every draft is wrong: the requests may use only a few tokens, so a match is nearly
always found, and may repeat no run of three, so what followed the match is banned.

A first request reads the prompts into the prefix cache, and a second one writes the answers. Drafts speed up only the
second, so its ratio is given alone, and then with the prompts' time added.
"""

import argparse
import itertools
import random
import time
from functools import partial
from typing import NamedTuple

from benchmarks.rounds import ratios
from tercet import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SECONDS = 60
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
    params = SamplingParams(temperature=0, max_tokens=len(tokenizer.encode(FILE)))
    return Case([tokenizer.encode(text + "```python\n")], params)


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
    """The answers, the seconds that writing them took, and those with the prompts'."""
    # Each prompt has its own salt, as another's answer could hold a right guess.
    prompts = [{"prompt_token_ids": ids, "cache_salt": f"{salt} {key}"} for key, ids in enumerate(case.prompts)]
    began = time.perf_counter()
    llm.generate(prompts, SamplingParams(max_tokens=1))
    shown = time.perf_counter()
    results = llm.generate(prompts, case.params)
    ended = time.perf_counter()
    return [result.outputs[0].token_ids for result in results], ended - shown, ended - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, help="by default, as many as begin within a minute")
    options = parser.parse_args()
    engine = partial(LLM, options.model, max_model_len=1024, max_num_seqs=32, num_kv_blocks=256)
    with engine() as plain, engine(speculative_config={"method": "suffix"}) as drafting:
        writing, whole = {plain: [], drafting: []}, {plain: [], drafting: []}
        deadline = time.perf_counter() + SECONDS
        for round_ in itertools.count():
            case = CASES[options.case](plain, round_)
            answers = {}
            for llm in reversed(whole) if round_ % 2 else whole:
                answers[llm], writing_seconds, whole_seconds = run(llm, case, round_)
                writing[llm].append(writing_seconds)
                whole[llm].append(whole_seconds)
            assert answers[plain] == answers[drafting]
            if round_ + 1 == options.rounds or (not options.rounds and time.perf_counter() > deadline):
                break
        counts = drafting.stats().total
    steps = counts.generated_tokens - counts.accepted_draft_tokens
    print(
        f"In {round_ + 1} rounds, {counts.accepted_draft_tokens:,} of {counts.draft_tokens:,} draft tokens were right."
    )
    print(f"A sequence got {counts.generated_tokens / steps:.2f} tokens a step.")
    print(f"With drafts it wrote at {ratios(writing[plain], writing[drafting])} times the speed,")
    print(f"or {ratios(whole[plain], whole[drafting])} with the prompts' time.")


if __name__ == "__main__":
    main()
