"""Errors in OpenAI's form, which is that of every route whose dialect has none of its own."""

from tercet.core.protocol.errors import TercetError
from tercet.core.protocol.validation import ContextLengthError
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.responder import Refusal, status_of

CONTEXT_IS_FULL = "context_length_exceeded"
ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    424: "generation_error",
    429: "rate_limit_error",
    503: "server_error",
}


def error_reply(error: TercetError) -> tuple[int, Json]:
    status = status_of(error)
    kind = ERROR_TYPES.get(status, "invalid_request_error")
    details: Json = {"message": str(error), "type": kind, "param": None, "code": status}
    if isinstance(error, ContextLengthError):
        details["code"] = CONTEXT_IS_FULL
    elif isinstance(error, Refusal):
        details["param"] = error.param
        details["code"] = error.openai_code or status
    return status, {"error": details}
