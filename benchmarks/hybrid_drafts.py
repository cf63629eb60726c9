"""What it costs a hybrid to check drafts and take them back, in plain steps, on random weights in its real shape.

    python -m benchmarks.hybrid_drafts qwen3.5
    python -m benchmarks.hybrid_drafts granite --drafts 7

The steps go straight to a worker's runner, and each kind takes its turn in every round. No proposer runs.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.families import granite, qwen3_5
from benchmarks.rounds import spread
from tercet.core.config import EngineConfig
from tercet.core.protocol.params import TokenParams
from tercet.core.protocol.steps import NULL_BLOCK, Step
from tercet.workers.process.startup import start_runner
from tercet.workers.process.trials import Trials

PROMPT = 64
LONGEST = 2048
STATE_ROW = 1


class OneSequence:
    def __init__(self, runner, info, clock):
        self._trials = Trials(runner, adapted=False)
        self._clock = clock
        self._position = 0
        prompt = random.Random(0).choices(range(info.vocab_size), k=PROMPT)
        join = self._trials.join(0, prompt, TokenParams(max_tokens=LONGEST, temperature=0, seed=0))
        join.blocks = list(range(1, 1 + LONGEST // info.block_size))
        self._trials.run(Step(joins=[join], state_copies=[(STATE_ROW, NULL_BLOCK)]))
        self._run(count=PROMPT, samples=1, kept=PROMPT)

    def seconds(self, drafts, accepted):
        """Of the second such step, since a step finishes the work of the drafts that the one before accepted."""
        self._run(1 + drafts, 1 + drafts, 1 + accepted)
        began = self._clock()
        self._run(1 + drafts, 1 + drafts, 1 + accepted)
        return self._clock() - began

    def _run(self, count, samples, kept):
        step = Step(seq_ids=[0], starts=[self._position], counts=[count], samples=[samples], state_rows=[STATE_ROW])
        self._trials.run(step)
        self._position += kept


def main():
    models = {"qwen3.5": qwen3_5, "granite": granite}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=models)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--drafts", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    options = parser.parse_args()
    drafts = options.drafts
    if PROMPT + options.rounds * 2 * (drafts + 3) + drafts >= LONGEST:
        parser.error(f"So many rounds would pass {LONGEST:,} tokens.")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model, more, _ = models[options.model](Path(folder), options.layers)
        sizes = {"max_model_len": LONGEST, "max_num_seqs": 1, "num_speculative_tokens": drafts}
        runner, info = start_runner(EngineConfig(model=model, device="cpu", skip_tokenizer_init=True, **sizes, **more))
        sequence = OneSequence(runner, info, time.process_time if options.cpu_time else time.perf_counter)
        plain, rejected, accepted = [], [], []
        for _ in range(options.rounds):
            plain.append(sequence.seconds(0, 0))
            rejected.append(sequence.seconds(drafts, 0) / plain[-1])
            accepted.append(sequence.seconds(drafts, drafts) / plain[-1])
    print(f"A plain step takes {spread([1e3 * each for each in plain], 1)} ms.")
    print(f"One that checks {drafts} drafts takes {spread(rejected)} plain steps if all are wrong,")
    print(f"and {spread(accepted)} if all are right.")


if __name__ == "__main__":
    main()
