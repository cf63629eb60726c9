"""Nemotron Parse: a page to the model's canvas, and its output back to blocks on that page."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercet.frontend.outputs import RequestOutput

START = "</s><s>"
STANDARD_PROMPT = f"{START}<predict_bbox><predict_classes><output_markdown>"
MEAN = np.array([0.48145466, 0.4578275, 0.40821073], np.float32)
DEVIATION = np.array([0.26862954, 0.26130258, 0.27577711], np.float32)
CORNER = r"<x_(\d+(?:\.\d+)?)><y_(\d+(?:\.\d+)?)>"
BLOCK = re.compile(rf"{CORNER}((?:(?!<x_\d).)*){CORNER}<class_([^<>]+)>", re.DOTALL)
MARKERS = re.compile(r"<tbc>|\\<\|unk\|\\>|\\unknown")  # "to be continued", and what it could not read

Size = tuple[int, int]  # width, height


@dataclass(slots=True)
class DocumentBlock:
    """A part of a page."""

    kind: str  # the model's class, such as Title, Text or Table
    box: tuple[float, float, float, float]  # left, top, right, bottom, in the page's pixels
    text: str  # Markdown, with tables and formulas in LaTeX


def complete_prompt(text: str) -> str:
    """A caller may leave out the tokens that begin every prompt. An empty one stays empty."""
    text = text.strip()
    if not text:
        return ""
    return START + text.removeprefix("</s>").removeprefix("<s>")


def document_blocks(result: RequestOutput, index: int = 0) -> list[DocumentBlock]:
    """The blocks in one of a Nemotron Parse result's outputs, in reading order. One that was cut off is left out."""
    page, canvas = result.image_size, result.model_image_size
    if page is None or canvas is None:
        raise ValueError("This result's request had no image.")
    size, corner = placement(page, canvas)

    def on_page(fraction: str, axis: int) -> float:
        position = (float(fraction) * canvas[axis] - corner[axis]) * page[axis] / size[axis]
        return round(min(max(position, 0.0), float(page[axis])), 1)

    blocks = []
    for x0, y0, text, x1, y1, kind in BLOCK.findall(result.outputs[index].text):
        box = on_page(x0, 0), on_page(y0, 1), on_page(x1, 0), on_page(y1, 1)
        blocks.append(DocumentBlock(kind, box, MARKERS.sub("", text).strip()))
    return blocks


def placement(page: Size, canvas: Size) -> tuple[Size, Size]:
    """A page's size on the canvas and its top left corner there. It is shrunk to fit, never enlarged, and centred."""
    width, height = page
    ratio = width / height
    if height > canvas[1]:
        width, height = max(1, int(canvas[1] * ratio)), canvas[1]
    if width > canvas[0]:
        width, height = canvas[0], max(1, int(canvas[0] / ratio))
    return (width, height), ((canvas[0] - width) // 2, (canvas[1] - height) // 2)


def pixels(page: NDArray[np.uint8], canvas: Size) -> NDArray[np.float32]:
    """From [height, width, 3] to the canvas's [3, height, width], normalised."""
    (width, height), (left, top) = placement((page.shape[1], page.shape[0]), canvas)
    sheet = np.full((3, canvas[1], canvas[0]), 255, "<f4")
    sheet[:, top : top + height, left : left + width] = shrink(page, (width, height)).transpose(2, 0, 1)
    sheet /= 255
    sheet -= MEAN[:, None, None]
    sheet /= DEVIATION[:, None, None]
    return sheet


def shrink(image: NDArray[np.uint8], size: Size) -> NDArray[np.uint8]:
    """OpenCV's INTER_LINEAR, which the model was trained on: no antialiasing, and weights of 11 bits."""

    def taps(old: int, new: int) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        centres = ((np.arange(new) + 0.5) * (old / new) - 0.5).astype(np.float32)
        first = np.floor(centres)
        shares = 1 - (centres - first), centres - first
        return [
            (np.minimum(first.astype(np.intp) + step, old - 1), np.rint(share * 2048).astype(np.int32))
            for step, share in enumerate(shares)
        ]

    total = np.full((size[1], size[0], 3), 2, np.int32)
    for rows, down in taps(image.shape[0], size[1]):
        picked = image[rows]
        line = sum(picked.take(columns, axis=1) * across[:, None] for columns, across in taps(image.shape[1], size[0]))
        total += (line >> 4) * down[:, None, None] >> 16
    return (total >> 2).astype(np.uint8)
