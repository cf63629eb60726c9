"""Every operation in plain torch. This is the specification that the fast back ends are tested against."""

from tercet.ops.reference.attention import AttentionOps
from tercet.ops.reference.grouped import GroupedOps
from tercet.ops.reference.recurrent import RecurrentOps
from tercet.ops.reference.sampling import SamplingOps, gumbel_noise
from tercet.ops.reference.sparse import SparseOps

__all__ = ["Ops", "gumbel_noise"]


class Ops(GroupedOps, AttentionOps, SparseOps, RecurrentOps, SamplingOps):
    """The operations that models and the sampler are written in. Fast back ends override them.

    Activations have the type `dtype` and a contiguous last dimension. Indices are int32.
    """
