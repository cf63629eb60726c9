"""What a narrower KV cache costs in finding a fact at the far end of a long context.

    python -m benchmarks.needle HuggingFaceTB/SmolLM2-135M-Instruct --length 2048

A document begins with a few facts, and prose follows up to the length. Then one fact is begun again, and the model
must go on with its five digits. A document's questions share its KV, so each costs only a few tokens.
"""

import argparse
import random
from pathlib import Path

import numpy as np

from tercet import LLM, SamplingParams

PROSE = Path(__file__).with_name("perplexity.txt")
FACTS = (  # worded unlike each other, or a small model mixes them up whatever its cache is
    "The secret code of Alice's locker is",
    "Captain Boris sails a ship with the hull number",
    "Grandmother won the lottery with ticket",
    "The purple dragon sleeps on a pile of exactly",
    "To telephone the bakery, dial",
    "Our astronomer named her comet",
    "The stolen violin bears the engraving",
    "Farmer Hiro's postal code is",
)
ROOM = 32  # tokens for a question and its answer


def document(tokenizer, length, seed):
    """Its tokens, and for each fact those of the question and of the answer."""

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    rng = random.Random(seed)
    facts = [(f"\n{fact}", f" {rng.randrange(10_000, 100_000)}") for fact in rng.sample(FACTS, len(FACTS))]
    start = tokenizer.encode("Remember these facts." + "".join(f"{fact}{number}." for fact, number in facts) + "\n\n")
    prose = encode(PROSE.read_text("utf-8"))
    first = rng.randrange(len(prose))
    filler = [prose[(first + index) % len(prose)] for index in range(length - ROOM - len(start))]
    return start + filler, [(encode("\n" + question), encode(answer)) for question, answer in facts]


def score(llm, length, documents):
    """For each question, whether the likeliest tokens are the answer, and the answer's logprob."""
    found, logprobs = [], []
    for seed in range(documents):
        context, questions = document(llm.get_tokenizer(), length, seed)
        prompts = []
        for question, answer in questions:
            prompts += [context + question + answer[:given] for given in range(len(answer))]
        # prompt_logprobs would compute the document again for each question
        results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=1, logprobs=20))
        outputs = iter(result.outputs[0] for result in results)
        for _, answer in questions:
            steps = [(token, next(outputs)) for token in answer]
            found.append(all(output.token_ids[0] == token for token, output in steps))
            logprobs.append(sum(logprob_of(token, output.logprobs[0]) for token, output in steps))
    return np.array(found), np.array(logprobs)


def logprob_of(token, likeliest):
    """A token that is not among them counts as the last."""
    if token in likeliest:
        return likeliest[token].logprob
    return min(entry.logprob for entry in likeliest.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--documents", type=int, default=2)
    parser.add_argument("--types", nargs="+", default=["auto", "float16", "bfloat16", "fp8", "fp8_e5m2"])
    options = parser.parse_args()
    for name in options.types:
        with LLM(options.model, dtype="float32", kv_cache_dtype=name, max_model_len=options.length) as llm:
            found, logprobs = score(llm, options.length, options.documents)
        line = f"{name:10}{found.sum():4} of {len(found)} found; the answer's mean logprob is {logprobs.mean():.3f}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
