"""The multipart form in which a recording is uploaded."""

import contextlib
from typing import Any

import msgspec

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.api.fields import MAX_FIELDS
from tercet.frontend.api.json_text import Json

TEXT_FIELDS = ("model", "language", "prompt", "cache_salt")  # any other value may be a number or the like
MAX_FIELD_BYTES = 1 << 16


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
