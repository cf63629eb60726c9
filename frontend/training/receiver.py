"""The process that receives a trainer's broadcasts, and writes them to the files that workers load.

Every update goes through files, since a restarted worker needs them. So the workers need not be in the trainer's group,
and one rank serves any parallel layout. It is a process of its own because a broadcast whose sender has died never
returns: the server then kills it, and the engine serves on.
"""

import os
import socket
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from tercet.checkpoints.snapshots import write_tensors
from tercet.core.transport.processes import when_parent_ends
from tercet.frontend.training.nccl import Communicator, id_from_store
from tercet.frontend.training.packing import TensorSpec, unpacked
from tercet.frontend.training.transfer_info import JoinGroup, ReceiverReport, ReceiveWeights


class Receiver:
    def __init__(self, command: JoinGroup, note_progress: Callable[[], None]) -> None:
        self._info = info = command.info
        self._note_progress = note_progress
        unique_id = info.nccl_unique_id_b64
        self._group = Communicator(command.card)
        if unique_id is None:
            assert info.master_address is not None and info.master_port is not None
            unique_id = id_from_store(info.master_address, info.master_port, info.world_size)
        self._group.join(unique_id, info.rank_offset, info.world_size)

    def receive(self, command: ReceiveWeights) -> ReceiverReport:
        info = command.info
        types = [getattr(torch, name) for name in info.dtype_names]
        specs = list(map(TensorSpec, info.names, types, info.shapes))
        tensors = self._packed(specs, info.src) if self._info.packed else self._one_by_one(specs, info.src)
        pairs = zip(info.names, tensors, strict=True)
        report = ReceiverReport("done")
        try:
            write_tensors(pairs, Path(command.folder))
        except (ValueError, OSError) as error:
            report = ReceiverReport("refused", str(error))
            for _ in pairs:  # or the trainer would wait for ever, and never read the reason
                pass
        if self._group.device.type == "cuda":
            torch.cuda.empty_cache()
        return report

    def _packed(self, specs: list[TensorSpec], source: int) -> Iterator[Tensor]:
        buffer = torch.empty(0, dtype=torch.uint8, device=self._group.device)

        def next_chunk(num_bytes: int) -> Tensor:
            return self._received(buffer.resize_(num_bytes), source)

        return unpacked(specs, self._info.packed_buffer_size_bytes, next_chunk)

    def _one_by_one(self, specs: list[TensorSpec], source: int) -> Iterator[Tensor]:
        for spec in specs:
            yield self._received(torch.empty(spec.shape, dtype=spec.dtype, device=self._group.device), source)

    def _received(self, tensor: Tensor, source: int) -> Tensor:
        self._group.receive(tensor, source)
        self._note_progress()
        return tensor


def serve(channel: socket.socket) -> None:
    """Commands and reports are lines of JSON. The first command joins the group."""

    def send(report: ReceiverReport) -> None:
        channel.sendall(msgspec.json.encode(report) + b"\n")

    lines = channel.makefile("rb")
    try:
        join = msgspec.json.decode(lines.readline(), type=JoinGroup)
        receiver = Receiver(join, lambda: send(ReceiverReport("working")))
        send(ReceiverReport("done"))
        for line in lines:
            send(receiver.receive(msgspec.json.decode(line, type=ReceiveWeights)))
    except Exception as error:  # of whatever kind, the trainer should hear it
        send(ReceiverReport("failed", str(error).partition("\n")[0] or type(error).__name__))


if __name__ == "__main__":
    when_parent_ends(lambda: os._exit(0))
    serve(socket.socket(fileno=int(sys.argv[1])))
