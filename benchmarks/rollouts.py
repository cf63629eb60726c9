"""What a step of TRL's GRPOTrainer spends on its samples: by its own generation, and by Tercet with the update.

    python -m benchmarks.rollouts [--prompts 4] [--generations 8] [--tokens 64] [--rounds 3] [--lora]

It needs trl. Both sides run the trainer's own `_generate` on the same model and chats, in turns, in float32. Before
each round the weights are changed, so Tercet's time includes loading them. Nothing is trained. The first round, which
starts the engine, is not counted.
"""

import argparse
import tempfile
import time

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from benchmarks.rounds import ratios
from tercet.frontend.tools.bench.workloads import CHAT
from tercet.trl import Rollouts

TOPICS = ["why the sky is blue", "how bread rises", "what a prime number is", "how bees make honey"]


def make_trainer(given, folder, prompts):
    settings = GRPOConfig(
        folder,
        num_generations=given.generations,
        per_device_train_batch_size=len(prompts),
        max_completion_length=given.tokens,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
    )
    return GRPOTrainer(
        model=given.model,
        args=settings,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        peft_config=LoraConfig(r=8, target_modules="all-linear") if given.lora else None,
    )


@torch.no_grad()
def change_weights(trainer):
    trainer.state.global_step += 1
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:
            parameter.add_(1e-6)


def timed_samples(trainer, rollouts, prompts):
    """The seconds, and the tokens that were generated."""
    trainer.rollout_func = rollouts
    began = time.perf_counter()
    _, completion_ids, *_ = trainer._generate(prompts)
    return time.perf_counter() - began, sum(map(len, completion_ids))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=CHAT)
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--generations", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--lora", action="store_true")
    given = parser.parse_args()

    prompts = []
    for number in range(given.prompts):
        chat = [{"role": "user", "content": f"Question {number + 1}: explain {TOPICS[number % len(TOPICS)]}."}]
        prompts += [chat] * given.generations
    own, ours = [], []
    with tempfile.TemporaryDirectory() as folder, Rollouts(max_model_len=given.tokens + 256) as rollouts:
        trainer = make_trainer(given, folder, prompts)
        trainer.model.train()
        timed_samples(trainer, None, prompts[:1])
        timed_samples(trainer, rollouts, prompts[:1])
        for _ in range(given.rounds):
            change_weights(trainer)
            for name, function, times in (("TRL", None, own), ("Tercet", rollouts, ours)):
                seconds, tokens = timed_samples(trainer, function, prompts)
                times.append(seconds)
                print(f"{name:>6}: {seconds:6.2f} s for {tokens:,} tokens", flush=True)
    print(f"Tercet, with the update, is {ratios(own, ours)} times as fast.")


if __name__ == "__main__":
    main()
