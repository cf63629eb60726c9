"""What an engine has loaded.

The core keeps it, so that every later worker arrives at the same model.
"""

from msgspec import Struct

from tercet.core.protocol.controls import WeightVersion

UPDATE = "the updated weights"  # a key of `digests`


class Provenance(Struct, frozen=True):
    # The commit that was used of each repository on the hub, by "name@revision". Later workers keep
    # to these.
    commits: dict[str, str] = {}
    # Of each part that a worker has loaded, by the words that name the part in a message.
    digests: dict[str, str] = {}
    weights: WeightVersion | None = None  # the last that took the place of the checkpoint's

    def difference(self, other: "Provenance") -> str | None:
        """A part that both have, and that is not the same in them."""
        for part, digest in self.digests.items():
            if other.digests.get(part, digest) != digest:
                return part
        return None

    def with_weights(self, weights: WeightVersion) -> "Provenance":
        """A worker that has loaded any others then differs from it."""
        return Provenance(self.commits, self.digests | {UPDATE: weights.digest}, weights)

    def __or__(self, other: "Provenance") -> "Provenance":
        return Provenance(self.commits | other.commits, self.digests | other.digests, self.weights)
