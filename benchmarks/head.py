"""What drafting with an MTP head costs, in plain steps, on random weights in the shape of Qwen3.5-0.8B.

    python -m benchmarks.head

Two runners take turns in every round, one with the head and one without. Steps go straight to them.
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.families import qwen3_5
from benchmarks.rounds import spread
from tercet.core.config import EngineConfig
from tercet.core.protocol.params import TokenParams
from tercet.core.protocol.steps import NULL_BLOCK, Step
from tercet.workers.process.startup import start_runner
from tercet.workers.process.trials import Trials

PROMPT = 64
LONGEST = 1024
STATE_ROW = 1
PUBLISHED_TOKENS = 2.81  # for a step of Qwen3.8-27B with its head, over mixed tasks (llama.cpp, pull request 27342)


class OneSequence:
    def __init__(self, config, clock):
        runner, info = start_runner(config)
        self._trials = Trials(runner, adapted=False)
        self._clock = clock
        prompt = random.Random(0).choices(range(info.vocab_size), k=PROMPT)
        join = self._trials.join(0, prompt, TokenParams(max_tokens=LONGEST, temperature=0, seed=0))
        join.blocks = list(range(1, 1 + LONGEST // info.block_size))
        self._trials.run(Step(joins=[join], state_copies=[(STATE_ROW, NULL_BLOCK)]))
        self._trials.run(Step(seq_ids=[0], starts=[0], counts=[PROMPT], samples=[1], state_rows=[STATE_ROW]))
        self._position = PROMPT

    def seconds(self, drafts=0):
        step = Step(seq_ids=[0], starts=[self._position], counts=[1], samples=[1], state_rows=[STATE_ROW])
        if drafts:
            step.max_drafts = {0: drafts}
        began = self._clock()
        result = self._trials.run(step)
        seconds = self._clock() - began
        proposed, accepted = result.drafts.get(0, (0, 0))
        assert proposed == drafts
        self._position += 1 + accepted
        return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--drafts", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    options = parser.parse_args()
    drafts = options.drafts
    if PROMPT + (1 + options.rounds) * (drafts + 2) >= LONGEST:
        parser.error(f"So many rounds would pass {LONGEST:,} tokens.")
    clock = time.process_time if options.cpu_time else time.perf_counter
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model, more, _ = qwen3_5(Path(folder), options.layers)
        more |= {"device": "cpu", "skip_tokenizer_init": True, "max_model_len": LONGEST, "max_num_seqs": 1}
        threads = torch.get_num_threads()

        def start(**speculative_config):
            torch.set_num_threads(threads)  # the C kernels take torch's threads over, and leave it one
            return OneSequence(EngineConfig(model=model, speculative_config=speculative_config, **more), clock)

        plain, headed = start(method="none"), start(method="mtp", num_speculative_tokens=drafts)
        rounds = [(plain.seconds(), headed.seconds(), headed.seconds(drafts)) for _ in range(1 + options.rounds)]
    rounds = rounds[1:]  # the first records the graphs
    drafting = [with_drafts / base for base, _, with_drafts in rounds]
    print(f"A plain step takes {spread([1e3 * base for base, _, _ in rounds], 1)} ms.")
    print(f"With the head, one without drafts takes {spread([idle / base for base, idle, _ in rounds])} plain steps,")
    print(f"and one that drafts {drafts} tokens and checks them takes {spread(drafting)}.")
    estimate = PUBLISHED_TOKENS / statistics.median(drafting)
    print(f"At the published {PUBLISHED_TOKENS} tokens a step, that is an estimated {estimate:.2f} times the speed.")


if __name__ == "__main__":
    main()
