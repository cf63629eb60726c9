"""What an engine has loaded.

The core keeps it, so that every later worker arrives at the same model.
"""

from msgspec import Struct
from msgspec.structs import replace

from tercet.core.protocol.controls import WeightVersion

UPDATE = "the updated weights"  # a key of `digests`
# Where dtype="auto" comes out differently on machines that work together, all take the first of these that one has.
DTYPES_BY_CAUTION = ("float32", "float16", "bfloat16")


class Provenance(Struct, frozen=True):
    # The commit that was used of each repository on the hub, by "name@revision". Later workers keep
    # to these.
    commits: dict[str, str] = {}
    # Of each part that a worker has loaded, by the words that name the part in a message.
    digests: dict[str, str] = {}
    weights: WeightVersion | None = None  # the last that took the place of the checkpoint's
    dtype: str | None = None  # which later workers take, even where "auto" would give them another

    def difference(self, other: "Provenance") -> str | None:
        """A part that both have, and that is not the same in them."""
        for part, digest in self.digests.items():
            if other.digests.get(part, digest) != digest:
                return part
        return None

    def with_weights(self, weights: WeightVersion) -> "Provenance":
        """A worker that has loaded any others then differs from it."""
        return replace(self, digests=self.digests | {UPDATE: weights.digest}, weights=weights)

    def __or__(self, other: "Provenance") -> "Provenance":
        commits = self.commits | other.commits
        return Provenance(commits, self.digests | other.digests, self.weights, self.dtype or other.dtype)
