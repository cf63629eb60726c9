"""Which image embeddings the workers hold."""

from collections import OrderedDict

from tercet.core.protocol.steps import Step
from tercet.core.requests.jobs import PromptImage


class ImageCache:
    """Mirrors the image embeddings that the workers keep between the chunks of a prompt, and between requests."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity  # in tokens
        self._held = 0
        self._tokens: OrderedDict[bytes, int] = OrderedDict()  # by digest, least recently used first

    def __contains__(self, image: PromptImage) -> bool:
        return image.digest in self._tokens

    def has_room(self, image: PromptImage, step: Step) -> bool:
        """Whether it fits beside those that the step already uses."""
        in_use = {splice.digest for splice in step.splices}
        return image.tokens + sum(self._tokens[digest] for digest in in_use) <= self._capacity

    def use(self, image: PromptImage, step: Step) -> None:
        self._held += image.tokens - self._tokens.pop(image.digest, 0)
        self._tokens[image.digest] = image.tokens
        while self._held > self._capacity:
            digest, tokens = self._tokens.popitem(last=False)
            self._held -= tokens
            step.dropped_images.append(digest)

    def forget(self) -> None:
        self._held = 0
        self._tokens.clear()
