"""A worker's part in updates and sleep.

All that can refuse an update happens in `check`, which changes nothing. A failure after that ends the worker, and the
next one starts with the new weights. Weights that were dropped are read again only when the whole engine wakes, so
that a trainer which wakes them in order to replace them does not pay for both.
"""

import logging
from collections.abc import Iterator

import torch
from torch import Tensor

from tercet.core.protocol.controls import Activity, WeightVersion
from tercet.core.transport.machine import release_freed_memory
from tercet.ops import Weight
from tercet.workers.loader.checkpoint import Checkpoint
from tercet.workers.models.base import Model
from tercet.workers.models.heads.load import find_head
from tercet.workers.step.heads import HeadProposer
from tercet.workers.step.model_runner import ModelRunner
from tercet.workers.step.proposers import ModelProposer
from tercet.workers.step.runner import Runner
from tercet.workers.weights.lent_memory import LentMemory
from tercet.workers.weights.objects import objects_in
from tercet.workers.weights.original import Original
from tercet.workers.weights.refill import refill
from tercet.workers.weights.transplant import Transplant
from tercet.workers.weights.versions import UpdatedCheckpoint

log = logging.getLogger(__name__)


class WeightKeeper:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._source = source = runner.model.source
        checkpoint = source.checkpoint
        if isinstance(checkpoint, UpdatedCheckpoint):
            self._original = checkpoint.original
        else:
            self._original = Original(checkpoint, source.ops, source.config, source.files)
        self._models = [runner.model]
        if isinstance(runner.proposer, ModelProposer):
            self._models.append(runner.proposer.model)
        self._checked: UpdatedCheckpoint | None = None
        self._stale: set[Model] = set()  # their memory does not hold their source's weights
        self._activity = Activity()
        self._lent: dict[str, LentMemory] = {}  # by tag
        self._lent_head: LentMemory | None = None  # it keeps its contents, as it may have no files of its own
        self._must_capture = False

    def check(self, version: WeightVersion) -> str | None:
        """Returns what is wrong with it."""
        try:
            self._checked = UpdatedCheckpoint(self._original, version)
            self._check_files(self._runner.model, self._checked)
        except Exception as error:  # libraries raise their own kinds, and nothing has changed
            log.debug("The new weights are refused.", exc_info=True)
            return f"The new weights are refused, and the old ones stay. {error}"
        return None

    def load(self, version: WeightVersion) -> None:
        """Of a version that has passed `check`."""
        if self._runner.model.digest == version.digest:  # this worker has started with them
            return
        checked = self._checked
        if checked is None or checked.version != version:
            checked = UpdatedCheckpoint(self._original, version)
        model = self._runner.model
        model.source.checkpoint = checked
        model.digest = version.digest
        self._stale.add(model)
        if not self._activity.gave_up_memory:
            self._make_ready()

    def set_activity(self, activity: Activity) -> str | None:
        """Returns why the engine cannot wake. Then all its workers sleep on."""
        error = None
        try:
            self._take_back(activity)
        except (ValueError, OSError) as cause:
            error = f"The weights that were dropped cannot be read again, so give it new ones first. {cause}"
        except torch.OutOfMemoryError:
            error = f"{self._source.ops.device} has too little free memory."
        if not self._source.parallel.least(error is None, self._source.ops.device):
            self._lend(self._activity)
            return f"The engine sleeps on. {error or 'One of its workers lacks memory or files.'}"
        self._lend(activity)
        self._activity = activity
        if not activity.gave_up_memory:
            self._make_ready()
        return None

    def _check_files(self, model: Model, checkpoint: Checkpoint) -> None:
        """Of the files from the start, which the trainer may have written over."""
        if model.spec.image_shape and not checkpoint.folder.is_dir():
            raise OSError(f"{checkpoint.folder} is gone, and with it the settings of the image processor.")
        if not isinstance(checkpoint, UpdatedCheckpoint):
            model.source.files.check()
        elif checkpoint.kept:
            try:
                checkpoint.original.watched.check()
            except OSError as error:
                raise OSError(f"No update holds {checkpoint.kept[0]}, so it must be read again. {error}") from None

    def _take_back(self, activity: Activity) -> None:
        if not activity.gave_up_memory:
            for model in self._stale:
                checkpoint = model.source.checkpoint
                if isinstance(checkpoint, UpdatedCheckpoint):
                    checkpoint.check_files()
                self._check_files(model, checkpoint)
        if self._lent_head is not None and "weights" not in activity.asleep:
            self._lent_head.take_back()
            self._lent_head = None
        for tag in self._lent.keys() - activity.asleep:
            self._lent[tag].take_back()
            self._must_capture |= self._lent.pop(tag).moves
            if tag == "kv_cache":
                for model_runner in self._model_runners():
                    model_runner.pools.reset()

    def _lend(self, activity: Activity) -> None:
        device = self._source.ops.device
        if "kv_cache" in activity.asleep and "kv_cache" not in self._lent:
            pools = [model_runner.pools for model_runner in self._model_runners()]
            tensors = [tensor for each in pools for tensor in (each.kv, *each.states)]
            self._lent["kv_cache"] = LentMemory(tensors, device, keep_contents=False)
        if "weights" in activity.asleep:
            keeps_contents = activity.level == 1
            if not keeps_contents:
                self._stale.update(self._models)
            if "weights" not in self._lent:
                packed = objects_in([model.source.packed for model in self._models], Tensor)
                self._lent["weights"] = LentMemory(packed, device, keep_contents=keeps_contents)
            elif not keeps_contents:
                self._lent["weights"].drop_contents()
            if self._lent_head is None:
                self._lent_head = LentMemory(self._head_tensors(), device, keep_contents=True)
        release_freed_memory()

    def _head_tensors(self) -> Iterator[Tensor]:
        proposer = self._runner.proposer
        if not isinstance(proposer, HeadProposer):
            return iter(())
        shared = set(map(id, objects_in(self._runner.model, Weight)))
        return objects_in([each for each in objects_in(proposer.head, Weight) if id(each) not in shared], Tensor)

    def _make_ready(self) -> None:
        runner = self._runner
        for model in self._stale:
            self._must_capture |= refill(model, model.source.checkpoint)
        if runner.model in self._stale and isinstance(runner.proposer, HeadProposer):
            self._refresh_head(runner.proposer)
        if self._must_capture:
            for model_runner in self._model_runners():
                model_runner.capture()
            runner.capture_sampler()
            release_freed_memory()
        self._stale.clear()
        self._must_capture = False

    def _refresh_head(self, proposer: HeadProposer) -> None:
        """An MTP head's weights are among the model's, and any head may hold a rounded copy of its output layer."""
        runner, source = self._runner, self._source
        if not proposer.head.shares_output:
            return
        try:
            head_source = find_head(runner.config, source.checkpoint)
            assert head_source is not None
            fresh = head_source.load(runner.model, source.ops, runner.config, source.parallel)
        except (ValueError, OSError) as error:  # its drafts are checked, so an old head changes no result
            log.warning("The head for drafts keeps its old weights. %s", error)
            return
        transplant = Transplant(untouched=list(objects_in(runner.model, object)))
        transplant(proposer.head, fresh)
        self._must_capture |= transplant.has_moved

    def _model_runners(self) -> list[ModelRunner]:
        return list(objects_in([self._runner.model_runner, self._runner.proposer], ModelRunner))
