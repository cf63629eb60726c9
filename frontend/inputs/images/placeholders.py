"""What stands for a picture in a prompt: one marker as it is written, and its family's tokens as the model reads it."""

from functools import cached_property

from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import EngineInfo
from tercet.frontend.inputs.images.processor import Tiles
from tercet.frontend.inputs.tokenizer import TextEncoder

MARKERS = {"gemma3": "<start_of_image>"}  # by model type, where that is not the image token


class Placeholders:
    def __init__(self, info: EngineInfo, text: TextEncoder) -> None:
        assert info.image_token_id is not None
        self._info, self._text, self.token_id = info, text, info.image_token_id

    @cached_property
    def token(self) -> str:
        """The image token, whose embedding gives way to a part of an image."""
        return str(self._text.tokenizer.convert_ids_to_tokens(self.token_id))

    @property
    def marker(self) -> str:
        """What a chat template or a caller writes where a picture goes."""
        return MARKERS.get(self._info.model_type) or self.token

    def count(self, images: list[Tiles]) -> int:
        """The image tokens that these pictures take."""
        return sum(len(image.pixels) * rows * length for image in images for rows, length in [self._rows(image)])

    def widen(self, text: str | list[int], images: list[Tiles]) -> str | list[int]:
        """Replace each marker with its picture's tokens, unless the prompt has them already."""
        tokens = text.count(self.token) if isinstance(text, str) else text.count(self.token_id)
        if tokens == self.count(images) and (tokens > len(images) or not images):
            return text
        if isinstance(text, str):
            markers = text.count(self.marker)
        else:
            markers = text.count(marker_id := self._text.tokenizer.convert_tokens_to_ids(self.marker))
        if markers != len(images):
            raise InvalidRequestError(
                f"The prompt has {len(images)} images and {markers} of {self.marker}, which marks where each goes."
            )
        if tokens and self.marker != self.token:
            raise InvalidRequestError(f"The prompt holds {self.token}, which may only stand for a part of an image.")
        placeholders = map(self._placeholder, images)
        if isinstance(text, str):  # before it is tokenised, as a placeholder's line breaks may join the text's
            first, *rest = text.split(self.marker)
            return first + "".join(next(placeholders) + part for part in rest)
        return [new for old in text for new in (self._text.encode(next(placeholders)) if old == marker_id else [old])]

    def _placeholder(self, image: Tiles) -> str:
        rows, length = self._rows(image)
        row = self.token * length
        if image.cuts is not None:
            return _idefics3(row, *image.cuts)
        if self._info.model_type == "gemma3":
            return _gemma3(row, len(image.pixels) - 1)
        if self._info.model_type == "mistral3":
            return "[IMG_BREAK]".join([row] * rows) + "[IMG_END]"
        return row * rows

    def _rows(self, image: Tiles) -> tuple[int, int]:
        """The rows of a tile's grid, and the tokens in each."""
        if not self._info.max_image_tokens:
            return 1, self._info.image_tokens
        assert self._info.image_shape is not None
        _, cell_height, cell_width = self._info.image_shape
        return image.size[0] // cell_height, image.size[1] // cell_width * self._info.image_tokens


def _idefics3(tile: str, rows: int, columns: int) -> str:
    edge = "<fake_token_around_image>"
    lines = [
        "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
        for row in range(rows)
    ]
    grid = "".join(lines) + "\n" if lines else ""
    return f"{grid}{edge}<global-img>{tile}{edge}"


def _gemma3(tile: str, num_crops: int) -> str:
    """Crops come with do_pan_and_scan, in the words that the model was trained on."""
    whole = f"\n\n<start_of_image>{tile}<end_of_image>\n\n"
    crops = " ".join([whole] * num_crops)
    return (
        f"Here is the original image {whole} and here are some crops to help you see better {crops}" if crops else whole
    )
