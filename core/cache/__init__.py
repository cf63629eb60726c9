"""What the workers keep between steps, as the core accounts for it: KV blocks and image embeddings.

A model declares each layer's cache in its `ModelSpec`, and a sequence has a block table for each
group. Groups are cut to equal bytes (`workers/step/pools.py`), so any free block serves any group,
and each layer still sees one contiguous tensor.

A group with a window holds that window and the last chunk, however long the sequence is. A freed
block stays cached until it is needed, and a hit needs only the window before its end.
Cross-attention blocks are cached under the digest of the encoder's input, and are reused only as a
whole.

A recurrent state sums up all the tokens before it, so a hit on a hybrid ends where one was saved.
The scheduler ends chunks at the prompt's last full block and where the prompt left a cached one,
and saves the state at each chunk's end and after every eight blocks of output. That can cost a
prompt two more steps, and in return a prompt of 64 tokens already hits.
"""
