"""Requests that take a model through prefill, mixed and decoding steps, and the sampler through all its stages."""

import math
import random
import re
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from tercet.core.config import EngineConfig
from tercet.core.protocol.messages import Pooling, Request
from tercet.frontend.inputs.adapters import LoRARequest, read_adapter
from tercet.workers.process.startup import start_runner
from tests import checkpoints, published, vision_checkpoints
from tests.core.simulation import Simulation, request

OPTIONS = {"ops_backend": "triton", "num_kv_blocks": 64, "max_model_len": 128, "max_num_seqs": 4}
OPTIONS |= {"max_num_batched_tokens": 32, "skip_tokenizer_init": True}
CHECKPOINTS = {name: partial(checkpoints.tiny_checkpoint, name) for name in checkpoints.FAMILIES}
CHECKPOINTS |= {
    f"{name} with images": partial(vision_checkpoints.vision_checkpoint, name) for name in vision_checkpoints.FAMILIES
}
CHECKPOINTS |= {name: partial(published.published_checkpoint, name) for name in published.CONFIGS}
RANDOM = {"temperature": 0.8, "seed": 1}
CONSTRAINED = []
if find_spec("llguidance"):  # a machine with a card may lack it
    CONSTRAINED.append({"structured_outputs": {"regex": "[a-z]{1,9}"}, "ignore_eos": False, "max_tokens": 1})
SAMPLERS = [
    {"logit_bias": {7: 2.0}, "dry_multiplier": 1, "dry_sequence_breaker_ids": [9], "logprobs": 2},
    {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.2, "no_repeat_ngram_size": 2},
    {"bad_token_ids": [[7], [8, 9]], "allowed_token_ids": [2, 7, 8, 11], "min_tokens": 2, "stop_token_ids": [2]},
    {"forced_bos_token_id": 7, "forced_eos_token_id": 2, "prompt_logprobs": 1},
    {"use_beam_search": True, "n": 2, "logprobs": 1, "renormalize_logits": True},
    {"thinking_token_budget": 0},
    RANDOM | {"n": 2, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "top_a": 0.1, "nsigma": 2, "tfs": 0.9},
    RANDOM | {"eta_cutoff": 1e-3, "epsilon_cutoff": 1e-3, "typical_p": 0.9, "smoothing_factor": 0.3},
    RANDOM | {"xtc_probability": 1, "temperature_last": True},
    RANDOM | {"dynatemp_max": 2},
    RANDOM | {"dynatemp_max": 2, "temperature_last": True},
    RANDOM | {"mirostat_mode": 2},
    *CONSTRAINED,
]


class Worker:
    """A runner whose steps run inside `watch`, up to the fetch of their results."""

    def __init__(self, model, watch, **options):
        self.runner, self.info = start_runner(EngineConfig(model=str(model), **OPTIONS | options))
        self._watch = watch

    def hold(self, key, constraint):
        constraints = self.runner.sampler.constraints
        constraints.hold(key, constraint)
        while constraints.is_compiling:
            assert not any(report.error for report in constraints.take_reports())

    def run(self, step):
        with self._watch(step):
            running = self.runner.sample(self.runner.forward(step))
        return running.finish()

    def load_adapter(self, load):
        with self._watch(None):
            return self.runner.load_adapter(load)

    def serve(self, requests, **options):
        """The first request has a step to itself."""
        simulation = Simulation(self.info, self, **options)
        simulation.add(requests[0])
        simulation.advance()
        heard = simulation.run(*requests[1:])
        assert not any(each.error for each in heard.values()), heard
        return heard


def vector_request(info, key, ids):
    return Request(key, ids, pooling=Pooling(info.pooling.task, pair_start=1))


def vector_requests(info):
    """Prompts of several lengths, of which one is over a step's budget."""
    return [vector_request(info, key, list(range(6, 6 + length))) for key, length in enumerate([9, 1, 12, 45])]


def adapter_styles(model):
    """No adapter, and then two. The second is a DoRA, and has a higher rank than there is room for at first."""
    paths = _write_adapter(model, rank=4), _write_adapter(model, rank=20, is_dora=True)
    return [{}, *({"adapter": read_adapter(LoRARequest("a", 1, path))} for path in paths)]


def _write_adapter(model, rank, is_dora=False):
    """In peft's format, since a machine with a card may not have peft."""
    folder, tensors = Path(tempfile.mkdtemp(dir=Path(model).parent)), {}
    randn = partial(torch.randn, generator=torch.Generator().manual_seed(rank))
    for name, weight in load_file(f"{model}/model.safetensors").items():
        if match := re.fullmatch(r"(.*\.(\w+_proj|[qkvo]|wi_\d|wo))\.weight", name):
            tensors[f"{match[1]}.lora_A.weight"] = 0.05 * randn(rank, weight.shape[1])
            tensors[f"{match[1]}.lora_B.weight"] = 0.05 * randn(len(weight), rank)
            tensors |= {f"{match[1]}.lora_magnitude_vector": 1.1 * weight.norm(dim=1)} if is_dora else {}
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 8}')
    return folder


def kind_of(step):
    if step is None:
        return "loading"
    decoding = [count == 1 and sampled for count, sampled in zip(step.counts, step.samples, strict=True)]
    return "decoding" if all(decoding) else "mixed" if any(decoding) else "prefill"


def requests_for(info, styles=({}, {}, {})):
    """Prompts of several lengths, of which one takes two steps and has an image if the model takes any."""
    rng, requests = random.Random(0), []
    for key, style in enumerate(styles):
        ids, inputs = rng.choices(range(6, min(info.vocab_size, 380)), k=[9, 1, 45][key % 3]), {}
        if info.image_shape and (info.encoder or key % 3 == 2):
            grid = (2, 3) if info.max_image_tokens else (1, 1)
            pixels = torch.randn(math.prod([*info.image_shape, *grid]), generator=torch.Generator().manual_seed(key))
            size = grid[0] * info.image_shape[1], grid[1] * info.image_shape[2]
            inputs = {"images": [pixels.numpy().tobytes()], "sizes": [size] * bool(info.max_image_tokens)}
            ids[4:4] = [info.image_token_id] * info.image_tokens * math.prod(grid) * (not info.encoder)
        if info.encoder:
            ids, inputs = [*info.decoder_prompt, 7, 8], inputs or {"source": ids}
        defaults = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}
        params = {name: value for name, value in (defaults | style).items() if name != "adapter"}
        requests.append(replace(request(key, ids, **inputs, **params), adapter=style.get("adapter")))
    return requests
