"""Joining the group that vLLM's trainer side opens. It is bare NCCL, which a process group of torch's cannot join.

Rank 0 hosts a TCP store, and puts the group's id there as a pickle. All ranks then make one all-reduce of one float.
"""

import contextlib
import ctypes
import os
import pickletools
from datetime import timedelta

import torch
from torch import Tensor
from torch.distributed import TCPStore  # type: ignore[attr-defined]

ID_BYTES = 128
ID_KEY = "broadcast_from/0/0"
MAX_PICKLE_BYTES = 4096
STORE_SECONDS = 300
LIBRARY_VARIABLES = ("TERCET_NCCL_LIBRARY", "VLLM_NCCL_SO_PATH")
SUM = 0  # this and the next are from nccl.h
TYPES = {
    torch.int8: 0,
    torch.uint8: 1,
    torch.int32: 2,
    torch.int64: 4,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 8,
    torch.bfloat16: 9,
}


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * ID_BYTES)]


def id_in_pickle(data: bytes) -> bytes:
    """The pickle is only listed, and never run. The id is its one string of 128 bytes."""
    found = []
    if len(data) <= MAX_PICKLE_BYTES:
        with contextlib.suppress(ValueError):
            found = [value for _, value, _ in pickletools.genops(data) if isinstance(value, bytes)]
    if len(found) != 1 or len(found[0]) != ID_BYTES:
        raise ValueError(f"The trainer's store holds no NCCL id under {ID_KEY}.")
    return found[0]


def id_from_store(address: str, port: int, world_size: int) -> bytes:
    """The trainer waits until `world_size` ranks have come to its store."""
    store = TCPStore(address, port, world_size, False, timedelta(seconds=STORE_SECONDS), use_libuv=False)
    return id_in_pickle(store.get(ID_KEY))


class Communicator:
    """It lasts as long as its process, which is the one sure way to leave a group whose trainer has died."""

    def __init__(self, card: int) -> None:
        named = next(filter(None, map(os.environ.get, LIBRARY_VARIABLES)), None)
        self.device = torch.device("cpu")  # only a library that was named may be given host memory
        if torch.cuda.is_available():
            self.device = torch.device("cuda", card)
            torch.cuda.set_device(self.device)
        elif named is None:
            raise ValueError("NCCL needs a GPU, and the server's machine has none.")
        self._library = ctypes.CDLL(named or ("librccl.so.1" if torch.version.hip else "libnccl.so.2"))
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._handle = ctypes.c_void_p()

    def join(self, unique_id: bytes, rank: int, world_size: int) -> None:
        group = UniqueId.from_buffer_copy(unique_id)
        self._check(self._library.ncclCommInitRank(ctypes.byref(self._handle), world_size, group, rank))
        self._run("ncclAllReduce", torch.zeros(1, device=self.device), SUM)

    def receive(self, tensor: Tensor, source: int) -> None:
        """One broadcast, whose count and type must be those that the sender gives."""
        self._run("ncclBroadcast", tensor, source)

    def _run(self, collective: str, tensor: Tensor, operation_or_root: int) -> None:
        """In place, and to its end."""
        stream = torch.cuda.current_stream() if tensor.is_cuda else None
        data = ctypes.c_void_p(tensor.data_ptr())
        count = ctypes.c_size_t(tensor.numel())
        queue = ctypes.c_void_p(None if stream is None else stream.cuda_stream)
        call = getattr(self._library, collective)
        self._check(call(data, data, count, TYPES[tensor.dtype], operation_or_root, self._handle, queue))
        if stream is not None:
            stream.synchronize()

    def _check(self, result: int) -> None:
        if result:
            reason = self._library.ncclGetErrorString(result).decode(errors="replace")
            raise RuntimeError(f"NCCL failed: {reason}. With NCCL_DEBUG=WARN, the server's log says more.")
