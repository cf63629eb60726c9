"""From logits to tokens. `stages` lists what can happen on the way, in order."""

from tercet.workers.sampling.sampler import PendingSamples, PendingScores, Sampler

__all__ = ["PendingSamples", "PendingScores", "Sampler"]
