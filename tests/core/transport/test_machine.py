"""A host of 64 CPUs with 56 GiB free, as containers of several kinds see it."""

import os
from types import SimpleNamespace

import pytest
import torch

from tercet.core.transport import machine
from tercet.workers.device import free_memory, share_cpus

GIB = 1 << 30
V2 = "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "36 27 0:32 / /sys/fs/cgroup rw - tmpfs  rw,mode=755\n"
    "37 36 0:33 {top} /sys/fs/cgroup/cpu,cpuacct ro master:11 - cgroup cgroup rw,cpu,cpuacct\n"
    "39 36 0:35 {top} /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
    "40 36 0:36 {top} /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
    "46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
)
V1_GROUPS = "4:memory:/slurm/job\n3:cpuset:/other\n1:cpu,cpuacct:/slurm/job\n0::/\n"
UNLIMITED = 9223372036854771712


def v2(group, limit="max", used=0, cached=0, high="max", quota="max"):
    stat = f"anon 1\nfile {9 * GIB}\nshmem 5\nactive_file {cached // 2}\ninactive_file {cached // 2}\n"
    files = {"memory.max": limit, "memory.high": high, "memory.current": used, "memory.stat": stat}
    return {f"{group}/{name}": text for name, text in (files | {"cpu.max": f"{quota} 100000"}).items()}


def v1(group, limit=UNLIMITED, used=0, cached=0, above=UNLIMITED, quota=-1):
    stat = f"hierarchical_memory_limit {above}\ntotal_active_file {cached // 2}\ntotal_inactive_file {cached // 2}\n"
    memory = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": stat}
    cpu = {f"cpu,cpuacct/{group}/cpu.cfs_quota_us": quota, f"cpu,cpuacct/{group}/cpu.cfs_period_us": 50000}
    return cpu | {f"memory/{group}/memory.{name}": text for name, text in memory.items()}


@pytest.fixture
def host(tmp_path, monkeypatch):
    def build(groups, mounts, files, cpus=64):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        files |= {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".rstrip("\n") + "\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cpus)), raising=False)

    monkeypatch.setattr(machine, "ROOT", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=56 * GIB))
    return build


CONTAINERS = {
    "none": ("0::/user", V2, v2("user", used=GIB), 56, 64),
    "v2": ("0::/", V2, v2(".", 8 * GIB, 7 * GIB, quota=250000), 1, 2),
    "v2, cached files": ("0::/", V2, v2(".", 8 * GIB, 7 * GIB, cached=4 * GIB, quota=50000), 5, 1),
    "v2, throttled": ("0::/", V2, v2(".", 8 * GIB, 7 * GIB, high=6 * GIB), 0, 64),
    "v2, above the host": ("0::/", V2, v2(".", 99 * GIB, GIB, quota=9900000), 56, 64),
    "v2, nested": ("0::/a/b/c", V2, v2("a", 8 * GIB, 6 * GIB, quota=400000) | v2("a/b", 4 * GIB, GIB), 2, 4),
    "v2, own group": ("0::/a/b", V2, v2("a") | v2("a/b", 4 * GIB, GIB, quota=300000) | v2("a/z", 1), 3, 3),
    "v1": (V1_GROUPS, V1.format(top="/slurm/job"), v1(".", 8 * GIB, 7 * GIB, 2 * GIB, quota=100000), 3, 2),
    "v1, hidden parent": (V1_GROUPS, V1.format(top="/slurm/job"), v1(".", used=GIB, above=8 * GIB), 7, 64),
    "v1, nested": (V1_GROUPS, V1.format(top="/"), v1("slurm", 8 * GIB, GIB, quota=150000) | v1("slurm/job"), 7, 3),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_the_tightest_limit_holds(host, name):
    *system, free, cpus = CONTAINERS[name]
    host(*system)
    assert (free_memory(torch.device("cpu")), machine.usable_cpus()) == (free * GIB, cpus)


def test_a_system_without_these_files_has_the_hosts_memory(host):
    assert machine.available_memory() == 56 * GIB and machine.usable_cpus() >= 1


@pytest.mark.parametrize(
    ("allowed", "quota", "environment", "threads"),
    [
        (2, "max", {"LOCAL_WORLD_SIZE": "2"}, [1]),
        (64, 400000, {}, [4]),
        (64, "max", {"LOCAL_WORLD_SIZE": "2"}, [16]),
        (1, "max", {"LOCAL_WORLD_SIZE": "4"}, [1]),
        (2, "max", {"OMP_NUM_THREADS": "8"}, [8]),
        (2, "max", {"OMP_NUM_THREADS": "3,1"}, [3]),
        (2, "max", {"OMP_NUM_THREADS": ""}, [2]),
    ],
)
def test_workers_share_the_cpus_that_are_allowed(host, monkeypatch, allowed, quota, environment, threads):
    host("0::/", V2, v2(".", quota=quota), cpus=allowed)
    chosen = []
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", environment)
        patch.setattr(torch, "get_num_threads", lambda: 32)
        patch.setattr(torch, "set_num_threads", chosen.append)
        share_cpus()
    assert chosen == threads
