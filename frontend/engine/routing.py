"""A replica as the frontend sees it, and which one takes a request."""

from collections import OrderedDict
from typing import NamedTuple

from tercet.core.client.connection import Connection
from tercet.core.protocol.messages import Request
from tercet.frontend.engine.stream import Stream

PREFIX_SPAN = 64  # tokens; shorter shared prefixes are not worth a detour
MAX_PREFIXES = 1 << 16  # for each replica
SLACK = 4  # the requests by which a replica may lead the idlest and still be chosen for its cache
SOLE_SLACK = 0.5  # and further, as a share of the idlest's requests, if no other replica has seen the prefix


class Replica:
    """A place for a core. It outlives the cores that fill it, and their connections."""

    def __init__(self, index: int, endpoint: str) -> None:
        self.index = index
        self.endpoint = endpoint
        self.connection: Connection | None = None  # while it has a core
        self.changed: set[Stream] = set()  # in this step
        self.load = 0  # this frontend's requests there
        self.limit = 0  # to that load, for requests that can wait; lower for a while after the core refuses one

    @property
    def is_up(self) -> bool:
        connection = self.connection
        return connection is not None and connection.error is None

    @property
    def is_ready(self) -> bool:
        connection = self.connection
        return connection is not None and not (connection.error or connection.recovering or connection.silent)


class PrefixHome(NamedTuple):
    replica: Replica  # where a prefix last went
    is_sole: bool  # whether it has gone nowhere else


class ReplicaChooser:
    def __init__(self, num_replicas: int) -> None:
        self._num_replicas = num_replicas
        self._homes: OrderedDict[int, PrefixHome] = OrderedDict()  # by a prefix's hash, the least recently used first

    def choose(self, request: Request, replicas: list[Replica]) -> Replica:
        """The replica that has seen the longest prefix of the request, unless it is much busier
        than the idlest.

        An adapter counts as the shortest prefix. A replica that is silent, or is restarting its
        workers, is chosen only if all are.
        """
        if self._num_replicas == 1:
            return replicas[0]
        ready = [replica for replica in replicas if replica.is_ready] or replicas
        prefixes = _prefix_hashes(request)
        chosen = self._best(prefixes, ready)
        self._remember(prefixes, chosen)
        return chosen

    def _best(self, prefixes: list[int], ready: list[Replica]) -> Replica:
        idlest = min(ready, key=lambda replica: replica.load)
        for prefix in reversed(prefixes):
            home = self._homes.get(prefix)
            if home is None or home.replica not in ready:
                continue
            slack: float = SLACK
            if home.is_sole:
                slack += SOLE_SLACK * idlest.load
            if home.replica.load - idlest.load <= slack:
                return home.replica
        return idlest

    def _remember(self, prefixes: list[int], replica: Replica) -> None:
        sole = PrefixHome(replica, is_sole=True)
        shared = PrefixHome(replica, is_sole=False)
        for prefix in prefixes:
            before = self._homes.pop(prefix, sole)
            self._homes[prefix] = sole if before == sole else shared
        while len(self._homes) > MAX_PREFIXES * self._num_replicas:
            self._homes.popitem(last=False)


def _prefix_hashes(request: Request) -> list[int]:
    """The shortest first."""
    ids = request.prompt_token_ids
    state = hash((request.cache_salt, request.adapter, *request.encoder_token_ids, *request.images))
    hashes = []
    if request.adapter or request.encoder_token_ids or request.images:
        hashes.append(state)
    for end in range(PREFIX_SPAN, len(ids) + 1, PREFIX_SPAN):
        state = hash((state, *ids[end - PREFIX_SPAN : end]))
        hashes.append(state)
    return hashes
