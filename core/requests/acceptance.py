"""Which requests may have drafts, and how a sequence's drafts have fared."""

from dataclasses import dataclass

from tercet.core.protocol.params import TokenParams

MEMORY = 0.96  # what is left of earlier evidence after each draft token that is checked
PRIOR_TOKENS = 3.0  # the weight of the rate that a sequence starts with
LEAST_USE = 0.05


def can_draft(params: TokenParams) -> bool:
    """Drafts are checked several positions at once, which a sampler with state of its own cannot do."""
    return not (params.use_beam_search or params.mirostat_mode or params.logits_processors)


@dataclass(slots=True)
class Acceptance:
    rate: float  # the chance that a draft token is right, if those before it were
    evidence: float = PRIOR_TOKENS
    use: float = 1.0  # the share of its offers for which the proposer had a draft

    def record(self, proposed: int, accepted: int) -> None:
        self.use = max(LEAST_USE, (self.use + (proposed > 0)) / 2)
        checked = min(proposed, accepted + 1)  # those after the first wrong one say nothing
        kept = self.evidence * MEMORY**checked
        self.evidence = kept + checked
        self.rate = (self.rate * kept + accepted) / self.evidence
