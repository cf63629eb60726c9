"""The same requests through transformers. With the engine it shares only its types and `tercet.checkpoints`."""

import copy
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tercet.checkpoints.adapters import base_model
from tercet.checkpoints.files import commit_of, hub_options
from tercet.checkpoints.gguf.locate import find_gguf
from tercet.checkpoints.model_config import transformers_config
from tercet.checkpoints.pooling_recipe import is_encoder
from tercet.checkpoints.tokenizer import open_tokenizer
from tercet.core.protocol.params import SamplingParams
from tercet.frontend.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from tercet.frontend.tools.verify.processors import gguf_processor, still_image_processor

BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
# A field of SamplingParams, and its name in `generate`.
PASSED_ON = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "eos_token_ids": "eos_token_id",
    "best_of": "num_beams",
    "length_penalty": "length_penalty",
    "early_stopping": "early_stopping",
    "repetition_penalty": "repetition_penalty",
    "no_repeat_ngram_size": "no_repeat_ngram_size",
}
HANDLED = {"temperature", "n", "use_beam_search", "ignore_eos", "logprobs", "prompt_logprobs", "skip_special_tokens"}


class LoadedModel(NamedTuple):
    model: Any
    is_quantized: bool = False
    engine_rounds_weights: bool = False  # whatever its back end
    image_processor: dict[str, Any] | None = None  # the settings that an mmproj file implies


def load_weights(auto: Any, name: str, config: Any, dtype: str, mmproj: str | None = None, **hub: Any) -> LoadedModel:
    """The model of an auto class. Quantised weights are dequantised first, and a decoder in GGUF always generates."""
    import transformers as hf

    from tercet.frontend.tools.verify.dequantize import dequantized_weights

    if shards := find_gguf(name, hub["revision"]):
        from tercet.checkpoints.gguf.model import GGUFModel

        stored = GGUFModel(shards)
        if hasattr(config, "vision_config"):
            stored.take_pictures(name, hub["revision"], mmproj)
        elif config.model_type == "mistral4":  # transformers lists its text model only among those for images
            auto = hf.AutoModelForImageTextToText
        elif not is_encoder(config.to_dict()):
            auto = hf.AutoModelForCausalLM
        return _load_gguf(stored, auto._model_mapping[type(config)], config, dtype)
    hub |= hub_options(name, hub["revision"])
    revision = hub["revision"]
    if (weights := dequantized_weights(name, revision, config)) is None:
        return LoadedModel(auto.from_pretrained(name, config=config, dtype=dtype, **hub))
    family = getattr(auto, "_model_mapping", {}).get(type(config), auto)
    model = family.from_pretrained(None, config=config, state_dict=weights, dtype=dtype)
    with suppress(OSError):  # it may have no such file
        model.generation_config = hf.GenerationConfig.from_pretrained(name, revision=revision)
    return LoadedModel(model, is_quantized=True)


def _load_gguf(stored: Any, family: Any, config: Any, dtype: str) -> LoadedModel:
    """On the weights that the `gguf` package dequantises."""
    import torch

    from tercet.checkpoints.gguf.model import EXACT_TYPES, FLOAT_TYPES

    stored.file.download()
    weights = {name: torch.from_numpy(view.floats(stored.file.tensors)) for name, view in stored.views.items()}
    model = family.from_pretrained(None, config=config, state_dict=weights, dtype=dtype)
    if model.can_generate():
        model.generation_config.update(do_sample=True, **stored.generation_config)
    if divisors := getattr(config.get_text_config(), "rope_frequency_divisors", None):
        model.get_decoder().rotary_emb.inv_freq /= torch.tensor(divisors)
    types = stored.types
    return LoadedModel(model, bool(types - FLOAT_TYPES), bool(types - EXACT_TYPES), stored.image_processor)


def with_one_picture_mask(model: Any) -> Any:
    """transformers has two masks for the pictures of Gemma 4 12B. This makes the model always use the second.

    Its `forward` lets a picture's tokens see each other in every layer. Its `create_masks_for_generate`, which serves
    static caches, does so only in the layers with a window, as Gemma 4's other sizes and llama.cpp do.
    """

    def mask(_: Any, given: Any, inputs: dict[str, Any]) -> None:
        if inputs.get("mm_token_type_ids") is not None and inputs["input_ids"].shape[1] > 1:  # a whole prompt
            embedded, types = model.get_input_embeddings()(inputs["input_ids"]), inputs["mm_token_type_ids"]
            inputs["attention_mask"] = model.create_masks_for_generate(model.config, embedded, None, None, None, types)

    if model.config.model_type == "gemma4_unified":
        model.register_forward_pre_hook(mask, with_kwargs=True)
    return model


class Reference:
    """`generate` and `chat` as `LLM` has them, greedy or with beams, one prompt at a time. Images are Pillow's."""

    def __init__(
        self,
        model: str,
        *,
        dtype: str = "float32",
        device: str = "cpu",
        tokenizer: str | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        hf_overrides: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        mmproj: str | None = None,
        with_images: bool = True,  # Mistral 3's processor needs torchvision
    ) -> None:
        import transformers as hf

        model = os.path.expanduser(model)
        config = transformers_config(
            model, revision, hf_overrides or {}, trust_remote_code, with_images=with_images, mmproj=mmproj
        )
        self.tokenizer = open_tokenizer(tokenizer or model, None if tokenizer else revision, trust_remote_code)
        adapter, (model, revision) = (model, revision), base_model(model, revision)
        hub = hub_options(model, revision) | {"trust_remote_code": trust_remote_code}
        self._image_options = dict(mm_processor_kwargs or {})
        self._processor = None
        self._is_nemotron = config.model_type == "nemotron_parse"
        if self._is_nemotron:  # its model and processor are remote code
            auto, self._processor = hf.AutoModel, hf.AutoProcessor.from_pretrained(model, **hub)
        elif config.model_type == "vision-encoder-decoder":
            auto = hf.VisionEncoderDecoderModel
            self._processor = hf.AutoImageProcessor.from_pretrained(model, backend="pil", **hub)
        elif config.model_type == "whisper":
            auto = hf.AutoModelForSpeechSeq2Seq
        elif config.is_encoder_decoder:
            auto = hf.AutoModelForSeq2SeqLM
        elif hasattr(config, "vision_config"):
            auto = hf.AutoModelForImageTextToText
        else:
            auto = hf.AutoModelForCausalLM
        loaded = load_weights(auto, model, config, dtype, mmproj, **hub)
        self.model, self.is_quantized, self.engine_rounds_weights, image_settings = loaded
        if image_settings:
            self._processor = gguf_processor(config, image_settings, copy.deepcopy(self.tokenizer))
        elif with_images and auto is hf.AutoModelForImageTextToText and config.vision_config is not None:
            self._processor = still_image_processor(model, config, **hub)
        if adapter[0] != model:  # transformers itself applies one that lies beside the weights
            self._apply_adapter(*adapter)
        with_one_picture_mask(self.model).to(device).eval()
        rows = config.get_text_config(decoder=True).vocab_size
        self._padding = range(max(self.tokenizer.get_vocab().values()) + 1, rows)
        # Like the engine, stop at every end-of-sequence id that either config or the tokenizer has.
        given = [getattr(part, "eos_token_id", None) for part in (self.model.generation_config, config, self.tokenizer)]
        ends = [id_ for ids in given for id_ in (ids if isinstance(ids, list) else [ids]) if id_ in range(rows)]
        self.model.generation_config.eos_token_id = list(dict.fromkeys(ends)) or None

    def _apply_adapter(self, name: str, revision: str | None) -> None:
        try:
            from peft import PeftModel
        except ImportError:
            raise ValueError("To verify an adapter, run: pip install peft") from None
        try:
            self.model = PeftModel.from_pretrained(
                self.model, name, revision=commit_of(name, revision)
            ).get_base_model()
        except RuntimeError as error:  # as when it has added tokens
            raise ValueError(f"peft cannot apply it to its base model. {error}") from None

    def generate(self, prompts: Any, sampling_params: SamplingParams) -> list[RequestOutput]:
        many = [prompts] if isinstance(prompts, str | Mapping) else prompts
        return [self._run(self._inputs(prompt, add_special_tokens=True), sampling_params) for prompt in many]

    def chat(self, messages: Sequence[Any], sampling_params: SamplingParams) -> list[RequestOutput]:
        """An image is a part like {"type": "image", "image": picture}."""
        results = []
        for conversation in messages if isinstance(messages[0], list) else [messages]:
            parts = [part for turn in conversation if isinstance(turn["content"], list) for part in turn["content"]]
            images = [part["image"] for part in parts if part["type"] == "image"]
            text = self.tokenizer.apply_chat_template(conversation, add_generation_prompt=True, tokenize=False)
            inputs = self._inputs({"prompt": text, "multi_modal_data": {"image": images}}, add_special_tokens=False)
            results.append(self._run(inputs, sampling_params))
        return results

    def _ids(self, prompt: Any, add_special_tokens: bool) -> list[int]:
        if isinstance(prompt, Mapping):
            prompt = prompt.get("prompt_token_ids") or prompt.get("prompt") or ""
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
        return list(prompt)

    def _inputs(self, prompt: Any, add_special_tokens: bool) -> dict[str, Any]:
        import torch

        decoder_prompt = ""
        if isinstance(prompt, Mapping) and "encoder_prompt" in prompt:
            prompt, decoder_prompt = prompt["encoder_prompt"], prompt.get("decoder_prompt") or ""
        images = prompt.get("multi_modal_data", {}).get("image") if isinstance(prompt, Mapping) else None
        options = {"return_tensors": "pt", **self._image_options}
        if not images or self._processor is None:
            inputs = {"input_ids": torch.tensor([self._ids(prompt, add_special_tokens)])}
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        elif self.model.config.is_encoder_decoder:
            inputs = {"pixel_values": self._processor(images=images, **options)["pixel_values"]}
            decoder_prompt = decoder_prompt or prompt
        else:
            inputs = self._processor(
                images=images, text=prompt["prompt"], add_special_tokens=add_special_tokens, **options
            )
        if decoder_ids := self._ids(decoder_prompt, False):
            inputs["decoder_input_ids"] = torch.tensor([decoder_ids])
        return {
            name: tensor.to(self.model.device, self.model.dtype if tensor.is_floating_point() else None)
            for name, tensor in inputs.items()
        }

    def _options(self, params: SamplingParams) -> dict[str, Any]:
        default = SamplingParams()
        given = {name for name in params.__struct_fields__ if getattr(params, name) != getattr(default, name)}
        if unknown := given - PASSED_ON.keys() - HANDLED or ({"temperature"} if params.temperature else None):
            raise ValueError(f"The reference is greedy or searches beams, and cannot honour {min(unknown)}.")
        options = {PASSED_ON[name]: getattr(params, name) for name in given & PASSED_ON.keys()}
        if params.use_beam_search is not None:
            width = max(params.n, self.model.generation_config.num_beams or 1)
            options.setdefault("num_beams", width if params.use_beam_search else 1)
        # The one departure: like the engine, never take a row that only pads the output layer past the tokenizer.
        if self._padding:
            options["suppress_tokens"] = [*(self.model.generation_config.suppress_tokens or ()), *self._padding]
        if params.ignore_eos:
            options["eos_token_id"] = None
        return options | {"do_sample": False, "num_return_sequences": params.n, "use_cache": not self._is_nemotron}

    def _run(self, inputs: dict[str, Any], params: SamplingParams) -> RequestOutput:
        options = self._options(params)
        result = self.model.generate(**inputs, **options, return_dict_in_generate=True, output_scores=True)
        ends = options.get("eos_token_id", self.model.generation_config.eos_token_id)
        ends = ends if isinstance(ends, list) else [ends]
        has_encoder = self.model.config.is_encoder_decoder
        rows = result.sequences.tolist()
        given = inputs.get("decoder_input_ids" if has_encoder else "input_ids")
        prompt = [] if given is None else given[0].tolist()
        if has_encoder and (not prompt or rows[0][0] != prompt[0]):  # `generate` has put its start token first
            prompt = [rows[0][0], *prompt]
        scores = result.sequences_scores.tolist() if "sequences_scores" in result else [None] * len(rows)

        outputs, prompt_logprobs = [], None
        for index, (row, score) in enumerate(zip(rows, scores, strict=True)):
            ids = row[len(prompt) :]
            ids = ids[: next((place + 1 for place, id_ in enumerate(ids) if id_ in ends), None)]
            stopped = ids[-1] in ends
            before, after = (self._decode(part, params) for part in (prompt, prompt + ids[: len(ids) - stopped]))
            output = CompletionOutput(index, after[len(before) :], ids, score=score)
            output.finish_reason = "stop" if stopped else "length"
            table = self.log_softmax(inputs, prompt + ids)
            generated = table[len(prompt) - 1 :]
            output.cumulative_logprob = float(generated[range(len(ids)), ids].sum())
            if params.logprobs is not None:
                output.logprobs = self.entries(generated, ids, params.logprobs)
            if params.prompt_logprobs is not None:
                prompt_logprobs = [None, *self.entries(table, prompt[1:], params.prompt_logprobs)]
            outputs.append(output)
        source = inputs["input_ids"][0].tolist() if has_encoder and "input_ids" in inputs else None
        return RequestOutput("reference", None, prompt, source, prompt_logprobs, 0, outputs, True)

    def _decode(self, ids: list[int], params: SamplingParams) -> str:
        skip = params.skip_special_tokens
        ids = self._with_valid_bytes([id_ for id_ in ids if not (skip and id_ in self.tokenizer.all_special_ids)])
        return str(self.tokenizer.decode(ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False))

    def _with_valid_bytes(self, ids: list[int]) -> list[int]:
        """tokenizers gives up a whole run of byte tokens if one is invalid, which no stream could do. So mend it."""
        mended: list[int] = []
        pairs = zip(ids, self.tokenizer.convert_ids_to_tokens(ids), strict=True)
        for are_bytes, run in itertools.groupby(pairs, lambda pair: bool(BYTE_TOKEN.fullmatch(pair[1] or ""))):
            if are_bytes:
                data = bytes(int(name[3:5], 16) for _, name in run).decode(errors="replace").encode()
                mended += self.tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in data])
            else:
                mended += [id_ for id_, _ in run]
        return mended

    def log_softmax(self, inputs: dict[str, Any], ids: list[int]) -> Any:
        """[len(ids) - 1, vocabulary]: the raw distribution of each token but the first."""
        import torch

        forced = torch.tensor([ids[:-1]], device=self.model.device)
        if self.model.config.is_encoder_decoder:
            inputs = inputs | {"decoder_input_ids": forced}
        else:
            inputs = inputs | {"input_ids": forced, "attention_mask": torch.ones_like(forced)}
            for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:  # they mark the tokens of images
                inputs[name] = torch.nn.functional.pad(inputs[name], (0, forced.shape[1] - inputs[name].shape[1]))
        with torch.no_grad():
            return self.model(**inputs, use_cache=False).logits[0].float().log_softmax(-1)

    def entries(self, table: Any, ids: list[int], count: int) -> list[Logprobs]:
        return [
            {
                token: Logprob(float(row[token]), 1 + int((row > row[token]).sum()), self.tokenizer.decode([token]))
                for token in (id_, *row.topk(count).indices.tolist())
            }
            for row, id_ in zip(table, ids, strict=False)
        ]
