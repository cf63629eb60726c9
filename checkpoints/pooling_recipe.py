"""How a checkpoint turns a text into a vector: by its architecture, and by the files of sentence-transformers."""

import json
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from tercet.checkpoints.files import WEIGHT_FILES, file_names
from tercet.core.config import Count
from tercet.core.protocol.messages import PoolingInfo
from tercet.core.wording import describe

T = TypeVar("T")
Json = dict[str, Any]
FindFile = Callable[[str], Path | None]
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

ENCODER_TYPES = ("bert", "camembert", "distilbert", "mpnet", "nomic_bert", "roberta", "xlm-roberta")
# Older folders have a flag for each mode. The results of several stand in this order.
MODE_FLAGS: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
SUPPORTED_MODULES = (
    "a Transformer in the folder itself, and then Pooling, Dense, LayerNorm and Normalize, or LogitScore"
)


class Module(Struct):
    """An entry of modules.json."""

    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The packages of these classes differ between releases."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class Dense(Struct):
    path: str
    in_features: Count
    out_features: Count
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    use_residual: bool = False
    module_input_name: Literal["sentence_embedding", "scores"] = "sentence_embedding"


class LayerNorm(Struct):
    path: str


class Normalize(Struct):
    pass


class LogitScore(Struct):
    true_token_id: int
    false_token_id: int | None = None


class TransformerSettings(Struct):
    max_seq_length: Count | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Json] = {}
    processing_kwargs: dict[str, Json] = {}


class ModelSettings(Struct):
    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    similarity_fn_name: Literal["cosine", "dot", "euclidean", "manhattan"] | None = None
    truncate_dim: Count | None = None
    activation_fn: str | None = None


class GGUFPooling(Struct):
    """What a GGUF file's keys say: a mode for an embedding, or else the rows of a reranker's head."""

    mode: Mode | None = None
    num_labels: int = 0
    pair_template: str | None = None


class TokenClassifier(Struct):
    """vLLM's settings that make a classifier of a model's logits for a few tokens."""

    classifier_from_token: Annotated[list[str], Meta(min_length=1)]
    method: Literal["from_2_way_softmax", "no_post_processing"] | None = None


class Recipe(Struct, kw_only=True):
    """`head` makes a vector of the final states, and `layers` follow it."""

    head: Literal["pooling", "classifier", "logits"]
    info: PoolingInfo  # but for what only the model knows: the size, the labels and the activation of a classifier
    modes: list[Mode] = []  # of pooling
    answers: LogitScore | None = None  # the tokens whose logits give a score
    label_token_ids: list[int] = []  # or those whose logits are the labels'
    num_labels: int | None = None  # of a classifier, if its config does not say
    contrasts: bool = False  # the result is a classifier's first logit less its second
    layers: list[Dense | LayerNorm | Normalize] = []
    max_length: int | None = None  # of a text in tokens, which may be less than the model has positions for
    score_activation: str | None = None  # the class in torch that a cross-encoder names


def is_encoder(config: Json) -> bool:
    return config.get("model_type") in ENCODER_TYPES and not config.get("is_decoder")


def only_listed(file: FindFile, model: str, revision: str | None, config: Json) -> FindFile:
    """Asks the hub only for files that it lists, as a mirror's answer for a missing one looks like a failure."""
    names = file_names(model, revision, enough=WEIGHT_FILES)
    if is_encoder(config) or "modules.json" in names:  # another library may have cached only some of them
        names = file_names(model, revision)
        if set(names).isdisjoint(WEIGHT_FILES):  # neither the hub nor the cache knows, so let `file` say why
            return file
    return lambda name: file(name) if name in names else None


def read_recipe(config: Json, file: FindFile, convert: str, vocabulary: Callable[[], dict[str, int]]) -> Recipe | None:
    """None for a model that generates. What cannot be honoured raises ValueError."""
    if convert == "none" and not is_encoder(config):
        return None
    if config.get("classifier_from_token") and convert != "embed":
        return _token_recipe(_converted(config, TokenClassifier, "config"), vocabulary())
    stored = _converted(config.get("gguf_pooling", {}), GGUFPooling, "config")
    if stored.mode or (stored.num_labels and convert != "embed"):
        return _gguf_recipe(stored)
    classifies = any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())
    modules = _read(file, "modules.json", list[Module], [])
    if not (modules or classifies or is_encoder(config) or convert == "embed"):
        return None

    recipe = Recipe(head="pooling", info=PoolingInfo(task="embed", size=0))
    if modules:
        _read_modules(recipe, modules, file)
        _read_settings(recipe, file)
    if not recipe.modes and recipe.head == "pooling" and classifies:
        recipe.head, recipe.info.task = "classifier", "classify"
    if convert == "embed" and recipe.info.task != "embed":
        recipe = Recipe(head="pooling", info=PoolingInfo(task="embed", size=0))
    if not recipe.modes and recipe.head == "pooling":
        # An encoder as sentence-transformers takes it, and a decoder as vLLM does.
        recipe.modes = ["mean" if is_encoder(config) else "lasttoken"]
        recipe.info.activation = None if is_encoder(config) else "normalize"
    named = config.get("sentence_transformers", {}).get("activation_fn")
    recipe.score_activation = recipe.score_activation or named or config.get("sbert_ce_default_activation_function")
    if recipe.max_length is None and (limit := _read(file, "tokenizer_config.json", Json, {}).get("model_max_length")):
        recipe.max_length = int(limit)
    return recipe


def _gguf_recipe(stored: GGUFPooling) -> Recipe:
    """As llama.cpp's server, which normalises an embedding, and scores by the first label's probability."""
    if stored.mode:
        return Recipe(
            head="pooling", modes=[stored.mode], info=PoolingInfo(task="embed", size=0, activation="normalize")
        )
    info = PoolingInfo(task="classify", size=0)
    if stored.pair_template:
        info.message_format, info.template_options = "flat", {"chat_template": stored.pair_template}
    return Recipe(head="classifier", info=info, num_labels=stored.num_labels, contrasts=stored.num_labels == 2)


def _token_recipe(settings: TokenClassifier, vocabulary: dict[str, int]) -> Recipe:
    tokens = settings.classifier_from_token
    if unknown := [token for token in tokens if token not in vocabulary]:
        raise ValueError(f"classifier_from_token names {unknown[0][:200]!r}, which is not a token of this model.")
    ids = [vocabulary[token] for token in tokens]
    info = PoolingInfo(task="classify", size=0)
    if settings.method == "no_post_processing" or (settings.method is None and len(ids) != 2):
        return Recipe(head="logits", info=info, label_token_ids=ids)
    if len(ids) != 2:
        raise ValueError("from_2_way_softmax needs two tokens in classifier_from_token: that for no, and that for yes.")
    return Recipe(head="logits", info=info, answers=LogitScore(true_token_id=ids[1], false_token_id=ids[0]))


def _read_modules(recipe: Recipe, modules: list[Module], file: FindFile) -> None:
    for place, module in enumerate(module for module in modules if module.kind != "Dropout"):
        if (path := PurePosixPath(module.path)).is_absolute() or ".." in path.parts:
            raise ValueError(f"The modules.json of this model names a path outside its folder: {module.path[:200]!r}.")
        name = str(path / "config.json")
        match module.kind, place:
            case "Transformer", 0 if not path.parts:
                pass
            case "Pooling", 1:
                settings = _read(file, name, Json)
                modes = settings.get("pooling_mode") or [MODE_FLAGS[flag] for flag in MODE_FLAGS if settings.get(flag)]
                recipe.modes = _converted([modes] if isinstance(modes, str) else modes or ["mean"], list[Mode], name)
                recipe.info.pools_prompt = bool(settings.get("include_prompt", True))
            case "LogitScore", 1:
                recipe.head, recipe.answers, recipe.info.task = "logits", _read(file, name, LogitScore), "classify"
            case "Dense", _ if recipe.modes:
                recipe.layers.append(_converted(_read(file, name, Json) | {"path": module.path}, Dense, name))
            case "LayerNorm", _ if recipe.modes:
                recipe.layers.append(LayerNorm(module.path))
            case "Normalize", _ if recipe.modes:
                recipe.layers.append(Normalize())
            case _:
                raise ValueError(
                    f"The modules.json of this model has {module.kind[:200]!r} where it is not supported. "
                    f"Tercet runs {SUPPORTED_MODULES}."
                )


def _read_settings(recipe: Recipe, file: FindFile) -> None:
    info = recipe.info
    model = _read(file, "config_sentence_transformers.json", ModelSettings, ModelSettings())
    info.prompts = {name: text or "" for name, text in model.prompts.items()}
    info.default_prompt_name, info.dimensions = model.default_prompt_name, model.truncate_dim
    info.similarity, recipe.score_activation = model.similarity_fn_name or "cosine", model.activation_fn
    if model.model_type == "CrossEncoder":
        info.task = "classify"
    elif recipe.layers[-1:] == [Normalize()]:  # a request may cut the vector first, or want it as it is
        info.activation, recipe.layers = "normalize", recipe.layers[:-1]

    transformer = _read(file, "sentence_bert_config.json", TransformerSettings, TransformerSettings())
    options = dict(transformer.processing_kwargs)
    recipe.max_length = options.get("text", {}).get("max_length") or transformer.max_seq_length
    info.lower_case, info.template_options = transformer.do_lower_case, options.get("chat_template", {})
    if "message" in transformer.modality_config:
        info.message_format = "flat" if transformer.modality_config["message"].get("format") == "flat" else "structured"


def _read(file: FindFile, name: str, kind: type[T], default: T | None = None) -> T:
    if (path := file(name)) is None:
        if default is None:
            raise OSError(f"This model lacks {name}, which its modules.json needs.")
        return default
    try:
        return _converted(json.loads(path.read_bytes()), kind, name)
    except (json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None


def _converted(value: Any, kind: type[T], name: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"The {name} of this model is wrong or not supported: {describe(error)}") from None
