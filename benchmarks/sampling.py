"""What sampling costs, against greedy decoding in the same run.

    python benchmarks/sampling.py [batch] [beams] [stages]

`batch` and `beams` time SmolLM2 through the engine. The prompts are short, so that decoding is nearly all of the time,
and the settings take turns. `stages` times the sampler alone, on a CPU, on logits that fall off as a model's do.
"""

import json
import statistics
import sys
import time

from tercet import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUESTS = 32
TOKENS = 32
ROUNDS = 5

PERSON = {"name": {"type": "string"}, "year_of_birth": {"type": "integer"}, "job": {"type": "string"}}
PEOPLE = {  # too long to be complete within TOKENS
    "type": "array",
    "items": {"type": "object", "properties": PERSON, "required": list(PERSON), "additionalProperties": False},
    "minItems": 8,
}
GREEDY = {"temperature": 0}
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1}
BATCH = {
    "greedy": GREEDY,
    "top-p with penalties": {"temperature": 0.8, "top_p": 0.9} | PENALTIES,
    "JSON schema": GREEDY | {"structured_outputs": {"json": json.dumps(PEOPLE)}},
}
STAGES = BATCH | {
    "5 logprobs": GREEDY | {"logprobs": 5},
    "4 beams": GREEDY | {"use_beam_search": True, "best_of": 4},
    "no repeated 3-gram": GREEDY | {"no_repeat_ngram_size": 3},
    "DRY": GREEDY | {"dry_multiplier": 0.8},
    "temperature": {"temperature": 0.8},
    "top-k": {"top_k": 40},
    "min-p": {"min_p": 0.05},
    "top-nσ": {"nsigma": 1},
    "eta": {"eta_cutoff": 1e-3},
    "dynamic temperature": {"dynatemp_min": 0.5, "dynatemp_max": 1.5},
    "quadratic": {"smoothing_factor": 0.3},
    "XTC": {"xtc_probability": 1},
    "Mirostat": {"mirostat_mode": 2},
    "typical": {"typical_p": 0.9},
    "tail-free": {"tfs": 0.95},
}


def compare(requests, cases):
    prompts = [f"List {number + 8} people as JSON:" for number in range(requests)]
    seconds = {name: [] for name in cases}
    with LLM(MODEL, enable_prefix_caching=False) as llm:
        for tokens in (2, *[TOKENS] * ROUNDS):  # the first round warms up
            for name, settings in cases.items():
                params = SamplingParams(max_tokens=tokens, min_tokens=tokens, seed=0, **settings)
                start = time.perf_counter()
                results = llm.generate(prompts, params)
                seconds[name].append(time.perf_counter() - start)
                assert {len(result.outputs[0].token_ids) for result in results} == {tokens}
    baseline = next(iter(seconds.values()))[1:]
    for name, (_, *times) in seconds.items():
        ratios = sorted(taken / base for taken, base in zip(times, baseline, strict=True))
        print(
            f"{requests} × {TOKENS} tokens, {name}: {requests * TOKENS / statistics.median(times):,.0f} tokens/s, "
            f"{statistics.median(ratios):.3f} times the time ({ratios[0]:.3f} to {ratios[-1]:.3f})"
        )


def batch():
    compare(REQUESTS, BATCH)


def beams():
    compare(1, {f"width {width}": {"use_beam_search": True, "best_of": width} for width in (1, 4)})


def stages():
    import numpy as np
    import torch
    from transformers import AutoTokenizer

    from tercet.core.protocol.params import TokenParams
    from tercet.ops import load_ops
    from tercet.workers.sampling import Sampler
    from tercet.workers.sequence import WorkerSequence

    tokenizer, length = AutoTokenizer.from_pretrained(MODEL), 1000
    ops, vocab = load_ops("auto", torch.device("cpu"), torch.float32), len(tokenizer)
    sampler = Sampler(ops, num_seqs=REQUESTS, vocab_size=vocab, tokenizer=tokenizer, named_processors=[])
    logits = -1.5 * (torch.rand(REQUESTS, vocab).argsort() + 1.0).log()  # Zipf's law
    output = tokenizer.encode('[{"name": "Ada')  # inside a string, where a mask is widest
    history = torch.cat([torch.randint(vocab, (REQUESTS, length - len(output))), torch.tensor([output] * REQUESTS)], 1)
    history = history.int()

    def step(rows):
        fresh, seq_ids, lengths = (
            logits[:rows].clone(),
            np.arange(rows, dtype=np.int32),
            np.full(rows, length, np.int32),
        )
        start = time.perf_counter()
        assert not sampler.sample(fresh, seq_ids, lengths, history).fetch().failures
        return time.perf_counter() - start

    print(f"µs a step with {length:,} tokens of history: 1 row, {REQUESTS} rows")
    for name, settings in STAGES.items():
        params = TokenParams(**{"temperature": 1, "seed": 0, "eos_token_ids": [tokenizer.eos_token_id]} | settings)
        if params.structured_outputs:
            sampler.constraints.hold(0, params.structured_outputs).compiled.result()
        for seq_id, tokens in enumerate(history.tolist()):
            sampler.join(WorkerSequence(seq_id, tokens, length - len(output), params, seq_id, 0))
        one, many = (statistics.median(step(rows) for _ in range(4 + 64 // rows)) for rows in (1, REQUESTS))
        print(f"{name:22} {one * 1e6:7,.0f} {many * 1e6:9,.0f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (batch, beams, stages)}
    for name in sys.argv[1:] or parts:
        parts[name]()
