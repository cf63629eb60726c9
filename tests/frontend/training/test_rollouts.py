"""`Rollouts` with an object that has what it reads of TRL's trainer. `make grpo-check` runs the real one."""

from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

from tercet.trl import Rollouts
from tests.checkpoints import VOCAB, tiny_checkpoint

PROMPTS = [[5, 6, 7]] * 5 + [[8, 9]] * 2 + [[5, 6, 7]]


def trainer_of(model, **changes):
    settings = {"temperature": 0.8, "top_p": 1.0, "top_k": 0, "min_p": None, "repetition_penalty": 1.0, "seed": 42}
    settings |= {"max_completion_length": 5, "generation_kwargs": None, "use_vllm": False, "bf16": False, "fp16": False}
    accelerator = SimpleNamespace(
        device="cpu", process_index=0, unwrap_model=lambda it: it, state=SimpleNamespace(deepspeed_plugin=None)
    )
    fields = {"args": SimpleNamespace(**settings), "accelerator": accelerator, "state": SimpleNamespace(global_step=0)}
    fields |= {"tools": [], "is_fsdp_enabled": False, "eos_token_ids": [2], "_tokenize_prompts": lambda it: (it, None)}
    return SimpleNamespace(model=model, **fields | changes)


@torch.no_grad()
def checked_samples(rollouts, trainer):
    output = rollouts(PROMPTS, trainer)
    assert output["prompt_ids"] == PROMPTS
    for prompt, ids, logprobs in zip(PROMPTS, output["completion_ids"], output["logprobs"], strict=True):
        logits = trainer.model(torch.tensor([prompt + ids[:-1]])).logits[0, len(prompt) - 1 :, :VOCAB] / 0.8
        assert logprobs == pytest.approx(logits.log_softmax(-1)[range(len(ids)), ids].tolist(), abs=1e-4)
    return list(map(tuple, output["completion_ids"]))


def change(model, is_counted):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                (parameter if is_counted else parameter.data).add_(0.02 * torch.randn_like(parameter))


def test_the_samples_follow_the_trainers_weights_and_then_its_adapter():
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_checkpoint("llama"), dtype="float32")
    trainer = trainer_of(model)
    with Rollouts(sleep_level=2, enable_lora=True, max_num_seqs=4) as rollouts:
        change(model, is_counted=True)  # as when it resumes from a checkpoint
        samples = checked_samples(rollouts, trainer) + checked_samples(rollouts, trainer)
        assert len(set(samples)) == 2 * len(PROMPTS)
        assert (rollouts.llm.weight_version, rollouts.llm.is_sleeping()) == ("1", True)
        change(model, is_counted=True)
        checked_samples(rollouts, trainer)

        change(model, is_counted=False)
        trainer.model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
        for step in (1, 2):
            trainer.state.global_step = step
            change(trainer.model, is_counted=False)
            checked_samples(rollouts, trainer)
        assert rollouts.llm.weight_version == "3"  # the base went once


@pytest.mark.parametrize(("changes", "cause"), [({"tools": [print]}, "tools"), ({"is_fsdp_enabled": True}, "FSDP")])
def test_what_it_cannot_serve_is_refused_by_name(changes, cause):
    with Rollouts() as rollouts, pytest.raises(ValueError, match=cause):
        rollouts(PROMPTS, trainer_of(None, **changes))
