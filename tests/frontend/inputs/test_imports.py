import json
import subprocess
import sys
from types import ModuleType

import transformers

from tercet.checkpoints.quick_imports import IMPORT_UTILS, ListingLoader
from tests.checkpoints import tiny_checkpoint

SCRIPT = """
import json, sys
import tercet.frontend.http.uvicorn_server
from tercet.checkpoints.tokenizer import open_tokenizer

tokenizer = open_tokenizer(sys.argv[1], None, False)
tokenizer.decode(tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}])["input_ids"])
assert "torch" not in sys.modules

import transformers
from transformers import LlamaConfig, modeling_rope_utils
import builtins, torch

assert modeling_rope_utils.torch is torch  # before any use, or torch.compile would meet a stand-in
assert modeling_rope_utils.dynamic_rope_update.__builtins__ is vars(builtins)
config = LlamaConfig(head_dim=4, rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 4.0})
frequencies = modeling_rope_utils.ROPE_INIT_FUNCTIONS["linear"](config)[0].tolist()
print(json.dumps([frequencies, sorted(transformers.__all__), sorted(transformers.models.__all__)]))
"""


def test_a_frontend_imports_torch_only_on_use_and_has_all_of_transformers():
    run = subprocess.run([sys.executable, "-c", SCRIPT, tiny_checkpoint("llama")], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout) == [[0.5, 0.25], sorted(transformers.__all__), sorted(transformers.models.__all__)]


def test_an_unknown_release_of_transformers_loads_as_it_is(tmp_path, monkeypatch):
    (tmp_path / "later.py").write_text("def fetch__all__(lines):\n    return lines\n")
    monkeypatch.setitem(vars(sys.modules["transformers"]), "__version__", "6.0.0")
    module = ModuleType(IMPORT_UTILS)
    ListingLoader(IMPORT_UTILS, str(tmp_path / "later.py")).exec_module(module)
    assert module.fetch__all__(["a"]) == ["a"]
