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
        self.index, self.endpoint = index, endpoint
        self.connection: Connection | None = None  # while it has a core
        self.changed: set[Stream] = set()  # in this step
        self.load = 0  # this frontend's requests there
        self.limit = 0  # to that load, for requests that can wait; lower for a while after the core refuses one

    @property
    def is_up(self) -> bool:
        return (connection := self.connection) is not None and connection.error is None

    @property
    def is_ready(self) -> bool:
        connection = self.connection
        return connection is not None and not (connection.error or connection.recovering or connection.silent)


class Home(NamedTuple):
    replica: Replica  # where a prefix last went
    is_sole: bool  # whether it has gone nowhere else


class Router:
    def __init__(self, num_replicas: int) -> None:
        self._capacity = MAX_PREFIXES * num_replicas if num_replicas > 1 else 0
        self._homes: OrderedDict[int, Home] = OrderedDict()  # by a prefix's hash

    def choose(self, request: Request, replicas: list[Replica]) -> Replica:
        """The replica that has seen the longest prefix of the request, unless it is much busier than the idlest.

        An adapter counts as the shortest prefix. A replica that is silent, or is restarting its workers, is chosen
        only if all are.
        """
        if not self._capacity:
            return replicas[0]
        ready = [replica for replica in replicas if replica.is_ready] or replicas
        idlest = min(ready, key=lambda replica: replica.load)
        prefixes, chosen = _prefix_hashes(request), idlest
        for replica, is_sole in filter(None, map(self._homes.get, reversed(prefixes))):
            if replica.load - idlest.load <= SLACK + is_sole * SOLE_SLACK * idlest.load and replica in ready:
                chosen = replica
                break
        sole, shared = Home(chosen, True), Home(chosen, False)
        for prefix in prefixes:
            self._homes[prefix] = sole if self._homes.pop(prefix, sole) == sole else shared
        while len(self._homes) > self._capacity:
            self._homes.popitem(last=False)
        return chosen


def _prefix_hashes(request: Request) -> list[int]:
    ids = request.prompt_token_ids
    state = hash((request.cache_salt, request.adapter, *request.encoder_token_ids, *request.images))
    hashes = [state] if request.adapter or request.encoder_token_ids or request.images else []
    for end in range(PREFIX_SPAN, len(ids) + 1, PREFIX_SPAN):
        hashes.append(state := hash((state, *ids[end - PREFIX_SPAN : end])))
    return hashes
