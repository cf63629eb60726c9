"""What the parts share: the sizes, the models, and the figures measured so far."""

import json
import random
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers

from tercet import LLM
from tests.gpu.shapes import FLAN_T5_BASE, LLAMA_8B, QWEN3_06B, QWEN3_5_9B, QWEN3_30B_A3B

SHAPES = {"llama": LLAMA_8B, "qwen3": QWEN3_06B, "t5": FLAN_T5_BASE, "experts": QWEN3_30B_A3B, "hybrid": QWEN3_5_9B}
SHRUNK = {
    "vocab_size": 300,
    "max_position_embeddings": 256,
    "head_dim": 16,
    **dict.fromkeys(["hidden_size", "intermediate_size", "d_model", "d_ff"], 32),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "num_key_value_heads", "num_heads"], 1),
    **dict.fromkeys(["moe_intermediate_size", "linear_key_head_dim", "linear_value_head_dim"], 16),
    **dict.fromkeys(["num_attention_heads", "num_experts", "num_experts_per_tok"], 2),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 1),
}


@dataclass
class Bench:
    small: bool  # everything is tiny, and runs on the CPU under Triton's interpreter
    folder: Path
    output: Path | None = None  # gets a line of JSON for each figure, as it comes
    figures: dict[str, float] = field(default_factory=dict)
    outputs: dict[tuple, list] = field(default_factory=dict)  # that more than one part needs
    rng: random.Random = field(default_factory=lambda: random.Random(0))

    @property
    def device(self):
        return torch.device("cpu" if self.small else "cuda")

    @property
    def half(self):
        return "float16" if self.small else "bfloat16"

    def size(self, real, small):
        return small if self.small else real

    def record(self, name, value):
        self.figures[name] = value
        print(f"  {name}: {value:,.3f}", flush=True)
        if self.output:
            with self.output.open("a") as file:
                print(json.dumps({name: value}), file=file)

    def config(self, name):
        shape = {key: self.size(value, SHRUNK.get(key, value)) for key, value in SHAPES[name].items()}
        return transformers.AutoConfig.for_model(**shape)

    def random_model(self, name, dtype):
        torch.manual_seed(0)
        with self.device:
            return _auto(name).from_config(self.config(name), dtype=getattr(torch, dtype)).eval()

    def checkpoint(self, name, dummy=False):
        """A folder with float32 weights or, if `dummy`, none."""
        folder = self.folder / f"{name}-{dummy}"
        if not folder.exists():
            (self.config(name) if dummy else self.random_model(name, "float32")).save_pretrained(folder)
        return folder

    def saved_model(self, name, dtype):
        return _auto(name).from_pretrained(self.checkpoint(name), dtype=dtype).to(self.device)

    def engine(self, name, dtype, *, dummy=False, **options):
        folder = self.checkpoint(name, dummy)
        torch.cuda.empty_cache()
        options |= {"skip_tokenizer_init": True, "load_format": "dummy" if dummy else "auto", "ops_backend": "triton"}
        return LLM(folder, device=self.device.type, dtype=dtype, **options)

    def prompts(self, lengths):
        """New ones each time, which no cache holds."""
        return [self.rng.choices(range(5, SHRUNK["vocab_size"]), k=length) for length in lengths]

    def seconds(self, function, *arguments):
        synchronize = torch.cpu.synchronize if self.small else torch.cuda.synchronize
        synchronize()
        start = time.perf_counter()
        function(*arguments)
        synchronize()
        return time.perf_counter() - start


def _auto(name):
    return transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
