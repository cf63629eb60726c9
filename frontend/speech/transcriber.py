"""One recording, window after window, by the rules of OpenAI's Whisper."""

import math
import zlib
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from msgspec.structs import replace

from tercet.core.protocol.errors import GenerationError
from tercet.core.protocol.messages import Request
from tercet.core.protocol.params import SamplingParams
from tercet.core.protocol.validation import resolve
from tercet.frontend.engine.handle import Engine
from tercet.frontend.engine.stream import Stream
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.inputs.settings import to_token_params
from tercet.frontend.outputs import CompletionOutput, Segment, Transcription
from tercet.frontend.speech.audio import Samples, read_samples
from tercet.frontend.speech.options import Audio, SpeechOptions
from tercet.frontend.speech.spectrogram import FRAME_RATE, Spectrogram, is_steady
from tercet.frontend.speech.tokens import Span, SpeechTokens

DEFAULT_BEAMS = 5
FALLBACK_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
MAX_COMPRESSION_RATIO = 2.4  # text that compresses better than this repeats itself
MIN_LOGPROB = -1.0  # the mean of a window's tokens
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
        return self.compression_ratio > MAX_COMPRESSION_RATIO or self.avg_logprob < MIN_LOGPROB


class Transcriber:
    """The constructor checks the settings. `windows` and `finish` block, and any thread may `abort` them."""

    def __init__(
        self, engine: Engine, tokens: SpeechTokens, audio: Audio, params: SamplingParams, options: SpeechOptions
    ) -> None:
        self.result = Transcription("", tokens.language(options.language, options.task), 0.0, [])
        self.options = options
        self.on_attempt: Callable[[Stream], object] = lambda stream: None  # as each attempt at a window ends
        self._engine, self._tokens, self._audio = engine, tokens, audio
        self._params = replace(params, best_of=params.best_of or DEFAULT_BEAMS) if params.use_beam_search else params
        self._context = tokens.context(options.prompt)
        self._language = Language(self.result.language, 1.0) if self.result.language else None
        self._streams: list[Stream] = []
        self._aborted = False

    def finish(self) -> Transcription:
        for _ in self.windows():
            pass
        return self.result

    def abort(self) -> None:
        self._aborted = True
        for stream in self._streams:
            stream.abort()

    def windows(self) -> Iterator[list[Segment]]:
        """Each window's segments, as they join `result`. The first list is empty: the recording has been checked."""
        return (step for step in self.steps() if step != "reading")

    def steps(self) -> Iterator[list[Segment] | Literal["reading"]]:
        """As `windows`, with "reading" before each step that only reads on in a long recording."""
        assert self._engine.info.image_shape is not None
        _, bins, size = self._engine.info.image_shape
        spectrogram = Spectrogram(self._samples, bins, size)
        for _ in spectrogram.scan():
            yield "reading"
        self.result.duration = spectrogram.seconds
        timestamps = self.options.timestamps or spectrogram.is_long
        start, is_skipping = 0, False
        yield []
        while start < spectrogram.num_frames:
            window, frames = spectrogram.window(start), min(size, spectrogram.num_frames - start)
            if self.options.skip_silence and is_steady(window[:, :frames]):
                start += frames
                is_skipping = spectrogram.is_long
                yield "reading" if is_skipping else []
                continue
            if is_skipping:
                is_skipping = False
                yield []
            has_more = start + frames < spectrogram.num_frames
            attempt = self._read(window.tobytes(), timestamps, has_more)
            if attempt is None:
                start += frames
                yield []
                continue
            spans, advance = [Span(0, frames, attempt.token_ids)], frames
            if timestamps:
                spans, advance = self._tokens.split(attempt.token_ids, frames)
            # Unless the next window takes up what this one had no tokens for.
            yield self._accept(spans, start, attempt, cut_off=attempt.cut_off and advance >= frames)
            start += advance

    def _samples(self) -> Iterator[Samples]:
        assert self._engine.info.speech
        for piece in read_samples(self._audio, self._engine.info.speech.max_audio_seconds):
            self._stop_if_aborted()
            yield piece

    def _read(self, window: bytes, timestamps: bool, has_more: bool) -> Attempt | None:
        """None if it has no speech. Every request here has the same encoder input, so the encoder runs once."""
        tokens, skip_silence = self._tokens, self.options.skip_silence
        heard = self._hear_language(window)
        language, context = self._language or heard, self._context
        if heard.prob > language.prob:
            if heard.code != language.code:  # the text so far would lead the model back to the wrong one
                context = tokens.context(self.options.prompt)
            language = heard
        opening = tokens.opening(context)
        prompt = opening + tokens.instructions(language.code, self.options.task, timestamps)
        request = self._request(window, prompt, self._params)
        output, no_speech = self._run(request, self._choice(window, opening, [tokens.no_speech]))
        attempt = self._attempt(output, request, math.exp(no_speech.cumulative_logprob))
        has_no_language = (
            heard.prob < MIN_LANGUAGE_PROB and attempt.no_speech_prob > MAX_NO_SPEECH_PROB_WITHOUT_LANGUAGE
        )
        if skip_silence and has_no_language and has_more:  # a short clip of one word may score as low
            return None
        may_retry = self.options.temperature_fallback and not attempt.temperature
        for temperature in FALLBACK_TEMPERATURES if may_retry else ():
            if not attempt.is_doubtful or (attempt.is_silence and skip_silence):
                break
            search = dict.fromkeys(("best_of", "length_penalty", "early_stopping"))
            params = replace(self._params, temperature=temperature, use_beam_search=False, **search)
            (output,) = self._run(request := self._request(window, prompt, params))
            attempt = self._attempt(output, request, attempt.no_speech_prob)
        if skip_silence and attempt.is_silence:
            return None
        self._language, self._context, self.result.language = language, context, language.code
        return attempt

    def _hear_language(self, window: bytes) -> Language:
        """Each window is asked until one is sure. If every window counts as speech, the first decides."""
        known, tokens = self._language, self._tokens
        if known and (known.prob >= SURE_LANGUAGE_PROB or not self.options.skip_silence):
            return known
        (chosen,) = self._run(self._choice(window, [tokens.start], list(tokens.languages.values())))
        code = next(code for code, id_ in tokens.languages.items() if [id_] == chosen.token_ids)
        return Language(code, math.exp(chosen.cumulative_logprob))

    def _attempt(self, output: CompletionOutput, request: PreparedRequest, no_speech_prob: float) -> Attempt:
        self.on_attempt(self._streams[0])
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

    def _accept(self, spans: list[Span], offset: int, attempt: Attempt, cut_off: bool) -> list[Segment]:
        result, first = self.result, len(self.result.segments)
        for span in spans:
            text, is_cut = self._tokens.text(span.token_ids), cut_off and span is spans[-1]
            if text or is_cut:
                start, end = (min((offset + frame) / FRAME_RATE, result.duration) for frame in (span.start, span.end))
                scores = attempt.temperature, attempt.avg_logprob, attempt.compression_ratio, attempt.no_speech_prob
                number = len(result.segments)
                result.segments.append(Segment(number, offset, start, end, text, span.token_ids, *scores, is_cut))
                result.text += text if result.text else text.lstrip()
        result.cut_off |= cut_off
        if self.options.condition_on_previous_text:
            context = self._context + [id_ for span in spans for id_ in span.token_ids]
            if attempt.temperature > MAX_CONTEXT_TEMPERATURE:
                context = []
            self._context = context[-self._tokens.max_context :]
        return result.segments[first:]

    def _choice(self, window: bytes, prompt: list[int], token_ids: list[int]) -> PreparedRequest:
        """Asks for the likeliest of these tokens, whose logprob is that among all tokens."""
        greedy = SamplingParams(max_tokens=1, min_tokens=0, temperature=0, use_beam_search=False)
        return self._request(window, prompt, replace(greedy, allowed_token_ids=token_ids, bad_token_ids=[]))

    def _request(self, window: bytes, prompt: list[int], params: SamplingParams) -> PreparedRequest:
        info, options = self._engine.info, self.options
        if params.max_tokens:  # earlier text takes a part of the context
            params = replace(params, max_tokens=min(params.max_tokens, info.max_model_len - len(prompt)))
        request = Request(0, prompt, to_token_params(params, self._tokens.encoder), images=[window])
        request.priority, request.cache_salt = options.priority, options.cache_salt
        return PreparedRequest(request, params, resolve(request, info)[1], None, prompt)

    def _run(self, *requests: PreparedRequest) -> list[CompletionOutput]:
        self._stop_if_aborted()
        self._streams = [self._engine.submit(request, wait_for_room=True) for request in requests]
        try:
            self._stop_if_aborted()
            results = [stream.result() for stream in self._streams]
        finally:
            for stream in self._streams:
                stream.abort()
        self._stop_if_aborted()
        return [result.outputs[0] for result in results]

    def _stop_if_aborted(self) -> None:
        if self._aborted:
            raise GenerationError("The transcription was aborted.")
