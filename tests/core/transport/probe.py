"""A child for the tests of forks. It reports what it has inherited, and then does as its argument says."""

import json
import os
import sys
import threading

import psutil

from tercet.core.transport.forks import start_child
from tercet.core.transport.processes import when_parent_ends

IMPORTED_BY = os.getpid()


def main(action):
    me = psutil.Process()
    report = {
        "imported_by": sys.modules.get(__spec__.name, sys.modules[__name__]).IMPORTED_BY,
        "parent": os.getppid(),
        "session": os.getsid(0),
        "folder": os.getcwd(),
        "cpus": me.cpu_affinity(),
        "descriptors": me.num_fds(),
        "variables": {name: os.environ.get(name) for name in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "HF_HOME")},
    }
    when_parent_ends(lambda: os._exit(0))
    if action == "nest":
        child = start_child(__spec__.name, "wait", reports=True)
        report["child"] = json.loads(child.stdout.readline()) | {"pid": child.pid}
    print(json.dumps(report), flush=True)
    if action == "exit":
        sys.exit(7)
    if action == "raise":
        raise RuntimeError("The probe fails.")
    threading.Event().wait()


if __name__ == "__main__":
    main(sys.argv[1])
