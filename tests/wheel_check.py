"""`make wheel-check`: the wheel, installed outside the checkout, answers from a real model on its C kernels."""

import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

from tests.conftest import SMOLLM

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    (wheel,) = Path("dist").glob("*.whl")
    venv.create(folder / "env")
    python = folder / "env/bin/python"
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", wheel], check=True)
    # The dependencies are borrowed. A plain path does not read .pth files, so the checkout stays out of sight.
    environment = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}

    def run(*command):
        return subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True, text=True).stdout

    locate = "from importlib.resources import files; print(files('tercet.frontend.http') / 'page')"
    page = Path(run(python, "-c", locate).strip())
    assert page.is_relative_to(folder) and sorted(os.listdir(page)) == sorted(os.listdir("frontend/http/page")), page
    question = "What is the capital of France?"
    options = ["--temperature", "0", "--max-tokens", "12", "--device", "cpu", "--ops-backend", "cpu"]
    answer = run(folder / "env/bin/tercet", "generate", SMOLLM, question, *options)
    assert "Paris" in answer, answer
    print(f"{wheel.name}: {answer.strip()}")
