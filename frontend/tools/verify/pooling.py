"""`tercet verify` for a model that embeds or classifies: transformers' model, and its head in plain torch."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import Tensor, nn

from tercet.checkpoints import pooling_recipe
from tercet.checkpoints.adapters import is_adapter
from tercet.checkpoints.files import find_file
from tercet.checkpoints.gguf.file import GGUFFile
from tercet.checkpoints.gguf.locate import find_gguf
from tercet.checkpoints.model_config import merged, transformers_config
from tercet.checkpoints.tokenizer import open_tokenizer
from tercet.core.config import EngineConfig
from tercet.core.protocol.messages import EngineInfo, PoolingInfo
from tercet.frontend.engine.handle import Engine
from tercet.frontend.tasks.pooling.calls import Vector, pooling_calls, vector_of
from tercet.frontend.tasks.pooling.preparer import Pair, PoolingOptions
from tercet.frontend.tools.verify.reference import load_weights
from tercet.frontend.tools.verify.report import report, shortened

TOLERANCE = 1e-4  # in float32, and relative to the largest value where that is above 1
ROUNDED_TOLERANCE = 0.1  # on the length of the difference, relative to the vector's own, or to 1 for a classifier's
MAX_LONG_TOKENS = 1024  # a model that takes more is not given a text over its limit
AUTO_CLASSES = {"pooling": "AutoModel", "classifier": "AutoModelForSequenceClassification"}


@dataclass
class PoolingCase:
    name: str
    texts: str | Pair
    prompt_name: str | None = None
    ids: Sequence[int] = ()  # this and the next are the engine's
    vector: Sequence[float] = ()


class PoolingReference:
    """One input at a time. With the engine it shares only `tercet.checkpoints`, which reads the folder's settings."""

    def __init__(self, config: EngineConfig, max_length: int, dtype: str = "float32", device: str = "cpu") -> None:
        name, revision, trusted = os.path.expanduser(config.model), config.revision, config.trust_remote_code
        if is_adapter(name, revision):
            raise ValueError("an adapter can be verified only on a model that generates.")
        settings = transformers_config(name, revision, config.hf_overrides, trusted)
        shards = find_gguf(name, revision)
        is_gguf = bool(shards)
        self._file: pooling_recipe.FindFile = lambda file: None if is_gguf else find_file(name, file, revision)
        if not os.path.exists(name):
            self._file = pooling_recipe.only_listed(self._file, name, revision, settings.to_dict())
        self.tokenizer = open_tokenizer(config.tokenizer or name, None if config.tokenizer else revision, trusted)
        given = merged(settings.to_dict(), config.hf_overrides)  # transformers drops the keys that it does not know
        recipe = pooling_recipe.read_recipe(given, self._file, config.convert, self.tokenizer.get_vocab)
        assert recipe is not None
        self._recipe, self._max_length = recipe, max_length
        self._gguf_head = None
        if recipe.num_labels:
            file = GGUFFile(shards)
            file.download()
            self._gguf_head = torch.atleast_2d(torch.tensor(file.tensors["cls.output.weight"].floats()))
        auto = getattr(hf, AUTO_CLASSES.get(recipe.head, "AutoModelForCausalLM"))
        model, self.is_quantized, *_ = load_weights(auto, name, settings, dtype, revision=revision)
        self.model = (model.base_model if is_gguf and not pooling_recipe.is_encoder(given) else model).to(device).eval()

    @torch.no_grad()
    def run(self, texts: str | Pair, prompt_name: str | None = None) -> tuple[list[int], Vector]:
        """The input's ids, and its vector before the last activation."""
        recipe, info = self._recipe, self._recipe.info
        instruction = info.prompts.get(prompt_name or info.default_prompt_name or "", "")
        inputs = self._tokenize([texts] if isinstance(texts, str) else list(texts), instruction)
        output = self.model(**{name: torch.tensor([ids], device=self.model.device) for name, ids in inputs.items()})
        if recipe.answers is not None:
            logits, false_id = output.logits[0, -1].float(), recipe.answers.false_token_id
            vector = logits[[recipe.answers.true_token_id]] - (0 if false_id is None else logits[false_id])
        elif recipe.label_token_ids:
            vector = output.logits[0, -1, recipe.label_token_ids]
        elif self._gguf_head is not None:
            vector = self._gguf_head @ output.last_hidden_state[0, -1].float().cpu()
            vector = vector[:1] - vector[1:] if recipe.contrasts else vector
        elif recipe.head == "classifier":
            vector = output.logits[0]
        else:
            skipped = 0
            if instruction and not info.pools_prompt and not info.message_format:
                alone = self._tokenize([""], instruction)["input_ids"]
                skipped = len(alone) - (alone[-1] in self.tokenizer.all_special_ids)
            states = output.last_hidden_state[0].float().cpu()
            vector = torch.cat([_pooled(states, skipped, mode) for mode in recipe.modes])
            for layer in recipe.layers:
                vector = self._through(layer, vector)
        return inputs["input_ids"], vector.double().cpu().numpy()[: info.dimensions]

    def _tokenize(self, texts: list[str], instruction: str) -> dict[str, list[int]]:
        info = self._recipe.info
        if info.message_format:
            turns = [("system", instruction)] if instruction else []
            turns += zip(["query", "document"] if len(texts) == 2 else ["user"], texts, strict=True)
            is_flat = info.message_format == "flat"
            chat = [{"role": role, "content": it if is_flat else [{"type": "text", "text": it}]} for role, it in turns]
            return {"input_ids": self.tokenizer.apply_chat_template(chat, **info.template_options)["input_ids"]}
        texts = [text.lower() if info.lower_case else text for text in (instruction + texts[0], *texts[1:])]
        encoded = self.tokenizer(
            [tuple(texts) if texts[1:] else texts[0]], truncation=True, max_length=self._max_length
        )
        return {name: encoded[name][0] for name in encoded.keys() & {"input_ids", "token_type_ids"}}

    def _through(
        self, layer: pooling_recipe.Dense | pooling_recipe.LayerNorm | pooling_recipe.Normalize, x: Tensor
    ) -> Tensor:
        if isinstance(layer, pooling_recipe.Normalize):
            return nn.functional.normalize(x, dim=0)
        safe = self._file(f"{layer.path}/model.safetensors")
        stored = load_file(safe) if safe else torch.load(str(self._file(f"{layer.path}/pytorch_model.bin")), "cpu")
        tensors = {name: tensor.float() for name, tensor in stored.items()}
        if isinstance(layer, pooling_recipe.LayerNorm):
            return nn.functional.layer_norm(x, x.shape, tensors["norm.weight"], tensors["norm.bias"])
        activation: Any = getattr(nn, layer.activation_function.rpartition(".")[2])()
        y: Tensor = activation(nn.functional.linear(x, tensors["linear.weight"], tensors.get("linear.bias")))
        if layer.use_residual:
            y = y + (tensors["residual.weight"] @ x if "residual.weight" in tensors else x)
        return y


def _pooled(states: Tensor, skipped: int, mode: str) -> Tensor:
    kept, ranks = states[skipped:], torch.arange(1.0, len(states) + 1)[skipped:]
    results: dict[str, Tensor] = {
        "cls": kept[0],
        "lasttoken": kept[-1],
        "max": kept.amax(0),
        "mean": kept.mean(0),
        "mean_sqrt_len_tokens": kept.sum(0) / len(kept) ** 0.5,
        "weightedmean": ranks @ kept / ranks.sum(),
    }
    return results[mode]


def run_cases(engine: Engine, model: PoolingInfo, texts: Sequence[str]) -> list[PoolingCase]:
    """All at once, so that they share their steps. Activations are left out, as they would hide a difference."""
    cases = [PoolingCase("text", text) for text in texts]
    if model.task == "classify":
        pairs = [PoolingCase("pair", (texts[0], text)) for text in texts]
        cases = pairs if model.size == 1 else [*cases, pairs[-1]]
    cases += [PoolingCase(f"prompt {name}", cases[0].texts, name) for name, text in model.prompts.items() if text]
    if (limit := engine.info.max_model_len) <= MAX_LONG_TOKENS and not model.message_format:
        long = " ".join([texts[-1]] * limit)[: 16 * limit]
        cases.append(PoolingCase("too long", long if isinstance(cases[0].texts, str) else (texts[0], long)))
    task: Any = getattr(pooling_calls(engine), model.task)
    calls = [
        task([case.texts], PoolingOptions(prompt_name=case.prompt_name, use_activation=False, truncate=True))
        for case in cases
    ]
    for case, stream in zip(cases, [engine.submit(call.requests[0]) for call in calls], strict=True):
        case.ids, case.vector = stream.prepared.request.prompt_token_ids, vector_of(stream.result()).tolist()
    return cases


def compare_cases(
    config: EngineConfig, info: EngineInfo, cases: list[PoolingCase], reference: PoolingReference
) -> bool:
    """Print a table and a verdict, and return whether the two agree."""
    exact = info.dtype == "float32" and not (info.kv_cache_dtype or config.quantization or reference.is_quantized)
    rows: list[Sequence[str]] = []
    for case in cases:
        ids, expected = reference.run(case.texts, case.prompt_name)
        difference = np.array(case.vector) - expected
        if exact:
            error = np.abs(difference).max() / max(1, np.abs(expected).max())
        else:
            is_embedding = bool(info.pooling and info.pooling.task == "embed")
            error = np.linalg.norm(difference) / max(np.linalg.norm(expected), 1e-12 if is_embedding else 1)
        verdict = "equal" if exact and error <= TOLERANCE else "DIFFERENT"
        verdict = "close" if not exact and error <= ROUNDED_TOLERANCE else verdict
        verdict = verdict if list(case.ids) == ids else "DIFFERENT tokens"
        shown = shortened(case.texts if isinstance(case.texts, str) else " | ".join(case.texts))
        rows.append((case.name, shown, str(len(case.ids)), f"{error:.1e}", verdict))
    rule = f"each value within {TOLERANCE:g}" if exact else f"each vector within {ROUNDED_TOLERANCE:.0%} of its length"
    return report(f"{config.model} in {info.dtype}", ("Case", "Text", "Tokens", "Error"), rows, (), rule)
