"""The data that operations take, the same for every back end."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import torch
from msgspec import Struct
from torch import Tensor

# clamped_swiglu is gpt-oss's, and only for a gated weight. With g = min(gate, SWIGLU_LIMIT) and u = up clamped to
# ±SWIGLU_LIMIT, it gives g * sigmoid(SWIGLU_ALPHA * g) * (u + 1).
# sigmoid_of_root is that of sign(x) * sqrt(max(|x|, 1e-6)), which gates Qwen4's embeddings of n-grams.
Activation = Literal[
    "silu", "gelu", "gelu_tanh", "relu", "sigmoid", "tanh", "clamped_swiglu", "relu2", "sigmoid_of_root"
]
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0
FP8_BLOCK = 128  # the inputs that share a scale, where a whole row does not
RANK_UNIT = 16  # a `LowRank` has room for a multiple of this
TASK_FIELDS, MEMBER_FIELDS, HEIR_FIELDS = 6, 3, 3  # the columns of the tensors in `SharedPrefixes`


class Weight(Struct, frozen=True):
    """A linear layer or an embedding table, as `Ops.pack` laid it out."""

    data: Tensor  # in the back end's own layout
    bias: Tensor | None
    in_features: int
    out_features: int  # of the result: half of the rows, if gated
    gated: bool

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.bias is None else self.bias.nbytes)


class JoinedWeight(Weight, frozen=True):
    """A fused projection whose parts differ in format, so that each is packed by itself. Its own `data` is empty."""

    parts: tuple[Weight, ...]  # their results stand side by side; if gated, they are the gate and what it multiplies

    @classmethod
    def of(cls, parts: Sequence[Weight], *, gated: bool = False) -> Self:
        outputs = parts[0].out_features if gated else sum(part.out_features for part in parts)
        return cls(torch.empty(0), None, parts[0].in_features, outputs, gated, tuple(parts))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


class GroupedWeight(Weight, frozen=True):
    """Matrices of one shape and format, as `Ops.pack_groups` laid them out: a layer's experts, or one for each head.

    The sizes are those of one matrix, and `bias` is [groups, rows].
    """

    groups: int


class Scaled(Struct, frozen=True):
    """[tokens, width] numbers on their way to or from a product in FP8. Each is

        value * token's scale * column's scale + bias

    Only operations look inside. A back end may return a subclass, and takes only those that it made.
    """

    values: Tensor  # FP8 before a product, and its sums after it
    token_scales: Tensor  # [tokens, groups] float32. Several groups are of FP8_BLOCK columns each.
    column_scales: Tensor | None = None  # [width] float32
    bias: Tensor | None = None
    exact: Tensor | None = None  # the numbers before they were rounded, where another layer needs them

    def __len__(self) -> int:
        return len(self.values)


Values = Tensor | Scaled


class LowRank(Struct, frozen=True):
    """Room for adapters' changes to one linear layer. Each has two thin matrices for each part of the layer.

    The tensors are in the back end's own layout, in which a higher `rank` only makes some dimensions longer.
    """

    down: Tensor
    up: Tensor
    ranks: Tensor  # [parts, adapters] int32 on the host; 0 where an adapter leaves a part as it is
    rank: int  # the highest that there is room for
    outputs: tuple[int, ...]  # of each part

    @property
    def nbytes(self) -> int:
        return self.down.nbytes + self.up.nbytes


class Router(Struct, frozen=True, kw_only=True):
    """How `Ops.route` chooses among experts."""

    count: int  # experts for each token
    sigmoid: bool = False  # a score is the sigmoid of a logit, and not the softmax over all of them
    normalize: bool = True  # the chosen scores are divided by their sum
    scales: Tensor | None = None  # [experts] float32, multiplies a chosen expert's weight at the end
    bias: Tensor | None = None  # [experts] float32, added to the scores for the choice alone
    groups: int = 1  # equal runs of neighbouring experts, each rated by the sum of its best two biased scores
    kept_groups: int = 1  # only the experts of so many of the best groups can be chosen


class Routes(Struct, frozen=True):
    """What `Ops.route` chose. A back end may return a subclass that also holds the tokens sorted by expert."""

    experts: Tensor  # [tokens, count] int32, best first
    weights: Tensor  # [tokens, count] float32


class Recurrence(Struct, frozen=True):
    """The parameters of `Ops.scan`, each [heads] float32."""

    rates: Tensor  # of decay, positive: exp(A_log)
    step_bias: Tensor
    skip: Tensor | None = None  # Mamba's D


class StateLayout(Struct, frozen=True):
    """Where each sequence's tokens lie in a batch, and which row of a recurrent layer's state is its own.

    The row holds the state before those tokens, and is updated in place. Sequences have distinct rows, but for those
    with row 0. They are padding: their tokens give zeros, and row 0 is neither read nor written.

    A sequence's last tokens may be drafts, which can be taken back. The row keeps them apart from its state, and the
    next call says how many to go on from. That gives the same bits as if the others had never been.
    """

    query_starts: Tensor  # [sequences + 1] int32, offsets into tokens, from 0 to all of them
    rows: Tensor  # [sequences] int32
    # Both or neither, each [sequences] int32, and 0 for padding.
    accepted: Tensor | None = None  # how many of the row's drafts stand before the sequence's tokens
    # How many of its last tokens are drafts. It may be `accepted` more than all of them, and those then stay drafts.
    drafts: Tensor | None = None
    max_query_length: int | None = None  # no sequence has more tokens


class Heads(NamedTuple):
    """Those of an attention layer."""

    queries: int
    kv: int
    size: int


class SharedPrefixes(Struct, frozen=True):
    """A plan to read once the keys that several sequences have in common. `ops/prefixes.py` makes it.

    A *task* attends for some queries, its *members*, over a range of keys. It leaves a *part* of the result for each.
    A query's parts lie side by side, in the order of their keys. All tensors are int32, and unused rows are zeros.
    """

    # [tasks, 6]: the sequence whose table has the keys, the first member and their number, the first key and the end,
    # and which of each member's parts this is
    tasks: Tensor
    members: Tensor  # [tokens, 3]: a query's token, its position, and its first part
    heirs: Tensor  # [sequences, 3]: the first key that no task reads for it, its first part, and the parts of a query
    max_parts: int


class PromptChunk(Struct, frozen=True, order=True):
    """Consecutive queries of one sequence."""

    sequence: int
    first_token: int
    position: int  # of the first
    count: int


class LongPrompts(Struct, frozen=True):
    """The queries that `Ops.long_prompt_chunks` chose for another kernel. They are the last of their sequences."""

    chunks: list[PromptChunk]
    query_ends: Tensor  # [sequences] int32, the token at which each sequence's other queries end


class Layout(Struct, frozen=True):
    """Where the queries of each sequence lie in a batch, and where its keys lie in the pool.

    A sequence's queries are its last positions: query `i` of `n` stands at `kv_length - n + i`.
    A sequence with a `kv_length` of 0 is padding, and its queries give zeros.
    """

    query_starts: Tensor  # [sequences + 1] int32, offsets into tokens
    kv_lengths: Tensor  # [sequences] int32
    block_tables: Tensor  # [sequences, blocks] int32; entries past a sequence's length are never followed
    max_query_length: int
    # [tokens] int32, for an image whose tokens see one another: a causal query sees the keys before this position,
    # which is above its own and at most its `kv_length`. Its window still begins where it would have.
    key_ends: Tensor | None = None
    # The step's plan. It only saves time, so a back end or a layer may ignore it.
    shared: SharedPrefixes | None = None
    long_prompts: LongPrompts | None = None
