"""A model's counters over all its loads. Prometheus would lose what an engine counted before its first scrape."""

from msgspec.structs import replace

from tercet.core.protocol.messages import ReplicaStats

COUNTERS = ("total", "losses", "worker_restarts")


class StatsHistory:
    def __init__(self) -> None:
        self._earlier: list[ReplicaStats] = []  # as the last engine left them
        self.latest: list[ReplicaStats] = []  # by replica

    def begin_engine(self) -> None:
        """Its counters begin at zero."""
        self._earlier = self.latest

    def note(self, replicas: list[ReplicaStats]) -> None:
        summed = list(replicas)
        for number, (now, earlier) in enumerate(zip(replicas, self._earlier, strict=False)):
            summed[number] = replace(now, **{name: getattr(now, name) + getattr(earlier, name) for name in COUNTERS})
        self.latest = summed

    @property
    def at_rest(self) -> list[ReplicaStats]:
        """For a model whose engine is gone or silent."""
        return [replace(each, state="down", running=0, waiting=0, paused=0, used_blocks=0) for each in self.latest]
