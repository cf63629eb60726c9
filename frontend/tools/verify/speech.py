"""A recording through the engine and through transformers, with one result for each window of it."""

import os
import warnings
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from tercet.checkpoints.adapters import base_model
from tercet.checkpoints.files import hub_options
from tercet.core.config import EngineConfig
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import EngineInfo
from tercet.core.protocol.params import SamplingParams
from tercet.frontend.engine.handle import Engine
from tercet.frontend.engine.stream import Stream
from tercet.frontend.engine.task import TaskRun
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.outputs import CompletionOutput, RequestOutput
from tercet.frontend.tasks.speech.audio import RATE, read_samples
from tercet.frontend.tasks.speech.options import Audio, SpeechOptions
from tercet.frontend.tasks.speech.spectrogram import FRAME_RATE
from tercet.frontend.tasks.speech.tokens import SpeechTokens
from tercet.frontend.tasks.speech.transcriber import Transcriber
from tercet.frontend.tools.verify.reference import Reference
from tercet.frontend.tools.verify.report import Comparison

BEAMS = 3
NO_WINDOW = RequestOutput("", None, [], None, None, 0, [CompletionOutput(0, "", [], [])], True)


class SpeechCase(NamedTuple):
    name: str
    options: dict[str, Any]  # of `SpeechOptions`


def speech_cases(info: EngineInfo, prompts: Sequence[str]) -> list[SpeechCase]:
    cases = [SpeechCase("text", {}), SpeechCase("timestamps", {"timestamps": True}), SpeechCase("beams", {})]
    if info.speech and info.speech.multilingual:
        cases.append(SpeechCase("translation", {"task": "translate"}))
    return cases + [SpeechCase("prompt", {"prompt": prompt}) for prompt in prompts]


class SpeechCheck:
    """The constructor runs the engine's side. Without a recording it makes up a voice that says nothing."""

    def __init__(
        self, engine: Engine, audio: Audio | None, cases: list[SpeechCase], max_tokens: int, top_k: int
    ) -> None:
        tokens, info = SpeechTokens(engine), engine.info
        assert info.speech and info.image_shape
        self._audio = _vowels(info.image_shape[2] / FRAME_RATE / 2) if audio is None else audio
        self._max_tokens, self._top_k = max_tokens if audio is None else None, top_k
        self._speech = info.speech
        self._ours = [(case, self._engine_windows(engine, tokens, case)) for case in cases]

    def comparisons(self, reference: Reference, config: EngineConfig, exact: bool) -> Iterator[Comparison]:
        from transformers import AutoFeatureExtractor

        model, revision = base_model(os.path.expanduser(config.model), config.revision)
        extractor = AutoFeatureExtractor.from_pretrained(model, **hub_options(model, revision))
        samples = np.concatenate([np.zeros(0, np.float32), *read_samples(self._audio, config.max_audio_seconds)])
        is_long = len(samples) > extractor.n_samples
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        features = extractor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features
        features = features.to(reference.model.device, reference.model.dtype)
        for case, ours in self._ours:
            if exact or case.name != "beams":  # rounding may rank beams otherwise
                with warnings.catch_warnings(action="ignore"):
                    theirs = self._reference_windows(reference, features, case, is_long)
                # transformers may go on into the silence that it pads a short recording with.
                pairs = zip_longest(theirs[: None if is_long else len(ours)], ours, fillvalue=NO_WINDOW)
                for number, (expected, actual) in enumerate(pairs, 1):
                    yield Comparison(case.name, f"window {number} {case.options.get('prompt', '')}", expected, actual)
                    if expected.outputs[0].token_ids != actual.outputs[0].token_ids:  # the next have other inputs
                        break

    def _engine_windows(self, engine: Engine, tokens: SpeechTokens, case: SpeechCase) -> list[RequestOutput]:
        params = SamplingParams(temperature=0, max_tokens=self._max_tokens, use_beam_search=False)
        if case.name == "beams":
            params.use_beam_search, params.best_of = True, BEAMS
        options = SpeechOptions(**case.options, temperature_fallback=False, skip_silence=False)
        streams: list[Stream] = []

        def submit(request: PreparedRequest) -> Stream:
            streams.append(engine.submit(request, wait_for_room=True))
            return streams[-1]

        transcriber = Transcriber(engine, self._audio, params, options, logprobs=self._top_k)
        TaskRun(transcriber.task(), submit).result()
        windows = [stream.snapshot() for stream in streams if not stream.prepared.is_probe]
        for output in (window.outputs[0] for window in windows):
            output.text, output.score = tokens.text(output.token_ids).strip(), None
        if not windows:
            raise InvalidRequestError("The recording is empty.")
        return windows

    def _reference_windows(
        self, reference: Reference, features: Any, case: SpeechCase, is_long: bool
    ) -> list[RequestOutput]:
        """transformers chooses the language, the windows and their prompts by itself."""
        model, encoded = reference.model, []
        timestamps = is_long or case.options.get("timestamps", False)
        options = {"return_timestamps": timestamps, "force_unique_generate_call": not timestamps}
        options |= {"num_beams": BEAMS if case.name == "beams" else 1}
        if self._max_tokens:
            options["max_new_tokens"] = self._max_tokens
        if self._speech.multilingual:
            options["task"] = case.options.get("task", "transcribe")
        if prompt := case.options.get("prompt"):
            text = f"<|startofprev|> {prompt.strip()}"
            ids = reference.tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
            options["prompt_ids"] = ids[0].to(model.device)
        model.generation_config.eos_token_id = self._speech.end_token_id  # its rules for timestamps take no list
        with model.get_encoder().register_forward_hook(lambda _, __, output: encoded.append(output[0])):
            result = model.generate(features, **options, condition_on_prev_tokens=True, return_dict_in_generate=True)
        if timestamps:
            rows = list({id(each["result"]): each["result"]["sequences"] for each in result["segments"][0]}.values())
        else:
            rows = list(result.sequences)
        states = encoded[-len(rows) :]  # one more run came first if it detected the language
        return [self._window(reference, row.tolist(), own) for row, own in zip(rows, states, strict=True)]

    def _window(self, reference: Reference, row: list[int], states: Any) -> RequestOutput:
        end, no_timestamps = self._speech.end_token_id, self._speech.no_timestamps_token_id
        length = row.index(reference.model.generation_config.decoder_start_token_id)
        length += 3 if self._speech.multilingual else 1
        length += row[length] == no_timestamps
        prompt, ids = row[:length], row[length:]
        ids = ids[: ids.index(end) + 1] if end in ids else ids
        text = reference.tokenizer.decode([id_ for id_ in ids if id_ < end], clean_up_tokenization_spaces=False)
        table = reference.log_softmax({"encoder_outputs": (states,)}, prompt + ids)[length - 1 :]
        output = CompletionOutput(0, text.strip(), ids, reference.entries(table, ids, self._top_k))
        return RequestOutput("reference", None, prompt, None, None, 0, [output], True)


def _vowels(seconds: float) -> Audio:
    times = np.arange(int(seconds * RATE)) / RATE
    phase = 2 * np.pi * (120 * times + np.sin(5 * times))
    formants = 600 + 250 * np.sin(9 * times), 1500 + 600 * np.cos(7 * times)
    harmonics = (
        np.sin(number * phase) * sum(np.exp(-(((120 * number - formant) / 150) ** 2)) for formant in formants)
        for number in range(1, 25)
    )
    return sum(harmonics) * np.sin(6 * times) ** 2 / 10, RATE
