import atexit
import gc
import os
import signal

import pytest

from tercet.core.transport.contexts import collector_paused
from tests import forks

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would its children
forks.install()
pytest.register_assert_rewrite("tests.combinations")

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The tests import a million objects, which every full garbage collection would go through again."""
    with collector_paused():
        collected = yield
        gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton's bindings would report their objects as leaks
    return collected


@pytest.fixture(autouse=True)
def _fresh_processes(request, monkeypatch):
    if request.node.get_closest_marker("fresh"):
        monkeypatch.setattr("tercet.core.transport.forks.servers.modules", ())


@pytest.fixture(autouse=True)
def _no_kept_commits(monkeypatch):
    """A worker that has run in this process would hold later tests to its commits."""
    monkeypatch.setattr("tercet.checkpoints.files._kept_commits", None)


def _engine(model, **options):
    from tercet import LLM

    with LLM(model, device="cpu", **options) as llm:
        yield llm


@pytest.fixture(scope="session")
def tiny_llm():
    """The tiny random Llama, through the real processes."""
    from tests.checkpoints import tiny_checkpoint

    yield from _engine(tiny_checkpoint("llama"))


@pytest.fixture(scope="session")
def smollm():
    yield from _engine(SMOLLM, dtype="float32")  # as the oracle's, on any processor


@pytest.fixture(scope="session")
def gpt2():
    yield from _engine(GPT2)
