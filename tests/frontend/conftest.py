import pytest

from tercet.frontend.cli import commands
from tests.checkpoints import tiny_checkpoint
from tests.frontend.command_line import InProcess


@pytest.fixture
def no_model(capfd, monkeypatch, tmp_path):
    """The command line, in an empty folder, with no engine to start."""
    command = InProcess(capfd)
    monkeypatch.setattr(commands, "start_engine", command.start)
    monkeypatch.chdir(tmp_path)
    return command


@pytest.fixture
def tercet(no_model, tiny_llm):
    """The command line, over the shared engine."""
    no_model.engine, no_model.model = tiny_llm._engine, tiny_checkpoint("llama")
    return no_model
