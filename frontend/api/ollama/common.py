"""What all of Ollama's routes share: errors, `options` and times."""

from datetime import UTC, datetime
from typing import Annotated

from msgspec import Struct

from tercet.core.config import doc
from tercet.core.protocol.errors import TercetError
from tercet.frontend.api.fields import present
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.responder import status_of

REPEAT_LAST_N = 64  # the tokens that Ollama's repeat_penalty sees
# These say how Ollama loads a model. Here the operator's options do, and they change no reply.
LOADING_OPTIONS = {
    *("num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "numa", "draft_num_predict"),
    *("low_vram", "f16_kv", "use_mmap", "use_mlock", "logits_all", "vocab_only", "embedding_only"),
}
RETIRED_OPTIONS = {"penalize_newline"}  # clients still send it, and Ollama no longer reads it


class OllamaBody(Struct, kw_only=True):
    model: str = ""
    options: Annotated[Json, doc("Settings such as temperature and num_predict.")] = {}
    keep_alive: Annotated[
        float | str | None,
        doc('How long the model stays loaded afterwards: seconds, or such as "10m". A negative time is for ever.'),
    ] = None

    @property
    def settings(self) -> Json:
        """The options that bear on the reply."""
        return settings_among(present(self.options))


def settings_among(options: Json) -> Json:
    """Those that bear on a reply, of a request's options or a Modelfile's parameters."""
    settings = {}
    for name, value in options.items():
        if name in LOADING_OPTIONS or name in RETIRED_OPTIONS:
            continue
        if isinstance(value, float) and value.is_integer():  # Ollama takes 40.0 for a top_k of 40
            value = int(value)
        settings[name] = value
    return settings


def error_reply(error: TercetError) -> tuple[int, Json]:
    return status_of(error), {"error": str(error)}


def timestamp(unix_seconds: float) -> str:
    return datetime.fromtimestamp(unix_seconds, UTC).isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    return max(0, round(seconds * 1e9))
