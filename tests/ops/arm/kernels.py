"""Stands in for the module `_kernels`, and passes each call to the real one under qemu.

torch and the tests stay on the host, at full speed. A call's tensors are copied into a shared file, and back.
"""

import builtins
import ctypes
import marshal
import mmap
import os
import subprocess
import threading
from pathlib import Path

from tests.ops.arm.build import SYSTEM

SHARED_BYTES = 1 << 30
DESCRIPTIONS_BYTES = 1 << 12  # the start of the file describes the tensors that follow
LINE = 64
IMMEDIATE = ("variants", "packed_shape", "pack_codes")  # the other functions return a call for `run`

open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_uint64),
        ("strides", ctypes.c_uint64),
        ("byte_offset", ctypes.c_uint64),
    )


class HostTensor:
    """Like a real call, it does not keep the tensor alive."""

    def __init__(self, capsule):
        given = DLTensor.from_address(open_capsule(capsule, b"dltensor"))
        self.header = DLTensor.from_buffer_copy(given)
        self.shape = list((ctypes.c_int64 * given.ndim).from_address(given.shape))
        self.strides = list((ctypes.c_int64 * given.ndim).from_address(given.strides))
        self.start = self.end = given.data + given.byte_offset
        if all(self.shape):
            last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
            self.end += (last + 1) * given.bits // 8

    def description(self, address, data):
        """Its bytes, for a guest that finds them at `address` and the elements at `data`."""
        self.header.data, self.header.byte_offset = data, 0
        self.header.shape = address + ctypes.sizeof(DLTensor)
        self.header.strides = self.header.shape + 8 * len(self.shape)
        return bytes(self.header) + bytes((ctypes.c_int64 * (2 * len(self.shape)))(*self.shape, *self.strides))


def portable(argument):
    if type(argument).__name__ == "PyCapsule":
        return HostTensor(argument)
    if isinstance(argument, tuple):
        return tuple(map(portable, argument))
    return argument


def lay_out(tensors):
    """The host's ranges to copy, as [start, end, place in the file], and each tensor's place. Views stay views."""
    ranges, places, free = [], {}, DESCRIPTIONS_BYTES
    for tensor in sorted(tensors, key=lambda tensor: tensor.start):
        if not ranges or tensor.start >= ranges[-1][1]:
            ranges.append([tensor.start, tensor.end, free + (tensor.start - free) % LINE])
        start, end, place = ranges[-1]
        ranges[-1][1] = end = max(end, tensor.end)
        places[tensor], free = place + tensor.start - start, place + end - start
    assert free <= SHARED_BYTES, "The call's tensors do not fit the shared file."
    return ranges, places


class EmulatedKernels:
    def __init__(self, folder, *qemu_options):
        file = os.memfd_create("tensors")
        os.ftruncate(file, SHARED_BYTES)
        self._memory, self._lock = mmap.mmap(file, 0), threading.Lock()
        self._host_base = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        libraries = f"LD_LIBRARY_PATH={SYSTEM}/lib/aarch64-linux-gnu:{SYSTEM}/usr/lib/aarch64-linux-gnu"
        qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-E", libraries, *qemu_options]
        python = [next(SYSTEM.glob("usr/bin/python3.*")), "-I", "-S", Path(__file__).with_name("guest.py")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [file]}
        self._guest = subprocess.Popen([*qemu, *python, folder, str(file)], **pipes)
        os.close(file)
        self._guest_base, self.code_addresses = self._answer()

    def close(self):
        self._guest.communicate()

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        if name in IMMEDIATE:
            return lambda *arguments: self._call(name, portable(arguments), 0)
        return lambda *arguments: (name, portable(arguments))

    def run(self, calls, threads):
        for name, arguments in calls:
            self._call(name, arguments, threads)

    def _call(self, name, arguments, threads):
        tensors = [argument for argument in arguments if isinstance(argument, HostTensor)]
        ranges, places = lay_out(tensors)
        with self._lock:
            for start, end, place in ranges:
                ctypes.memmove(self._host_base + place, start, end - start)
            self._memory.seek(0)
            sent = [self._describe(a, places[a]) if isinstance(a, HostTensor) else a for a in arguments]
            request = marshal.dumps((name, sent, threads))
            self._guest.stdin.write(len(request).to_bytes(4, "little") + request)
            self._guest.stdin.flush()
            result = self._answer()
            for start, end, place in ranges:
                ctypes.memmove(start, self._host_base + place, end - start)
        return result

    def _describe(self, tensor, place):
        address = self._guest_base + self._memory.tell()
        self._memory.write(tensor.description(address, self._guest_base + place))
        return [address]

    def _answer(self):
        error, result = marshal.load(self._guest.stdout)  # EOFError if the kernels crashed
        if error:
            raise getattr(builtins, error)(result)
        return result
