"""vLLM's routes that add and remove adapters while a server runs."""

import threading
from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

from tercet.core.config import doc
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import Adapter
from tercet.core.protocol.params import SamplingParams
from tercet.frontend.api.fields import read
from tercet.frontend.api.openai.service import ANY_MODEL, OpenAI
from tercet.frontend.api.responder import GenerationResponder, Refusal
from tercet.frontend.inputs.adapters import LoRARequest
from tercet.frontend.outputs import RequestOutput

MAX_ADAPTERS = 4096


class UnloadBody(Struct, kw_only=True):
    lora_name: Annotated[str, Meta(min_length=1, max_length=256), doc("The name that requests give as their model.")]


class LoadBody(UnloadBody, kw_only=True):
    lora_path: Annotated[str, Meta(min_length=1, max_length=4096), doc("A folder on the server, or a name on the Hub.")]
    load_inplace: Annotated[bool, doc("Replace the adapter that has this name.")] = False


class AdapterUpdates:
    """A request that has begun keeps the adapter that it began with."""

    def __init__(self, api: OpenAI, allowed: bool) -> None:
        self.api, self._allowed = api, allowed
        self._lock = threading.Lock()

    def load(self, fields: Any) -> GenerationResponder:
        self._check_allowed()
        body = read(fields, LoadBody)
        self._check_name(body)
        return _Trial(self, body)

    def add(self, body: LoadBody, adapter: Adapter) -> None:
        with self._lock:
            self._check_name(body)  # again, as another call may have come first
            self.api.adapters = self.api.adapters | {body.lora_name: adapter}

    def unload(self, fields: Any) -> str:
        self._check_allowed()
        name = read(fields, UnloadBody).lora_name
        with self._lock:
            if name not in self.api.adapters:
                raise Refusal(404, f"There is no adapter {name!r} here.")
            self.api.adapters = {other: adapter for other, adapter in self.api.adapters.items() if other != name}
        return f"Success: LoRA adapter '{name}' removed successfully."

    def _check_allowed(self) -> None:
        if not self._allowed:
            raise Refusal(404, "Adapters can be added and removed only with --allow-runtime-lora-updating.")

    def _check_name(self, body: LoadBody) -> None:
        name, adapters = body.lora_name, self.api.adapters
        if name in (*ANY_MODEL, *self.api.names):
            raise InvalidRequestError(f"{name!r} is a name of the plain model. Choose another lora_name.")
        if name in adapters and not body.load_inplace:
            raise InvalidRequestError(f"The adapter {name!r} has already been loaded. To replace it, set load_inplace.")
        if name not in adapters and len(adapters) >= MAX_ADAPTERS:
            raise InvalidRequestError(f"The server already has {MAX_ADAPTERS:,} adapters. Unload one first.")


class _Trial(GenerationResponder):
    """Only the workers can tell whether an adapter fits, so it is served once it has given a token."""

    def __init__(self, updates: AdapterUpdates, body: LoadBody) -> None:
        self._updates, self._body, engine = updates, body, updates.api.engine
        adapter = LoRARequest(body.lora_name, lora_path=body.lora_path)
        prompt = [int(engine.info.image_token_id == 0)]
        super().__init__([engine.prepare(prompt, SamplingParams(max_tokens=1), lora_request=adapter)], False, 0)

    def response(self, outputs: Sequence[RequestOutput]) -> str:
        adapter = self.requests[0].request.adapter
        assert adapter is not None
        self._updates.add(self._body, adapter)
        return f"Success: LoRA adapter '{self._body.lora_name}' added successfully."
