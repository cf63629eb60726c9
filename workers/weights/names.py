"""Finding the checkpoint's tensor that each of an update's stands for.

A live model of transformers names some tensors otherwise than its files do, and stacks its experts. Most such names
differ only in their outer modules, which is settled here at no cost. For the others, transformers is asked how it
would save them, so this knows no family.
"""

import functools
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from tercet.workers.loader.checkpoint import Checkpoint
from tercet.workers.loader.lora_weights import plain_name
from tercet.workers.loader.tensors import FLOAT_TYPES, StoredTensors, unwrapped

LAYER = re.compile(r".*?\.\d+\.")
USUAL_CLASSES = ("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", "MODEL_FOR_CAUSAL_LM_MAPPING")
COMPUTED = ("inv_freq", "position_ids")  # buffers that follow from the config, and that some checkpoints hold


class NewTensor(NamedTuple):
    blank: Tensor  # on the meta device
    read: Callable[[], Tensor]


def blanks_of(files: list[Path]) -> dict[str, Tensor]:
    """The tensors in these files, on the meta device. Any that is no float of 16 bits or more counts as bytes."""
    blanks: dict[str, Tensor] = {}
    for path in files:
        if path.suffix != ".safetensors":
            stored = StoredTensors([path])
            blanks |= {name: stored.raw(name).to("meta") for name in stored.names}
            continue
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                view = file.get_slice(name)
                dtype = FLOAT_TYPES.get(view.get_dtype(), torch.uint8)
                blanks[unwrapped(name)] = torch.empty(view.get_shape(), dtype=dtype, device="meta")
    return blanks


class Renamer:
    def __init__(self, checkpoint: Checkpoint, blanks: dict[str, Tensor]) -> None:
        """`blanks` are the tensors that an update may replace."""
        self._checkpoint = checkpoint
        self._blanks = blanks
        self._by_plain_name: defaultdict[str, list[str]] = defaultdict(list)
        for name in blanks:
            self._by_plain_name[plain_name(name)].append(name)

    def __call__(self, files: list[Path]) -> dict[str, NewTensor]:
        """The tensors of one update, by the checkpoint's names. Raises `ValueError` if one does not fit."""
        stored = StoredTensors(files)
        found: dict[str, NewTensor] = {}
        others: dict[str, NewTensor] = {}
        given = blanks_of(files)
        for name, blank in given.items():
            tensor = NewTensor(blank, functools.partial(stored.raw, name))
            own_name = self._own_name(name)
            if own_name is not None and self._blanks[own_name].shape == blank.shape:
                self._add(found, name, tensor)
            elif not name.endswith(COMPUTED):
                others[name] = tensor
        if others and self._skeleton is not None:
            others = self._as_saved(self._without_copies(others, given.keys()))
        for name, tensor in others.items():
            self._add(found, name, tensor)
        return found

    def _own_name(self, name: str) -> str | None:
        if name in self._blanks:
            return name
        alike = self._by_plain_name.get(plain_name(name), ())
        return alike[0] if len(alike) == 1 else None

    def _add(self, found: dict[str, NewTensor], name: str, tensor: NewTensor) -> None:
        own_name = self._own_name(name)
        if own_name is None:
            advice = " Merge the adapter into the model first." if "lora_" in name else ""
            raise ValueError(f"The model has no tensor {name:.200}.{advice}")
        given, expected = tensor.blank, self._blanks[own_name]
        if given.shape != expected.shape:
            raise _wrong_shape(name, given, expected)
        if expected.is_floating_point() and not given.is_floating_point():
            raise ValueError(f"The tensor {name} must be of a float type with 16 bits or more.")
        if own_name in found:
            raise ValueError(f"The tensor {own_name} is given twice, once as {name}.")
        found[own_name] = tensor

    def _without_copies(self, live: dict[str, NewTensor], given: Collection[str]) -> dict[str, NewTensor]:
        """A file holds a tensor that is tied to another under only one of its names."""
        ties = self._skeleton.all_tied_weights_keys
        partners = {source: copy for copy, source in ties.items()} | ties
        single = {}
        for name, tensor in live.items():
            partner = partners.get(name)
            if partner is None or self._own_name(name) is not None or self._own_name(partner) is None:
                single[name] = tensor
            elif partner not in given:
                single[partner] = tensor
        return single

    def _as_saved(self, live: dict[str, NewTensor]) -> dict[str, NewTensor]:
        """A layer's tensors are converted together, and only when one is read, since converting copies them."""
        from transformers.core_model_loading import revert_weight_conversion

        expected = self._skeleton.state_dict()
        for name, tensor in live.items():
            if name in expected and tensor.blank.shape != expected[name].shape:
                raise _wrong_shape(name, tensor.blank, expected[name])
        never_saved = self._skeleton._keys_to_ignore_on_save or ()
        saved = {name: tensor for name, tensor in live.items() if name not in expected}
        convertible = sorted(name for name in live if name in expected and name not in never_saved)

        @functools.lru_cache(maxsize=1)
        def converted(names: tuple[str, ...]) -> dict[str, Tensor]:
            return dict(revert_weight_conversion(self._skeleton, {name: live[name].read() for name in names}))

        def read(names: tuple[str, ...], name: str) -> Tensor:
            return converted(names)[name]

        for _, group in itertools.groupby(convertible, _layer_of):
            names = tuple(group)
            try:
                blanks = revert_weight_conversion(self._skeleton, {name: live[name].blank for name in names})
            except Exception as error:  # the code is not ours, and may raise anything
                raise ValueError(f"transformers cannot convert {names[0]} and its neighbours: {error}") from None
            saved |= {name: NewTensor(blank, functools.partial(read, names, name)) for name, blank in blanks.items()}
        return saved

    @cached_property
    def _skeleton(self) -> Any:
        """transformers' model on the meta device, or None if it has no such model."""
        import transformers

        checkpoint = self._checkpoint
        if checkpoint.model_type not in transformers.CONFIG_MAPPING:
            return None
        settings = json.loads(json.dumps(checkpoint.config), object_hook=_decoded)
        config = transformers.CONFIG_MAPPING[checkpoint.model_type].from_dict(settings)
        # A config may name no class, or one from the checkpoint's own code.
        classes = [getattr(transformers, name, None) for name in config.architectures or ()]
        classes += [getattr(transformers, mapping).get(type(config), None) for mapping in USUAL_CLASSES]
        if (model_class := next(filter(None, classes), None)) is None:
            return None
        with torch.device("meta"):
            return model_class(config)


def _wrong_shape(name: str, given: Tensor, expected: Tensor) -> ValueError:
    return ValueError(f"The tensor {name} has the shape {[*given.shape]}, but the model's has {[*expected.shape]}.")


def _decoded(value: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _layer_of(name: str) -> str:
    match = LAYER.match(name)
    return match[0] if match else ""
