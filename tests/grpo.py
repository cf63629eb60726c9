"""Trains examples/grpo.py with the real TRL, and checks each step's logprobs against the trainer's own.

    python -m tests.grpo [full] [lora] [--steps 12] [--sleep-level 2]

A third of the way through, the worker is killed between an update and its samples. At two thirds it is killed while
it generates. The reward must rise, and the logprobs must agree throughout.
"""

import argparse
import runpy
import statistics
import tempfile
import threading
from pathlib import Path

import psutil
import torch
from transformers import PrinterCallback

from tercet.trl import Rollouts
from tests.helpers import wait_until

EXAMPLE = Path(__file__).parents[1] / "examples" / "grpo.py"
TOLERANCE = 1e-4
LEAST_GAIN = 0.2  # from the mean reward of the first three steps to that of the last three


def kill_worker():
    children = psutil.Process().children(recursive=True)
    (worker,) = [child for child in children if "tercet.workers" in child.cmdline()]
    worker.kill()


class WatchedRollouts(Rollouts):
    def __init__(self, steps, **options):
        super().__init__(**options)
        self.idle_kill, self.busy_kill = steps // 3, 2 * steps // 3
        self.differences = []

    def _update(self, llm, model, step):
        super()._update(llm, model, step)
        if step == self.idle_kill:
            kill_worker()
        if step == self.busy_kill:
            threading.Thread(target=self.kill_when_busy).start()

    def kill_when_busy(self):
        before = self.llm.stats().iteration
        wait_until(lambda: self.llm.stats().iteration >= before + 2, 120)
        kill_worker()

    def watch(self, trainer):
        """Compares what the trainer got with the logprobs that its loss is computed from."""
        compute_loss = trainer.compute_loss

        def compare(model, inputs, *arguments, **options):
            ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1)
            mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1)
            with torch.no_grad():
                own, *_ = trainer._get_per_token_logps_and_entropies(
                    model, ids, mask, inputs["completion_ids"].shape[1]
                )
            differences = (own - inputs["sampling_per_token_logps"])[inputs["completion_mask"].bool()]
            self.differences.append(differences.abs().max().item())
            print(f"step {trainer.state.global_step}: logprobs differ by {self.differences[-1]:.1e}", flush=True)
            return compute_loss(model, inputs, *arguments, **options)

        trainer.compute_loss = compare


def check(kind, steps, sleep_level):
    make_trainer = runpy.run_path(str(EXAMPLE))["make_trainer"]
    rollouts = WatchedRollouts(steps, max_model_len=256, sleep_level=sleep_level)
    with rollouts, tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(rollouts, folder, lora=kind == "lora", max_steps=steps, disable_tqdm=True)
        trainer.remove_callback(PrinterCallback)
        rollouts.watch(trainer)
        trainer.train()
        restarts = rollouts.llm.stats().worker_restarts
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    print(f"{kind}: rewards", *(f"{reward:.2f}" for reward in rewards))
    print(f"{kind}: logprobs differ by at most {max(rollouts.differences):.1e}, across {restarts} killed workers")
    assert restarts == 2
    assert len(rollouts.differences) == steps
    assert max(rollouts.differences) < TOLERANCE
    assert statistics.mean(rewards[-3:]) > statistics.mean(rewards[:3]) + LEAST_GAIN


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=["full", "lora"])
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--sleep-level", type=int)
    given = parser.parse_args()
    for each in given.kinds:
        check(each, given.steps, given.sleep_level)
