"""New weights for a tiny checkpoint, as a trainer has them and as the workers get them."""

import json
import shutil
import tempfile
from pathlib import Path

import torch
import transformers

from tercet.checkpoints.snapshots import copy_checkpoint, write_tensors
from tercet.core.protocol.controls import WeightFile, WeightVersion
from tests.published import auto_class


def trained(folder, seed=0):
    """transformers' model of the folder, after a step that has moved every tensor."""
    config = json.loads(Path(folder, "config.json").read_text())
    model_class = getattr(transformers, config["architectures"][0]) if "architectures" in config else auto_class(config)
    model = model_class.from_pretrained(folder, dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and name not in (model._keys_to_ignore_on_save or ()):
            tensor.mul_(1 + 0.2 * torch.rand(tensor.shape, generator=generator))
    return model


def saved(model, original, folder):
    """A whole checkpoint with the model's weights."""
    shutil.copytree(original, folder, dirs_exist_ok=True)
    model.save_pretrained(folder)
    shutil.copy(Path(original, "config.json"), folder)
    return folder


def version_of(parent, *updates):
    """Each update is a checkpoint's folder, or a dict of tensors."""
    described = []
    for update in updates:
        folder = Path(tempfile.mkdtemp(dir=parent))
        if isinstance(update, Path):
            copy_checkpoint(update, folder)
        else:
            write_tensors(update.items(), folder)
        described.append([WeightFile(str(p), p.stat().st_size, p.stat().st_mtime_ns) for p in folder.iterdir()])
    return WeightVersion("new", folder.name, described)
