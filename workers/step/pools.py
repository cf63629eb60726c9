"""The memory behind the core's blocks and rows of recurrent state, and each layer's view of it.

Layers with the same window and the same bytes for a token form groups, and a block holds one group's KV. So that any
free block can go to any group, the pool is `depth` planes, each [blocks, block_size * width], which all groups
share. A layer lies in one plane. Where its KV is narrower than a plane, several layers lie side by side in each block:
each then sees the plane as so many times more blocks, from its own offset on, and the block ids are multiplied.
"""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet.core.protocol.steps import NULL_BLOCK, Step
from tercet.ops import Ops
from tercet.workers.models.base import KVSpec, ModelSpec
from tercet.workers.step.routed_experts import RoutedExpertsPool, token_bytes
from tercet.workers.step.states import StatePositions
from tercet.workers.transfer import upload

MAX_GROUPS = 12  # each is a block table that the core and the workers keep up


class Group(NamedTuple):
    window: int  # or 0
    width: int  # the values that one of its layers keeps of a token

    @classmethod
    def of(cls, layer: KVSpec) -> "Group":
        return cls(layer.window or 0, layer.parts * layer.heads * layer.head_size)


class LayerPlace(NamedTuple):
    group: int
    plane: int
    offset: int  # among the layers that lie side by side in a block


class PoolPlan:
    """Where each layer's cache lies. It depends on no size of the pool."""

    def __init__(self, spec: ModelSpec, whole: ModelSpec) -> None:
        """`whole` has the layers of all stages of a pipeline, which must agree on the groups."""
        self.layers = spec.layer_kv
        self.routed_experts = spec.routed_experts
        self.state_shapes = spec.states
        self.is_recurrent = bool(whole.states)
        self.max_drafts = spec.max_drafts  # that its states can take back

        kinds = Counter(Group.of(layer) for layer in whole.layer_kv)
        if not kinds:  # tokens still have their slots
            kinds[Group(window=0, width=2)] = 1
        self.width = math.lcm(*(kind.width for kind in kinds))
        planes = {kind: math.ceil(count * kind.width / self.width) for kind, count in kinds.items()}
        self.groups = _groups(planes)
        self.windows = np.array([group.window for group in self.groups], np.int32)
        self.id_scales = np.array([self.width // group.width for group in self.groups], np.int32)

        # The layers of a kind go to its groups in turn.
        self.places: list[LayerPlace] = []
        placed = Counter[Group]()
        for layer in self.layers:
            kind = Group.of(layer)
            within_group, turn = divmod(placed[kind], self.groups.count(kind))
            plane, offset = divmod(within_group, self.width // kind.width)
            self.places.append(LayerPlace(self.groups.index(kind) + turn, plane, offset))
            placed[kind] += 1
        # What a state counts for when the pool gets its rows. Room for drafts that nobody asked for is left out.
        self.counted_state_bytes = self.state_bytes
        self.depth = max((place.plane + 1 for place in self.places), default=0)

    @property
    def token_values(self) -> int:
        """What a token takes while all groups hold it."""
        return len(self.groups) * self.depth * self.width

    @property
    def routed_experts_bytes(self) -> int:
        """Likewise. Any block can go to the group that keeps them, so all have the room."""
        return 0 if self.routed_experts is None else len(self.groups) * token_bytes(self.routed_experts)

    def most_blocks(self, block_size: int) -> int:
        """Of all layers, so that the slots of the narrowest still fit in an int32."""
        blocks_of_a_group = 2**31 // (block_size * int(self.id_scales.max()))
        return (blocks_of_a_group - 1) // len(self.groups)

    @property
    def state_bytes(self) -> int:
        return 4 * sum(map(math.prod, self.state_shapes))


class Pools:
    def __init__(self, plan: PoolPlan, ops: Ops, num_blocks: int, block_size: int, num_states: int) -> None:
        """`num_blocks` are blocks of all layers. Each pool has its null block or row before its first."""
        self.plan = plan
        self._ops = ops
        blocks = 1 + num_blocks * len(plan.groups)
        self.kv = ops.allocate_kv(plan.depth, blocks, 1, block_size, plan.width // 2)
        self.reset()
        self.layers: list[tuple[Tensor, int]] = []  # each layer's cache, and its group
        for layer, (group, plane, offset) in zip(plan.layers, plan.places, strict=True):
            cache = self.kv[plane].view(-1, layer.parts, layer.heads, block_size, layer.head_size)
            self.layers.append((cache[offset:], group))
        # A stage of a pipeline may hold only layers that lie side by side, whose ids are not those of the pool.
        if len(set(plan.layers)) == 1 and Group.of(plan.layers[0]).width == plan.width:
            self.kv = self.kv.view(plan.depth, *self.layers[0][0].shape)

        self.routed_experts: RoutedExpertsPool | None = None
        if plan.routed_experts is not None:
            group = plan.windows.tolist().index(0)
            id_scale = int(plan.id_scales[group])
            self.routed_experts = RoutedExpertsPool(
                plan.routed_experts, blocks, block_size, group, id_scale, ops.device
            )

        # States of one shape are one tensor, [layers, rows, *shape], so that a row is copied in few calls.
        self._stacks = {
            shape: torch.empty(count, 1 + num_states, *shape, dtype=torch.float32, device=ops.device)
            for shape, count in Counter(plan.state_shapes).items()
        }
        unused = {shape: iter(stack.unbind()) for shape, stack in self._stacks.items()}
        self.states = [next(unused[shape]) for shape in plan.state_shapes]
        self.state_positions = StatePositions(num_states)
        # Each stack's rows. Making these views would take the host longer than to launch their copies.
        self._state_rows = [stack.unbind(1) for stack in self._stacks.values()]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in [*self.block_tensors, *self._stacks.values()])

    @property
    def block_tensors(self) -> list[Tensor]:
        """All that is kept of a block, for offloading. Each is [planes, blocks, ...]."""
        if self.routed_experts is None:
            return [self.kv]
        return [self.kv, self.routed_experts.tensor]

    @property
    def state_tensors(self) -> list[Tensor]:
        """The same for a row of recurrent state."""
        if not self._stacks:
            return []
        return [*self._stacks.values(), *self.state_positions.tensors]

    def reset(self) -> None:
        """For pools in which no sequence has anything."""
        self.kv[:, NULL_BLOCK].zero_()  # it must be finite, as kernels may multiply what stands behind a window by 0
        self._resident_blocks = 1

    def make_resident(self, step: Step) -> None:
        """The core hands out unused blocks in order. A virtual machine may take milliseconds to supply a huge page,
        and if the step asked for them, all threads would wait for each layer's in turn.
        """
        blocks = [block for _, _, block in step.block_edits]
        blocks += [max(join.blocks, default=NULL_BLOCK) for join in step.joins]
        blocks += [block for encode in step.encodes for block in encode.blocks]
        end = max(blocks, default=NULL_BLOCK) + 1
        if end > self._resident_blocks and self.kv.numel():
            self._ops.make_resident(self.kv[:, self._resident_blocks : end])
            self._resident_blocks = end

    def copy(self, step: Step) -> None:
        if step.block_copies:
            copies, originals = upload(np.array(step.block_copies).T, self._ops.device)
            self._ops.copy_blocks(self.kv, copies, originals)
            if self.routed_experts is not None:
                self.routed_experts.copy_blocks(copies, originals)
        for to, source in step.state_copies:
            self.state_positions.copy(to, source)
            for rows in self._state_rows:
                if source == NULL_BLOCK:
                    rows[to].zero_()
                else:
                    rows[to].copy_(rows[source])


def _groups(planes: dict[Group, int]) -> list[Group]:
    """Cut each kind's planes into groups of one depth. What is left of a kind's last group is wasted."""

    def cut(depth: int) -> list[Group]:
        return [kind for kind in sorted(planes) for _ in range(math.ceil(planes[kind] / depth))]

    def size(depth: int) -> tuple[int, int, int]:
        """Waste counts most where there is no window, as it grows with a sequence."""
        groups = cut(depth)
        return depth * sum(not group.window for group in groups), depth * len(groups), len(groups)

    most_groups = max(MAX_GROUPS, len(planes))
    depths = [depth for depth in range(1, max(planes.values()) + 1) if len(cut(depth)) <= most_groups]
    return cut(min(depths, key=size))
