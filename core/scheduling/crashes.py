"""Finding the request that crashes the workers, so that it alone fails.

New workers first run a trial step that belongs to no request. If they cannot, the fault is theirs
and no request is blamed. A request that was part of several crashes without gaining a token becomes
the suspect, and runs alone. If the workers crash again, it is the cause. If it gains a token, it is
cleared.
"""

import math

from tercet.core.protocol.messages import EngineInfo
from tercet.core.protocol.params import TokenParams
from tercet.core.protocol.steps import NULL_BLOCK, Encode, Join, Step
from tercet.core.requests.jobs import Job
from tercet.core.scheduling.queues import Queues
from tercet.core.scheduling.results import fail


class CrashTracker:
    def __init__(self, queues: Queues) -> None:
        self._queues = queues
        self.suspect: Job | None = None

    def record(self, involved: set[Job]) -> None:
        """Count a crash against the jobs that the workers had in hand, and fail the suspect if it was one."""
        suspect = self.suspect
        self.suspect = None
        for job in involved:
            job.num_crashes += 1
        if suspect is not None and not suspect.finished and suspect in involved:
            fail(self._queues, suspect, "This request crashed the worker, also when it ran alone.")

    def review_suspect(self) -> None:
        """Clear the suspect if it has ended or gained a token."""
        suspect = self.suspect
        if suspect is not None and (suspect.finished or suspect.num_crashes == 0):
            self.suspect = None
            if suspect.running:
                self._queues.pause(suspect)  # so that the next suspect is alone too

    def may_start(self, job: Job) -> bool:
        """Whether the first job in the queue may start now. It may become the suspect here."""
        if self.suspect is None and job.must_run_alone:
            self.suspect = job
        return self.suspect is None or self.suspect is job


def trial_step(info: EngineInfo) -> Step:
    """The least step that runs the whole model and the sampler.

    It uses the first blocks, so all must be free.
    """
    token = 1 if info.image_token_id == 0 else 0
    groups = len(info.windows)
    cross_length = {"image": info.image_tokens, "text": 1, None: 0}[info.encoder]
    blocks = list(range(1, groups + math.ceil(cross_length / info.block_size) + 1))
    cross_blocks = blocks[groups:]
    join = Join(
        seq_id=0,
        token_ids=[token],
        prompt_length=1,
        params=TokenParams(max_tokens=1, temperature=0, seed=0),
        index=0,
        sampler_state=None,
        score_from=0,
        blocks=blocks[:groups],
        cross_blocks=cross_blocks,
        cross_length=cross_length,
    )
    step = Step(joins=[join], seq_ids=[0], starts=[0], counts=[1], samples=[1])
    if info.num_states:
        step.state_copies = [(1, NULL_BLOCK)]
        step.state_rows = [1]
    if info.encoder == "text":
        step.encodes = [Encode(b"", [token], None, cross_blocks)]
    elif info.encoder == "image" and info.image_shape is not None:
        step.encodes = [Encode(b"", [], bytes(4 * math.prod(info.image_shape)), cross_blocks)]
    return step
