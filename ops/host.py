"""The host's processors as a helper of a card, for experts that lie in host memory.

The card sends a layer's inputs and routes, the worker's own thread waits for them and runs the C kernels, and the card
fetches the results. The copies go through pinned buffers at fixed addresses, so they are part of CUDA graphs. The wait
and the C kernels cannot be, so a graph is cut at each such layer. CUDA could call the kernels from inside one graph,
but from a thread of its own, where no error can be raised. That would save a launch for each layer, beside a product
that reads tens of megabytes.

One set of buffers serves all layers. The host writes a result only after it has waited for the card, which by then has
fetched the result before.

With many tokens it is cheaper to send the experts than to multiply here. The two back ends differ in their
layouts, so that takes a second, *parked* copy in the card's. It is not pinned, as torch rounds pinned memory up to a
power of two.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

import torch
from msgspec.structs import asdict, replace
from torch import Tensor

from tercet.ops.interface import Routes, Weight

if TYPE_CHECKING:
    from tercet.ops.reference import Ops

BUFFER_TOKENS = 2048  # a larger step goes in parts, which also bounds the C kernels' intermediate results
# Sending a weight of 4 bits at 12 GB/s takes as long as about this many products with it at 2 TOP/s. It is an estimate.
STREAM_TOKENS_PER_EXPERT = 48
MIN_STREAM_TOKENS = 513  # more than any graph has

AnyWeight = TypeVar("AnyWeight", bound=Weight)
Mix = Callable[[Tensor, Routes], Tensor]  # [tokens, hidden] float32 on the host -> the same


class Parcel(NamedTuple):
    """What passes between the card and the host. Each has a row for each token."""

    inputs: Tensor
    experts: Tensor
    weights: Tensor
    results: Tensor


class Host:
    def __init__(self, card: "Ops", ops: "Ops") -> None:
        """`ops` are the C kernels. They take over torch's threads, so a process has one `Host`."""
        self.ops = ops
        self._card = card
        self._buffers: dict[tuple[int, int], Parcel] = {}
        self._real_tokens: int | None = None

    @property
    def is_used(self) -> bool:
        """A stage of a pipeline may have no layer on the host."""
        return bool(self._buffers)

    def prepare(self, hidden: int, count: int) -> None:
        """For a layer of this width, in which a token takes `count` experts. A capture could not pin memory."""
        if (hidden, count) in self._buffers:
            return
        empty = partial(torch.empty, BUFFER_TOKENS, pin_memory=self._card.device.type != "cpu")
        self._buffers[hidden, count] = Parcel(
            inputs=empty(hidden, dtype=torch.float32),
            experts=empty(count, dtype=torch.int32),
            weights=empty(count, dtype=torch.float32),
            results=empty(hidden, dtype=torch.float32),
        )

    @contextmanager
    def only(self, tokens: int) -> Iterator[None]:
        """All but a step's first `tokens` give zeros. Padding is free on a card, but here it would read experts."""
        before = self._real_tokens
        if before is None or tokens < before:
            self._real_tokens = tokens
        try:
            yield
        finally:
            self._real_tokens = before

    def mix_experts(self, x: Tensor, routes: Routes, mix: Mix) -> Tensor:
        """What `mix` makes of tensors that are on the card, as a tensor on the card."""
        buffers = self._buffers[x.shape[1], routes.experts.shape[1]]
        out = x.new_empty(x.shape, dtype=torch.float32)
        for first in range(0, len(x), BUFFER_TOKENS):
            part = slice(first, first + BUFFER_TOKENS)
            parcel = Parcel(*(buffer[: len(x) - first] for buffer in buffers))
            parcel.inputs.copy_(x[part].float(), non_blocking=True)
            parcel.experts.copy_(routes.experts[part], non_blocking=True)
            parcel.weights.copy_(routes.weights[part], non_blocking=True)
            self._card.run_on_host(partial(self._compute, mix, parcel, first))
            out[part].copy_(parcel.results, non_blocking=True)
        return out.to(x.dtype)

    def look_up(self, ids: Tensor, width: int, embed: Callable[[Tensor], Tensor]) -> Tensor:
        """The same for tables: [tokens, count] `ids` -> [tokens, width]. They are experts that read no input."""
        unread = ids.new_empty((len(ids), width), dtype=self._card.dtype)
        routes = Routes(ids, ids.new_empty(ids.shape, dtype=torch.float32))
        return self.mix_experts(unread, routes, lambda _, on_host: embed(on_host.experts))

    def should_stream(self, routes: Routes, num_experts: int) -> bool:
        tokens, count = routes.experts.shape
        return tokens >= MIN_STREAM_TOKENS and tokens * count >= STREAM_TOKENS_PER_EXPERT * num_experts

    def send(self, parked: AnyWeight) -> AnyWeight:
        """A copy on the card. A step without real tokens only needs it to take the room."""
        if self._real_tokens == 0:
            return _with_each_tensor(parked, partial(torch.zeros_like, device=self._card.device))
        return _with_each_tensor(parked, lambda tensor: tensor.to(self._card.device, non_blocking=True))

    def _compute(self, mix: Mix, parcel: Parcel, first: int) -> None:
        real = len(parcel.inputs)
        if self._real_tokens is not None:
            real = min(real, max(0, self._real_tokens - first))
        if real:
            parcel.results[:real] = mix(parcel.inputs[:real], Routes(parcel.experts[:real], parcel.weights[:real]))
        parcel.results[real:] = 0


def park(weight: AnyWeight) -> AnyWeight:
    """A card's weight in host memory, for `Host.send`."""
    return _with_each_tensor(weight, Tensor.cpu)


def _with_each_tensor(weight: AnyWeight, move: Callable[[Tensor], Tensor]) -> AnyWeight:
    moved: dict[int, Tensor] = {}  # by identity, as a weight and one inside it may have the same data

    def walk(outer: AnyWeight) -> AnyWeight:
        fields = asdict(outer)
        for name, value in fields.items():
            if isinstance(value, Weight):
                fields[name] = walk(cast(AnyWeight, value))
            elif isinstance(value, Tensor):
                if id(value) not in moved:
                    moved[id(value)] = move(value)
                fields[name] = moved[id(value)]
        return replace(outer, **fields)

    return walk(weight)
