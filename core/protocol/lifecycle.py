"""What a core and the process that started it say to each other."""

from msgspec import Struct

from tercet.core.config import EngineConfig
from tercet.core.protocol.provenance import Provenance

GAVE_UP = 3  # the exit status of a core that ended because its workers cannot run


class CoreArguments(Struct):
    """What a core's process is started with."""

    config: EngineConfig
    folder: str  # for its sockets
    replica: int
    adapter_store: str | None
    provenance: Provenance


class CoreReport(Struct):
    """A line that a core writes to its parent: once when it is ready, and once when it ends."""

    provenance: Provenance | None = None  # if it is ready
    cause: str = ""  # of its end
    checkpoint_changed: bool = False
