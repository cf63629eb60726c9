"""What a trainer says of a transfer, in vLLM's fields, and what the server and its receiver say to each other."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_TENSOR_BYTES = 1 << 38
MAX_TENSORS = 1 << 18
Rank = Annotated[int, Meta(ge=0, le=1 << 16)]
Size = Annotated[int, Meta(ge=0, le=MAX_TENSOR_BYTES)]
TypeName = Literal["float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"]


class InitInfo(Struct, kw_only=True):
    """vLLM's other fields only tune its own loading."""

    rank_offset: Rank  # how many ranks the trainer has
    world_size: Rank
    master_address: Annotated[str, Meta(min_length=1, max_length=256)] | None = None
    master_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    nccl_unique_id_b64: Annotated[bytes, Meta(min_length=128, max_length=128)] | None = None
    packed: bool = False
    packed_buffer_size_bytes: Annotated[int, Meta(ge=16, le=MAX_TENSOR_BYTES)] = 1 << 30

    def __post_init__(self) -> None:
        has_id = self.nccl_unique_id_b64 is not None
        if (self.master_address is None, self.master_port is None) != (has_id, has_id):
            raise ValueError("give either master_address and master_port, or nccl_unique_id_b64")
        if self.rank_offset < 1 or self.world_size != self.rank_offset + 1:
            raise ValueError("the server joins as one rank after the trainer's, so world_size must be rank_offset + 1")


class UpdateInfo(Struct, kw_only=True):
    names: Annotated[list[str], Meta(max_length=MAX_TENSORS)] = []  # with none, those of the last update from `src`
    dtype_names: list[TypeName] = []
    shapes: list[Annotated[list[Size], Meta(max_length=8)]] = []
    src: Rank = 0
    packed: bool = False  # only older vLLM says it here

    def __post_init__(self) -> None:
        if self.packed:
            raise ValueError("packed belongs in init_info, so this trainer packs in an older way. Give it vLLM 0.35")
        if not len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise ValueError("names, dtype_names and shapes must be equally long")
        if any(math.prod(shape) > MAX_TENSOR_BYTES for shape in self.shapes):
            raise ValueError(f"a tensor may have at most {MAX_TENSOR_BYTES:,} values")


class JoinGroup(Struct, tag=True):
    info: InitInfo
    card: int


class ReceiveWeights(Struct, tag=True):
    info: UpdateInfo
    folder: str


class ReceiverReport(Struct):
    # After `refused` the group can still be used, as all that was sent has been received.
    state: Literal["working", "done", "refused", "failed"]
    reason: str = ""
