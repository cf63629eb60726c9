"""Tercet beside ONNX Runtime and OpenVINO, on all-MiniLM-L6-v2. docs/retrieval.md has the figures.

    python -m benchmarks.embeddings tercet=http://127.0.0.1:8000 onnxruntime openvino onnxruntime-int8

An engine is NAME=URL for a server, or one of those libraries, which run in this process. They take turns. Each round
has 256 new passages of 10 to 150 words, cut from this project's documentation.
"""

import argparse
import base64
import json
import random
import time
import urllib.request
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.rounds import ratios, spread

MODEL, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
LIMIT, BATCH = 256, 16
LIBRARIES = {"onnxruntime": "model.onnx", "openvino": "model.onnx", "onnxruntime-int8": "model_quantized.onnx"}


def passages(count):
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    words = [word for page in pages for word in page.read_text().split() if word.isalpha()]
    return [
        " ".join(words[start:][: random.randint(10, 150)]) for start in random.sample(range(len(words) - 150), count)
    ]


def from_server(url, texts):
    body = json.dumps({"model": MODEL, "input": texts, "encoding_format": "base64", "truncate": True}).encode()
    with urllib.request.urlopen(f"{url}/v1/embeddings", body) as reply:
        return np.stack([np.frombuffer(base64.b64decode(it["embedding"]), "<f4") for it in json.load(reply)["data"]])


class Library:
    """These pad a batch to its longest text, so they get the texts sorted by their tokens."""

    def __init__(self, name):
        path = hf_hub_download(EXPORT, f"onnx/{LIBRARIES[name]}")
        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(LIMIT)
        if name == "openvino":
            import openvino

            self.run = openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        else:
            import onnxruntime

            self.run = partial(onnxruntime.InferenceSession(path).run, None)

    def __call__(self, texts):
        ids = [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts)]
        order, sums = np.argsort(list(map(len, ids))), []
        for batch in np.split(order, range(BATCH, len(order), BATCH)):
            padded = np.array([np.pad(ids[place], (0, len(ids[batch[-1]]) - len(ids[place]))) for place in batch])
            mask = np.sign(padded)
            states = self.run({"input_ids": padded, "attention_mask": mask, "token_type_ids": 0 * mask})[0]
            sums.append((mask[:, None].astype(np.float32) @ states)[:, 0])
        vectors = np.concatenate(sums)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engines", nargs="+")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    engines = {}
    for name, _, url in (engine.partition("=") for engine in options.engines):
        engines[name] = partial(from_server, url) if url else Library(name)
        engines[name](passages(BATCH))

    speeds, cosines = {name: [] for name in engines}, {name: [] for name in engines}
    for _ in range(options.rounds):
        texts, results = passages(256), []
        for name, embed in engines.items():
            start = time.perf_counter()
            results.append(embed(texts))
            speeds[name].append(len(texts) / (time.perf_counter() - start))
            cosines[name].append((results[-1] * results[0]).sum(1).min())
    first = next(iter(speeds.values()))
    for name, own in speeds.items():
        print(
            f"{name:18}{spread(own, 1)} texts/s   the first is {ratios(first, own)} times as fast   "
            f"lowest cosine to the first {min(cosines[name]):.5f}"
        )


if __name__ == "__main__":
    main()
