"""How many draft tokens each sequence is offered in a step.

A token is offered if it is likely to save more time than it costs, by the costs that the workers
measured at start. That judgement can be wrong, as when long prompts get short answers. So an
account is kept of the time that drafts have saved and lost, and they stop when it is empty. Every
step pays a little into it, which is spent on trying again.
"""

from typing import NamedTuple

from tercet.core.cache.kv import KVCache
from tercet.core.protocol.steps import DraftCosts, StepResult
from tercet.core.requests.acceptance import Acceptance, can_draft
from tercet.core.requests.jobs import Sequence
from tercet.core.scheduling.plan import Plan, PlannedRow

ALLOWANCE = 0.01  # the share of all time that drafts may lose
FIRST_CREDIT = 128  # in the account, as steps of one token
MOST_CREDIT = 1024
FIRST_RATE = 0.6  # assumed until drafts have been checked
TRIAL_RATE = 0.9  # assumed for one token, when nothing seems worth drafting and the last loss is paid off
EXPECTED_TOKENS = 256  # the most that an answer is expected to go on for


class Prospect(NamedTuple):
    """A row that may be given drafts."""

    place: int  # among the plan's rows
    row: PlannedRow
    acceptance: Acceptance
    limit: int


class DraftPolicy:
    def __init__(self, most: int, costs: DraftCosts, kv: KVCache) -> None:
        self._most = most
        self._costs = costs
        self._kv = kv
        self._overall = Acceptance(FIRST_RATE)
        self._balance = FIRST_CREDIT * costs.model.seconds(1)
        self._debt = 0.0  # how far the balance has fallen since it was last at a peak

    def offer(self, plan: Plan) -> None:
        """Add drafts to a plan that is otherwise complete.

        They take only tokens and blocks that are to spare.
        """
        tokens = sum(plan.step.counts)
        if self._balance <= 0 or not 0 < tokens < self._costs.model.tokens[-1]:
            return
        prospects = self._prospects(plan)
        lengths = self._lengths(prospects, tokens)
        if not lengths and not self._debt:
            hopeful = [each._replace(acceptance=Acceptance(TRIAL_RATE), limit=1) for each in prospects]
            lengths = self._lengths(hopeful, tokens)
        for place, length in lengths.items():
            self._reserve(plan, place, min(length, plan.budget))

    def record(self, plan: Plan, result: StepResult) -> None:
        """Learn from a step, with or without drafts."""
        for place, (proposed, accepted) in result.drafts.items():
            row = plan.rows[place]
            self._acceptance(row.sequence).record(proposed, accepted)
            self._overall.record(proposed, accepted)
            if proposed:
                row.sequence.drafted = row.start
        profit = self._profit(plan, result)
        self._balance = min(self._balance + profit, MOST_CREDIT * self._costs.model.seconds(1))
        self._debt = max(0.0, self._debt - profit)

    def _profit(self, plan: Plan, result: StepResult) -> float:
        """The seconds that the step's drafts saved, and the step's own payment into the account."""
        costs = self._costs
        tokens = sum(plan.step.counts)
        drafted = accepted = attended = 0
        for place, (proposed, right) in result.drafts.items():
            drafted += proposed
            accepted += right
            attended += proposed * plan.rows[place].start
        spent = costs.model.seconds(tokens + drafted, attended)
        if plan.step.max_drafts:
            spent += costs.stall
        if costs.draft_model is not None:
            spent += sum(costs.draft_model.seconds(*each) for each in result.draft_passes)
        earned = costs.model.seconds(tokens) * (1 + ALLOWANCE + accepted / max(1, tokens))
        return earned - spent

    def _reserve(self, plan: Plan, place: int, length: int) -> None:
        row = plan.rows[place]
        sequence = row.sequence
        self._kv.trim(sequence, row.start)
        if not length or self._kv.cost([(sequence, sequence.reserved + length)]) > self._kv.pool.num_free:
            return
        sequence.reserved += length
        plan.budget -= length
        plan.step.max_drafts[place] = length
        self._kv.add_blocks(sequence, plan.step.seq_ids[place], sequence.reserved, plan.step)
        if self._kv.states and (ticket := self._kv.states.set_aside(sequence)):
            plan.state_tickets[place] = ticket

    def _acceptance(self, sequence: Sequence) -> Acceptance:
        if sequence.acceptance is None:
            sequence.acceptance = Acceptance(self._overall.rate)
        return sequence.acceptance

    def _prospects(self, plan: Plan) -> list[Prospect]:
        """The rows that generate, of sequences that the workers' sampler knows already."""
        joining = {join.seq_id for join in plan.step.joins}
        prospects = []
        for place, row in enumerate(plan.rows):
            sequence = row.sequence
            generates = row.length == row.samples == 1 and row.start >= row.job.prompt_length
            if not generates or sequence.seq_id in joining or not can_draft(row.job.params):
                continue
            # A window holds the blocks of one chunk, so no more than that may be reserved.
            room = min(row.job.max_positions - sequence.computed, plan.budget) - sequence.reserved
            if room > 0:
                prospects.append(Prospect(place, row, self._acceptance(sequence), min(room, self._most)))
        return prospects

    def _lengths(self, prospects: list[Prospect], tokens: int) -> dict[int, int]:
        """By row.

        Drafts grow by one token at a time, for as long as that raises the step's tokens a second.
        """
        model = self._costs.model
        lengths: dict[int, int] = {}
        # What is expected of the step with the drafts so far.
        size = float(tokens)
        gained = float(tokens)
        attended = 0.0  # the keys that draft tokens attend to
        drafting_seconds = self._costs.stall
        speed = tokens / model.seconds(tokens)

        prospects = [each for each in prospects if self._repays_catching_up(each, speed)]
        for length in range(1, self._most + 1):
            price = speed * (model.seconds(size + 1) - model.seconds(size))  # of one more token, in tokens
            prospects = [each for each in prospects if length <= each.limit and each.acceptance.rate**length > price]
            if not prospects:
                break
            more = sum(each.acceptance.use for each in prospects)
            context = sum(each.acceptance.use * each.row.start for each in prospects)
            size += more
            attended += context
            gained += sum(each.acceptance.use * each.acceptance.rate**length for each in prospects)
            if self._costs.draft_model is not None and (length == 1 or not self._costs.one_pass):
                drafting_seconds += self._costs.draft_model.seconds(more, context)
            new_speed = gained / (model.seconds(size, attended) + drafting_seconds)
            if new_speed <= speed:
                break
            speed = new_speed
            lengths |= {each.place: length for each in prospects}
        return lengths

    def _repays_catching_up(self, prospect: Prospect, speed: float) -> bool:
        """A draft model must first read all that the sequence has gained without it."""
        row = prospect.row
        behind = row.start - row.sequence.drafted
        if self._costs.draft_model is None or self._costs.head_length or behind <= 2 * (self._most + 1):
            return True
        expected_tokens = min(row.job.max_positions - row.start, EXPECTED_TOKENS)
        saved_seconds = expected_tokens * prospect.acceptance.rate / 2 / speed
        attended = behind * (row.start + row.sequence.drafted) / 2
        return self._costs.draft_model.seconds(behind, attended) < saved_seconds
