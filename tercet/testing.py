"""Comparing this engine's results with transformers'."""

from tercet.frontend.tools.verify.comparisons import check_logprobs_close, check_outputs_equal
from tercet.frontend.tools.verify.reference import Reference

__all__ = ["Reference", "check_logprobs_close", "check_outputs_equal"]
