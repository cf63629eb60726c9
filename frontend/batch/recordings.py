"""A row with a recording to its transcriber, and the result to its record."""

import msgspec

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.openai.service import OpenAI
from tercet.frontend.api.openai.transcriptions import ROUTES, TranscriptionBody, TranscriptionReply, ending
from tercet.frontend.api.responder import new_id
from tercet.frontend.batch import records
from tercet.frontend.batch.config import Format
from tercet.frontend.batch.media import is_recording
from tercet.frontend.batch.rows import Row, route_of
from tercet.frontend.speech.options import SAMPLING_SETTINGS
from tercet.frontend.speech.service import Speech

FIELDS = {*TranscriptionBody.__struct_fields__, *SAMPLING_SETTINGS}


def prepare(api: OpenAI, speech: Speech, fields: Json) -> TranscriptionReply:
    if not is_recording(fields):
        raise InvalidRequestError('This model only transcribes speech. Give it a recording, like {"audio": "a.mp3"}.')
    task = None
    if (url := fields.pop("url", None)) is None:
        records.refuse_unknown(fields, FIELDS)
    elif (task := ROUTES.get(route_of(url, ROUTES) or "")) is None:
        raise InvalidRequestError(f"The url must be /v1/{' or /v1/'.join(ROUTES)}, not {url[:200]!r}.")
    format = "verbose_json" if fields.get("timestamps") else "json"
    return TranscriptionReply(api, speech, {"response_format": format} | fields, task)


def success(format: Format, row: Row, reply: TranscriptionReply) -> Json:
    result, response = reply.transcriber.result, reply.response()
    body = {"text": response} | ending(result) if isinstance(response, str) else msgspec.to_builtins(response)
    if format == "openai":
        return records.answered(row, new_id("transcription"), body)
    record = {"id": row.id, "text": body["text"], "language": result.language, "duration": result.duration}
    record |= {"finish_reason": "length" if result.cut_off else "stop"}
    return record | ({"segments": body["segments"]} if "segments" in body else {})
