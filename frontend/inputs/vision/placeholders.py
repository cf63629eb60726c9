"""What stands for a picture in a prompt: one marker as it is written, and its family's tokens as the model reads it."""

import math
from functools import cached_property

from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import EngineInfo
from tercet.frontend.inputs.tokenizer import TextEncoder
from tercet.frontend.inputs.vision.families import TokenGrid, family_of
from tercet.frontend.inputs.vision.processor import Tiles


class Placeholders:
    def __init__(self, info: EngineInfo, text: TextEncoder) -> None:
        assert info.image_token_id is not None
        self.token_id = info.image_token_id
        self._info = info
        self._text = text
        self._family = family_of(info.model_type)

    @cached_property
    def token(self) -> str:
        """The image token, whose embedding gives way to a part of an image."""
        return str(self._text.tokenizer.convert_ids_to_tokens(self.token_id))

    @property
    def marker(self) -> str:
        """What a chat template or a caller writes where a picture goes."""
        return self._family.marker or self.token

    def count(self, images: list[Tiles]) -> int:
        """The image tokens that these pictures take."""
        return sum(len(image.pixels) * math.prod(self._rows(image)) for image in images)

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
        widened = []
        for token_id in text:
            if token_id == marker_id:
                widened += self._text.encode(next(placeholders))
            else:
                widened.append(token_id)
        return widened

    def _placeholder(self, image: Tiles) -> str:
        rows, length = self._rows(image)
        return self._family.tokens(TokenGrid(self.token * length, rows, len(image.pixels), image.cuts))

    def _rows(self, image: Tiles) -> tuple[int, int]:
        """The rows of a tile's grid, and the tokens in each."""
        if not self._info.max_image_tokens:
            return 1, self._info.image_tokens
        assert self._info.image_shape is not None
        _, cell_height, cell_width = self._info.image_shape
        return image.size[0] // cell_height, image.size[1] // cell_width * self._info.image_tokens
