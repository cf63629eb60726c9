"""A model that embeds or classifies: a family's body, and the head that the checkpoint's recipe describes."""

from collections.abc import Callable
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from tercet.checkpoints import pooling_recipe
from tercet.checkpoints.pooling_recipe import ENCODER_TYPES, Mode, Recipe, is_encoder
from tercet.core.protocol.messages import PoolingInfo
from tercet.ops import Activation
from tercet.workers.layers import Builder, Matrix, Norm
from tercet.workers.layers.pooler import DenseLayer, Layer, Pooler
from tercet.workers.loader.checkpoint import LAYER_FILES, Checkpoint
from tercet.workers.loader.tensors import BlankTensors, StoredTensors, Tensors
from tercet.workers.models import find_family
from tercet.workers.models.base import Model
from tercet.workers.models.bert import Bert

Family = Callable[[Builder], Model]

# By the names of their classes in torch.
ACTIVATIONS: dict[str, Activation | None] = {
    "Identity": None,
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}
MIN_NORM = 1e-12  # as in torch's normalize


def find_pooled_family(checkpoint: Checkpoint) -> tuple[Family, str]:
    """As `find_family`, for a checkpoint that has a recipe."""
    config, options = checkpoint.config, checkpoint.options
    if options.speculation:
        raise ValueError("This model has nothing to draft. Unset speculative_config and num_speculative_tokens.")
    if is_encoder(config):
        if options.pipeline_parallel_size > 1:
            raise ValueError("An encoder has no pipeline stages. Use tensor_parallel_size or data_parallel_size.")
        return partial(_with_pooler, Bert), "Tercet's native code"
    family, origin = find_family(checkpoint.model_type)
    if origin.startswith("transformers") or config.get("is_encoder_decoder") or config.get("is_causal") is False:
        raise ValueError(
            f"This {checkpoint.model_type!r} model cannot embed or classify. That takes an encoder "
            f"({', '.join(ENCODER_TYPES)}) or a native causal decoder. To generate with it, set convert='none'."
        )
    return partial(_with_pooler, family), origin


def _with_pooler(family: Family, build: Builder) -> Model:
    model, recipe = family(build), build.checkpoint.recipe
    assert recipe is not None
    spec, info = model.spec, replace(recipe.info)
    if spec.encoder or not spec.hidden_size:
        raise ValueError(f"{build.checkpoint.model_type!r} has no states to pool. To generate, set convert='none'.")
    if not build.config.max_model_len:
        spec.max_model_len = min(spec.max_model_len, recipe.max_length or spec.max_model_len)

    modes: list[Mode] = recipe.modes or ["cls" if isinstance(model, Bert) else "lasttoken"]
    layers, info.size = _head(model, build, recipe, spec.hidden_size * len(modes))
    info.whole_prompts = isinstance(model, Bert) or modes != ["lasttoken"]
    if recipe.head == "classifier" and not isinstance(model, Bert):
        info.padding_id = build.checkpoint.text_config.get("pad_token_id")
    if info.task == "classify":
        _describe_classes(info, build.checkpoint, recipe)
    model.pooler, model.capturable = Pooler(build.ops, info, modes, layers), False
    return model


def _head(model: Model, build: Builder, recipe: Recipe, width: int) -> tuple[list[Layer], int]:
    """The layers that follow the pooling, and the width of their result."""
    if recipe.answers is not None:
        ids = recipe.answers.true_token_id, recipe.answers.false_token_id
        if not all(0 <= (token or 0) < model.spec.vocab_size for token in ids):
            raise ValueError(f"This model scores by the tokens {ids}, but it has {model.spec.vocab_size:,}.")
        return [partial(_answer_score, model, *ids)], 1
    if label_ids := recipe.label_token_ids:
        if max(label_ids) >= model.spec.vocab_size:
            raise ValueError(f"This model scores by the tokens {label_ids}, but it has {model.spec.vocab_size:,}.")
        index = torch.tensor(label_ids, device=build.ops.device)
        return [lambda states: model.logits(states).index_select(1, index)], len(label_ids)
    if recipe.contrasts:
        rows = build.matrix("score", 2, width).floats().float()
        return [DenseLayer(build.ops, build.pack(Matrix(rows[:1] - rows[1:])))], 1
    if recipe.head == "classifier":
        config = build.checkpoint.config
        labels = recipe.num_labels or len(config.get("id2label") or ()) or config.get("num_labels", 2)
        if isinstance(model, Bert):
            return model.classifier(build, labels), labels
        return [DenseLayer(build.ops, build.pack(build.matrix("score", labels, width)))], labels

    layers: list[Layer] = []
    for module in recipe.layers:
        match module:
            case pooling_recipe.Dense():
                layers.append(_dense(build, module, width))
                width = module.out_features
            case pooling_recipe.LayerNorm():
                tensors = _tensors_in(build, module.path)
                weight, bias = (build.keep(tensors.read(f"norm.{part}", width)) for part in ("weight", "bias"))
                layers.append(Norm(build.ops, weight, bias, 1e-5))
            case pooling_recipe.Normalize():  # an RMSNorm, but for a factor
                layers.append(Norm(build.ops, build.keep(torch.full([width], width**-0.5)), None, MIN_NORM**2 / width))
    return layers, width


def _answer_score(model: Model, true_id: int, false_id: int | None, states: Tensor) -> Tensor:
    logits = model.logits(states)
    return logits[:, true_id, None] - (0 if false_id is None else logits[:, false_id, None])


def _dense(build: Builder, module: pooling_recipe.Dense, width: int) -> DenseLayer:
    if module.in_features != width:
        raise ValueError(f"The module {module.path} takes {module.in_features} values, but it is given {width}.")
    tensors, shape = _tensors_in(build, module.path), (module.out_features, width)
    bias = tensors.read("linear.bias", module.out_features) if module.bias else None
    weight = build.pack(Matrix(tensors.read("linear.weight", *shape), bias))
    layer = DenseLayer(build.ops, weight, _activation(module.activation_function, *ACTIVATIONS))
    if module.use_residual and module.out_features == width:
        layer.shortcut = lambda x: x
    elif module.use_residual:
        layer.shortcut = DenseLayer(build.ops, build.pack(Matrix(tensors.read("residual.weight", *shape))))
    return layer


def _tensors_in(build: Builder, folder: str) -> Tensors:
    if build.dry_run:
        return BlankTensors(torch.float32)
    if build.config.load_format == "dummy":
        return build.tensors
    for name in LAYER_FILES:
        if path := build.checkpoint.file(f"{folder}/{name}"):
            return StoredTensors([path])
    raise OSError(f"{build.config.model} lacks {folder}/model.safetensors, which its modules.json needs.")


def _activation(name: str, *supported: str) -> Activation | None:
    if not name.startswith("torch.") or (short := name.rpartition(".")[2]) not in supported:
        raise ValueError(f"The activation {name[:200]!r} is not supported here. torch's {', '.join(supported)} are.")
    return ACTIVATIONS[short]


def _describe_classes(info: PoolingInfo, checkpoint: Checkpoint, recipe: Recipe) -> None:
    """As transformers' pipeline takes the logits, unless a cross-encoder's one score has an activation of its own."""
    names = checkpoint.config.get("id2label") or {} if recipe.head == "classifier" else {}
    info.labels = [str(names.get(str(index), f"LABEL_{index}")) for index in range(info.size)]
    problem = checkpoint.config.get("problem_type")
    if info.size == 1 and recipe.score_activation:
        info.activation = "sigmoid" if _activation(recipe.score_activation, "Identity", "Sigmoid") else None
    elif problem != "regression":
        info.activation = "sigmoid" if info.size == 1 or problem == "multi_label_classification" else "softmax"
