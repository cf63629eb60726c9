"""Checks SentencePiece's table for normalising text, which `tokenizers` trusts.

With a damaged one, that library aborts the process as it loads, or panics over some later text. The table is the size
of a trie, that trie as a double array of 32-bit units, and the replacements in UTF-8.
"""

import numpy as np

UNIT_BYTES = 4
IS_VALUE = 1 << 31  # such a unit holds the place of a replacement, and any other is a node
HAS_VALUE = 1 << 8
HAS_WIDE_OFFSET = 1 << 9
OFFSET_SHIFT = 10


def is_sound_charsmap(table: bytes) -> bool:
    """Whether every look-up stays within the table."""
    trie_bytes = int.from_bytes(table[:UNIT_BYTES], "little")
    if not 0 < trie_bytes <= len(table) - UNIT_BYTES or trie_bytes % UNIT_BYTES:
        return False
    units = np.frombuffer(table, "<u4", trie_bytes // UNIT_BYTES, UNIT_BYTES).astype(np.int64)
    places = np.flatnonzero(units < IS_VALUE)
    nodes = units[places]
    offsets = (nodes >> OFFSET_SHIFT) << np.where(nodes & HAS_WIDE_OFFSET, 8, 0)
    bases = places ^ offsets  # a node's child lies at its base ^ the next byte, and its value at its base
    if units[0] >= IS_VALUE or (bases | 0xFF).max() >= len(units):
        return False
    starts = units[bases[nodes & HAS_VALUE != 0]] % IS_VALUE
    replacements = np.frombuffer(table, np.uint8, offset=UNIT_BYTES + trie_bytes)
    character_starts = np.flatnonzero(replacements >> 6 != 0b10)
    return bool(np.isin(starts, character_starts).all())
