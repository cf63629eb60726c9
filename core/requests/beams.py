"""One round of beam search, by transformers' rules."""

from typing import NamedTuple

from tercet.core.protocol.steps import Candidate
from tercet.core.requests.jobs import Job, Sequence


class Extension(NamedTuple):
    """A beam, one token longer."""

    score: float  # in total
    parent: Sequence
    candidate: Candidate


def next_beams(job: Job) -> list[Extension]:
    """From every beam's candidates, keep the best that end in `job.hypotheses`, and return the best
    that go on.

    None are returned when the search is over.
    """
    length = len(job.sequences[0].trail) + 1
    extensions = [
        Extension(beam.score + candidate.score, beam, candidate)
        for beam in job.sequences
        for candidate in beam.candidates or ()
    ]
    extensions.sort(key=lambda extension: -extension.score)

    alive = []
    for place, extension in enumerate(extensions):
        if extension.candidate.token_id not in job.end_ids and length < job.max_tokens:
            alive.append(extension)
        elif place < job.width:
            trail = [*extension.parent.trail, extension.candidate]
            job.hypotheses.append((extension.score / length ** _length_penalty(job), trail))
    job.hypotheses.sort(key=lambda hypothesis: -hypothesis[0])
    del job.hypotheses[job.width :]

    if alive and len(job.hypotheses) == job.width and not _may_improve(job, alive[0].score, length):
        return []
    return alive[: job.width]


def _may_improve(job: Job, best_score: float, length: int) -> bool:
    """Whether the best beam that goes on may yet beat the worst hypothesis."""
    early_stopping = job.params.early_stopping
    if early_stopping is True:
        return False
    penalty = _length_penalty(job)
    if early_stopping == "never" and penalty > 0:
        length = job.max_tokens
    worst_score, _ = job.hypotheses[-1]
    return bool(best_score / length**penalty > worst_score)


def _length_penalty(job: Job) -> float:
    penalty = job.params.length_penalty
    return 1.0 if penalty is None else penalty
