"""A core with a worker that joins it from outside, for tests that kill either."""

import contextlib
import os
import signal
import subprocess
import sys
import threading

from tercet import Client
from tercet.core.client.core_process import CoreProcess
from tercet.core.config import EngineConfig
from tests import forks
from tests.helpers import free_port, wait_until


class Machine:
    """A core and its worker, each started again when it dies."""

    def __init__(self, model, folder, **options):
        self.endpoint, workers = f"tcp://127.0.0.1:{free_port()}", f"ipc://{folder}/workers-{id(self)}"
        self.config = EngineConfig(
            model=str(model), device="cpu", zmq=self.endpoint, worker_endpoint=workers, num_remote_workers=1, **options
        )
        self.closed, self.killed_clients = False, set()
        self.core = CoreProcess(self.config)
        self.keeper = threading.Thread(target=self._keep_worker, daemon=True)
        self.keeper.start()

    def _keep_worker(self):
        command = [sys.executable, "-m", "tercet.workers", self.config.worker_endpoint, "0", "--child"]
        while not self.closed:
            with forks.Popen(command, stdin=subprocess.PIPE, env=os.environ | {"OMP_NUM_THREADS": "1"}) as self.worker:
                while self.worker.poll() is None and not self.closed:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        self.worker.wait(0.2)
                self.worker.kill()

    def wait_ready(self):
        self.core.wait_ready()
        self.client = Client(self.endpoint)

    def kill_worker(self):
        restarts = self.client.stats().worker_restarts
        self.worker.kill()
        wait_until(lambda: (stats := self.client.stats()).worker_restarts > restarts and stats.state == "ready", 120)

    def kill_core(self):
        self.killed_clients.add(self.client)
        os.kill(self.core.pid, signal.SIGKILL)
        self.core.close()
        self.core = CoreProcess(self.config)
        self.wait_ready()

    def close(self):
        self.closed = True
        self.core.close()
        self.keeper.join()
