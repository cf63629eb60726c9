"""Every request gets a seed, so that its sampling can be replayed."""

import random

from msgspec.structs import replace

from tercet.core.protocol.params import TokenParams


class SeedSource:
    """A core has one.

    So has a frontend that moves requests between cores, since a seed must outlive its core.
    """

    def __init__(self, seed: int | None) -> None:
        self._random = random.Random(seed)

    def seeded(self, params: TokenParams) -> TokenParams:
        if params.seed is not None:
            return params
        return replace(params, seed=self._random.getrandbits(63))
