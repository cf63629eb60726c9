"""Makes the GGUF files in this folder from tiny random models, with llama.cpp's own tools.

python -m tests.gguf_files.make PATH/TO/convert_hf_to_gguf.py PATH/TO/llama-quantize
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.checkpoints import CHAT_TEMPLATE, VOCAB, tiny_checkpoint, tiny_sentencepiece
from tests.gguf_files import HERE, LLAMA3_ROPE

WIDE = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": VOCAB}  # the K types need rows of 256
MIXED = {
    "attn_q": "q5_k",
    "attn_k": "q3_k",
    "attn_v": "q2_k",
    "attn_output": "iq4_nl",
    "ffn_gate": "iq4_xs",
    "ffn_up": "mxfp4",
    "ffn_down": "q5_1",
}


def make(name, folder, converting=(), quantizing=(), kind="Q4_0"):
    converter, quantizer = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder, Path(scratch, "tiny"), ignore=shutil.ignore_patterns("tokenizer*"))
        (copy / "tokenizer.model").write_bytes(tiny_sentencepiece(control_symbols=["<|im_start|>", "<|im_end|>"]))
        (copy / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
        subprocess.run([sys.executable, converter, copy, "--outfile", f"{scratch}/f.gguf", *converting], check=True)
        subprocess.run([quantizer, *quantizing, min(Path(scratch).glob("*.gguf")), HERE / name, kind], check=True)


if __name__ == "__main__":
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    make("llama-Q4_K_M.gguf", tiny_checkpoint("llama", **WIDE, **ids, rope_parameters=LLAMA3_ROPE), kind="Q4_K_M")
    make("qwen2-Q4_0.gguf", tiny_checkpoint("qwen2", **ids), ["--split-max-tensors", "16"], ["--keep-split"])
    types = [word for name, kind in MIXED.items() for word in ("--tensor-type", f"{name}={kind}")]
    types += ["--token-embedding-type", "q4_1", "--output-tensor-type", "q5_0"]
    make("qwen3-mixed.gguf", tiny_checkpoint("qwen3", **WIDE, **ids, num_hidden_layers=1), quantizing=types)
