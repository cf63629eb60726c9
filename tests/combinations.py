"""Features combined at random on tiny models. Each combination is right, or is refused for a cause that is listed here.

`python -m tests.combinations [COUNT [FIRST_SEED]]` runs many. transformers and peft are the oracle, with the
dequantised weights of a quantised model, and a cache that rounds as the engine's does. On the C kernels, the outputs
also have the bits of lone requests to an undisturbed engine. They find shared prefixes by themselves, and the reference
back end is made to follow a GPU's plans.
"""

import contextlib
import itertools
import json
import random
import re
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tercet import LLM, EngineError, InvalidRequestError, SamplingParams
from tercet.core.client.connection import Connection
from tercet.core.transport.forks import can_fork
from tercet.ops.kv_types import KV_DTYPES
from tests import forks, heads
from tests.adapters import base_of, logits_of, save_adapter, with_adapter
from tests.checkpoints import EOS, ON_TRANSFORMERS, SPECIAL_TOKENS, VOCAB, tiny_checkpoint
from tests.helpers import start_watched, wait_until, workers
from tests.planned_attention import following_plans
from tests.published import CONFIGS, published_checkpoint
from tests.rounding import cache_rounded_to
from tests.workers.loader.formats.writer import write_quantized

FEATURES = {  # and how often each is drawn
    "quantised": 0.5,
    "adapter": 0.5,
    "hybrid": 0.45,
    "experts": 0.6,
    "sparse": 0.3,
    "drafts": 0.7,
    "constraints": 0.6,
    "beams": 0.6,
    "narrow KV": 0.4,
    "offload": 0.6,
    "new weights": 0.6,
    "sleep": 0.6,
    "preemption": 0.6,
    "kill": 0.6,
    "shared prefix": 0.5,
}
FAMILIES = {  # by whether they are hybrids, and whether they have experts
    (False, False): ["llama", "mistral", "qwen3", "gpt2", "phi3", "gemma3", "gemma4", "helium", "flan-t5", "bart"],
    (False, True): ["mixtral", "qwen3_moe", "glm4_moe", "deepseek_v3", "gpt_oss", "gemma4_moe", "olmoe"],
    (True, False): ["qwen3_5", "lfm2", "Nemotron-Nano-2"],
    (True, True): ["qwen3_5_moe", "qwen3_next", "granite", "Nemotron-3-Nano", "LFM2-8B-A1B"],
}
FAMILIES[False, False] += ["SmolLM3", "OLMo-3"]
FAMILIES[False, True] += ["GLM-4.7-Flash", "MiniMax-M2", "Llama-4-Scout", "Mistral-Small-4", "Kimi-K2.5"]
SPARSE_FAMILIES = {(False, True): ["deepseek_v32", "glm5"], (True, False): ["qwen4"], (True, True): ["qwen4_exp"]}
WITH_MTP = ("qwen3_5", "qwen3_next", "deepseek_v3", "deepseek_v32", "glm4_moe", "Nemotron-3-Nano", "GLM-4.7-Flash")
WITHOUT_HEADS = ("gpt2", "flan-t5", "bart", *ON_TRANSFORMERS)
FLOATS = "vision|projector|ngram"  # tensors that no quantiser and no adapter touches
PATTERN = "([a-m][n-z ])+"
REQUESTS, MAX_TOKENS, FEW_BLOCKS = 6, 16, 8
SHARED_BLOCKS = 4  # the C kernels read a prefix once in spans of so many
INPUT_ROUNDING = 0.1  # the median error of logprobs, where the engine rounds its products' inputs
CACHE_ROUNDING = 0.01  # the same where only KV is rounded, as the oracle's is: a key near a tie may go either way


@dataclass
class Combination:
    features: set[str]
    family: str
    backend: str
    quantization: str | None
    adapter: str | None  # "merged" as the model, or two "beside" it
    use_dora: bool
    drafts: str | None
    kv_cache_dtype: str | None
    offload: str | None
    sleep_level: int | None
    victim: str | None
    expert_option: str | None

    @classmethod
    def draw(cls, rng):
        features = {name for name, share in FEATURES.items() if rng.random() < share}

        def pick(feature, *choices):
            return rng.choice(choices) if feature in features else None

        kind = "hybrid" in features, "experts" in features
        if kind not in SPARSE_FAMILIES:
            features.discard("sparse")
        family = rng.choice((SPARSE_FAMILIES if "sparse" in features else FAMILIES)[kind])
        methods = ["int8"] if family == "gpt2" else ["gptq", "fp8", "int8", "int8"]  # the writer knows no Conv1D
        proposers = ["ngram", "suffix", "model", "eagle3", "dflash"] + ["mtp"] * 4 * (family in WITH_MTP)
        drawn = cls(
            features,
            family,
            backend=pick("shared prefix", "cpu", "reference") or rng.choice(["cpu", "cpu", "cpu", "reference"]),
            quantization=pick("quantised", *methods),
            adapter=pick("adapter", "beside", "beside", "merged"),
            use_dora=rng.random() < 0.3,
            drafts=pick("drafts", *proposers),
            kv_cache_dtype=pick("narrow KV", "fp8", "bfloat16"),
            offload=pick("offload", "memory", "disk"),
            sleep_level=pick("sleep", 1, 2, 2),
            victim=pick("kill", "core", "worker"),
            expert_option=pick("experts", None, "reported", "reported", "whole"),
        )
        if drawn.has_no_oracle:
            drawn.backend = "cpu"
        return drawn

    @property
    def refusal(self):
        """A pattern for the words with which the engine must refuse to start. It is empty if the engine must start."""
        is_foreign, has_head = self.family in ON_TRANSFORMERS, self.drafts in ("eagle3", "dflash")
        refusals = {
            "quantization need the C or Triton kernels": (self.quantization, self.backend) == ("int8", "reference"),
            "enable_lora is for models .* native code": is_foreign and self.adapter == "beside",
            "An encoder-decoder cannot have a draft": self.family in ("flan-t5", "bart") and self.drafts == "model",
            "A draft model needs all of a sequence's": self.family in ("mistral", "phi3") and self.drafts == "model",
            "A head needs a decoder-only model": has_head and self.family in WITHOUT_HEADS,
            "No head is supported .* Qwen4": has_head and self.family.startswith("qwen4"),
            "enable_return_routed_experts is for": is_foreign and self.expert_option == "reported",
            "no tensor or pipeline parallelism": is_foreign and self.expert_option == "whole",
        }
        return "|".join(words for words, applies in refusals.items() if applies)

    @property
    def refuses_new_weights(self):
        return self.quantization in ("gptq", "fp8") or self.adapter == "merged"

    @property
    def follows_plans(self):
        return "shared prefix" in self.features and self.backend == "reference" and can_fork()

    @property
    def rounds_inputs(self):
        return self.quantization == "int8" or (self.quantization == "gptq" and self.backend == "cpu")

    @property
    def is_rounded(self):
        return self.rounds_inputs or self.kv_cache_dtype is not None

    @property
    def has_no_oracle(self):
        """Rounding changes which few tokens an indexer chooses. So only the undisturbed engine has its logprobs."""
        return self.is_rounded and "sparse" in self.features


def checkpoint_of(family):
    return published_checkpoint(family) if family in CONFIGS else tiny_checkpoint(family)


def write_model(combination, folder):
    """The engine's options, and the oracle for each name that a request may give as its adapter."""
    model = checkpoint_of(combination.family)
    if combination.drafts == "mtp":
        model = heads.head_options(combination.family)[0]
    twin = model
    options = {"ops_backend": combination.backend, "max_num_seqs": 2 * REQUESTS}
    options["kv_cache_dtype"] = combination.kv_cache_dtype or "auto"
    if combination.expert_option == "reported":
        options["enable_return_routed_experts"] = True
    elif combination.expert_option == "whole":
        options |= {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    if combination.quantization == "int8":
        options["quantization"] = "int8"
    elif combination.quantization:
        is_native = combination.family not in ON_TRANSFORMERS

        def is_quantized(name):
            return (is_native or "_proj" in name) and not re.search(FLOATS, name)

        model, twin = map(str, write_quantized(model, folder, combination.quantization, is_quantized))
    oracles = {None: base_of(twin)}
    if combination.adapter is None:
        return options | {"model": model}, oracles

    kinds = torch.nn.Linear, transformers.Conv1D
    layers = [name for name, module in oracles[None].named_modules() if isinstance(module, kinds)]
    left_out = f"{FLOATS}|lm_head|kv_b_proj|router"  # which adapters beside each other must share
    if "experts" in combination.features:  # peft takes these names to mean the experts, whose adapters are refused
        left_out += "|gate_proj|up_proj|down_proj"
    if combination.family.startswith("Nemotron"):  # peft refuses it there
        left_out += "|out_proj"
    targets = "|".join(name for name in layers if not re.search(left_out, name))
    for seed, name in enumerate("a" if combination.adapter == "merged" else "ab"):
        settings = {"r": 4 + 3 * seed, "use_dora": combination.use_dora, "target_modules": targets}
        path = save_adapter(twin, seed, folder / name, **settings)
        oracles[name] = with_adapter.__wrapped__(twin, path)
        config = Path(path, "adapter_config.json")
        base = model if combination.adapter == "merged" else None  # an update may lead to it from another folder
        config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": base}))
    if combination.adapter == "merged":
        return options | {"model": str(folder / "a")}, {None: oracles["a"]}
    return options | {"model": model, "lora_modules": [f"{name}={folder / name}" for name in "ab"]}, oracles


def with_other_weights(model, folder):
    """A checkpoint from which an update leads to the model."""
    shutil.copytree(model, folder)
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if tensor.is_floating_point():
            tensors[name] = tensor * (1 + torch.rand(tensor.shape, generator=generator))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def draw_disturbances(combination, rng, folder):
    """The options that must change no output."""
    options = {"max_num_batched_tokens": rng.choice([20, 48, 256]), "enable_prefix_caching": rng.random() < 0.8}
    options["num_kv_blocks"] = FEW_BLOCKS if "preemption" in combination.features else 128
    if "shared prefix" in combination.features:
        options["num_kv_blocks"] += SHARED_BLOCKS
        options["enable_prefix_caching"] = True
    if combination.offload:
        options |= {"enable_prefix_caching": True, "kv_offloading_size": 0.01}
    if combination.offload == "disk":
        options["kv_offloading_dir"] = str(folder / "kv")
    if combination.adapter == "beside":
        options["max_loras"] = rng.choice([1, 2])
    if combination.drafts == "ngram":
        options["speculative_config"] = {"method": "ngram", "prompt_lookup_min": 1}
    elif combination.drafts in ("suffix", "mtp"):
        options["speculative_config"] = {"method": combination.drafts}
    elif combination.drafts == "model":  # the plain model is often right, and another one hardly ever
        family = combination.family if rng.random() < 0.7 else "llama"
        options["speculative_config"] = {"model": checkpoint_of(family), "num_speculative_tokens": 3}
    elif combination.drafts:  # a random head suits every model of its width
        options |= heads.head_options(combination.drafts)[1]
    return options


def draw_requests(combination, rng, adapters):
    """Prompts, their settings and their adapters. Some prompts begin alike, and some repeat themselves."""
    stem, prompts, params = rng.choices(range(6, VOCAB), k=34), [], []
    shared = rng.choices(range(6, VOCAB), k=16 * SHARED_BLOCKS) if "shared prefix" in combination.features else []
    for number in range(REQUESTS):
        own = rng.choices(range(6, VOCAB), k=rng.randint(1, 4))
        prompts.append(shared + stem[: rng.choice([0, 17, 34, 34])] + own * 3)
        settings = {"temperature": 0} if rng.random() < 0.6 else {"temperature": 1, "seed": number, "n": 2}
        if "beams" in combination.features and number < 2:
            settings = {"use_beam_search": True, "n": 2, "length_penalty": rng.choice([0.0, 1.0])}
        if "constraints" in combination.features and number % 2:
            settings["structured_outputs"] = {"regex": PATTERN}
        params.append(SamplingParams(**settings, max_tokens=MAX_TOKENS, logprobs=0, forced_eos_token_id=-1))
    return prompts, params, [rng.choice(adapters) for _ in prompts]


@contextlib.contextmanager
def interrupting(llm, core, combination, rng):
    """Kill a process and put the engine to sleep, each after some deliveries of tokens.

    What a killed core had sent by then is lost, so it leaves work undone.
    """
    kill_at, sleep_at = rng.randrange(1, 8), rng.randrange(1, 8)
    deliveries, dispatch, lost, naps = itertools.count(), Connection._dispatch, [], []

    def nap():
        llm.sleep(combination.sleep_level, mode="keep")
        llm.wake_up()

    def deliver(connection, outputs):
        number = next(deliveries) if outputs.ids else None
        if number == sleep_at and combination.sleep_level:
            naps.append(pool.submit(nap))
        if number == kill_at and combination.victim == "core":
            lost.append(connection)
            core.kill()
        if number == kill_at and combination.victim == "worker":
            workers(core)[-1].kill()
        if connection not in lost:
            dispatch(connection, outputs)

    with ThreadPoolExecutor(1) as pool, patch.object(Connection, "_dispatch", deliver):
        yield
    assert [nap.result() for nap in naps] == [None] * bool(combination.sleep_level)


def serve(combination, rng, options, requests, folder):
    """The results, the engine's counts, its tokenizer and its description."""
    prompts, params, adapters = requests
    model, version = options["model"], "0"
    if "new weights" in combination.features and not combination.refuses_new_weights:
        options = options | {"model": with_other_weights(model, folder / "old")}
        version = "1"
    llm, core = start_watched(**options)
    with llm:
        if "new weights" in combination.features or combination.offload or combination.drafts == "suffix":
            llm.generate(prompts, params, lora_request=adapters)  # it leaves KV and answers behind
        if version == "1":
            llm.load_weights(model)
        elif "new weights" in combination.features:
            with pytest.raises(InvalidRequestError, match="takes no new weights"):
                llm.load_weights(checkpoint_of(combination.family))
        with interrupting(llm, core, combination, rng):
            results = llm.generate(prompts, params, lora_request=adapters)
        expected = combination.victim == "core", combination.victim == "worker", 0

        def is_at_rest():
            stats = llm.stats()
            return (stats.replicas[0].losses, stats.worker_restarts, stats.used_blocks) == expected

        wait_until(is_at_rest)
        assert {result.weight_version for result in results} == {version}
        return results, llm.stats().total, llm.get_tokenizer(), llm._engine.info


class Oracle:
    def __init__(self, model, tokenizer, start, is_rounded):
        """`start` is the first input of an encoder-decoder's decoder."""
        self.model, self.start, self.is_rounded = model, start, is_rounded
        self.texts = {token: tokenizer.decode([token]) for token in range(len(SPECIAL_TOKENS), VOCAB)}

    def allowed(self, params, tokens):
        if params.structured_outputs is None:
            return list(range(VOCAB))
        text = "".join(self.texts.get(token, "") for token in tokens)
        going_on = [token for token, more in self.texts.items() if re.fullmatch(f"({PATTERN})?[a-m]?", text + more)]
        return going_on + [EOS] * bool(re.fullmatch(PATTERN, text))

    def errors(self, prompt, params, output):
        """How far each logprob is from the oracle's. Each token must be allowed, and a greedy one the best."""
        tokens = output.token_ids
        assert (tokens[-1] == EOS) == (output.finish_reason == "stop") and EOS not in tokens[:-1]
        assert tokens[-1] == EOS or len(tokens) == MAX_TOKENS
        inputs = ([*self.start, *tokens], prompt) if self.start else ([*prompt, *tokens],)
        rows = logits_of(self.model, *inputs).log_softmax(-1)[-len(tokens) - 1 : -1]
        for place, (row, token, entry) in enumerate(zip(rows, tokens, output.logprobs, strict=True)):
            allowed = self.allowed(params, tokens[:place])
            assert token in allowed
            if params.temperature == 0 and not self.is_rounded:
                assert row[allowed].max() - row[token] <= 1e-4
            yield abs(row[token].item() - entry[token].logprob)

    def check_beams(self, prompt, params, outputs):
        given = len(self.start or prompt)
        expected = self.model.generate(
            input_ids=torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            num_beams=params.n,
            num_return_sequences=params.n,
            length_penalty=params.length_penalty,
            max_new_tokens=MAX_TOKENS,
            forced_eos_token_id=None,
            prefix_allowed_tokens_fn=lambda _, ids: self.allowed(params, ids[given:].tolist()),
            output_scores=True,
            return_dict_in_generate=True,
        )
        rows = [row[: row.index(EOS) + 1] if EOS in row else row for row in expected.sequences[:, given:].tolist()]
        assert [output.token_ids for output in outputs] == rows
        assert [output.score for output in outputs] == pytest.approx(expected.sequences_scores.tolist(), abs=1e-3)


def check(seed, folder):
    """Returns what really happened, as the engine counts it."""
    combination = Combination.draw(rng := random.Random(seed))
    options, models = write_model(combination, folder)
    disturbed = options | draw_disturbances(combination, rng, folder)
    if combination.refusal:
        with pytest.raises(EngineError, match=combination.refusal):
            LLM(device="cpu", **disturbed)
        return {"refused"}

    prompts, params, adapters = requests = draw_requests(combination, rng, list(models))
    with following_plans(folder / "planned") if combination.follows_plans else contextlib.nullcontext():
        results, counts, tokenizer, info = serve(combination, rng, disturbed, requests, folder)
    assert not counts.offload_failures

    errors, kv_dtype = [], KV_DTYPES.get(combination.kv_cache_dtype, torch.float32)
    for prompt, settings, adapter, result in zip(prompts, params, adapters, results, strict=True):
        oracle = Oracle(models[adapter], tokenizer, info.decoder_prompt, combination.is_rounded)
        with cache_rounded_to(kv_dtype):
            errors += [error for output in result.outputs for error in oracle.errors(prompt, settings, output)]
        if settings.use_beam_search and not combination.is_rounded:
            oracle.check_beams(prompt, settings, result.outputs)
    if not combination.is_rounded:
        assert max(errors) < 1e-3
    elif not combination.has_no_oracle:
        allowed = INPUT_ROUNDING if combination.rounds_inputs else CACHE_ROUNDING
        assert np.median(errors) < allowed, np.median(errors)

    if combination.backend == "cpu" and combination.family not in ON_TRANSFORMERS:
        plain = {"num_kv_blocks": 128, "enable_prefix_caching": False, "speculative_config": {"method": "none"}}
        with LLM(device="cpu", **plain, **options) as calm:
            for prompt, settings, adapter, result in zip(prompts, params, adapters, results, strict=True):
                expected = calm.generate([prompt], settings, lora_request=adapter)[0].outputs
                assert result.outputs == expected
                for ours, theirs in zip(result.outputs, expected, strict=True):
                    assert (ours.routed_experts is not None) == (combination.expert_option == "reported")
                    assert np.array_equal(ours.routed_experts, theirs.routed_experts)
    names = ("preemptions", "draft_tokens", "accepted_draft_tokens", "cache_hits", "offload_hits")
    happened = {"right", *(name for name in names if getattr(counts, name))}
    return happened | {"plans"} if (folder / "planned").exists() else happened


def main(count=100, first=0):
    forks.install()
    seen = Counter()
    for seed in range(first, first + count):
        combination = Combination.draw(random.Random(seed))
        try:
            with tempfile.TemporaryDirectory() as folder:
                happened = check(seed, Path(folder))
        except (Exception, pytest.fail.Exception):
            traceback.print_exc()
            happened = {"wrong"}
        print(seed, sorted(happened), combination, flush=True)
        seen.update(happened)
    print(dict(seen))
    return bool(seen["wrong"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
