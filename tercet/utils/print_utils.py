"""Showing a vector, for vLLM's examples."""

from collections.abc import Sequence

__all__ = ["print_embeddings"]

NUM_SHOWN = 4


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    shown = [str(value) for value in embeds[:NUM_SHOWN]]
    if len(embeds) > NUM_SHOWN:
        shown.append("...")
    print(f"{prefix}: [{', '.join(shown)}] (size={len(embeds)})")
