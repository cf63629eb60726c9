"""`python -m tercet.core.client.ray_driver CONFIG FOLDER`, as `RayCores` starts it: an actor for
each replica.

Ray places the actors, gives them GPUs and restarts them. Each runs one core, and restarts that.
Standard output tells the parent where each core listens, a `Placement` a line. No request and no
token passes through Ray.
"""

import contextlib
import logging
import os
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import msgspec
from msgspec.structs import replace

from tercet.core.client.connection import Connection
from tercet.core.client.core_process import CoreProcess
from tercet.core.client.launchers import Placement
from tercet.core.config import EngineConfig
from tercet.core.protocol.errors import CheckpointChangedError, EngineError
from tercet.core.protocol.provenance import DTYPES_BY_CAUTION, Provenance
from tercet.core.transport.contexts import environment
from tercet.core.transport.log_format import configure_logging
from tercet.core.transport.machine import usable_cpus
from tercet.core.transport.processes import private_folder, when_parent_ends

log = logging.getLogger("tercet.ray")

# Ray reads these as it is imported. Without the second, it finds this machine's address by the
# route to a public DNS server, and a cluster of its own listens there. A cluster that already runs
# keeps its addresses.
RAY_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# The beginnings of the names of variables that go from the caller to the cores. They travel as an
# actor's argument, which Ray does not print, and not in a `runtime_env`, which its logs and its
# dashboard show.
SHARED_VARIABLES = (
    *("TERCET_", "HF_", "HUGGING_FACE_", "HUGGINGFACE_", "TRANSFORMERS_", "TOKENIZERS_"),
    *("NCCL_", "GLOO_", "TORCH_", "PYTORCH_", "TRITON_", "CUBLAS_", "UCX_", "FI_", "OFI_NCCL_"),
)
# These name a place on the caller's machine, and stay there.
MACHINE_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_ASSETS_CACHE", "HF_XET_CACHE", "HF_MODULES_CACHE", "HF_TOKEN_PATH"),
    *("HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE", "TORCH_HOME", "TRITON_HOME", "TRITON_CACHE_DIR"),
)
# These describe a machine's network, so a machine that has a value of its own keeps it.
DEFAULT_VARIABLES = ("NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "GLOO_SOCKET_IFNAME", "UCX_NET_DEVICES")
CORE_KEYS = ("server.key_secret", "client.key")
STOP_SECONDS = 5.0
OBJECT_STORE_BYTES = 80 << 20  # about the least that Ray takes, as nothing is stored there


def core_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Those of the caller's environment variables that a core on another machine gets."""
    return {
        name: value
        for name, value in variables.items()
        if name.startswith(SHARED_VARIABLES) and name not in MACHINE_VARIABLES
    }


class CoreActor:
    """Runs one core at a time. The adapters that one has copied stay for the next."""

    def __init__(self, config: bytes, keys: dict[str, bytes], variables: dict[str, str]) -> None:
        self._config = msgspec.json.decode(config, type=EngineConfig)
        self._keys = keys
        self._variables = {name: value for name, value in variables.items() if not _is_set_here(name)}
        self._adapter_store = private_folder() if self._config.takes_adapters else None
        self._endpoint = ""
        self._lost = threading.Event()

    def is_placed(self) -> bool:
        return True

    def next_core(self, known_endpoint: str, provenance: Provenance) -> tuple[str, Provenance]:
        """Start a core, once the one that the caller knows is lost.

        If this actor dies, Ray asks the next one.
        """
        if self._endpoint and self._endpoint == known_endpoint:
            self._lost.wait()
            self._lost.clear()
            self._endpoint = ""
            self._core.close()
        if not self._endpoint:
            self._endpoint = self._start(provenance)
        return self._endpoint, self._core.provenance

    def end_core(self) -> None:
        self._watcher.close()
        self._core.close()
        self._lost.clear()
        self._endpoint = ""

    def remove_store(self) -> None:
        """For an actor that will have no further core.

        A core that outlives its actor removes the store itself.
        """
        if self._adapter_store is not None:
            shutil.rmtree(self._adapter_store, ignore_errors=True)

    def _start(self, provenance: Provenance) -> str:
        import ray

        endpoint = _free_endpoint(ray.util.get_node_ip_address())
        folder = private_folder()
        try:
            for name, key in self._keys.items():
                Path(folder, name).write_bytes(key)
            self._core = CoreProcess(
                replace(self._config, zmq=endpoint, zmq_keys=folder, zmq_controls=True),
                env=self._variables,
                adapter_store=self._adapter_store,
                provenance=provenance,
            )
            self._core.wait_ready()
        finally:
            shutil.rmtree(folder)
        self._watcher = Connection(self._core.endpoint, on_end=self._lost.set)  # it also notices a stopped core
        return endpoint


def _free_endpoint(host: str) -> str:
    if ":" in host:
        with socket.create_server((host, 0), family=socket.AF_INET6) as probe:
            return f"tcp://[{host}]:{probe.getsockname()[1]}"
    with socket.create_server((host, 0)) as probe:
        return f"tcp://{host}:{probe.getsockname()[1]}"


def _is_set_here(name: str) -> bool:
    return name.startswith(DEFAULT_VARIABLES) and name in os.environ


def join_cluster(config: EngineConfig, folder: str) -> dict[str, str]:
    """Join the cluster that runs, or start one on this machine.

    Returns what its cores' environment must get back.
    """
    import ray

    if (address := os.environ.get("RAY_ADDRESS")) != "local":
        try:
            ray.init(address or "auto", logging_level=logging.WARNING)
            return {}
        except ConnectionError:
            if address:
                raise
    # Unless its home has this file, a head asks the clouds' metadata services where it runs, even
    # with reporting off.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    with environment(HOME=folder):
        ray.init(
            "local",
            num_cpus=max(usable_cpus(), _devices(config)),
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.WARNING,
        )
    gpus = ray.cluster_resources().get("GPU", 0)
    if config.device != "cpu" and 0 < gpus < _devices(config):
        raise EngineError(f"The replicas need {_devices(config)} GPUs, and Ray finds {gpus:g} on this machine.")
    return {"HOME": os.path.expanduser("~")}


def _devices(config: EngineConfig) -> int:
    return config.data_parallel_size * config.num_workers


def resources(config: EngineConfig, nodes: list[dict[str, float]]) -> tuple[int, int]:
    """The CPUs and GPUs of one replica.

    Without GPUs, it takes the most threads with which all the replicas fit.
    """
    workers = config.num_workers
    if config.device == "cuda" or (config.device == "auto" and any(node.get("GPU") for node in nodes)):
        return workers, workers
    if threads := os.environ.get("OMP_NUM_THREADS"):
        return workers * int(threads), 0
    cpus = [int(node.get("CPU", 0)) for node in nodes]
    sizes = range(workers, max(cpus) + 1, workers)
    fitting = (size for size in sizes if sum(count // size for count in cpus) >= config.data_parallel_size)
    return max(fitting, default=workers), 0


class RayDriver:
    def __init__(self, config: EngineConfig, folder: str) -> None:
        self._config = config
        self._folder = folder
        self._followers: list[tuple[Any, threading.Thread]] = []
        self._first_dtypes: list[str] = []  # of each replica's first core
        self._all_started = threading.Barrier(config.data_parallel_size)
        self._reports = os.dup(1)
        os.dup2(2, 1)  # Ray prints its actors' logs

    def start(self) -> None:
        import ray

        config = self._config
        variables = join_cluster(config, self._folder)
        cpus, gpus = resources(config, [node["Resources"] for node in ray.nodes() if node["Alive"]])
        self._needs = f"{cpus} CPUs and {gpus} GPUs"
        variables |= core_variables(os.environ)
        variables |= {"OMP_NUM_THREADS": str(cpus // config.num_workers)}
        if config.download_dir is not None:
            variables["HF_HUB_CACHE"] = os.path.abspath(os.path.expanduser(config.download_dir))
        device = "cuda" if gpus else "cpu"
        alone = replace(config, data_parallel_size=1, data_parallel_backend="mp", device=device)
        keys = {name: Path(self._folder, "keys", name).read_bytes() for name in CORE_KEYS}
        actors = ray.remote(
            num_cpus=cpus, num_gpus=gpus, max_restarts=-1, max_task_retries=-1, scheduling_strategy="SPREAD"
        )(CoreActor)
        for replica in range(config.data_parallel_size):
            actor = actors.remote(msgspec.json.encode(alone), keys, variables)
            follower = threading.Thread(target=self._follow, args=(replica, actor), daemon=True)
            follower.start()
            self._followers.append((actor, follower))

    def stop(self) -> None:
        import ray

        self._all_started.abort()
        for actor, _ in self._followers:
            ray.kill(actor)
        for _, follower in self._followers:  # Ray aborts a process that still waits for a result as it shuts down
            follower.join(STOP_SECONDS)
        ray.shutdown()

    def report(self, placement: Placement) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._reports, msgspec.json.encode(placement) + b"\n")

    def _follow(self, replica: int, actor: Any) -> None:
        import ray

        seconds = self._config.worker_join_timeout
        try:
            ray.get(actor.is_placed.remote(), timeout=seconds)
            self._report_each_core(replica, actor)
        except threading.BrokenBarrierError:  # the driver is stopping
            return
        except ray.exceptions.GetTimeoutError:
            failure = f"In {seconds:g} s Ray found no machine with {self._needs} free for replica {replica}."
        except EngineError as error:
            failure = str(getattr(error, "cause", None) or error)
            ray.wait([actor.remove_store.remote()], timeout=STOP_SECONDS)
        except ray.exceptions.RayError as error:
            failure = str(getattr(error, "cause", None) or error)
        self.report(Placement(replica, failure=failure))
        ray.kill(actor)

    def _first_core(self, actor: Any) -> tuple[str, Provenance]:
        """On unlike machines, dtype="auto" may differ. A core that took the bolder type then starts again."""
        import ray

        endpoint, provenance = ray.get(actor.next_core.remote("", Provenance()))
        self._first_dtypes.append(provenance.dtype)
        self._all_started.wait()
        dtype = min(self._first_dtypes, key=DTYPES_BY_CAUTION.index)
        if provenance.dtype != dtype:
            ray.get(actor.end_core.remote())
            endpoint, provenance = ray.get(actor.next_core.remote("", Provenance(provenance.commits, dtype=dtype)))
        return endpoint, provenance

    def _report_each_core(self, replica: int, actor: Any) -> NoReturn:
        """Raises once the replica can have no further core."""
        import ray

        endpoint, provenance = self._first_core(actor)
        self.report(Placement(replica, endpoint))
        failures = 0  # in a row
        while True:
            try:
                endpoint, provenance = ray.get(actor.next_core.remote(endpoint, provenance))
            except CheckpointChangedError:
                raise
            except EngineError as error:
                failures += 1
                if failures >= self._config.max_worker_restarts:
                    raise
                log.warning("Replica %d did not start: %s", replica, getattr(error, "cause", error))
            else:
                failures = 0
                self.report(Placement(replica, endpoint))


def main(config: str, folder: str) -> None:
    configure_logging()
    os.environ.update(RAY_SETTINGS)
    ended = threading.Event()
    when_parent_ends(ended.set)
    driver = RayDriver(msgspec.json.decode(config, type=EngineConfig), folder)
    try:
        driver.start()
    except Exception as error:  # Ray raises every kind
        driver.report(Placement(0, failure=f"Ray could not start the replicas: {error}"))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # again, since Ray has put its own handler there
    ended.wait()
    driver.stop()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
