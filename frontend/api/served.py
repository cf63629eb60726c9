"""A loaded model, as a server or a batch offers it. Nothing here belongs to one dialect."""

import functools
import threading
import time

from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import Adapter
from tercet.frontend.api.config import ApiConfig
from tercet.frontend.api.responder import Refusal
from tercet.frontend.engine.handle import Engine
from tercet.frontend.inputs.chat.syntax import CallSyntax, ReasoningSyntax, marks_of

ANY_MODEL = ("", "dummy", "tgi")  # what Hugging Face's clients send when the user names none
MAX_ADAPTERS = 4096


class ServedModel:
    """An engine with its names, its adapters and its options. Any number of threads may use it."""

    def __init__(self, engine: Engine, config: ApiConfig) -> None:
        self.engine = engine
        self.config = config
        self.created = int(time.time())
        self.names = config.served_model_name or [engine.info.model]
        self._plain_names = {*ANY_MODEL, *self.names}
        self._first_digest = engine.info.model_digest

        # It is replaced and never changed, as other threads read it.
        self.adapters = {adapter.name: adapter for adapter in engine.info.adapters or ()}
        self._adapters_lock = threading.Lock()
        if taken := self.adapters.keys() & self._plain_names:
            raise InvalidRequestError(f"{min(taken)!r} is a name of the plain model, so no adapter can have it.")

        self.own_template = config.read_template()  # which replaces the checkpoint's
        self.template = self.own_template or engine.chat_template
        self.added_tokens: dict[str, int] = {}
        if engine.tokenizer is not None:
            self.added_tokens = engine.tokenizer.get_added_vocab()
        self.tag_ids = functools.lru_cache(16)(self._find_tag_ids)

    @property
    def has_new_weights(self) -> bool:
        return self.engine.info.model_digest != self._first_digest

    def check_name(self, name: str) -> None:
        self.adapter(name)

    def adapter(self, name: str) -> Adapter | None:
        """None for the plain model. Any other name is refused."""
        if name in self._plain_names:
            return None
        adapter = self.adapters.get(name)
        if adapter is None:
            advice = f"Ask for {self.names[0]!r}"
            if self.adapters:
                advice += ", or for an adapter that /v1/models lists"
            raise Refusal(404, f"There is no model {name[:256]!r} here. {advice}.")
        return adapter

    def reply_name(self, name: str) -> str:
        """What a reply calls the model that a request has named."""
        return self.names[0] if name in self._plain_names else name

    def check_adapter_name(self, name: str, may_replace: bool) -> None:
        if name in self._plain_names:
            raise InvalidRequestError(f"{name!r} is a name of the plain model. Choose another lora_name.")
        if name in self.adapters and not may_replace:
            raise InvalidRequestError(f"The adapter {name!r} has already been loaded. To replace it, set load_inplace.")
        if name not in self.adapters and len(self.adapters) >= MAX_ADAPTERS:
            raise InvalidRequestError(f"The server already has {MAX_ADAPTERS:,} adapters. Unload one first.")

    def add_adapter(self, name: str, adapter: Adapter, may_replace: bool) -> None:
        """A request that has begun keeps the adapter that it began with."""
        with self._adapters_lock:
            self.check_adapter_name(name, may_replace)
            self.adapters = self.adapters | {name: adapter}

    def remove_adapter(self, name: str) -> None:
        with self._adapters_lock:
            remaining = dict(self.adapters)
            if remaining.pop(name, None) is None:
                raise Refusal(404, f"There is no adapter {name!r} here.")
            self.adapters = remaining

    def _find_tag_ids(self, calls: CallSyntax | None, reasoning: ReasoningSyntax | None) -> frozenset[int]:
        """The added tokens that these syntaxes are written with."""
        marks = "\0".join(marks_of(calls, reasoning))
        return frozenset(token_id for token, token_id in self.added_tokens.items() if token in marks)
