"""A transcription in each of OpenAI's response formats."""

import html
import math

from tercet.frontend.api.json_text import Json
from tercet.frontend.outputs import Segment, Transcription
from tercet.frontend.tasks.speech.options import ResponseFormat

TIMED_FORMATS = ("srt", "vtt", "verbose_json")
CUT_OFF = "The model ran out of tokens, so some speech may be missing."


def ending(result: Transcription | Segment) -> Json:
    """OpenAI's replies have no field for this, so only one that was cut off gets it."""
    return {"finish_reason": "length"} if result.cut_off else {}


def formatted(result: Transcription, format: ResponseFormat, task: str) -> Json | str:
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
