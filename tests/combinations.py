"""Features combined at random on tiny models. Each combination is right, or is refused for a cause that is listed here.

`python -m tests.combinations [COUNT [FIRST_SEED]]` runs many. transformers and peft are the oracle, with the
dequantised weights of a quantised model. On the C kernels, the outputs also have the bits of lone requests to an
undisturbed engine.
"""

import contextlib
import itertools
import random
import re
import sys
import tempfile
import traceback
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers

from tercet import LLM, EngineError, SamplingParams
from tercet.core.client.connection import Connection
from tests import forks
from tests.adapters import base_of, logits_of, save_adapter, with_adapter
from tests.checkpoints import EOS, ON_TRANSFORMERS, SPECIAL_TOKENS, VOCAB, tiny_checkpoint
from tests.helpers import start_watched
from tests.workers.loader.formats.writer import write_quantized

FEATURES = ("quantised", "adapter", "hybrid", "experts", "drafts", "constraints", "beams", "preemption", "killed core")
FAMILIES = {  # by whether they are hybrids, and whether they have experts
    (False, False): ["llama", "mistral", "qwen3", "gpt2", "phi3", "gemma3", "gemma4", "helium", "flan-t5", "bart"],
    (False, True): ["mixtral", "qwen3_moe", "glm4_moe", "deepseek_v3", "gpt_oss", "gemma4_moe", "olmoe"],
    (True, False): ["qwen3_5", "lfm2"],
    (True, True): ["qwen3_5_moe", "qwen3_next", "granite"],
}
PATTERN = "([a-m][n-z ])+"
REQUESTS, MAX_TOKENS, FEW_BLOCKS = 6, 16, 8
ROUNDING = 0.1  # the median error of logprobs, where the engine rounds what the oracle does not


@dataclass
class Combination:
    features: set[str]
    family: str
    backend: str
    quantization: str | None
    adapter: str | None  # "merged" as the model, or two "beside" it
    use_dora: bool
    drafts: str | None

    @classmethod
    def draw(cls, rng):
        features = {name for name in FEATURES if rng.random() < (0.35 if name == "hybrid" else 0.6)}

        def pick(feature, *choices):
            return rng.choice(choices) if feature in features else None

        family = rng.choice(FAMILIES["hybrid" in features, "experts" in features])
        backend = rng.choice(["cpu", "cpu", "cpu", "reference"])
        methods = ["int8"] if family == "gpt2" else ["gptq", "gptq", "fp8", "int8"]  # the writer knows no Conv1D
        adapter, drafts = pick("adapter", "beside", "beside", "merged"), pick("drafts", "ngram", "model")
        return cls(features, family, backend, pick("quantised", *methods), adapter, rng.random() < 0.3, drafts)

    @property
    def refusal(self):
        """The words with which the engine must refuse to start, if it must."""
        refusals = {  # in the order in which it looks
            "quantization need the C or Triton kernels": (self.quantization, self.backend) == ("int8", "reference"),
            "enable_lora is for models .* native code": self.family in ON_TRANSFORMERS and self.adapter == "beside",
            "An encoder-decoder cannot have a draft": self.family in ("flan-t5", "bart") and self.drafts == "model",
            "A draft model needs all of a sequence's": self.family in ("mistral", "phi3") and self.drafts == "model",
        }
        return next((words for words, applies in refusals.items() if applies), None)

    @property
    def is_rounded(self):
        return self.quantization == "int8" or (self.quantization == "gptq" and self.backend == "cpu")


def write_model(combination, folder):
    """The engine's options, and the oracle for each name that a request may give as its adapter."""
    model = twin = tiny_checkpoint(combination.family)
    options = {"ops_backend": combination.backend, "max_num_seqs": 2 * REQUESTS}
    if combination.quantization == "int8":
        options["quantization"] = "int8"
    elif combination.quantization:
        is_native = combination.family not in ON_TRANSFORMERS
        written = write_quantized(model, folder, combination.quantization, lambda name: is_native or "_proj" in name)
        model, twin = map(str, written)
    oracles = {None: base_of(twin)}
    if combination.adapter is None:
        return options | {"model": model}, oracles

    kinds = torch.nn.Linear, transformers.Conv1D
    layers = [name for name, module in oracles[None].named_modules() if isinstance(module, kinds)]
    left_out = "lm_head|kv_b_proj|router"  # which adapters beside each other must share
    if "experts" in combination.features:  # peft takes these names to mean the experts, whose adapters are refused
        left_out += "|gate_proj|up_proj|down_proj"
    targets = "|".join(name for name in layers if not re.search(left_out, name))
    for seed, name in enumerate("a" if combination.adapter == "merged" else "ab"):
        settings = {"r": 4 + 3 * seed, "use_dora": combination.use_dora, "target_modules": targets}
        path = save_adapter(twin, seed, folder / name, **settings)
        oracles[name] = with_adapter.__wrapped__(twin, path)
        config = Path(path, "adapter_config.json")
        config.write_text(config.read_text().replace(twin, model))
    if combination.adapter == "merged":
        return options | {"model": str(folder / "a")}, {None: oracles["a"]}
    return options | {"model": model, "lora_modules": [f"{name}={folder / name}" for name in "ab"]}, oracles


def draw_disturbances(combination, rng):
    """The options that must change no output."""
    options = {"max_num_batched_tokens": rng.choice([20, 48, 256]), "enable_prefix_caching": rng.random() < 0.8}
    options["num_kv_blocks"] = FEW_BLOCKS if "preemption" in combination.features else 128
    if combination.adapter == "beside":
        options["max_loras"] = rng.choice([1, 2])
    if combination.drafts == "ngram":
        options["speculative_config"] = {"method": "ngram", "prompt_lookup_min": 1}
    elif combination.drafts:  # the plain model is often right, and another one hardly ever
        family = combination.family if rng.random() < 0.7 else "llama"
        options["speculative_config"] = {"model": tiny_checkpoint(family), "num_speculative_tokens": 3}
    return options


def draw_requests(combination, rng, adapters):
    """Prompts, their settings and their adapters. Some prompts begin alike, and some repeat themselves."""
    stem, prompts, params = rng.choices(range(6, VOCAB), k=34), [], []
    for number in range(REQUESTS):
        own = rng.choices(range(6, VOCAB), k=rng.randint(1, 4))
        prompts.append(stem[: rng.choice([0, 17, 34, 34])] + own * 3)
        settings = {"temperature": 0} if rng.random() < 0.6 else {"temperature": 1, "seed": number, "n": 2}
        if "beams" in combination.features and number < 2:
            settings = {"use_beam_search": True, "n": 2, "length_penalty": rng.choice([0.0, 1.0])}
        if "constraints" in combination.features and number % 2:
            settings["structured_outputs"] = {"regex": PATTERN}
        params.append(SamplingParams(**settings, max_tokens=MAX_TOKENS, logprobs=0, forced_eos_token_id=-1))
    return prompts, params, [rng.choice(adapters) for _ in prompts]


@contextlib.contextmanager
def killing(core, after):
    """Kill the core after some deliveries of tokens. What it had sent by then is lost, so it leaves work undone."""
    deliveries, dispatch, lost = itertools.count(), Connection._dispatch, []

    def deliver(connection, outputs):
        if outputs.ids and next(deliveries) == after:
            lost.append(connection)
            core.kill()
        if connection not in lost:
            dispatch(connection, outputs)

    with patch.object(Connection, "_dispatch", deliver):
        yield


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
    disturbed = options | draw_disturbances(combination, rng)
    if combination.refusal:
        with pytest.raises(EngineError, match=combination.refusal):
            LLM(device="cpu", **disturbed)
        return {"refused"}

    prompts, params, adapters = draw_requests(combination, rng, list(models))
    llm, core = start_watched(**disturbed)
    with llm, killing(core, rng.randrange(1, 8) if "killed core" in combination.features else None):
        results = llm.generate(prompts, params, lora_request=adapters)
        stats, tokenizer, info = llm.stats(), llm.get_tokenizer(), llm._engine.info
    assert (stats.replicas[0].losses, stats.worker_restarts) == ("killed core" in combination.features, 0)
    assert stats.used_blocks == 0

    errors = []
    for prompt, settings, adapter, result in zip(prompts, params, adapters, results, strict=True):
        oracle = Oracle(models[adapter], tokenizer, info.decoder_prompt, combination.is_rounded)
        errors += [error for output in result.outputs for error in oracle.errors(prompt, settings, output)]
        if settings.use_beam_search and not combination.is_rounded:
            oracle.check_beams(prompt, settings, result.outputs)
    assert torch.tensor(errors).median() < ROUNDING if combination.is_rounded else max(errors) < 1e-3

    if combination.backend == "cpu" and combination.family not in ON_TRANSFORMERS:
        with LLM(device="cpu", num_kv_blocks=128, enable_prefix_caching=False, **options) as calm:
            for prompt, settings, adapter, result in zip(prompts, params, adapters, results, strict=True):
                assert result.outputs == calm.generate([prompt], settings, lora_request=adapter)[0].outputs
    counts = ("preemptions", "draft_tokens", "accepted_draft_tokens", "cache_hits")
    return {"right", *(name for name in counts if getattr(stats.total, name))}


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
