"""Real cores whose workers start in a moment, for tests that need many."""

import multiprocessing
import os
import signal
import threading

import psutil
import torch

from tercet import Client
from tercet.core.client.launch import CoreProcess
from tercet.core.config import EngineConfig
from tercet.workers.process.link import Link
from tercet.workers.process.worker import Worker
from tests.helpers import free_port, wait_until

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload([__name__, "transformers.models.auto.tokenization_auto"])


def work(endpoint):
    torch.set_num_threads(1)
    Worker(Link(endpoint, 0, None, rejoin=False), 0).run()


class Machine:
    """A core and its worker, each started again when it dies. Workers are forked, to spare them seconds of imports."""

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
        while not self.closed:
            (worker := FORKS.Process(target=work, args=(self.config.worker_endpoint,), daemon=True)).start()
            self.worker = psutil.Process(worker.pid)
            while worker.is_alive() and not self.closed:
                worker.join(0.2)
            worker.kill()
            worker.join()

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
