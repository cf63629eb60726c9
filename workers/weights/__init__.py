"""Changing a running model's weights, and giving its memory back while it sleeps.

No family has code for this. The model is built once more, from the new tensors, by a `Builder` that packs each matrix
into the memory of the one that it replaces. What else the two models hold is then copied from the new to the old. So
the result is that of a fresh start to the bit, and every address that a captured graph holds stays valid.
"""
