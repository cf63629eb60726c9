"""A document's page to a picture."""

import contextlib
from collections.abc import Callable, Iterator

from PIL import Image

from tercet.frontend.inputs.documents import DocumentPage, open_file
from tercet.frontend.inputs.images.containers import open_tiff_page
from tercet.frontend.inputs.images.decoding import DECODING_MEMORY, Picture, named_errors, open_image
from tercet.frontend.inputs.pdf import draw_page


@contextlib.contextmanager
def open_page(page: DocumentPage, scale_for: Callable[[float, float], float], max_pixels: int) -> Iterator[Picture]:
    """`scale_for` takes a PDF page's width and height in points, and gives the pixels for each point."""
    if page.directory is None:
        image = _render(page, scale_for)
    else:
        with open_file(page.document) as file, named_errors():
            image = _scan(open_tiff_page(file, page.directory), max_pixels)
    with open_image(image, max_pixels, allow_paths=False) as picture:
        del image
        yield picture


def _render(page: DocumentPage, scale_for: Callable[[float, float], float]) -> Image.Image:
    with open_file(page.document) as file:
        return Image.fromarray(draw_page(page.document, file, page.number, scale_for))


def _scan(image: Image.Image, max_pixels: int) -> Image.Image:
    """A fax in standard mode has pixels that are twice as high as wide."""
    across, down = image.info.get("dpi") or (1, 1)
    with DECODING_MEMORY.reserve((picture := Picture(image, max_pixels)).num_bytes):
        scan = Image.fromarray(picture.decode())
    if 1.5 * down < across < 2.5 * down and scan.size == picture.size and 2 * scan.width * scan.height <= max_pixels:
        return scan.resize((scan.width, round(scan.height * across / down)), Image.Resampling.NEAREST)
    return scan
