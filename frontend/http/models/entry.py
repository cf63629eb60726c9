"""One offered model and its state. Anything may read an entry, and only the table changes it."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Literal

from tercet.frontend.api.served import ServedModel
from tercet.frontend.http.models.history import StatsHistory
from tercet.frontend.http.models.offers import FOREVER, ModelOffer
from tercet.frontend.http.models.traits import ModelTraits
from tercet.frontend.training.transfer import WeightTransfer

LoadState = Literal["unloaded", "loading", "loaded", "unloading"]


class ModelEntry:
    def __init__(self, offer: ModelOffer) -> None:
        self.offer = offer
        self.names = offer.names
        self.created = int(time.time())
        self.traits = ModelTraits()
        self.is_being_read = False  # for its traits, which could not be read before
        self.state: LoadState = "unloaded"
        self.model: ServedModel | None = None  # while it is loaded. Hold a lease to use its engine for a request
        self.transfer: WeightTransfer | None = None  # likewise
        self.resources = ExitStack()  # closing them unloads it

        self.holders: set[Lease] = set()  # which have the loaded model
        self.waiters: list[Lease] = []  # which wait for it, oldest first
        self.keep_alive = offer.keep_alive  # as the latest request asked
        self.last_used = 0.0  # by the monotonic clock
        self.must_unload = False  # a caller has asked for that, and it happens once the holders are gone
        self.is_yielding = False  # it takes no more holders, as another model waits for its room

        self.error: str | None = None  # why it last failed, until it loads
        self.failures_in_a_row = 0
        self.retry_at = 0.0  # by the monotonic clock; until then requests get `error` at once
        self.has_lost_weights = False  # its engine failed after an update, and a load would bring the old ones back
        self.lacked_memory = False  # in its last load, so that another model must leave before the next
        self.failed_alone = False  # with no other model loaded, so that none leaves for it again
        self.history = StatsHistory()
        self.num_loads = 0
        self.num_failures = 0

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def status(self) -> str:
        """For callers, to whom a model that waits for room is loading."""
        if self.state == "loaded":
            return "loaded"
        if self.state == "loading" or self.waiters:
            return "loading"
        return "failed" if self.error else "unloaded"

    @property
    def adapter_names(self) -> list[str]:
        model = self.model
        if model is None:
            return list(self.offer.engine.named_adapters)
        return list(model.adapters)

    @property
    def has_changes(self) -> bool:
        """Whether callers have done something to it that a new load would undo, so that it is not unloaded unasked."""
        model, transfer = self.model, self.transfer
        if model is None:
            return False
        if model.has_new_weights or model.engine.activity.is_stopped or (transfer and transfer.is_joined):
            return True
        return list(model.adapters.values()) != list(model.engine.info.adapters or ())

    @property
    def memory_bytes(self) -> int:
        """Of the weights and the KV cache. 0 unless it is loaded."""
        model = self.model
        if model is None:
            return 0
        return model.engine.info.weight_bytes + model.engine.info.kv_bytes

    @property
    def idle_seconds_left(self) -> float:
        """Until it is unloaded if no other request comes."""
        if self.has_changes:
            return FOREVER
        if self.holders:
            return self.keep_alive
        return self.last_used + self.keep_alive - time.monotonic()

    @property
    def expires_at(self) -> float | None:
        """In seconds since 1970. None if it is not loaded, or stays for ever."""
        left = self.idle_seconds_left
        if self.model is None or left == FOREVER:
            return None
        return time.time() + max(0.0, left)


class Lease:
    """A request's hold on a model. The model is not unloaded between `granted` and `release`."""

    def __init__(self, entry: ModelEntry, keep_alive: float | None, release: Callable[["Lease"], None]) -> None:
        self.entry = entry
        self.keep_alive = keep_alive
        self.asked_at = time.monotonic()
        self.granted: Future[ServedModel] = Future()  # or it raises `EngineError`, with why the model did not load
        self.granted.set_running_or_notify_cancel()
        self._release = release

    def release(self) -> None:
        """Any thread may call it, more than once, and also before the lease is granted."""
        self._release(self)
