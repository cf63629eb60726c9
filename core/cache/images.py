"""Which image embeddings the workers hold."""

from collections import OrderedDict

from tercet.core.protocol.capacity import image_cache_capacity
from tercet.core.protocol.steps import Step
from tercet.core.requests.jobs import Image


class ImageCache:
    """Mirrors the image embeddings that the workers keep between the chunks of a prompt, and between requests."""

    def __init__(self, image_tokens: int, budget: int, max_rows: int) -> None:
        self.image_tokens = image_tokens
        self._capacity = image_cache_capacity(image_tokens, budget, max_rows)
        self.digests: OrderedDict[bytes, None] = OrderedDict()

    def use(self, image: Image, step: Step) -> None:
        self.digests[image.digest] = None
        self.digests.move_to_end(image.digest)
        if len(self.digests) > self._capacity:
            step.dropped_images.append(self.digests.popitem(last=False)[0])
