"""`make test-updates`: every family, updated in place in each way, holds the bits of a fresh start."""

import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

import torch
import transformers

from tercet.workers.weights.objects import objects_in
from tercet.workers.weights.original import Original
from tercet.workers.weights.refill import refill
from tercet.workers.weights.versions import UpdatedCheckpoint
from tests import checkpoints, pooling_checkpoints, published, vision_checkpoints
from tests.workers.model_driver import SOURCES, load, run
from tests.workers.weights.updates import saved, trained, version_of

CHECKPOINTS = {name: partial(checkpoints.tiny_checkpoint, name) for name in checkpoints.FAMILIES}
del CHECKPOINTS["nemotron_parse"]  # transformers has no class for it
CHECKPOINTS |= {
    f"{name} with images": partial(vision_checkpoints.vision_checkpoint, name) for name in vision_checkpoints.FAMILIES
}
CHECKPOINTS |= {f"published: {name}": partial(published.published_checkpoint, name) for name in published.CONFIGS}
CHECKPOINTS |= {f"pooling: {name}": make for name, make in pooling_checkpoints.CHECKPOINTS.items()}


def numbers(model, ops):
    """The model's logits, if it reads text alone, and every tensor that it holds."""
    logits = []
    if model.pooler is None and model.spec.encoder != "image":
        logits = run(model, ops, sources=SOURCES)
    return [*logits, *objects_in(model, torch.Tensor)]


def are_equal(ours, theirs):
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


def check(folder, scratch, backend="cpu"):
    """Returns whether an update has moved a weight."""
    model, ops = load(folder, backend)
    original = Original(model.source.checkpoint, ops, model.source.config)
    old = [tensor.clone() for tensor in numbers(model, ops)]
    live = trained(folder)
    new_folder = saved(live, folder, scratch / "new")
    expected = numbers(*load(new_folder, backend))
    assert not are_equal(old, expected)
    parameters = dict(live.named_parameters())
    buffers = {name: tensor for name, tensor in live.named_buffers() if name in live.state_dict()}
    has_moved = False
    for update in (new_folder, live.state_dict(), parameters | buffers):
        has_moved |= refill(model, UpdatedCheckpoint(original, version_of(scratch, update)))
        assert are_equal(numbers(model, ops), expected)
        has_moved |= refill(model, original.checkpoint)
        assert are_equal(numbers(model, ops), old)
    return has_moved


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failures = 0
    for name, make in CHECKPOINTS.items():
        if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            try:
                outcome = "equal, in another layout" if check(make(), Path(scratch)) else "equal, in place"
            except Exception as error:
                outcome = f"refused: {error}"
                if "takes no new weights" not in outcome:
                    failures += 1
                    outcome = f"FAILED\n{traceback.format_exc(-2)}"
        print(f"{name:36}{outcome}", flush=True)
    sys.exit(f"{failures} families failed." if failures else 0)


if __name__ == "__main__":
    main()
