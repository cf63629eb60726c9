"""OpenAI's transcriptions and translations: a form to a transcriber, and its result to each format."""

import contextlib
import html
import math
from typing import Any, Literal

import msgspec

from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.params import SamplingParams
from tercet.frontend.api.fields import MAX_FIELDS, honoured, read, unsupported
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.openai.service import OpenAI
from tercet.frontend.outputs import Segment, Transcription
from tercet.frontend.speech.options import ResponseFormat, SpeechOptions
from tercet.frontend.speech.service import Speech

Task = Literal["transcribe", "translate"]
ROUTES: dict[str, Task] = {"audio/transcriptions": "transcribe", "audio/translations": "translate"}
TIMED_FORMATS = ("srt", "vtt", "verbose_json")
MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}  # the others are JSON
TEXT_FIELDS = ("model", "language", "prompt", "cache_salt")  # in a form, any other value may be a number or the like
MAX_FIELD_BYTES = 1 << 16
CUT_OFF = "The model ran out of tokens, so some speech may be missing."
# Settings of OpenAI, of faster-whisper's servers and of whisper.cpp's, whose names do not show that they are settings.
UNSUPPORTED = (
    *("include", "keywords", "languages", "known_speaker_names", "known_speaker_references"),
    *("hotwords", "initial_prompt", "word_timestamps", "clip_timestamps", "vad_filter"),
    *("no_speech_threshold", "compression_ratio_threshold", "translate", "diarize", "offset_t", "max_len"),
)


class TranscriptionBody(SpeechOptions, kw_only=True, forbid_unknown_fields=False):
    """A form may also hold the sampling settings that a transcription takes."""

    file: bytes = b""
    model: str = ""
    response_format: ResponseFormat = "json"
    timestamp_granularities: tuple[Literal["segment", "word"], ...] = ()
    stream: bool = False
    to_language: Literal["en"] | None = None  # vLLM's name for what `task` says


class TranscriptionReply:
    """A body's transcriber, and how its result becomes the reply."""

    def __init__(self, api: OpenAI, speech: Speech, given: Json, task: Task | None = None) -> None:
        """`task` is that of the route. The file is its bytes or, in a batch, a `Path`."""
        audio = given.get("file")
        fields = honoured(given | {"file": None}, TranscriptionBody, SamplingParams)
        if fields.get("use_beam_search") and "n" in fields:  # vLLM's name for the number of beams
            fields.setdefault("best_of", fields.pop("n"))
        body = read(fields, TranscriptionBody)
        params = read({name: fields.get(name) for name in SamplingParams.__struct_fields__}, SamplingParams)
        api.model(body.model)  # refuses another's name
        if refused := [name for name in UNSUPPORTED if given.get(name)]:
            raise unsupported(refused[0])
        if "word" in body.timestamp_granularities:
            raise InvalidRequestError("timestamp_granularities takes only segment: words have no timestamps here.")
        if body.timestamp_granularities and body.response_format not in TIMED_FORMATS:
            raise InvalidRequestError("timestamp_granularities needs response_format to be verbose_json.")
        if body.stream and body.response_format in TIMED_FORMATS:
            raise InvalidRequestError(f"A stream has only text, so it cannot be {body.response_format}.")
        if task == "translate" and fields.get("task") == "transcribe":
            raise InvalidRequestError("This route translates. Leave task out, or use /v1/audio/transcriptions.")
        if audio is None or isinstance(audio, str):  # a caller's text must never be taken for a path
            raise InvalidRequestError("Send the recording itself as the field file, as `curl -F file=@talk.mp3` does.")
        body.task = "translate" if task == "translate" or body.to_language else body.task
        body.timestamps |= body.response_format in TIMED_FORMATS
        self.format, self.stream = body.response_format, body.stream
        self.num_bytes = len(audio) if isinstance(audio, bytes) else 0
        self._has_sent_text = False
        self.transcriber = speech.open(audio, params, body)

    def response(self) -> Json | str:
        return formatted(self.transcriber.result, self.format, self.transcriber.options.task)

    def events(self, segments: list[Segment]) -> list[Json]:
        events = []
        for segment in segments:
            delta = segment.text if self._has_sent_text else segment.text.lstrip()
            self._has_sent_text |= bool(delta)
            events.append({"type": "transcript.text.delta", "delta": delta} | ending(segment))
        return events

    def last_event(self) -> Json:
        result = self.transcriber.result
        return {"type": "transcript.text.done", "text": result.text} | ending(result)


def ending(result: Transcription | Segment) -> Json:
    """OpenAI's replies have no field for this, so only one that was cut off gets it."""
    return {"finish_reason": "length"} if result.cut_off else {}


def formatted(result: Transcription, format: ResponseFormat, task: Task) -> Json | str:
    usage = {"type": "duration", "seconds": math.ceil(result.duration)}
    spoken = [segment for segment in result.segments if segment.text]
    match format:
        case "text":
            return result.text + "\n"
        case "srt":
            return "".join(f"{number}\n{_cue(each, ',')}\n\n" for number, each in enumerate(spoken, 1))
        case "vtt":
            note = f"NOTE {CUT_OFF}\n\n" if result.cut_off else ""
            return "WEBVTT\n\n" + "".join(f"{_cue(each, '.')}\n\n" for each in spoken) + note
        case "verbose_json":
            from transformers.models.whisper.tokenization_whisper import LANGUAGES

            code = result.language or ""
            about = {"task": task, "language": LANGUAGES.get(code, code), "duration": result.duration}
            return about | {"text": result.text, "segments": result.segments, "usage": usage} | ending(result)
    return {"text": result.text, "usage": usage} | ending(result)


def _cue(segment: Segment, decimal_mark: str) -> str:
    """Its text is one line, and stays text: SRT has no escapes, so there an arrow is shortened."""

    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{decimal_mark}{milliseconds % 1000:03}"

    text = " ".join(segment.text.split())
    text = html.escape(text, quote=False) if decimal_mark == "." else text.replace("-->", "→")
    return f"{clock(segment.start)} --> {clock(segment.end)}\n{text}"


def read_form(content_type: str, data: bytes) -> Json:
    """A multipart form's fields, as a JSON body would have them. The file is bytes."""
    from python_multipart.multipart import FormParser, parse_options_header

    kind, options = parse_options_header(content_type)
    if kind != b"multipart/form-data" or not options.get(b"boundary"):
        raise InvalidRequestError("This route takes multipart/form-data, as `curl -F file=@talk.mp3` sends.")
    parts: list[tuple[str, bytes | str]] = []

    def add(part: Any, content: bytes | str) -> None:
        if len(parts) == MAX_FIELDS:
            raise InvalidRequestError(f"A form may have at most {MAX_FIELDS:,} fields.")
        parts.append(((part.field_name or b"").decode(), content))

    def on_field(field: Any) -> None:
        if len(value := field.value or b"") > MAX_FIELD_BYTES:
            raise InvalidRequestError(f"A field has over {MAX_FIELD_BYTES:,} bytes. Give a recording a file name.")
        add(field, value.decode())

    def on_file(file: Any) -> None:
        add(file, file.file_object.getvalue())

    try:
        in_memory: Any = {"MAX_MEMORY_FILE_SIZE": len(data)}
        parser = FormParser("multipart/form-data", on_field, on_file, boundary=options[b"boundary"], config=in_memory)
        parser.write(data)
    except InvalidRequestError:
        raise
    except ValueError as error:
        raise InvalidRequestError(f"The form is malformed, or a field is not UTF-8: {str(error)[:200]}") from None
    return _fields(parts)


def _fields(parts: list[tuple[str, bytes | str]]) -> Json:
    fields: Json = {}
    for spelling, content in parts:
        name, value = spelling.removesuffix("[]"), content
        if isinstance(content, str) and name not in (*TEXT_FIELDS, "file"):
            with contextlib.suppress(msgspec.DecodeError, RecursionError):
                value = msgspec.json.decode(content.lower() if content in ("True", "False") else content)
        if (name != spelling or name == "timestamp_granularities") and not isinstance(value, list):
            fields[name] = [*earlier, value] if isinstance(earlier := fields.get(name), list) else [value]
        elif name in fields:
            raise InvalidRequestError(f"The form has {name[:100]!r} twice.")
        elif content != "":
            fields[name] = value
    return fields
