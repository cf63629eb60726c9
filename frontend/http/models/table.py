"""The table of a server's models, which loads each when a request needs it and unloads it when none does.

Every decision is taken in `_review`, under one lock, from the entries' present state. Loading and unloading take
time, so each runs on a thread of its own and ends with another review. No method but `start` and `close` blocks.

A model that needs room takes that of an idle one. If all are busy it waits, and after `PATIENCE_SECONDS` one of them
yields: its open requests go on, but new ones wait behind the newcomer. So steady traffic starves no model.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from msgspec.structs import replace

from tercet.checkpoints.tokenizer import first_line
from tercet.core.config import EngineConfig
from tercet.core.protocol.errors import EngineError
from tercet.frontend.api.config import ApiConfig
from tercet.frontend.api.served import ServedModel
from tercet.frontend.engine.handle import Engine
from tercet.frontend.http.models import choice, room
from tercet.frontend.http.models.entry import Lease, ModelEntry
from tercet.frontend.http.models.offers import FOREVER, ModelOffer
from tercet.frontend.http.models.traits import ModelTraits, read_traits, with_engine_info
from tercet.frontend.training.transfer import WeightTransfer

log = logging.getLogger(__name__)

REVIEW_SECONDS = 0.25
PATIENCE_SECONDS = 5.0
FIRST_RETRY_SECONDS = 2.0  # after a failed load; it doubles with each further one
LONGEST_RETRY_SECONDS = 60.0
LAST_STATS_SECONDS = 0.2
READING_THREADS = 8
STOPPING = "The server is stopping."
HAVE_CHANGES = (
    "The loaded models have adapters that were added or removed, or are in a trainer's use, so only /models/unload "
    "unloads them."
)
LOST_WEIGHTS = "Its updated weights are lost. After /models/unload, it starts from its checkpoint again."

# Takes an offer and its share of the free memory. The engine runs until the context is left.
OpenEngine = Callable[[ModelOffer, float], contextlib.AbstractContextManager[Engine]]


class ModelTable:
    """Any number of threads may use it."""

    def __init__(self, offers: Sequence[ModelOffer], open_engine: OpenEngine, max_loaded: int = 0) -> None:
        """With a `max_loaded` of 0, only memory limits the models. Raises `ValueError` if two share a name."""
        _check_names(offers)
        self._entries = [ModelEntry(offer) for offer in offers]
        self._open_engine = open_engine
        self._max_loaded = max_loaded or len(offers)
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._unloaders: list[threading.Thread] = []
        self._first_loads: list[Lease] = []
        self.only: ServedModel | None = None  # in a server of one model, which lives and dies with it

    @classmethod
    def of_one(cls, engine: Engine, api: ApiConfig) -> Self:
        """The table of a server that has one model, which is loaded and stays so."""
        table = cls([ModelOffer(EngineConfig(model=engine.info.model), api, FOREVER)], lambda *_: engine)
        (entry,) = table
        entry.resources.enter_context(engine)
        entry.traits = ModelTraits(file_bytes=engine.info.weight_bytes, modified=entry.created)
        table.only = ServedModel(engine, api)
        table._note_loaded(entry, table.only)
        return table

    def start(self) -> None:
        """Read what each model is, and begin to load those that are wanted at once."""
        with ThreadPoolExecutor(READING_THREADS) as threads:
            list(threads.map(self._read_traits, self._entries))
        threading.Thread(target=self._review_regularly, name="tercet-models", daemon=True).start()
        for entry in self._entries:
            if entry.error:
                log.error("%s", _load_error(entry))
            if entry.offer.load_on_startup:
                self._first_loads.append(self.load(entry))

    def __iter__(self) -> Iterator[ModelEntry]:
        return iter(self._entries)

    @property
    def failure(self) -> EngineError | None:
        """What should end the server."""
        return None if self.only is None else self.only.engine.error

    @property
    def is_starting(self) -> bool:
        """Whether a model that is wanted at once is still loading."""
        self._first_loads = [lease for lease in self._first_loads if not lease.granted.done()]
        return bool(self._first_loads)

    def find(self, name: str) -> ModelEntry | None:
        return choice.find(self._entries, name)

    def choose(self, name: object, task: str = "generate") -> ModelEntry:
        """Or raise `Refusal`. A server of one model leaves a wrong name to the route, which may take no name."""
        if self.only is not None:
            return self._entries[0]
        return choice.choose(self._entries, name, task)

    def lease(self, entry: ModelEntry, keep_alive: float | None = None) -> Lease:
        """Load the model if need be. After the lease it stays for `keep_alive` seconds, or else for its offer's."""
        lease = Lease(entry, keep_alive, self._release)
        if self.only is not None:
            lease.granted.set_result(self.only)
            return lease
        with self._lock:
            if self._closed.is_set():
                lease.granted.set_exception(EngineError(STOPPING))
            elif entry.state == "unloaded" and time.monotonic() < entry.retry_at:
                lease.granted.set_exception(_load_error(entry))
            elif _takes_holders(entry):
                _grant(lease)
            else:
                entry.waiters.append(lease)
                self._review()
        return lease

    def load(self, entry: ModelEntry) -> Lease:
        """Begin to load a model for which no request waits."""
        lease = self.lease(entry)
        lease.granted.add_done_callback(lambda _: lease.release())
        return lease

    def unload(self, entry: ModelEntry) -> None:
        """It happens once the open requests have ended. The one model of a server stays."""
        with self._lock:
            entry.has_lost_weights = False
            if self.only is None and (entry.state in ("loading", "loaded") or entry.waiters):
                entry.must_unload = True
                self._review()

    def expire(self, entry: ModelEntry) -> None:
        """As if its last request had had a `keep_alive` of 0. So a model with changes stays."""
        with self._lock:
            if self.only is None:
                entry.keep_alive = 0
                self._review()

    def close(self) -> None:
        """Fail whatever is open or waits, and stop the engines. One that is still loading ends with this process."""
        with self._lock:
            self._closed.set()
            for entry in self._entries:
                _refuse_waiters(entry, EngineError(STOPPING))
                if entry.state == "loaded":
                    self._begin_unload(entry)
            unloaders = list(self._unloaders)
        for thread in unloaders:
            thread.join()

    def _release(self, lease: Lease) -> None:
        if self.only is not None:
            return
        entry = lease.entry
        with self._lock:
            if lease in entry.waiters:
                entry.waiters.remove(lease)
            elif lease in entry.holders:
                entry.holders.remove(lease)
                entry.last_used = time.monotonic()
                if not entry.holders:
                    self._review()

    def _review_regularly(self) -> None:
        while not self._closed.wait(REVIEW_SECONDS):
            with self._lock:
                self._review()

    def _review(self) -> None:
        if self._closed.is_set():
            return
        for entry in self._entries:
            if entry.model is not None:
                self._unload_if_due(entry, entry.model)
            if entry.has_lost_weights:
                _refuse_waiters(entry, _load_error(entry))
        wanted = [entry for entry in self._entries if entry.state == "unloaded" and entry.waiters]
        yielding = None
        for entry in sorted(wanted, key=lambda entry: entry.waiters[0].asked_at):
            if entry.is_being_read or room.must_wait_for_its_turn(entry, self._residents()):
                continue
            if self._has_room_for(entry):
                self._begin_load(entry)
            elif not (entry.traits.tasks or entry.offer.connect):  # no model leaves for one that is not even there
                entry.is_being_read = True
                threading.Thread(target=self._read_again, args=(entry,), name="tercet-read", daemon=True).start()
            else:
                yielding = self._make_room_for(entry)
                break  # or a later one would take that room
        for entry in self._entries:
            entry.is_yielding = entry is yielding
            while entry.waiters and _takes_holders(entry):
                _grant(entry.waiters.pop(0))

    def _unload_if_due(self, entry: ModelEntry, model: ServedModel) -> None:
        if (error := model.engine.error) is not None:
            entry.error = str(error)
            entry.num_failures += 1
            if model.has_new_weights and not entry.offer.connect:
                entry.has_lost_weights = True
                entry.error = f"{error} {LOST_WEIGHTS}"
                log.error("%s has failed. %s", entry.name, entry.error)
            else:
                log.error("%s has failed, and will be loaded again for its next request. %s", entry.name, error)
            self._begin_unload(entry)
        elif entry.holders:
            return
        elif entry.must_unload or (entry.idle_seconds_left <= 0 and not entry.waiters):
            log.info("Unloading %s.", entry.name)
            self._begin_unload(entry)

    def _residents(self) -> list[ModelEntry]:
        return [entry for entry in self._entries if entry.state != "unloaded"]

    def _has_room_for(self, entry: ModelEntry) -> bool:
        residents = self._residents()
        if len(residents) >= self._max_loaded or (entry.lacked_memory and room.rivals(entry, residents)):
            return False
        if entry.offer.connect or room.fits_in_host_memory(entry, residents):
            return True
        # That was only an estimate, for which no busy model is made to leave.
        return not any(each.state == "unloading" or _is_idle(each) for each in residents)

    def _make_room_for(self, entry: ModelEntry) -> ModelEntry | None:
        """Returns the model that should yield, if one should."""
        residents = self._residents()
        if any(resident.state == "unloading" for resident in residents):
            return None
        if entry.lacked_memory and len(residents) < self._max_loaded:
            residents = room.rivals(entry, residents) or residents
        movable = [resident for resident in residents if not resident.has_changes]
        if not movable:
            _refuse_waiters(entry, EngineError(f"There is no room for {entry.name!r}. {HAVE_CHANGES}"))
            return None
        loaded = [resident for resident in movable if resident.state == "loaded"]
        if not loaded:
            return None
        leaver = room.first_to_leave(loaded)
        if not leaver.holders:
            log.info("Unloading %s, to make room for %s.", leaver.name, entry.name)
            self._begin_unload(leaver)
            return None
        if time.monotonic() - entry.waiters[0].asked_at < PATIENCE_SECONDS:
            return None
        return next((resident for resident in loaded if resident.is_yielding), leaver)

    def _begin_load(self, entry: ModelEntry) -> None:
        entry.state = "loading"
        entry.lacked_memory = False
        share = room.kv_cache_share(entry, self._entries, self._max_loaded)
        threading.Thread(target=self._load, args=(entry, share), name="tercet-load", daemon=True).start()

    def _load(self, entry: ModelEntry, share: float) -> None:
        try:
            with contextlib.ExitStack() as resources:
                engine = resources.enter_context(self._open_engine(entry.offer, share))
                model = ServedModel(engine, replace(entry.offer.api, served_model_name=entry.names))
                if not entry.traits.file_bytes:  # they may just have been downloaded
                    self._read_traits(entry)
                with self._lock:
                    if not self._closed.is_set():
                        entry.resources = resources.pop_all()
                        self._note_loaded(entry, model)
                        self._review()
        except Exception as error:  # of whatever kind, it is this model's alone
            with self._lock:
                self._note_failed_load(entry, error)
                self._review()

    def _note_loaded(self, entry: ModelEntry, model: ServedModel) -> None:
        entry.traits = with_engine_info(entry.traits, model.engine.info)
        if not entry.offer.connect:  # a core that others run goes on counting
            entry.history.begin_engine()
        entry.transfer = entry.resources.enter_context(contextlib.closing(WeightTransfer(model.engine)))
        entry.state, entry.model = "loaded", model
        entry.error = None
        entry.failures_in_a_row = 0
        entry.failed_alone = False
        entry.last_used = time.monotonic()
        entry.num_loads += 1
        waiters, entry.waiters = entry.waiters, []
        entry.holders.update(waiters)  # all at once, so that one that is released at once unloads nothing
        for lease in waiters:
            _grant(lease)

    def _note_failed_load(self, entry: ModelEntry, error: Exception) -> None:
        entry.state = "unloaded"
        rivals = room.rivals(entry, self._residents())
        movable = [rival for rival in rivals if not rival.has_changes]
        entry.failed_alone |= not rivals
        if not entry.failed_alone and room.might_fit_without(entry, movable, error):
            log.info("%s does not fit beside the other models. %s", entry.name, error)
            entry.lacked_memory = True
            return
        entry.error = str(error) or type(error).__name__
        entry.must_unload = False
        pause = FIRST_RETRY_SECONDS * 2 ** min(entry.failures_in_a_row, 10)
        entry.retry_at = time.monotonic() + min(pause, LONGEST_RETRY_SECONDS)
        entry.failures_in_a_row += 1
        entry.num_failures += 1
        log.error("%s", _load_error(entry))
        _refuse_waiters(entry, _load_error(entry))

    def _begin_unload(self, entry: ModelEntry) -> None:
        model = entry.model
        entry.state, entry.model, entry.transfer = "unloading", None, None
        entry.must_unload = False
        entry.holders.clear()  # only an engine that has failed, or a server that stops, still has any
        thread = threading.Thread(target=self._unload, args=(entry, model), name="tercet-unload", daemon=True)
        self._unloaders = [*filter(threading.Thread.is_alive, self._unloaders), thread]
        thread.start()

    def _unload(self, entry: ModelEntry, model: ServedModel) -> None:
        try:
            with entry.resources, contextlib.suppress(EngineError, TimeoutError):
                entry.history.note(model.engine.stats().result(LAST_STATS_SECONDS).replicas)
        finally:
            with self._lock:
                entry.state = "unloaded"
                for other in self._entries:
                    other.lacked_memory = False
                self._review()

    def _read_again(self, entry: ModelEntry) -> None:
        self._read_traits(entry)
        with self._lock:
            entry.is_being_read = False
            if not entry.traits.tasks:
                self._note_failed_load(entry, EngineError(entry.error))
            self._review()

    def _read_traits(self, entry: ModelEntry) -> None:
        if entry.offer.connect:
            return
        try:
            entry.traits = read_traits(entry.offer.engine)
        except Exception as error:  # a damaged file may raise any kind
            if entry.state == "unloaded":
                entry.error = first_line(error)


def _takes_holders(entry: ModelEntry) -> bool:
    model = entry.model
    return model is not None and model.engine.error is None and not (entry.is_yielding or entry.must_unload)


def _is_idle(entry: ModelEntry) -> bool:
    return entry.state == "loaded" and not entry.holders and not entry.has_changes


def _grant(lease: Lease) -> None:
    entry = lease.entry
    assert entry.model is not None
    entry.holders.add(lease)
    entry.last_used = time.monotonic()
    entry.keep_alive = entry.offer.keep_alive if lease.keep_alive is None else lease.keep_alive
    lease.granted.set_result(entry.model)


def _refuse_waiters(entry: ModelEntry, error: EngineError) -> None:
    waiters, entry.waiters = entry.waiters, []
    for lease in waiters:
        lease.granted.set_exception(EngineError(*error.args))


def _load_error(entry: ModelEntry) -> EngineError:
    return EngineError(f"The model {entry.name!r} cannot be loaded. {entry.error}")


def _check_names(offers: Sequence[ModelOffer]) -> None:
    taken: set[str] = set()
    for offer in offers:
        for name in dict.fromkeys([*offer.names, *offer.engine.named_adapters]):
            if name in taken:
                raise ValueError(f"Two models have the name {name!r}. Give one a served_model_name in a config file.")
            taken.add(name)
