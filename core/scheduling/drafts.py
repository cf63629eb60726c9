"""How many draft tokens each sequence is offered in a step.

A token is offered if it is likely to save more time than it costs, by the costs that the workers measured at start.
That judgement can be wrong, as when long prompts get short answers. So an account is kept of the time that drafts have
saved and lost, and they stop when it is empty. Every step pays a little into it, which is spent on trying again.
"""

from typing import NamedTuple

from tercet.core.cache.kv import KVCache
from tercet.core.protocol.steps import DraftCosts, StepResult
from tercet.core.requests.drafts import Acceptance, can_draft
from tercet.core.requests.jobs import Sequence
from tercet.core.scheduling.plan import Plan, PlannedRow

ALLOWANCE = 0.01  # the share of all time that drafts may lose
FIRST_CREDIT, MOST_CREDIT = 128, 1024  # in the account, as steps of one token
FIRST_RATE = 0.6  # assumed until drafts have been checked
TRIAL_RATE = 0.9  # assumed for one token, when nothing seems worth drafting and the last loss is paid off
EXPECTED_TOKENS = 256  # the most that an answer is expected to go on for


class Candidate(NamedTuple):
    place: int  # among the plan's rows
    row: PlannedRow
    acceptance: Acceptance
    limit: int


class DraftPolicy:
    def __init__(self, most: int, costs: DraftCosts, kv: KVCache) -> None:
        self._most, self._costs, self._kv = most, costs, kv
        self._overall = Acceptance(FIRST_RATE)
        self._balance = FIRST_CREDIT * costs.model.seconds(1)
        self._debt = 0.0  # how far the balance has fallen since it was last at a peak

    def offer(self, plan: Plan) -> None:
        """Add drafts to a plan that is otherwise complete. They take only tokens and blocks that are to spare."""
        tokens, step = sum(plan.step.counts), plan.step
        if self._balance <= 0 or not 0 < tokens < self._costs.model.tokens[-1]:
            return
        candidates = self._candidates(plan)
        lengths = self._lengths(candidates, tokens)
        if not lengths and not self._debt:
            hopeful = [each._replace(acceptance=Acceptance(TRIAL_RATE), limit=1) for each in candidates]
            lengths = self._lengths(hopeful, tokens)
        for index, length in lengths.items():
            row, length = plan.rows[index], min(length, plan.budget)
            job, sequence = row.job, row.sequence
            self._kv.trim(sequence, row.start)
            if length and self._kv.cost([(sequence, sequence.reserved + length)]) <= self._kv.pool.num_free:
                sequence.reserved += length
                plan.budget -= length
                step.max_drafts[index] = length
                self._kv.grow(job, sequence, step.seq_ids[index], sequence.reserved, step)

    def record(self, plan: Plan, result: StepResult) -> None:
        """Learn from a step, with or without drafts."""
        costs, tokens = self._costs, sum(plan.step.counts)
        drafted = accepted = attended = 0
        for index, (proposed, right) in result.drafts.items():
            sequence, start = plan.rows[index].sequence, plan.rows[index].start
            self._acceptance(sequence).record(proposed, right)
            self._overall.record(proposed, right)
            if proposed:
                sequence.drafted = start
                attended += proposed * start
            drafted, accepted = drafted + proposed, accepted + right
        plain = costs.model.seconds(tokens)
        spent = costs.model.seconds(tokens + drafted, attended) + costs.stall * bool(plan.step.max_drafts)
        if costs.draft_model is not None:
            spent += sum(costs.draft_model.seconds(*each) for each in result.draft_passes)
        profit = plain * (1 + ALLOWANCE + accepted / max(1, tokens)) - spent
        self._balance = min(self._balance + profit, MOST_CREDIT * costs.model.seconds(1))
        self._debt = max(0.0, self._debt - profit)

    def _acceptance(self, sequence: Sequence) -> Acceptance:
        sequence.acceptance = sequence.acceptance or Acceptance(self._overall.rate)
        return sequence.acceptance

    def _candidates(self, plan: Plan) -> list[Candidate]:
        """The rows that generate, of sequences that the workers' sampler knows already."""
        joining, candidates = {join.seq_id for join in plan.step.joins}, []
        for index, row in enumerate(plan.rows):
            job, sequence = row.job, row.sequence
            if row.length == row.samples == 1 and row.start >= job.prompt_length and sequence.seq_id not in joining:
                # A window holds the blocks of one chunk, so no more than that may be reserved.
                room = min(job.max_positions - sequence.computed, plan.budget) - sequence.reserved
                if room > 0 and can_draft(job.params):
                    candidates.append(Candidate(index, row, self._acceptance(sequence), min(room, self._most)))
        return candidates

    def _lengths(self, candidates: list[Candidate], tokens: int) -> dict[int, int]:
        """By row. Drafts grow by one token at a time, for as long as that raises the step's tokens a second."""
        model, draft_model = self._costs.model, self._costs.draft_model
        lengths: dict[int, int] = {}
        size, attended, gained, drafting = float(tokens), 0.0, float(tokens), self._costs.stall
        speed = tokens / model.seconds(tokens)
        candidates = [each for each in candidates if self._repays_catching_up(each, speed)]
        for length in range(1, self._most + 1):
            price = speed * (model.seconds(size + 1) - model.seconds(size))
            candidates = [each for each in candidates if length <= each.limit and each.acceptance.rate**length > price]
            if not candidates:
                break
            more = sum(each.acceptance.use for each in candidates)
            context = sum(each.acceptance.use * each.row.start for each in candidates)
            size, attended = size + more, attended + context
            gained += sum(each.acceptance.use * each.acceptance.rate**length for each in candidates)
            drafting += draft_model.seconds(more, context) if draft_model else 0
            before, speed = speed, gained / (model.seconds(size, attended) + drafting)
            if speed <= before:
                break
            lengths |= {each.place: length for each in candidates}
        return lengths

    def _repays_catching_up(self, candidate: Candidate, speed: float) -> bool:
        """A draft model must first read all that the sequence has gained without it."""
        job, sequence, start = candidate.row.job, candidate.row.sequence, candidate.row.start
        if self._costs.draft_model is None or (behind := start - sequence.drafted) <= 2 * (self._most + 1):
            return True
        saved = min(job.max_positions - start, EXPECTED_TOKENS) * candidate.acceptance.rate / 2 / speed
        return self._costs.draft_model.seconds(behind, behind * (start + sequence.drafted) / 2) < saved
