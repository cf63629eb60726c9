"""torch's meta device, made to stand for a card. It computes nothing, and objects where a card would fail or stall."""

import contextlib
import weakref
from collections import Counter
from functools import cache, partial
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tercet.workers.loader.tensors import Tensors
from tercet.workers.process import startup

aten, META = torch.ops.aten, torch.device("meta")
GRID_LIMITS = (2**31 - 1, 65535, 65535)  # from the CUDA programming guide
CONTEXT_BYTES = 600 << 20  # what CUDA itself takes of a card, roughly
NO_LAUNCH = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view}
READS = {aten._local_scalar_dense, aten.equal, aten.is_nonzero}
SIZED_BY_CONTENTS = {aten.nonzero, aten.masked_select, aten._unique2, aten.unique_consecutive, aten.bincount}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Fault(AssertionError):
    pass


class PretendCard(TorchDispatchMode):
    """Counts the host's work and the memory. Waiting, compiling and capturing are faults only in a `step`."""

    def __init__(self, gigabytes=80):
        super().__init__()
        self.total, self.used, self.peak = gigabytes << 30, CONTEXT_BYTES, 0
        self.counts = Counter()  # of a step: the host's "launches", "copies" and "torch calls", and all "kernels"
        self.variants = set()  # of kernels, that Triton would have compiled
        self.cudnn_plans = set()
        self._in_step = self._is_ready = self._capturing = False
        self._graph_pool = 0  # bytes
        self._storages = {}
        self._pinned = weakref.WeakSet()  # storages that were allocated so, which a graph may copy from and to
        self._host_tasks = []  # of the graph that is being captured

    @contextlib.contextmanager
    def plugged_in(self):
        _device_constructors()  # torch lists them once, and must find its own `empty`
        from triton.runtime.jit import KernelInterface

        from tercet.ops.triton import TritonOps
        from tercet.ops.triton.tiles import Card

        memory = {
            "mem_get_info": lambda device: (self.total - self.used, self.total),
            "memory_reserved": lambda device: self.used,
            "max_memory_reserved": lambda device: self.peak,
            "reset_peak_memory_stats": lambda device: setattr(self, "peak", self.used),
        }
        with (
            patch.multiple(torch.cuda, **memory),
            patch.object(torch.backends.cuda, "can_use_cudnn_attention", _cudnn_serves),
            patch.object(Tensor, "pin_memory", lambda tensor: tensor),
            patch.object(KernelInterface, "__getitem__", lambda kernel, grid: self._launcher(kernel, grid)),
            patch.object(TritonOps, "capture", lambda ops, forward: self._capture(forward)),
            patch.object(TritonOps, "run_on_host", lambda ops, task: self._run_on_host(task)),
            patch.object(torch, "empty", partial(self._empty, torch.empty)),
            patch.object(Card, "of", lambda device: Card(processors=132, capability=90)),
            patch.object(startup, "choose_device", lambda name: META),
            patch.dict(startup.STEP_TOKENS, meta=startup.STEP_TOKENS["cuda"]),
            patch("tercet.ops.triton.linear.fp8.torch_product_works", return_value=True),
            patch("tercet.workers.models.load.RandomTensors", lambda *_: _MetaTensors()),
            self,
        ):
            yield self

    @contextlib.contextmanager
    def step(self, *, may_compile=False):
        self.counts, self._in_step, self._is_ready = Counter(), True, not may_compile
        try:
            yield
        finally:
            self._in_step = self._is_ready = False

    def _capture(self, forward):
        """A replay runs no Python. What a graph needs while it runs stays taken, in a pool that all graphs share."""
        if self._is_ready:
            raise Fault("A graph is captured after ready.")
        counts, peak, before = self.counts, self.peak, self.used
        self.used -= self._graph_pool
        self.counts, self.peak, self._capturing = Counter(), self.used, True
        self._host_tasks = tasks = []
        try:
            result = forward()
        finally:
            self._capturing = False
        kernels = self.counts["kernels"]
        self._graph_pool = max(self._graph_pool, self.peak - (before - self._graph_pool))
        self.used += self._graph_pool
        self.counts, self.peak = counts, max(peak, self.used)

        def replay(_inputs=forward):
            self.counts.update(launches=1 + len(tasks), kernels=kernels)
            for task in tasks:
                self._run_on_host(task)
            return result

        return replay

    def _run_on_host(self, task):
        """The one wait that a step may have."""
        if self._capturing:
            self._host_tasks.append(task)
        else:
            self.counts["host tasks"] += 1
            task()

    def _empty(self, empty, *shape, pin_memory=False, **options):
        tensor = empty(*shape, **options)
        if pin_memory:
            self._pinned.add(tensor.zero_().untyped_storage())  # as every download is zeros
        return tensor

    def _launcher(self, kernel, grid):
        def launch(*arguments, **options):
            if any(not 0 <= size <= limit for size, limit in zip(grid, GRID_LIMITS, strict=False)):
                raise Fault(f"The grid {grid} of {kernel.__name__} is out of range.")
            if not all(tensor.is_meta for tensor in _tensors(arguments, options)):
                raise Fault(f"A host tensor meets a device tensor in {kernel.__name__}.")
            variant = kernel.__name__, _specialization(kernel, arguments, options)
            if self._is_ready and variant not in self.variants:
                raise Fault(f"{kernel.__name__} is compiled after ready, for {_news(variant, self.variants)}.")
            self.variants.add(variant)
            self.counts.update(launches=1, kernels=1)

        return launch

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        name, options = function.overloadpacket, options or {}
        tensors = _tensors(arguments, options)
        self.counts["torch calls"] += 1
        if name is aten._to_copy and tensors[0].is_meta != ((options.get("device") or tensors[0].device) == META):
            self._copy(name, options.get("non_blocking"))
            if tensors[0].is_meta:
                return torch.zeros(tensors[0].shape, dtype=options.get("dtype") or tensors[0].dtype)
        elif name is aten.copy_ and tensors[0].is_meta != tensors[1].is_meta:
            self._copy(name, any(arguments[2:]), any(tensor.untyped_storage() in self._pinned for tensor in tensors))
            if not tensors[0].is_contiguous():  # torch copies to a temporary first
                self.counts.update(launches=1, kernels=1)
            return tensors[0]
        elif any(tensor.is_meta for tensor in tensors):
            if any(not tensor.is_meta and tensor.ndim for tensor in tensors):
                if name is not aten.index or not tensors[0].is_meta:
                    raise Fault(f"A host tensor meets a device tensor in {name}.")
                self._copy(name, non_blocking=False)  # torch itself moves indexes to the device
            masked = name in INDEXING and any(index.dtype == torch.bool for index in _tensors(arguments[1]))
            self._wait(name, masked or name in READS | SIZED_BY_CONTENTS)
            if name in READS:  # while loading, where a check of values is taken to pass
                return True
        if name is aten._scaled_dot_product_cudnn_attention:
            self._plan_cudnn(tensors, any(arguments[6:7]))
        result = function(*arguments, **options)
        if made := [tensor for tensor in _tensors(result) if tensor.is_meta]:
            if not function.is_view and name not in NO_LAUNCH:
                self.counts.update(launches=1, kernels=1)
            for tensor in made:
                self._count(tensor.untyped_storage())
        return result

    def _plan_cudnn(self, tensors, is_causal):
        """torch builds a plan for each combination of these."""
        plan = is_causal, *((tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors)
        if any(tensor.data_ptr() % 16 for tensor in tensors):
            raise Fault("cuDNN is given an address that is not a multiple of 16.")
        if self._is_ready and plan not in self.cudnn_plans:
            raise Fault(f"cuDNN builds a plan after ready, for {plan}.")
        self.cudnn_plans.add(plan)
        self.counts["cuDNN calls"] += 1

    def _copy(self, name, non_blocking, is_pinned=False):
        if self._capturing and not is_pinned:
            raise Fault(f"{name} copies between the host and the device inside a graph.")
        self._wait(name, not non_blocking)
        self.counts["copies"] += 1

    def _wait(self, name, waits):
        if waits and (self._in_step or self._capturing):
            raise Fault(f"{name} waits for the device.")

    def _count(self, storage):
        key, size = id(storage), storage.nbytes()

        def free(_):
            self.used -= size
            del self._storages[key]

        if key not in self._storages:
            self._storages[key] = weakref.ref(storage, free)
            self.used += size
            self.peak = max(self.peak, self.used)
            if self.used > self.total:
                raise torch.OutOfMemoryError(f"{self.used:,} bytes are more than the card has.")


def _cudnn_serves(call):
    """On Hopper, by torch's sdp_utils.cpp."""
    head_size = call.query.shape[3]
    return call.query.dtype != torch.float32 and head_size <= 256 and head_size % 8 == 0


class _MetaTensors(Tensors):
    def read(self, name, *shape):
        return torch.empty(shape, dtype=torch.bfloat16, device=META)


@cache
def _binder(kernel):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import create_function_from_signature

    return create_function_from_signature(kernel.signature, kernel.params, make_backend(GPUTarget("cuda", 90, 32)))


def _specialization(kernel, arguments, options):
    """The key of Triton's cache, from Triton's own code: types, constants, integers of 1, and multiples of 16.

    A meta tensor's address is its offset in its storage, so it has the alignment that it would have on a card.
    """
    bound, specialization, options = _binder(kernel)(*arguments, **options)
    return frozenset([*zip(bound, map(repr, specialization), strict=True), *options.items()])


def _news(variant, variants):
    """What sets it apart from the nearest of those that are compiled."""
    name, specialization = variant
    differences = [specialization - other for other_name, other in variants if other_name == name]
    return dict(min(differences, key=len)) if differences else "the first time"


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
