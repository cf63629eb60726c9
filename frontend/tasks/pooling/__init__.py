"""Embedding, classifying and scoring: each request gives one vector in place of tokens.

The core treats such a request as one for a single token, whose last position goes to the model's
pooler (`workers/layers/pooler.py`) and not to the sampler. A decoder that uses only its last state
is chunked and cached as any other. Where all states are needed, one step computes the whole prompt,
as it does for an encoder. BERT and its kin keep no KV at all. `checkpoints/pooling_recipe.py` decides from
a checkpoint's files whether it generates.
"""
