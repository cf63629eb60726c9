"""Teach a small model to write digits, with TRL's GRPOTrainer and Tercet's samples. It runs on a CPU.

pip install trl peft
python examples/grpo.py [--lora]
"""

import argparse
import tempfile

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from tercet.trl import Rollouts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The price is", "It happened in", "The answer is", "Her score was", "We counted", "The total was"]


def share_of_digits(completions, **_):
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


def make_trainer(rollouts, folder, lora=False, **settings):
    defaults = {
        "max_steps": 12,
        "learning_rate": 2e-3 if lora else 1e-4,
        "lr_scheduler_type": "constant",
        "num_generations": 8,
        "per_device_train_batch_size": 8,
        "max_completion_length": 12,
        "temperature": 0.9,
        "model_init_kwargs": {"dtype": "float32"},
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    return GRPOTrainer(
        model=MODEL,
        args=GRPOConfig(folder, **defaults | settings),
        train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
        reward_funcs=share_of_digits,
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear") if lora else None,
        rollout_func=rollouts,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lora", action="store_true", help="Train an adapter, and not the full weights.")
    with Rollouts(max_model_len=256) as rollouts, tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(rollouts, folder, parser.parse_args().lora)
        trainer.train()
    print("Rewards:", *(f"{entry['reward']:.2f}" for entry in trainer.state.log_history if "reward" in entry))
