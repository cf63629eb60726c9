"""`tercet verify`: this engine and transformers on the same inputs."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from PIL import Image, ImageDraw, ImageFont

from tercet.checkpoints.tokenizer import first_line
from tercet.core.config import EngineConfig
from tercet.core.protocol.errors import EngineError, InvalidRequestError
from tercet.core.protocol.messages import EngineInfo
from tercet.core.protocol.params import SamplingParams
from tercet.frontend.inputs.images import load_image
from tercet.frontend.inputs.vision.families import family_of
from tercet.frontend.outputs import RequestOutput
from tercet.frontend.terminal import start_engine
from tercet.frontend.tools.verify.comparisons import check_logprobs_close, check_outputs_equal
from tercet.frontend.tools.verify.pooling import PoolingReference, compare_cases, run_cases
from tercet.frontend.tools.verify.reference import Reference
from tercet.frontend.tools.verify.report import Comparison, report, shortened
from tercet.frontend.tools.verify.speech import SpeechCheck, speech_cases

TOLERANCE = 1e-3  # on a logprob in float32
TIE = 1e-4  # candidates this close may be taken in either order
TOP_K = 5
MAX_TOKENS = 32
EXACT_RULE = f"the same tokens and text, logprobs within {TOLERANCE:g}"
ROUNDED_RULE = f"each within the other's top {TOP_K}"
COLUMNS = ("Case", "Prompt", "Output", "Tokens", "Logprob error")
REFERENCE_OPTIONS = ("model", "tokenizer", "revision", "trust_remote_code", "hf_overrides")
IMAGE_OPTIONS = ("mm_processor_kwargs", "mmproj")
COORDINATE = r"<[xy]_[\d.]+>"
PROMPTS = (
    "The capital of France is",
    "Translate to German: Where is the nearest railway station?",
    "The harbour town had lived on fishing for three centuries. When the herring left in 1968, the council turned the "
    "smokehouses into workshops and the quay into a market. Today it builds wooden boats, and sells them as far away "
    "as Chile. Summarise this in one sentence.",
)


@dataclass
class Case:
    name: str
    text: str
    prompt: Any  # a list is a chat
    params: SamplingParams


def verify(config: EngineConfig, prompts: Sequence[str] | None = None, image: Any = None, audio: Any = None) -> bool:
    """Print a table and a verdict, and return whether the two agree. `image` is a Pillow image, bytes or a path."""
    if config.load_format == "dummy" or config.skip_tokenizer_init or config.generation_config != "auto":
        raise InvalidRequestError("verify needs the checkpoint's own weights, tokenizer and generation defaults.")
    if config.logprobs_mode != "raw_logprobs":
        raise InvalidRequestError("verify compares raw logprobs, so leave out logprobs_mode.")
    picture = None if image is None else load_image(image, config.max_image_pixels, allow_paths=True)
    with start_engine(
        _in_float32_on_a_cpu(config)
    ) as engine:  # closed before transformers loads, so that both need not fit at once
        info = engine.info
        if info.pooling and picture is not None:
            raise InvalidRequestError("A model that embeds or classifies takes no images.")
        pooled = run_cases(engine, info.pooling, prompts or PROMPTS) if info.pooling else []
        cases = [] if pooled else _cases(info, bool(engine.chat_template), prompts, picture)
        speech = None
        if info.speech or audio is not None:
            speech = SpeechCheck(engine, audio, speech_cases(info, prompts or ()), MAX_TOKENS, TOP_K)
        streams = []
        for case in cases:
            prepare: Any = engine.prepare_chat if isinstance(case.prompt, list) else engine.prepare
            streams.append(engine.submit(prepare(case.prompt, case.params)))
        ours = [stream.result() for stream in streams]
    dtype = "float32" if info.device == "cpu" else info.dtype
    if pooled:
        with _loading_transformers(config):
            pooler = PoolingReference(config, info.max_model_len, dtype, info.device)
        return compare_cases(config, info, pooled, pooler)
    with _loading_transformers(config):
        options = {name: getattr(config, name) for name in REFERENCE_OPTIONS + IMAGE_OPTIONS}
        reference = Reference(dtype=dtype, device=info.device, with_images=info.image_shape is not None, **options)
    rounded = _what_is_rounded(config, info, reference)
    exact = not rounded
    compared = speech.comparisons(reference, config, exact) if speech else _comparisons(reference, cases, ours, exact)
    rows: list[Sequence[str]] = []
    notes: list[str] = []
    for name, text, expected, actual in compared:
        verdict, said = _compare(expected, actual, exact)
        notes += [f"{name}, {shortened(text)!r}: {note}" for note in said]
        output, error = actual.outputs[0], f"{_largest_error(expected, actual):.1e}"
        rows.append((name, shortened(text), shortened(output.text), str(len(output.token_ids)), error, verdict))
    if reference.is_quantized:
        notes.append(f"transformers ran on the same weights, dequantised. {rounded}")
    return report(f"{config.model} in {info.dtype}", COLUMNS, rows, notes, EXACT_RULE if exact else ROUNDED_RULE)


def _in_float32_on_a_cpu(config: EngineConfig) -> EngineConfig:
    """Only then must the tokens be the same, which is the stricter check."""
    on_cpu = config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available())
    if config.dtype == "auto" and on_cpu:
        return replace(config, dtype="float32")
    return config


def _comparisons(
    reference: Reference, cases: list[Case], ours: list[RequestOutput], exact: bool
) -> Iterator[Comparison]:
    for case, actual in zip(cases, ours, strict=True):
        if exact or case.name != "beams":  # rounding may rank beams otherwise
            with warnings.catch_warnings(action="ignore"):
                run = reference.chat if isinstance(case.prompt, list) else reference.generate
                (expected,) = run(case.prompt, case.params)
            yield Comparison(case.name, case.text, expected, actual)


def _cases(
    info: EngineInfo, has_template: bool, prompts: Sequence[str] | None, picture: Image.Image | None
) -> list[Case]:
    if picture is not None and (info.image_shape is None or info.speech):
        raise InvalidRequestError("This model takes no images.")
    if info.speech:
        return []
    greedy = SamplingParams(temperature=0, use_beam_search=False, max_tokens=MAX_TOKENS, logprobs=TOP_K)
    if info.image_shape is not None and picture is None:
        picture = Image.new("RGB", (384, 96), "white")
        ImageDraw.Draw(picture).text((20, 20), "INVOICE 2048", "black", ImageFont.load_default(48))
    if info.encoder == "image":
        standard = family_of(info.model_type).standard_prompt
        data = {"multi_modal_data": {"image": picture}}
        cases = [Case("image", text, {"prompt": text, **data}, greedy) for text in prompts or [standard]]
    elif picture is not None:
        parts = [{"type": "image", "image": picture}]
        cases = [
            Case("image chat", text, [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}], greedy)
            for text in prompts or ["What does this image show?"]
        ]
    else:
        cases = [Case("greedy", text, text, greedy) for text in prompts or PROMPTS]
    if has_template and info.encoder is None:
        text = (prompts or PROMPTS)[0]
        cases.append(Case("chat", text, [{"role": "user", "content": text}], greedy))
    if info.defaults.use_beam_search:  # the checkpoint's own settings, to its own length
        search = replace(greedy, use_beam_search=None, max_tokens=None if info.defaults.max_tokens else MAX_TOKENS)
        cases.append(Case("beams", cases[-1].text, cases[-1].prompt, search))
    return cases


def _what_is_rounded(config: EngineConfig, info: EngineInfo, reference: Reference) -> str:
    """Why the engine cannot equal transformers. Empty if it must."""
    if info.dtype != "float32":
        return f"The engine computes in {info.dtype}."
    if info.kv_cache_dtype:
        return f"The engine rounds its KV cache to {info.kv_cache_dtype}."
    if config.quantization or reference.engine_rounds_weights:
        return "The engine rounds some of the weights as it loads them."
    if reference.is_quantized and info.ops_backend != "reference":
        return "The engine's kernels round activations. For a strict comparison, add --ops-backend reference."
    return ""


@contextmanager
def _loading_transformers(config: EngineConfig) -> Iterator[None]:
    from transformers import logging

    logging.set_verbosity_error()  # its remarks on the checkpoint's settings would bury the table
    logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        raise EngineError(f"transformers cannot load {config.model}: {first_line(error)}") from None


def _compare(expected: RequestOutput, actual: RequestOutput, exact: bool) -> tuple[str, list[str]]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if exact:
                check_outputs_equal([expected], [actual], tolerance=TOLERANCE, tie=TIE)
            else:
                check_logprobs_close([expected], [actual], top_k=TOP_K, exempt=COORDINATE)
        except AssertionError as error:
            return "DIFFERENT", [str(error)]
    return "close" if caught else "equal", [str(warning.message) for warning in caught]


def _largest_error(expected: RequestOutput, actual: RequestOutput) -> float:
    """Among the logprobs of the tokens before the two part."""
    left, right = expected.outputs[0], actual.outputs[0]
    largest = 0.0
    tokens = zip(left.token_ids, right.token_ids, left.logprobs or (), right.logprobs or (), strict=False)
    for a, b, want, got in tokens:
        if a != b:
            break
        largest = max(largest, abs(want[a].logprob - got[a].logprob))
    return largest
