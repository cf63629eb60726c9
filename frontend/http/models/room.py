"""Whether a model fits beside the others, and which of them should leave if it does not."""

import re
from collections.abc import Sequence

from tercet.core.transport.machine import available_memory, has_gpu_driver
from tercet.frontend.http.models.entry import ModelEntry
from tercet.frontend.http.models.offers import FOREVER

ENGINE_BYTES = 512 << 20  # what an engine is taken to need beside its weights and its KV cache
# What workers say when a model does not fit. Only they can measure a card's memory.
SHORTFALL = re.compile(r"need ([\d,.]+) GB.* has ([\d,.]+) GB free")
LACK_OF_MEMORY = re.compile(r"too little memory|out of memory|MemoryError|[Cc]an(no|')t allocate memory")
SMALL_POOL = re.compile(r"KV pool (has no room|holds)")


def needed_bytes(entry: ModelEntry) -> int:
    return entry.traits.file_bytes + ENGINE_BYTES


def fits_in_host_memory(entry: ModelEntry, residents: Sequence[ModelEntry]) -> bool:
    """A KV cache on a CPU takes its memory only as it fills, so it counts as taken though it may look free."""
    promised = 0
    has_neighbour = False
    for resident in residents:
        model = resident.model
        if resident.state == "loading":
            promised += needed_bytes(resident)
        elif model is not None and model.engine.info.device == "cpu" and not resident.offer.connect:
            promised += model.engine.info.kv_bytes
            has_neighbour = True
    if not has_neighbour:
        return True
    free = available_memory()
    is_hopeless = needed_bytes(entry) > free + _held_bytes(residents)  # its load will say so, and harm no other
    return is_hopeless or needed_bytes(entry) <= free - promised


def rivals(entry: ModelEntry, residents: Sequence[ModelEntry]) -> list[ModelEntry]:
    """Those that may hold memory of the kind that it needs."""
    if entry.offer.connect:
        return []
    options = entry.offer.engine
    local = [resident for resident in residents if not resident.offer.connect]
    if not _may_use_a_card(entry) or options.has_host_experts:
        return local
    on_cards = [resident for resident in local if _may_use_a_card(resident)]
    card = _only_card(entry)
    if card is None:
        return on_cards
    return [resident for resident in on_cards if _only_card(resident) in (card, None)]


def _only_card(entry: ModelEntry) -> str | None:
    """None if it may use several."""
    options = entry.offer.engine
    if options.num_workers * options.data_parallel_size > 1:
        return None
    return options.device.partition(":")[2] or "0"


def might_fit_without(entry: ModelEntry, residents: Sequence[ModelEntry], error: Exception) -> bool:
    """Whether a load that failed with `error` might succeed once those models have left."""
    if not residents:
        return False
    if shortfall := SHORTFALL.search(str(error)):
        needed, free = (float(number.replace(",", "")) * 1e9 for number in shortfall.groups())
        return needed <= free + _held_bytes(residents)
    if SMALL_POOL.search(str(error)):
        return entry.offer.engine.num_kv_blocks is None  # or the pool would be no larger
    return bool(LACK_OF_MEMORY.search(str(error)))


def _held_bytes(residents: Sequence[ModelEntry]) -> int:
    return sum(max(resident.memory_bytes, resident.traits.file_bytes) + ENGINE_BYTES for resident in residents)


def must_wait_for_its_turn(entry: ModelEntry, residents: Sequence[ModelEntry]) -> bool:
    """An engine sizes its KV cache by how a card's free memory falls as it loads, so no other may load meanwhile."""
    loading = [resident for resident in residents if resident.state == "loading"]
    return any(map(_may_use_a_card, loading)) and _may_use_a_card(entry)


def _may_use_a_card(entry: ModelEntry) -> bool:
    device = entry.offer.engine.device
    if entry.offer.connect or device == "cpu":
        return False
    return device != "auto" or has_gpu_driver()


def kv_cache_share(entry: ModelEntry, entries: Sequence[ModelEntry], max_loaded: int) -> float:
    """Its share of the free memory, by size, among the models that may yet be loaded beside it."""
    others = [other for other in entries if other is not entry and not other.offer.connect]
    absent = [other for other in others if other.state != "loaded" and other.traits.tasks]
    places = max_loaded - 1 - sum(other.state == "loaded" for other in others)
    if not absent or places <= 0:
        return 1.0
    mean_bytes = sum(map(needed_bytes, absent)) / len(absent)
    return needed_bytes(entry) / (needed_bytes(entry) + min(places, len(absent)) * mean_bytes)


def first_to_leave(candidates: Sequence[ModelEntry]) -> ModelEntry:
    """An idle model before a busy one, one that would expire before one that is kept, and then the least recent."""
    return min(candidates, key=lambda entry: (bool(entry.holders), entry.keep_alive == FOREVER, entry.last_used))
