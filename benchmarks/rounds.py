"""Reporting on engines that took turns."""

import statistics


def spread(values, digits=2):
    """The median, and the range."""
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def ratios(ours, theirs):
    return spread([one / other for one, other in zip(ours, theirs, strict=True)])
