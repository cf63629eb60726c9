"""A trainer's side of the transfer of weights, over nccl_stand_in.c."""

import os
import pickle
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
from torch.distributed import TCPStore

from tercet.frontend.training.nccl import UniqueId

JOIN, ALL_REDUCE, BROADCAST = range(3)
UINT8, FLOAT32 = 1, 7


def build_stand_in(folder):
    library = folder / "libnccl_stand_in.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("nccl_stand_in.c")], check=True)
    return str(library)


def packed_chunks(tensors, buffer_bytes):
    """Padding is None until it is known not to end a chunk."""
    stream = []
    for tensor in tensors:
        stream += [None] * (-len(stream) % 16)
        stream += tensor.reshape(-1).view(torch.uint8).tolist() if tensor.numel() else []
    capacity = buffer_bytes - buffer_bytes % 16
    for start in range(0, len(stream), capacity):
        chunk = stream[start : start + capacity]
        while chunk[-1] is None:
            chunk.pop()
        yield bytes(255 if byte is None else byte for byte in chunk)


class Sender:
    def __init__(self, caller, folder, buffer_bytes, model=None):
        self.post = partial(caller.post, params={"model": model} if model else None, timeout=120)
        self.buffer_bytes = buffer_bytes
        path = folder / "group"
        os.mkfifo(path)
        listener = socket.create_server(("127.0.0.1", 0))
        address, port = listener.getsockname()
        info = {"master_address": address, "master_port": port, "rank_offset": 1, "world_size": 2, "packed": True}
        info |= {"packed_buffer_size_bytes": buffer_bytes, "packed_num_buffers": 2, "use_load_plan": False}
        with ThreadPoolExecutor(1) as thread:
            reply = thread.submit(self.post, "/init_weight_transfer_engine", json={"init_info": info})
            options = {"master_listen_fd": listener.detach(), "use_libuv": False}
            self.store = TCPStore(address, port, 2, True, timedelta(seconds=120), **options)
            unique_id = UniqueId.from_buffer_copy(bytes(path).ljust(128, b"\0"))
            self.store.set("broadcast_from/0/0", pickle.dumps(unique_id))
            self.pipe = path.open("wb")
            self.call(JOIN, 2, 0, 1)
            self.call(ALL_REDUCE, 1, FLOAT32, 0, bytes(4))
            assert reply.result().status_code == 200, reply.result().text

    def call(self, kind, count, number_type, last, data=b""):
        self.pipe.write(struct.pack("4q", kind, count, number_type, last) + data)
        self.pipe.flush()

    def send(self, tensors, is_repeat=False, dies_after=None):
        """Returns the reply of /update_weights."""
        info = {
            "names": list(tensors),
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
            "shapes": [list(tensor.shape) for tensor in tensors.values()],
        }
        if is_repeat:
            info = {name: [] for name in info}
        with ThreadPoolExecutor(1) as thread:
            reply = thread.submit(self.post, "/update_weights", json={"update_info": info})
            for chunk in list(packed_chunks(tensors.values(), self.buffer_bytes))[:dies_after]:
                self.call(BROADCAST, len(chunk), UINT8, 0, chunk)
            if dies_after is not None:
                self.pipe.close()
            return reply.result()
