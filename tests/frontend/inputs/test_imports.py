import json
import subprocess
import sys

import transformers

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

config = LlamaConfig(head_dim=4, rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 4.0})
frequencies = modeling_rope_utils.ROPE_INIT_FUNCTIONS["linear"](config)[0].tolist()
print(json.dumps([frequencies, sorted(transformers.__all__), sorted(transformers.models.__all__)]))
"""


def test_a_frontend_imports_torch_only_on_use_and_has_all_of_transformers():
    run = subprocess.run([sys.executable, "-c", SCRIPT, tiny_checkpoint("llama")], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout) == [[0.5, 0.25], sorted(transformers.__all__), sorted(transformers.models.__all__)]
