"""From logits to tokens. `stages.order` lists what can happen on the way, in order."""

from tercet.workers.sampling.pending import PendingSamples, PendingScores
from tercet.workers.sampling.sampler import Sampler

__all__ = ["PendingSamples", "PendingScores", "Sampler"]
