"""What an engine has loaded.

The core keeps it, so that every later worker arrives at the same model.
"""

from msgspec import Struct


class Provenance(Struct, frozen=True):
    # The commit that was used of each repository on the hub, by "name@revision". Later workers keep
    # to these.
    commits: dict[str, str] = {}
    # Of each part that a worker has loaded, by the words that name the part in a message.
    digests: dict[str, str] = {}

    def difference(self, other: "Provenance") -> str | None:
        """A part that both have, and that is not the same in them."""
        for part, digest in self.digests.items():
            if other.digests.get(part, digest) != digest:
                return part
        return None

    def __or__(self, other: "Provenance") -> "Provenance":
        return Provenance(self.commits | other.commits, self.digests | other.digests)
