"""Linear layers: how quantised weights lie on a card, and the products that read them.

One matmul (`matmul.py`) serves every encoding, dense or in experts. For a few tokens it is limited by memory only if it
spends about four instructions on a 4-bit weight, so the layout (`weights.py`) is one whose unpacking is elementwise
(`unpacking.py`), and the arithmetic is PTX on pairs of weights (`assembly.py`). Nothing but a card can run that, so
each format is tried at start-up, and keeps the portable unpacking if it is wrong (`self_check.py`).
"""
