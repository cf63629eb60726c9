"""The errors that callers see, and their codes on the wire."""

from typing import ClassVar, Literal

ErrorCode = Literal["invalid_request", "queue_full", "generation_failed", "engine_failed"]


class TercetError(Exception):
    code: ClassVar[ErrorCode]


class InvalidRequestError(TercetError, ValueError):
    """The request cannot run as it is."""

    code = "invalid_request"


class QueueFullError(TercetError):
    """The engine holds all the requests that it may. Try again later."""

    code = "queue_full"


class GenerationError(TercetError, RuntimeError):
    """This request failed as it ran. Others go on."""

    code = "generation_failed"


class EngineError(TercetError, RuntimeError):
    """The engine could not start, has died or is closed."""

    code = "engine_failed"


class CheckpointChangedError(EngineError):
    """New workers have loaded another model than the engine began with.

    Starting them again would not help.
    """


ERRORS = {error.code: error for error in TercetError.__subclasses__()}
