"""The parts of the transfer of weights. tests/frontend/http/test_training.py has it whole."""

import pickle
import random
from types import SimpleNamespace

import msgspec
import pytest
import torch
from safetensors.torch import load_file

from tercet.frontend.training import nccl, receiver
from tercet.frontend.training.packing import TensorSpec, unpacked
from tercet.frontend.training.transfer_info import InitInfo, JoinGroup, ReceiveWeights, UpdateInfo
from tests.frontend.training.sender import packed_chunks


@pytest.mark.parametrize("buffer_bytes", [16, 50, 64, 1 << 30])
def test_packed_tensors_come_whole_from_chunks_of_the_senders_lengths(buffer_bytes):
    rng = random.Random(buffer_bytes)
    tensors = []
    for _ in range(60):
        shape = [rng.randrange(6) for _ in range(rng.randrange(4))]
        tensors.append(torch.randint(100, shape).to(rng.choice([torch.float32, torch.bfloat16, torch.int8])))
    chunks = packed_chunks(tensors, buffer_bytes)

    def receive(num_bytes):
        chunk = next(chunks)
        assert len(chunk) == num_bytes
        return torch.frombuffer(bytearray(chunk), dtype=torch.uint8)

    specs = [TensorSpec("", tensor.dtype, list(tensor.shape)) for tensor in tensors]
    torch.testing.assert_close(list(unpacked(specs, buffer_bytes, receive)), tensors, rtol=0, atol=0)
    assert next(chunks, None) is None


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_the_id_is_read_from_a_pickle_that_is_never_run(protocol, tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    data = bytes(range(128))
    assert nccl.id_in_pickle(pickle.dumps(nccl.UniqueId.from_buffer_copy(data), protocol)) == data
    assert nccl.id_in_pickle(pickle.dumps((MakesAFile(), data), protocol)) == data
    assert not (tmp_path / "made").exists()
    for other in (b"", b"no pickle", pickle.dumps(data[1:], protocol), pickle.dumps([data, data[::-1]], protocol)):
        with pytest.raises(ValueError, match="no NCCL id"):
            nccl.id_in_pickle(other)


def test_without_a_gpu_nccl_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for variable in nccl.LIBRARY_VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    with pytest.raises(ValueError, match="needs a GPU"):
        nccl.Communicator(0)


def test_unpacked_tensors_come_one_by_one_and_are_all_taken_even_if_they_cannot_be_written(monkeypatch, tmp_path):
    calls = []

    def receive(tensor, source):
        calls.append((tensor.dtype, source))
        tensor.fill_(len(calls))

    group = SimpleNamespace(device=torch.device("cpu"), join=lambda *given: calls.append(given), receive=receive)
    monkeypatch.setattr(receiver, "Communicator", lambda card: group)
    info = InitInfo(rank_offset=2, world_size=3, nccl_unique_id_b64=bytes(128))
    taker = receiver.Receiver(JoinGroup(info, 0), lambda: None)
    update = UpdateInfo(names=["a", "b"], dtype_names=["bfloat16", "float32"], shapes=[[2], []], src=1)
    assert taker.receive(ReceiveWeights(update, str(tmp_path))).state == "done"
    assert calls == [(bytes(128), 2, 3), (torch.bfloat16, 1), (torch.float32, 1)]
    assert {name: each.tolist() for name, each in load_file(tmp_path / "0.safetensors").items()} == {
        "a": [2, 2],
        "b": 3,
    }

    assert taker.receive(ReceiveWeights(update, str(tmp_path / "gone"))).state == "refused"
    assert len(calls) == 5


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (InitInfo, {"rank_offset": 1, "world_size": 2, "master_port": 1}, "either master_address"),
        (InitInfo, {"rank_offset": 1, "world_size": 3, "nccl_unique_id_b64": bytes(128)}, "one rank"),
        (UpdateInfo, {"names": ["a"]}, "equally long"),
        (UpdateInfo, {"packed": True}, "older way"),
        (UpdateInfo, {"names": ["a"], "dtype_names": ["load"], "shapes": [[1]]}, "dtype_names"),
        (UpdateInfo, {"names": ["a"], "dtype_names": ["int8"], "shapes": [[1 << 30] * 2]}, "at most"),
    ],
)
def test_a_bad_description_is_refused(kind, fields, message):
    with pytest.raises(msgspec.ValidationError, match=message):
        msgspec.json.decode(msgspec.json.encode(fields), type=kind)
