"""Attention over paged KV. `paged.py` launches the one kernel of `kernel.py`, and `cudnn.py` takes long prompts.

A step's plan, which `workers/step/attention_plan.py` makes once for all layers, travels in the `Layout`:

- Keys that several rows have in common are read once, by a launch in which those rows' queries stand for one sequence.
  Each row then goes on from those partial results with its own keys, so no launch is needed to merge the two.
- The last queries of a long prompt go to cuDNN, in the few shapes of `chunks.py`. The kernel here takes the others.

A plan only saves time, so a layer that cannot follow it ignores it. `deterministic` never uses cuDNN, whose bits depend
on where a prompt is cut. It does share: the same compiled kernel reads the same spans, and merges them in one order.

Sparse attention takes no plan. `choice.py` chooses its keys, and `sparse.py` attends to them with the same inner loop.
"""
