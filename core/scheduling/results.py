"""What a step's result does to its sequences, and what their clients hear of it."""

import math

from tercet.core.protocol.messages import (
    Counts,
    Ended,
    Error,
    FinishReason,
    PromptExperts,
    PromptLogprobs,
    TokenLogprobs,
    Vector,
)
from tercet.core.protocol.steps import StepResult
from tercet.core.requests.beams import Extension, next_beams
from tercet.core.requests.jobs import Job, Sequence
from tercet.core.scheduling.plan import Plan, PlannedRow
from tercet.core.scheduling.queues import Queues

NO_DRAFTS = (0, 0)


def apply_result(queues: Queues, plan: Plan, result: StepResult) -> None:
    for index, reserved in plan.step.max_drafts.items():
        plan.rows[index].sequence.reserved -= reserved
    for index, experts in result.prompt_experts.items():
        job = plan.rows[index].job
        if job.needs_prompt_experts and not job.finished:  # the next step in flight asked for them too
            job.needs_prompt_experts = False
            queues.outputs[job.client].prompt_experts.append(PromptExperts(job.id, experts))
    for index, scores in result.prompt_logprobs.items():
        if not plan.rows[index].job.finished:
            _take_scores(queues, plan.rows[index], scores)
    lengths_before = {index: len(plan.rows[index].sequence.tokens) for index in plan.state_tickets}
    _take_samples(queues, plan, result)
    for index, ticket in plan.state_tickets.items():
        row = plan.rows[index]
        reached = range(lengths_before[index], len(row.sequence.tokens))  # the positions of its new tokens
        queues.kv.settle_state(ticket, row.job, row.sequence, reached)


def _take_samples(queues: Queues, plan: Plan, result: StepResult) -> None:
    counts = plan.counts
    entry = 0  # in the result's columns
    for index, row in enumerate(plan.rows):
        job = row.job
        sequence = row.sequence
        proposed, accepted = result.drafts.get(index, NO_DRAFTS)
        # A sequence that has ended may have computed one token too many.
        if row.samples and not job.finished and not sequence.ended:
            if job.request.pooling:
                _take_vector(queues, job, result, entry)
            elif job.params.use_beam_search:
                counts.generated_tokens += _take_candidates(queues, row, result, entry)
            else:
                job.num_crashes = 0
                if proposed:
                    _take_drafts(queues, row, result, range(entry, entry + accepted + 1), counts)
                    counts.draft_tokens += proposed
                elif _take_token(queues, job, sequence, result, entry):
                    counts.generated_tokens += 1
                if job.runs_ahead:
                    sequence.pending -= 1
                    if sequence.sent:  # the workers know the tokens that they sampled
                        sequence.sent = len(sequence.tokens)
        entry += row.samples + proposed


def end_without_tokens(queues: Queues, job: Job, reason: FinishReason) -> None:
    indexes = [sequence.index for sequence in job.sequences]
    if job.params.use_beam_search:
        indexes = list(range(job.params.n))
    queues.outputs[job.client].ended += [Ended(job.id, index, reason) for index in indexes]
    queues.finish(job)


def fail(queues: Queues, job: Job, message: str) -> None:
    queues.finish(job, Error("generation_failed", message))


def _take_scores(queues: Queues, row: PlannedRow, entries: list[TokenLogprobs]) -> None:
    job = row.job
    end = min(row.start + row.length, job.prompt_length - 1)
    repeated = max(0, len(entries) - (end - job.scored))  # by a recomputation
    entries = entries[repeated:]
    if any(math.isnan(entry.logprob) for entry in entries):
        fail(queues, job, "The model's logits for the prompt are not finite.")
    elif entries:
        job.scored = end
        queues.outputs[job.client].prompt_logprobs.append(PromptLogprobs(job.id, entries))
        if job.max_tokens == 0 and not job.needs_prompt_logprobs:
            end_without_tokens(queues, job, "length")


def _take_vector(queues: Queues, job: Job, result: StepResult, entry: int) -> None:
    if entry in result.failures:
        fail(queues, job, result.failures[entry])
    else:
        queues.outputs[job.client].vectors.append(Vector(job.id, result.vectors[entry]))
        end_without_tokens(queues, job, "stop")


def _take_token(queues: Queues, job: Job, sequence: Sequence, result: StepResult, entry: int) -> bool:
    """Append a sampled token, or fail the job and return False."""
    if entry in result.failures:
        fail(queues, job, result.failures[entry])
        return False
    token = result.token_ids[entry]
    sequence.tokens.append(token)
    if entry in result.sampler_states:
        outputs = queues.outputs[job.client]
        sequence.sampler_state = result.sampler_states[entry]
        outputs.sampler_states[len(outputs.ids)] = sequence.sampler_state
    _emit(queues, job, sequence.index, token, result.logprobs[entry], result.details.get(entry))
    if result.routed_experts:
        queues.outputs[job.client].routed_experts.append(result.routed_experts[entry])
    if token in job.end_ids or len(sequence.tokens) > job.max_positions:
        queues.end(job, sequence, _ending(job, sequence.index, token))
    return True


def _take_drafts(queues: Queues, row: PlannedRow, result: StepResult, entries: range, counts: Counts) -> None:
    """Append the sampled token, and one more for each draft that it bore out."""
    job = row.job
    sequence = row.sequence
    if job.running:
        sequence.computed += len(entries) - 1
    for entry in entries:
        if sequence.ended or not _take_token(queues, job, sequence, result, entry):
            break
        counts.generated_tokens += 1
        if entry > entries.start:
            counts.accepted_draft_tokens += 1


def _take_candidates(queues: Queues, row: PlannedRow, result: StepResult, entry: int) -> int:
    """Once every beam has its candidates, move the search on by one token.

    Returns the tokens delivered.
    """
    job = row.job
    if entry in result.failures:
        fail(queues, job, result.failures[entry])
    if not job.running:  # if it was preempted, these are computed again
        return 0
    row.sequence.candidates = result.candidates[entry]
    if result.routed_experts:
        for candidate in result.candidates[entry]:
            candidate.routed_experts = result.routed_experts[entry]
    if any(beam.candidates is None for beam in job.sequences):
        return 0
    job.num_crashes = 0  # only now, as a crash loses the candidates so far
    chosen = next_beams(job)
    if not chosen:
        return _deliver_beams(queues, job)
    _extend_beams(queues, job, chosen)
    return 0


def _extend_beams(queues: Queues, job: Job, chosen: list[Extension]) -> None:
    parents = {extension.parent for extension in chosen}
    for beam in job.sequences:
        if beam not in parents:
            queues.release(job, beam)
    job.sequences = []
    for extension in chosen:
        if extension.parent in job.sequences:  # its first child has taken its place, so the others fork
            job.sequences.append(_fork(queues, job, extension.parent))
        else:
            job.sequences.append(extension.parent)
    for beam, extension in zip(job.sequences, chosen, strict=True):
        beam.score = extension.score
        beam.candidates = None
        beam.tokens.append(extension.candidate.token_id)
        beam.trail.append(extension.candidate)


def _fork(queues: Queues, job: Job, parent: Sequence) -> Sequence:
    child = Sequence(parent.index, list(parent.tokens), trail=list(parent.trail))
    child.seq_id = job.spare_seq_ids.pop()
    child.parent_seq_id = parent.seq_id
    child.sent = parent.sent
    queues.kv.fork(child, parent)
    return child


def _deliver_beams(queues: Queues, job: Job) -> int:
    best = job.hypotheses[: job.params.n]
    if not best:
        fail(queues, job, "No beam has a token left that its settings allow.")
        return 0
    for index, (score, trail) in enumerate(best):
        for candidate in trail:
            _emit(queues, job, index, candidate.token_id, candidate.logprob, candidate.details)
            if candidate.routed_experts:
                queues.outputs[job.client].routed_experts.append(candidate.routed_experts)
        queues.outputs[job.client].ended.append(_ending(job, index, trail[-1].token_id, score))
    queues.finish(job)
    return sum(len(trail) for _, trail in best)


def _emit(queues: Queues, job: Job, index: int, token: int, logprob: float, details: TokenLogprobs | None) -> None:
    outputs = queues.outputs[job.client]
    if details is not None:
        outputs.details[len(outputs.ids)] = details
    outputs.ids.append(job.id)
    outputs.indexes.append(index)
    outputs.token_ids.append(token)
    outputs.logprobs.append(logprob)


def _ending(job: Job, index: int, token: int, score: float | None = None) -> Ended:
    ended = Ended(job.id, index, "length", score=score)
    if token in job.end_ids:
        ended.finish_reason = "stop"
    if token in (job.params.stop_token_ids or ()):
        ended.stop_token_id = token
    return ended
