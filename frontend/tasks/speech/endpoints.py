"""OpenAI's transcriptions and translations: a body to a transcriber, and its result to the reply."""

from typing import Any, Literal

from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import EngineInfo
from tercet.core.protocol.params import SamplingParams
from tercet.frontend.api.fields import honoured, read, unsupported
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.responder import Responder, Summary, TextReply
from tercet.frontend.api.served import ServedModel
from tercet.frontend.engine.task import Task
from tercet.frontend.outputs import Segment, Transcription
from tercet.frontend.tasks.speech.options import ResponseFormat, SpeechOptions
from tercet.frontend.tasks.speech.subtitles import TIMED_FORMATS, ending, formatted

MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}  # the others are JSON
WINDOW_BYTES = 1 << 21  # what a recording holds besides its file
# Settings of OpenAI, of faster-whisper's servers and of whisper.cpp's, whose names do not show that they are settings.
UNSUPPORTED = (
    *("include", "keywords", "languages", "known_speaker_names", "known_speaker_references"),
    *("hotwords", "initial_prompt", "word_timestamps", "clip_timestamps", "vad_filter"),
    *("no_speech_threshold", "compression_ratio_threshold", "translate", "diarize", "offset_t", "max_len"),
    *("duration", "offset_n", "no_timestamps", "no_context", "no_fallback", "tinydiarize", "vad"),
    *("no_speech_thold", "entropy_thold", "vad_parameters", "hallucination_silence_threshold", "prefix"),
)


class TranscriptionBody(SpeechOptions, kw_only=True, forbid_unknown_fields=False):
    """A form may also hold the sampling settings that a transcription takes."""

    file: bytes = b""
    model: str = ""
    response_format: ResponseFormat = "json"
    timestamp_granularities: tuple[Literal["segment", "word"], ...] = ()
    stream: bool = False
    to_language: Literal["en"] | None = None  # vLLM's name for what `task` says


class TranscriptionResponder(Responder[Transcription]):
    terminator = b"data: [DONE]\n\n"
    checks_as_it_runs = True

    def __init__(self, model: ServedModel, given: Json, translates: bool) -> None:
        """The file is its bytes or, in a batch, a `Path`."""
        from tercet.frontend.tasks.speech.transcriber import Transcriber  # and numpy, which would delay a start

        fields = honoured(given | {"file": None}, TranscriptionBody, SamplingParams)
        if fields.get("use_beam_search") and "n" in fields:  # vLLM's name for the number of beams
            fields.setdefault("best_of", fields.pop("n"))
        body = read(fields, TranscriptionBody)
        params = read({name: fields.get(name) for name in SamplingParams.__struct_fields__}, SamplingParams)
        model.check_name(body.model)
        _refuse_unsupported(given, body)
        if translates and fields.get("task") == "transcribe":
            raise InvalidRequestError("This route translates. Leave task out, or use /v1/audio/transcriptions.")
        audio = given.get("file")
        if audio is None or isinstance(audio, str):  # a caller's text must never be taken for a path
            raise InvalidRequestError("Send the recording itself as the field file, as `curl -F file=@talk.mp3` does.")
        if translates or body.to_language:
            body.task = "translate"
        if body.response_format in TIMED_FORMATS:
            body.timestamps = True

        self.stream = body.stream
        self.held_bytes = WINDOW_BYTES
        if isinstance(audio, bytes):
            self.held_bytes += len(audio)
        self._body = body
        self._has_sent_text = False
        self._transcriber = Transcriber(model.engine, audio, params, body)

    def task(self) -> Task[Transcription]:
        return self._transcriber.task()

    def response(self, result: Transcription) -> Json | TextReply:
        format = self._body.response_format
        content = formatted(result, format, self._body.task)
        if not isinstance(content, str):
            return content
        headers = {"X-Content-Type-Options": "nosniff", "X-Finish-Reason": _finish_reason(result)}
        return TextReply(content, MEDIA_TYPES[format], headers, ending(result))

    def events(self, delta: list[Segment]) -> list[Json]:
        events = []
        for segment in delta:
            text = segment.text if self._has_sent_text else segment.text.lstrip()
            self._has_sent_text |= bool(text)
            events.append({"type": "transcript.text.delta", "delta": text} | ending(segment))
        return events

    def last_events(self, result: Transcription) -> list[Json]:
        return [{"type": "transcript.text.done", "text": result.text} | ending(result)]

    def log_counts(self) -> dict[str, Any]:
        result = self._transcriber.result
        return {"audio_seconds": round(result.duration, 3), "output_tokens": result.num_generated_tokens}

    def summary(self, result: Transcription, info: EngineInfo) -> Summary:
        return Summary(result.num_generated_tokens, cut_off=result.cut_off, met_the_limit=result.cut_off)

    def flat_record(self, result: Transcription) -> Json:
        content = formatted(result, self._body.response_format, self._body.task)
        record: Json = {
            "text": content if isinstance(content, str) else result.text,
            "language": result.language,
            "duration": result.duration,
            "finish_reason": _finish_reason(result),
        }
        if self._body.response_format == "verbose_json":
            record["segments"] = result.segments
        return record


def transcribe(model: ServedModel, fields: Json) -> TranscriptionResponder:
    return TranscriptionResponder(model, fields, translates=False)


def translate(model: ServedModel, fields: Json) -> TranscriptionResponder:
    return TranscriptionResponder(model, fields, translates=True)


def _finish_reason(result: Transcription) -> str:
    return "length" if result.cut_off else "stop"


def _refuse_unsupported(given: Json, body: TranscriptionBody) -> None:
    for name in UNSUPPORTED:
        if given.get(name):
            raise unsupported(name)
    if "word" in body.timestamp_granularities:
        raise InvalidRequestError("timestamp_granularities takes only segment: words have no timestamps here.")
    if body.timestamp_granularities and body.response_format not in TIMED_FORMATS:
        raise InvalidRequestError("timestamp_granularities needs response_format to be verbose_json.")
    if body.stream and body.response_format in TIMED_FORMATS:
        raise InvalidRequestError(f"A stream has only text, so it cannot be {body.response_format}.")
