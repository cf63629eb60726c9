"""Generating for TRL's trainers."""

from tercet.frontend.training.rollouts import Rollouts

__all__ = ["Rollouts"]
