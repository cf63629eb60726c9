"""One recording, window after window, by the rules of OpenAI's Whisper."""

import functools
import math
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from tercet.core.protocol.errors import GenerationError
from tercet.core.protocol.messages import Request
from tercet.core.protocol.params import SamplingParams
from tercet.core.protocol.validation import resolve
from tercet.frontend.engine.handle import Engine
from tercet.frontend.engine.task import Compute, Submit, Task, Wait
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.inputs.settings import SettingsEncoder
from tercet.frontend.outputs import RequestOutput, Segment, Transcription
from tercet.frontend.tasks.speech.audio import Samples, read_samples
from tercet.frontend.tasks.speech.options import Audio, SpeechOptions, check_audio_extra, check_sampling
from tercet.frontend.tasks.speech.spectrogram import FRAME_RATE, Spectrogram, is_steady
from tercet.frontend.tasks.speech.tokens import SpeechTokens, TimedTokens
from tercet.frontend.tasks.speech.turns import Turns

DEFAULT_BEAMS = 5
FALLBACK_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
MAX_COMPRESSION_RATIO = 2.4  # text that compresses better than this repeats itself
MIN_MEAN_LOGPROB = -1.0  # of a window's tokens
MAX_NO_SPEECH_PROB = 0.6
MAX_CONTEXT_TEMPERATURE = 0.5  # text that was drawn at a higher one would mislead the next window
# The likeliest language's share of all tokens. Tunes and ringing gave under 0.17 in whisper-tiny and whisper-base.
SURE_LANGUAGE_PROB, MIN_LANGUAGE_PROB = 0.5, 0.2
MAX_NO_SPEECH_PROB_WITHOUT_LANGUAGE = 0.4


class Language(NamedTuple):
    code: str
    prob: float


class Attempt(NamedTuple):
    """One try at a window."""

    token_ids: list[int]
    cut_off: bool
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float

    @property
    def is_silence(self) -> bool:
        return self.no_speech_prob > MAX_NO_SPEECH_PROB and self.is_doubtful

    @property
    def is_doubtful(self) -> bool:
        return self.compression_ratio > MAX_COMPRESSION_RATIO or self.avg_logprob < MIN_MEAN_LOGPROB


class Transcriber:
    """The constructor raises `InvalidRequestError` for bad settings. It does not read the recording."""

    def __init__(
        self, engine: Engine, audio: Audio, params: SamplingParams, options: SpeechOptions, logprobs: int | None = None
    ) -> None:
        """`logprobs` is for a caller that looks at the requests themselves. No result has them."""
        self._info = engine.info
        self._tokens = engine.shared(SpeechTokens)
        self._settings = SettingsEncoder(self._tokens.encoder)
        self._turns = engine.shared(Turns)
        self._audio = audio
        self._params = replace(check_sampling(params), logprobs=logprobs)
        if params.use_beam_search:
            self._params = replace(self._params, best_of=params.best_of or DEFAULT_BEAMS)
        self.options = options
        code = self._tokens.language(options.language, options.task)
        self.result = Transcription("", code, 0.0, [], weight_version=self._info.weight_version)
        self._language = Language(code, 1.0) if code else None
        self._callers_context = self._tokens.context(options.prompt)
        self._context = self._callers_context
        check_audio_extra()  # here it stops a batch, whose rows would otherwise each be recorded as failed

    def task(self) -> Task[Transcription]:
        """Its deltas are lists of segments. The first is empty: the recording has been checked."""
        assert self._info.image_shape is not None
        _, bins, window_frames = self._info.image_shape
        spectrogram = Spectrogram(self._samples, bins, window_frames)
        yield from self._scan(spectrogram)
        self.result.duration = spectrogram.seconds
        yield []

        timestamps = self.options.timestamps or spectrogram.is_long
        threads = self._turns.threads
        start = 0
        while start < spectrogram.num_frames:
            frames = min(window_frames, spectrogram.num_frames - start)
            window = yield Compute(functools.partial(self._sound, spectrogram, start, frames), threads)
            if window is None:
                threads = self._turns.readers  # hours of silence may follow
                start += frames
                continue
            threads = self._turns.threads
            has_more = start + frames < spectrogram.num_frames
            with self._turns.take() as turn:
                yield Wait(turn)
                attempt = yield from self._read(window, timestamps, has_more)
            del window
            if attempt is None:
                start += frames
                continue
            if timestamps:
                spans, advance = self._tokens.split(attempt.token_ids, frames)
            else:
                spans, advance = [TimedTokens(0, frames, attempt.token_ids)], frames
            # Unless the next window takes up what this one had no tokens for.
            cut_off = attempt.cut_off and advance >= frames
            yield self._accept(spans, start, attempt, cut_off)
            start += advance
        return self.result

    def _samples(self) -> Iterator[Samples]:
        assert self._info.speech
        return read_samples(self._audio, self._info.speech.max_audio_seconds)

    def _scan(self, spectrogram: Spectrogram) -> Task[None]:
        """A clip is read in one step. A long recording goes on among the readers, a window at a time."""
        windows = spectrogram.scan()

        def read_on() -> bool:
            return any(True for _ in windows)

        has_more = yield Compute(read_on, self._turns.threads)
        while has_more:
            has_more = yield Compute(read_on, self._turns.readers)

    def _sound(self, spectrogram: Spectrogram, start: int, frames: int) -> bytes | None:
        """The model's input. None if the window is to be skipped."""
        window = spectrogram.window(start)
        if self.options.skip_silence and is_steady(window[:, :frames]):
            return None
        return window.tobytes()

    def _read(self, window: bytes, timestamps: bool, has_more: bool) -> Task[Attempt | None]:
        """None if it has no speech. These requests have the same encoder input, so the encoder runs once."""
        tokens = self._tokens
        skip_silence = self.options.skip_silence
        heard = yield from self._hear_language(window)
        language = self._language or heard
        context = self._context
        if heard.prob > language.prob:
            if heard.code != language.code:  # the text so far would lead the model back to the wrong one
                context = self._callers_context
            language = heard

        opening = tokens.opening(context)
        prompt = opening + tokens.instructions(language.code, self.options.task, timestamps)
        request = yield from self._text_request(window, prompt, self._params)
        text, no_speech = yield from _run_to_end(request, self._choice(window, opening, [tokens.no_speech]))
        no_speech_prob = math.exp(no_speech.outputs[0].cumulative_logprob)
        attempt = self._attempt(text, request, no_speech_prob)

        has_no_language = heard.prob < MIN_LANGUAGE_PROB and no_speech_prob > MAX_NO_SPEECH_PROB_WITHOUT_LANGUAGE
        if skip_silence and has_no_language and has_more:  # a short clip of one word may score as low
            return None
        if self.options.temperature_fallback and not attempt.temperature:
            attempt = yield from self._retry(window, prompt, attempt)
        if skip_silence and attempt.is_silence:
            return None
        self._language = language
        self._context = context
        self.result.language = language.code
        return attempt

    def _retry(self, window: bytes, prompt: list[int], attempt: Attempt) -> Task[Attempt]:
        """Try ever higher temperatures while the text is in doubt."""
        without_beams = replace(
            self._params, use_beam_search=False, best_of=None, length_penalty=None, early_stopping=None
        )
        for temperature in FALLBACK_TEMPERATURES:
            if not attempt.is_doubtful or (attempt.is_silence and self.options.skip_silence):
                break
            params = replace(without_beams, temperature=temperature)
            request = yield from self._text_request(window, prompt, params)
            (text,) = yield from _run_to_end(request)
            attempt = self._attempt(text, request, attempt.no_speech_prob)
        return attempt

    def _hear_language(self, window: bytes) -> Task[Language]:
        """Each window is asked until one is sure. If every window counts as speech, the first decides."""
        known = self._language
        if known and (known.prob >= SURE_LANGUAGE_PROB or not self.options.skip_silence):
            return known
        codes = {token_id: code for code, token_id in self._tokens.languages.items()}
        (answer,) = yield from _run_to_end(self._choice(window, [self._tokens.start], list(codes)))
        chosen = answer.outputs[0]
        return Language(codes[chosen.token_ids[0]], math.exp(chosen.cumulative_logprob))

    def _attempt(self, answer: RequestOutput, request: PreparedRequest, no_speech_prob: float) -> Attempt:
        output = answer.outputs[0]
        self.result.weight_version = answer.weight_version
        self.result.num_generated_tokens += len(output.token_ids)
        cut_off = output.finish_reason == "length"
        token_ids = output.token_ids if cut_off else output.token_ids[:-1]
        text = self._tokens.text(token_ids).lstrip().encode()
        return Attempt(
            token_ids,
            cut_off,
            temperature=request.resolved.temperature or 0.0,
            avg_logprob=output.cumulative_logprob / len(output.token_ids),
            compression_ratio=len(text) / len(zlib.compress(text)),
            no_speech_prob=no_speech_prob,
        )

    def _accept(self, spans: list[TimedTokens], offset: int, attempt: Attempt, cut_off: bool) -> list[Segment]:
        """Add a window's spans to the result, and return their segments."""
        result = self.result
        first = len(result.segments)
        for span in spans:
            text = self._tokens.text(span.token_ids)
            is_cut = cut_off and span is spans[-1]
            if not text and not is_cut:
                continue
            segment = Segment(
                id=len(result.segments),
                seek=offset,
                start=min((offset + span.start) / FRAME_RATE, result.duration),
                end=min((offset + span.end) / FRAME_RATE, result.duration),
                text=text,
                tokens=span.token_ids,
                temperature=attempt.temperature,
                avg_logprob=attempt.avg_logprob,
                compression_ratio=attempt.compression_ratio,
                no_speech_prob=attempt.no_speech_prob,
                cut_off=is_cut,
            )
            result.segments.append(segment)
            result.text += text if result.text else text.lstrip()
        result.cut_off |= cut_off
        if self.options.condition_on_previous_text:
            context = self._context + [token_id for span in spans for token_id in span.token_ids]
            if attempt.temperature > MAX_CONTEXT_TEMPERATURE:
                context = []
            self._context = context[-self._tokens.max_context :]
        return result.segments[first:]

    def _text_request(self, window: bytes, prompt: list[int], params: SamplingParams) -> Task[PreparedRequest]:
        prepare = functools.partial(self._request, window, prompt, params)  # it may tokenise bad_words
        request: PreparedRequest = yield Compute(prepare, self._turns.threads)
        return request

    def _choice(self, window: bytes, prompt: list[int], token_ids: list[int]) -> PreparedRequest:
        """Asks for the likeliest of these tokens, whose logprob is that among all tokens."""
        params = SamplingParams(
            max_tokens=1,
            min_tokens=0,
            temperature=0,
            use_beam_search=False,
            allowed_token_ids=token_ids,
            bad_token_ids=[],
        )
        return self._request(window, prompt, params, is_probe=True)

    def _request(
        self, window: bytes, prompt: list[int], params: SamplingParams, is_probe: bool = False
    ) -> PreparedRequest:
        if params.max_tokens:  # earlier text takes a part of the context
            room = self._info.max_model_len - len(prompt)
            params = replace(params, max_tokens=min(params.max_tokens, room))
        request = Request(0, prompt, self._settings.to_token_params(params), images=[window])
        request.priority = self.options.priority
        request.cache_salt = self.options.cache_salt
        _, resolved = resolve(request, self._info)
        return PreparedRequest(request, params, resolved, None, prompt, is_probe=is_probe)


def _run_to_end(*requests: PreparedRequest) -> Task[list[RequestOutput]]:
    """A part of a window's text would pass for all of it, and leave a gap that nobody sees."""
    answers: list[RequestOutput] = yield Submit(requests)
    if any(answer.outputs[0].finish_reason == "abort" for answer in answers):
        raise GenerationError("The transcription was aborted, as by a pause, sleep or new weights. Send it again.")
    return answers
