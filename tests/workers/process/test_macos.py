"""A start with stand-ins for macOS: no /proc, no control groups, no CPU affinity and no huge pages."""

import mmap
import os
from types import SimpleNamespace

import pytest
import torch

from tercet.core.config import EngineConfig
from tercet.core.transport import machine
from tercet.workers.process.startup import start_runner
from tests.checkpoints import tiny_checkpoint


@pytest.fixture
def start_with(tmp_path, monkeypatch):
    model = str(tiny_checkpoint("llama"))
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE")

    def start(available, **options):
        monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=available))
        with torch.no_grad():  # which undoes what a start sets
            return start_runner(EngineConfig(model=model, device="cpu", **options))[1]

    return start


def test_the_pool_and_the_checks_follow_the_available_memory(start_with):
    info = start_with(16 << 20)
    assert info.kv_bytes == pytest.approx(8 << 20, rel=0.01)
    with pytest.raises(ValueError, match="KV blocks need"):
        start_with(16 << 20, num_kv_blocks=3 * info.num_kv_blocks)
    with pytest.raises(ValueError, match="The weights need"):
        start_with(info.weight_bytes // 2)
    assert machine.usable_cpus() == os.cpu_count()
