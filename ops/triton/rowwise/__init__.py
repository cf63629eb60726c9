"""The kernels that pass over each token's row once.

They also stand on both sides of a product in FP8. They apply the scales that it left, and round its inputs.
"""
