"""How many steps are in flight, and how they share the sequences.

One device is a pipeline of one stage.
"""

import math
from collections import deque

from tercet.core.protocol.params import TokenParams
from tercet.core.scheduling.plan import Plan


class Pipeline:
    def __init__(self, stages: int) -> None:
        self._stages = stages
        self.in_flight: deque[Plan] = deque()  # the oldest first

    def runs_ahead(self, params: TokenParams) -> bool:
        """Whether the workers give such a job its own tokens, so that its next step can be planned
        without them.

        A beam's token is the core's choice, and the first of several stages learns any token only
        from the core.
        """
        return self._stages == 1 and not params.use_beam_search

    def has_room(self) -> bool:
        """There is a step for each stage, and one more if that leaves no job out, which would halve its rate."""
        if len(self.in_flight) == self._stages:
            return all(job.runs_ahead for job in self.in_flight[-1].jobs)
        return len(self.in_flight) < self._stages

    def share(self, num_sequences: int) -> int:
        """How many of the running sequences one step takes, so that every stage has work."""
        return math.ceil(num_sequences / self._stages)
