"""Tercet beside other engines on one of `tercet bench`'s workloads. docs/performance.md says how to set them up.

    python -m benchmarks.compare mixed tercet=http://127.0.0.1:8000 llama.cpp=http://127.0.0.1:8081 openvino=FOLDER

An engine is NAME=URL for an OpenAI-compatible server, or one of the libraries, which run in this process:
openvino=FOLDER, openvino-float32=FOLDER, openvino-int4=FOLDER, ctranslate2=FOLDER, transformers=MODEL. The engines
take turns, each round on new prompts. Each whose name begins with "tercet" is compared with those after it.
"""

import argparse
import itertools
import os
import random
import statistics
import time

from msgspec.structs import replace

from benchmarks.rounds import ratios, spread
from tercet.frontend.tools.bench.run import bench_server
from tercet.frontend.tools.bench.workloads import COMMON, PRESETS, Workload

BATCH = 16  # of the libraries that cannot add a request to a running batch


class Server:
    def __init__(self, url, model):
        self.url, self.model = url, model

    def speed(self, workload):
        return bench_server(self.url, self.model, None, workload)["output_tokens_per_second"]


class Library:
    def speed(self, workload):
        requests = workload.requests()
        began = time.perf_counter()
        for batch in self.batches(requests, workload):
            prompts, counts = zip(*batch, strict=True)
            lengths = self.generate(prompts, counts, workload)
            if any(length < count for length, count in zip(lengths, counts, strict=True)):
                raise SystemExit(f"{type(self).__name__} stopped early.")
        return sum(count for _, count in requests) / (time.perf_counter() - began)

    def batches(self, requests, workload):
        """Requests that end at about the same time go together, which wastes the least."""
        requests, size = sorted(requests, key=lambda r: (r[1], len(r[0]))), min(BATCH, workload.max_concurrency)
        return [requests[first : first + size] for first in range(0, len(requests), size)]


class OpenVino(Library):
    # Left alone, it would quantise the cache and the activations.
    PROPERTIES = (("KV_CACHE_PRECISION", "f16"), ("DYNAMIC_QUANTIZATION_GROUP_SIZE", 0))

    def __init__(self, folder, model):
        import openvino_genai

        scheduler = openvino_genai.SchedulerConfig()
        scheduler.enable_prefix_caching = True
        scheduler.cache_size = 2  # GB
        scheduler.max_num_batched_tokens = 512
        self.pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", dict(self.PROPERTIES))

    def batches(self, requests, workload):
        size = workload.max_concurrency
        primer = [[(requests[0][0], 1)]] if workload.prefix_len else []  # it shares only what it has finished
        return primer + [requests[first : first + size] for first in range(0, len(requests), size)]

    def generate(self, prompts, counts, workload):
        import numpy as np
        from openvino import Tensor
        from openvino_genai import GenerationConfig

        results = self.pipeline.generate(
            [Tensor(np.array([prompt], np.int64)) for prompt in prompts],
            [GenerationConfig(ignore_eos=True, max_new_tokens=count) for count in counts],
        )
        return [len(result.m_generation_ids[0]) for result in results]


class OpenVinoFloat32(OpenVino):
    PROPERTIES = (*OpenVino.PROPERTIES, ("INFERENCE_PRECISION_HINT", "f32"))  # or it takes bfloat16 where it can


class OpenVinoInt4(OpenVino):
    PROPERTIES = ()  # beside 4-bit weights, it may round whatever it likes


class CTranslate2(Library):
    """For encoder-decoder models. It computes in the type that the folder was converted to."""

    def __init__(self, folder, model):
        from ctranslate2 import Translator
        from transformers import AutoTokenizer

        self.translator = Translator(folder, intra_threads=os.cpu_count())
        self.tokenizer = AutoTokenizer.from_pretrained(model)

    def generate(self, prompts, counts, workload):
        lengths = dict.fromkeys(("min_decoding_length", "max_decoding_length"), max(counts))
        sources = list(map(self.tokenizer.convert_ids_to_tokens, prompts))
        results = self.translator.translate_batch(sources, beam_size=workload.beams, **lengths)
        return [len(result.hypotheses[0]) for result in results]


class Transformers(Library):
    def __init__(self, name, model):
        from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

        self.encodes = AutoConfig.from_pretrained(name).is_encoder_decoder
        kind = AutoModelForSeq2SeqLM if self.encodes else AutoModelForCausalLM
        self.model = kind.from_pretrained(name, dtype="float32")
        self.tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right" if self.encodes else "left")

    def generate(self, prompts, counts, workload):
        padded = self.tokenizer.pad({"input_ids": list(prompts)}, return_tensors="pt")
        lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), max(counts))
        rows = self.model.generate(**padded, num_beams=workload.beams, do_sample=False, **lengths)
        return [len(row) - (1 if self.encodes else padded.input_ids.shape[1]) for row in rows]


LIBRARIES = {
    "openvino": OpenVino,
    "openvino-float32": OpenVinoFloat32,
    "openvino-int4": OpenVinoInt4,
    "ctranslate2": CTranslate2,
    "transformers": Transformers,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=PRESETS)
    parser.add_argument("engines", nargs="+", metavar="NAME=WHERE")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    model, sizes = PRESETS[options.workload]
    seeds = itertools.count(random.getrandbits(32))
    workload = Workload(**COMMON | sizes, seed=next(seeds))

    engines = {}
    for name, _, where in (engine.partition("=") for engine in options.engines):
        kind = Server if where.startswith(("http://", "https://")) else LIBRARIES.get(name)
        if kind is None or not where:
            parser.error(f"{name} needs =URL, or must be one of {', '.join(LIBRARIES)} with its folder or model.")
        engines[name] = kind(where, model)
        engines[name].speed(replace(workload, num_prompts=2, output_len=[4]))

    speeds = {name: [] for name in engines}
    for seed in itertools.islice(seeds, options.rounds):
        for name, engine in engines.items():
            speeds[name].append(engine.speed(replace(workload, seed=seed)))
    # Where a request has one token of output, all the work is in its prompt.
    unit, tokens = ("prompt", statistics.fmean(workload.input_len)) if workload.output_len == [1] else ("output", 1)
    for name in engines:
        print(f"{options.workload:14}{name:18}{spread([tokens * speed for speed in speeds[name]], 1)} {unit} tokens/s")
    for ours, theirs in itertools.combinations(engines, 2):
        if ours.startswith("tercet"):
            print(f"  {ours} to {theirs}: {ratios(speeds[ours], speeds[theirs])}")


if __name__ == "__main__":
    main()
