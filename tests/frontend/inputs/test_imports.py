import subprocess
import sys

from tests.checkpoints import tiny_checkpoint

SCRIPT = """
import sys
import tercet.frontend.http.uvicorn_server
from tercet.checkpoints.tokenizer import open_tokenizer

tokenizer = open_tokenizer(sys.argv[1], None, False)
tokenizer.decode(tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}])["input_ids"])
assert "torch" not in sys.modules

from transformers import LlamaConfig, modeling_rope_utils

config = LlamaConfig(head_dim=4, rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 4.0})
print(modeling_rope_utils.ROPE_INIT_FUNCTIONS["linear"](config)[0].tolist())
"""


def test_a_frontend_imports_torch_only_when_transformers_comes_to_use_it():
    run = subprocess.run([sys.executable, "-c", SCRIPT, tiny_checkpoint("llama")], capture_output=True, text=True)
    assert run.stdout == "[0.5, 0.25]\n", run.stderr
