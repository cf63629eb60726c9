"""An `mmproj` file: the vision tower and the projector with which a model in GGUF takes pictures.

The two files together are given the config and the tensors' names of the original checkpoint, so the same code runs
both. The image processor's settings, for which the original has a file of its own, are derived from the keys too.
"""

from tercet.checkpoints.gguf.file import GGUFFile
from tercet.checkpoints.gguf.keys import Config
from tercet.checkpoints.gguf.mmproj.clip import Clip
from tercet.checkpoints.gguf.mmproj.towers import TOWERS, Tower
from tercet.checkpoints.model_config import merged
from tercet.checkpoints.remote import Source

# The tower for sound, a copy of a row of the text model's table, and a norm that LLaVA does not reach.
UNUSED = ("a.", "mm.a.", "v.token_embd.img_break", "v.post_ln.")
SHARED_SETTINGS = ("dtype", "tie_word_embeddings", "pad_token_id")


def may_have_tower(architecture: str) -> bool:
    return any(architecture in tower.model_types for tower in TOWERS.values())


class Projector:
    """Refuses a file of an unknown kind, one of another model, and one with a tensor too many or too few."""

    def __init__(self, source: Source, model: GGUFFile, text: Config) -> None:
        self.file = GGUFFile([source])
        clip, architecture = Clip(self.file, model), model.get("general.architecture", str)
        tower = _tower(self.file, architecture)
        output, side = tower.output
        if (width := clip.shape(output, 2)[side]) != text["hidden_size"]:
            sizes = f"its tokens have {width:,} values, and this model's have {text['hidden_size']:,}"
            raise ValueError(f"{source} is another model's: {sizes}.")

        types = tower.model_types[architecture]
        config = {name: text[name] for name in SHARED_SETTINGS} | {
            "model_type": types.whole,
            "text_config": text | {"model_type": types.text or text["model_type"]},
            "image_token_id": _image_token_id(model, tower),
        }
        self.config = merged(config, tower.config(clip, text))
        if self.file.tensors[output].type.name == "F16" and text["dtype"] == "bfloat16":
            self.config["dtype"] = "float16"  # a tower's matrices are held in this type, if it is exact for them
        self.processor = tower.processor(clip)
        self.text_prefix = tower.text_prefix
        self.views = dict(tower.views(clip))
        self._check_tensors()

    def _check_tensors(self) -> None:
        needed, file = {source for view in self.views.values() for source in view.sources}, self.file
        if missing := needed - file.tensors.keys():
            raise ValueError(f"{file.path} lacks the tensor {min(missing)}.")
        for name in sorted(file.tensors.keys() - needed):
            if not name.startswith(UNUSED):
                raise ValueError(f"{file.path} has the tensor {name}, which this kind of tower would not use.")
            del file.tensors[name]


def _tower(file: GGUFFile, architecture: str) -> Tower:
    if file.get("general.architecture", str, None) != "clip":
        raise ValueError(f"{file.path} is not an image projector (mmproj).")
    if not file.get("clip.has_vision_encoder", bool, False):
        raise ValueError(f"{file.path} has no tower for pictures, and those for sound are not supported.")
    kind = file.get("clip.projector_type", str, "") or file.get("clip.vision.projector_type", str, "mlp")
    if kind not in TOWERS:
        raise ValueError(
            f"{file.path} has the projector {kind!r:.80}, which is not supported. These are: {', '.join(TOWERS)}."
        )
    if architecture not in TOWERS[kind].model_types:
        raise ValueError(f"{file.path} is another model's: the projector {kind!r} does not suit {architecture!r}.")
    return TOWERS[kind]


def _image_token_id(model: GGUFFile, tower: Tower) -> int:
    tokens: list[str] = model.get("tokenizer.ggml.tokens", list[str], [])
    tokens = tokens[: model.tensors["token_embd.weight"].shape[0]]
    for token in tower.image_tokens:
        if token in tokens:
            return tokens.index(token)
    raise ValueError(f"{model.path} has no token {tower.image_tokens[0]} for pictures.")
