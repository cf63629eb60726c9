"""From logits to tokens. `stages.order` lists what can happen on the way, in order."""

from tercet.workers.sampling.captured import CapturedSampler
from tercet.workers.sampling.pending import PendingScores, PendingTokens
from tercet.workers.sampling.sampler import Sampler

__all__ = ["CapturedSampler", "PendingScores", "PendingTokens", "Sampler"]
