"""How each family's pictures and prompts differ from the usual. A family that does not differ needs no row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tercet.frontend.inputs.vision import nemotron_parse
from tercet.frontend.outputs import RequestOutput

Size = tuple[int, int]  # width, height


class TokenGrid(NamedTuple):
    """The image tokens of one picture."""

    row: str  # the image token, once for each place in a row of a tile
    num_rows: int  # in a tile
    num_tiles: int
    cuts: tuple[int, int] | None  # the rows and columns of the tiles that are parts of the picture


def _plain_tokens(grid: TokenGrid) -> str:
    return grid.row * grid.num_rows


def _idefics3_tokens(grid: TokenGrid) -> str:
    """The parts come first, line by line, and then the whole."""
    edge = "<fake_token_around_image>"
    rows, columns = grid.cuts or (0, 0)
    text = ""
    for row in range(1, rows + 1):
        for column in range(1, columns + 1):
            text += f"{edge}<row_{row}_col_{column}>{grid.row}"
        text += "\n"
    if text:
        text += "\n"
    return f"{text}{edge}<global-img>{grid.row}{edge}"


def _gemma3_tokens(grid: TokenGrid) -> str:
    """Crops come with do_pan_and_scan, in the words that the model was trained on."""
    whole = f"\n\n<start_of_image>{grid.row}<end_of_image>\n\n"
    if grid.num_tiles == 1:
        return whole
    crops = " ".join([whole] * (grid.num_tiles - 1))
    return f"Here is the original image {whole} and here are some crops to help you see better {crops}"


def _gemma4_tokens(grid: TokenGrid) -> str:
    return f"<|image>{_plain_tokens(grid)}<image|>"


def _mistral3_tokens(grid: TokenGrid) -> str:
    return "[IMG_BREAK]".join([grid.row] * grid.num_rows) + "[IMG_END]"


@dataclass(frozen=True)
class VisionFamily:
    # The prompt.
    marker: str | None = None  # what a template writes for a picture, if that is not the image token
    tokens: Callable[[TokenGrid], str] = _plain_tokens  # what the marker is widened to
    complete_prompt: Callable[[str], str] | None = None  # for a decoder's prompt as a caller writes it
    standard_prompt: str = ""  # the usual one, for a model whose prompt names its task

    # The pixels. Without `pixels`, the checkpoint's own image processor makes them.
    pixels: Callable[[NDArray[np.uint8], Size], NDArray[np.float32]] | None = None  # for a page and the canvas
    processor_type: str | None = None  # in place of the checkpoint's, with the same settings
    cell_option: str | None = None  # the processor's argument that takes the side of a token's cell
    limits_sides: bool = False  # with images of any size, its `longest_edge` is a side and not an area

    # The output.
    blocks: Callable[[RequestOutput, int], list[Any]] | None = None  # the parts of a page, for a batch's record


USUAL = VisionFamily()
FAMILIES = {  # by model type
    "gemma3": VisionFamily(marker="<start_of_image>", tokens=_gemma3_tokens),
    "gemma4": VisionFamily(tokens=_gemma4_tokens),
    # Its own processor exists only on torchvision, and differs only in the order in which it lists the pixels.
    "gemma4_unified": VisionFamily(tokens=_gemma4_tokens, processor_type="Gemma4ImageProcessor"),
    "idefics3": VisionFamily(tokens=_idefics3_tokens),
    "mistral3": VisionFamily(tokens=_mistral3_tokens, cell_option="patch_size", limits_sides=True),
    "nemotron_parse": VisionFamily(
        complete_prompt=nemotron_parse.complete_prompt,
        standard_prompt=nemotron_parse.STANDARD_PROMPT,
        pixels=nemotron_parse.pixels,
        blocks=nemotron_parse.document_blocks,
    ),
    "smolvlm": VisionFamily(tokens=_idefics3_tokens),
}


def family_of(model_type: str) -> VisionFamily:
    return FAMILIES.get(model_type, USUAL)
