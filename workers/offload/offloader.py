"""A worker's part in offloading. Its methods return at once, and the answers to commands come later."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from tercet.core.protocol.controls import ResetPrefixCache
from tercet.core.protocol.steps import BLOCKS, CommandDone, FindOffloaded, LoadOffloaded, Offload, OffloadAction, Step
from tercet.workers.offload.copier import Copier
from tercet.workers.offload.fetcher import Fetcher
from tercet.workers.offload.saver import Saver
from tercet.workers.offload.stores import Store
from tercet.workers.step.runner import Runner
from tercet.workers.transfer import Fence

LOADING_THREADS = 4


def pool_tensors(runner: Runner) -> list[list[Tensor]]:
    """By `CacheEntry.pool`."""
    pools = runner.model_runner.pools
    return [pools.block_tensors, pools.state_tensors]


class Offloader:
    def __init__(self, runner: Runner, store: Store) -> None:
        self.store = store
        self._device = runner.ops.device
        self._proposer = runner.proposer
        tensors = pool_tensors(runner)
        self._saver = Saver(store, Copier(tensors, self._device))
        self._fetcher = Fetcher(store, [Copier(tensors, self._device) for _ in range(LOADING_THREADS)])
        self._clearing = ThreadPoolExecutor(1, "clearer")
        self._resets: dict[int, Future[None]] = {}  # by their commands' keys

    @property
    def is_busy(self) -> bool:
        """Whether it has a command to answer."""
        return self._saver.is_busy or self._fetcher.is_busy or bool(self._resets)

    def before_step(self, step: Step) -> None:
        if step.withdrawn:
            self._saver.withdraw(step.withdrawn)

    def obey(self, key: int, action: OffloadAction | ResetPrefixCache) -> None:
        match action:
            case Offload(entries, withdrawn):
                self._saver.withdraw(withdrawn)
                self._saver.save(key, entries, Fence(self._device))
            case ResetPrefixCache():
                self._saver.withdraw_all()
                self._resets[key] = self._clearing.submit(self._clear)
            case FindOffloaded(entries) | LoadOffloaded(entries) if self._resets:
                self._fetcher.decline(key, entries)
            case FindOffloaded(entries):
                self._fetcher.find(key, entries)
            case LoadOffloaded(entries):
                self._saver.withdraw((entry.pool, entry.place) for entry in entries)
                if self._proposer is not None:
                    self._proposer.forget_blocks([entry.place for entry in entries if entry.pool == BLOCKS])
                self._fetcher.load(key, entries, Fence(self._device))

    def take_answers(self) -> list[CommandDone]:
        answers = self._saver.take_answers() + self._fetcher.take_answers()
        for key, clearing in list(self._resets.items()):
            if clearing.done():
                del self._resets[key]
                answer = CommandDone(key)
                if error := clearing.exception():
                    answer.error = f"Cannot delete the offloaded KV: {error}"
                answers.append(answer)
        return answers

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """No thread uses the device meanwhile, which would break the capture of a CUDA graph."""
        with contextlib.ExitStack() as stack:
            for lock in (self._saver.copying, *self._fetcher.copying):
                stack.enter_context(lock)
            yield

    def _clear(self) -> None:
        with self._saver.writing:
            self.store.clear()
