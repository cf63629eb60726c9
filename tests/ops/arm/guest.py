"""Runs under qemu, in a Python without torch: calls the kernels for kernels.py, on tensors in a shared file."""

import ctypes
import marshal
import mmap
import sys

sys.path.insert(0, sys.argv[1])
import _kernels

memory = mmap.mmap(int(sys.argv[2]), 0)
new_capsule = ctypes.pythonapi.PyCapsule_New
new_capsule.argtypes, new_capsule.restype = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p), ctypes.py_object
CAPSULE_NAME = b"dltensor"  # a capsule does not copy its name


def call(name, arguments, threads):
    """A list stands for a tensor, and holds the address of its description."""
    arguments = [new_capsule(a[0], CAPSULE_NAME, None) if type(a) is list else a for a in arguments]
    result = getattr(_kernels, name)(*arguments)
    if threads:
        return _kernels.run((result,), threads)
    return result


def answer(error, result):
    sys.stdout.buffer.write(marshal.dumps((error, result)))
    sys.stdout.buffer.flush()


with open("/proc/self/maps") as maps:
    code = next(line.split()[0] for line in maps if "r-x" in line and "_kernels" in line)
answer(None, (ctypes.addressof(ctypes.c_char.from_buffer(memory)), code))
while size := int.from_bytes(sys.stdin.buffer.read(4), "little"):
    try:
        answer(None, call(*marshal.loads(sys.stdin.buffer.read(size))))
    except (ValueError, IndexError, MemoryError) as error:
        answer(type(error).__name__, str(error))
