"""One round of beam search, by transformers' rules."""

from tercet.core.protocol.steps import Candidate
from tercet.core.requests.jobs import Job, Sequence


def next_beams(job: Job) -> list[tuple[float, Sequence, Candidate]]:
    """From every beam's candidates, keep the best that end in `job.hypotheses`, and return the best that go on.

    Each is (total score, parent, candidate). None are returned when the search is over.
    """
    params = job.params
    penalty = 1.0 if params.length_penalty is None else params.length_penalty
    length = len(job.sequences[0].trail) + 1
    pool = [(beam.score + option.score, beam, option) for beam in job.sequences for option in beam.candidates or ()]
    pool.sort(key=lambda entry: -entry[0])

    alive = []
    for place, (score, beam, option) in enumerate(pool):
        if option.token_id not in job.end_ids and length < job.max_tokens:
            alive.append((score, beam, option))
        elif place < job.width:
            job.hypotheses.append((score / length**penalty, [*beam.trail, option]))
    job.hypotheses.sort(key=lambda entry: -entry[0])
    del job.hypotheses[job.width :]

    if alive and len(job.hypotheses) == job.width:
        best_length = job.max_tokens if params.early_stopping == "never" and penalty > 0 else length
        if params.early_stopping is True or alive[0][0] / best_length**penalty <= job.hypotheses[-1][0]:
            return []
    return alive[: job.width]
