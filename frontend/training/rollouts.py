"""A `rollout_func` for TRL's GRPOTrainer. It reads all that it needs from the trainer, and imports nothing of TRL's.

A model with LoRA sends its base once, and then only its adapter. Merging would cost a whole update at every step, and
in 16 bits it would round most of a small change away.
"""

import hashlib
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from tercet.core.protocol.controls import SleepLevel
from tercet.core.protocol.params import MAX_SEQUENCES, SamplingParams
from tercet.frontend.inputs.adapters import LoRARequest
from tercet.frontend.llm import LLM

BAN = -100.0  # as a logit's bias


class Rollouts:
    """Pass one as `rollout_func`. It starts an engine at its first call, and keeps that engine's weights in step.

    `options` are those of `LLM`. With a `sleep_level`, the engine sleeps while the trainer trains.
    """

    def __init__(self, *, sleep_level: SleepLevel | None = None, **options: Any) -> None:
        if sleep_level not in (None, 0, 1, 2):
            raise ValueError(f"sleep_level is 0, 1, 2 or None, and not {sleep_level!r}.")
        self.llm: LLM | None = None
        self._sleep_level = sleep_level
        self._options = options
        self._folder = tempfile.TemporaryDirectory(prefix="tercet-adapter-")
        self._model: Any = None  # whose weights the engine has
        self._sent: tuple[int, list[int]] | None = None  # the state in which they were, by `_state_of`
        self._adapter: LoRARequest | None = None
        self._calls_in_state = 0

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """One sample for each of the prompts, which the trainer has already repeated."""
        _check_trainer(trainer)
        model = trainer.accelerator.unwrap_model(trainer.model)
        if self.llm is None:
            self.llm = LLM(**_engine_options(model, trainer) | self._options)
        self._update(self.llm, model, trainer.state.global_step)
        if self.llm.is_sleeping():
            self.llm.wake_up()

        # The trainer's own method, so that its template, its template's arguments and its special tokens all hold.
        prompt_ids, images = trainer._tokenize_prompts(prompts)
        inputs: list[dict[str, Any]] = []
        params: list[SamplingParams] = []
        most = min(MAX_SEQUENCES, self._options.get("max_num_seqs") or MAX_SEQUENCES)
        for prompt, n in _groups(prompt_ids, images, most):
            inputs.append(prompt)
            params.append(_sampling_params(trainer, model, n, _seed(trainer, self._calls_in_state, len(params))))
        self._calls_in_state += 1
        results = self.llm.generate(inputs, params, lora_request=self._adapter)
        if self._sleep_level is not None:
            self.llm.sleep(self._sleep_level)

        samples = [sample for result in results for sample in result.outputs]
        logprobs = []
        for sample in samples:
            scored = zip(sample.token_ids, sample.logprobs or (), strict=True)
            logprobs.append([entries[token_id].logprob for token_id, entries in scored])
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [sample.token_ids for sample in samples],
            "logprobs": logprobs,
        }

    def close(self) -> None:
        if self.llm is not None:
            self.llm.close()
        self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _update(self, llm: LLM, model: Any, step: int) -> None:
        """The first call updates too, as the trainer may have resumed from a checkpoint of its own."""
        state = _state_of(model, step)
        if model is self._model and state == self._sent:
            return
        if _has_adapter(model):
            is_quantized = getattr(model, "is_quantized", False)  # the engine then keeps the checkpoint's own base
            if model is not self._model and not is_quantized:
                llm.load_weights(_base_weights(model))
            self._adapter = _save_adapter(model, Path(self._folder.name), f"step-{step}")
        else:
            llm.load_weights(model)
            self._adapter = None
        self._model = model
        self._sent = state
        self._calls_in_state = 0


def _check_trainer(trainer: Any) -> None:
    if trainer.args.use_vllm:
        raise ValueError("Rollouts takes the place of vLLM, so leave use_vllm off.")
    if trainer.tools:
        raise ValueError("Rollouts does not go with tools, as TRL would generate the later turns by itself.")
    deepspeed = trainer.accelerator.state.deepspeed_plugin
    if trainer.is_fsdp_enabled or (deepspeed is not None and deepspeed.zero_stage == 3):
        raise ValueError("Rollouts needs whole weights in each process, which FSDP and ZeRO's stage 3 do not keep.")


def _engine_options(model: Any, trainer: Any) -> dict[str, Any]:
    options: dict[str, Any] = {
        "model": model.name_or_path,
        "device": str(trainer.accelerator.device),
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",  # only the trainer's settings shape the samples
    }
    if str(model.dtype) == "torch.float32" and not (trainer.args.bf16 or trainer.args.fp16):
        options["dtype"] = "float32"
    if _has_adapter(model):
        config = model.active_peft_config
        if config.peft_type != "LORA" or len(model.active_adapters) != 1:
            raise ValueError("Of peft's models, Rollouts takes those with one active LoRA adapter.")
        rank = max([config.r, *config.rank_pattern.values()])
        options |= {"enable_lora": True, "max_loras": 1, "max_lora_rank": rank}
    return options


def _groups(prompt_ids: list[list[int]], images: list[Any] | None, most: int) -> Iterator[tuple[dict[str, Any], int]]:
    """Neighbours that are equal become one prompt with several samples, which share its KV."""
    pairs = zip(prompt_ids, images or [[]] * len(prompt_ids), strict=True)
    for (ids, own_images), repeats in itertools.groupby(pairs):
        count = len(list(repeats))
        for first in range(0, count, most):
            yield {"prompt_token_ids": ids, "multi_modal_data": {"image": own_images}}, min(most, count - first)


def _sampling_params(trainer: Any, model: Any, n: int, seed: int) -> SamplingParams:
    args = trainer.args
    settings: dict[str, Any] = {
        "temperature": args.temperature,
        "top_p": args.top_p,
        "top_k": args.top_k,
        "min_p": args.min_p,
        "repetition_penalty": args.repetition_penalty,
        "max_tokens": args.max_completion_length,
        "stop_token_ids": trainer.eos_token_ids,
        "seed": seed,
    }
    if (image_token_id := getattr(model.config, "image_token_id", None)) is not None:
        settings["logit_bias"] = {image_token_id: BAN}  # the trainer would look for an image to put there
    settings |= args.generation_kwargs or {}
    settings |= {"n": n, "logprobs": 0}
    return SamplingParams(**settings)


def _seed(trainer: Any, call: int, group: int) -> int:
    """A run repeats, and no two groups in it share their noise."""
    place = (trainer.args.seed, trainer.accelerator.process_index, trainer.state.global_step, call, group)
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=7).digest())


def _state_of(model: Any, step: int) -> tuple[int, list[int]]:
    """Torch counts the writes to a tensor, which shows a checkpoint that was loaded. Fused optimisers go uncounted."""
    return step, [parameter._version for parameter in model.parameters()]


def _has_adapter(model: Any) -> bool:
    return hasattr(model, "active_peft_config")


def _base_weights(model: Any) -> Iterator[tuple[str, Any]]:
    """Under the names that they had before peft wrapped their modules."""
    for name, tensor in model.get_base_model().state_dict().items():
        if ".lora_" not in name and ".modules_to_save." not in name:
            yield name.replace(".base_layer.", ".").replace(".original_module.", "."), tensor


def _save_adapter(model: Any, folder: Path, name: str) -> LoRARequest:
    """The engine takes a copy, so each version may be written over the last."""
    (active,) = model.active_adapters
    model.save_pretrained(str(folder), selected_adapters=[active], save_embedding_layers=False)
    if active != "default":
        folder /= active
    return LoRARequest(name, lora_path=folder)
