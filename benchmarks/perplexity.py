"""What rounding the activations costs: a quantised model on the C kernels, beside the same weights in float32.

    python benchmarks/perplexity.py model.gguf text.txt [--chunks 16]

The text is cut and scored as `llama-perplexity -c 512` does it, so that program's figure compares with these.
"""

import argparse
import math
from pathlib import Path

import numpy as np

from tercet import LLM, SamplingParams

CHUNK = 512  # tokens, of which the second half is scored


def logprobs(model, text, chunks, backend):
    with LLM(model, device="cpu", ops_backend=backend, max_model_len=CHUNK + 1) as llm:
        ids = llm.get_tokenizer().encode(text, add_special_tokens=False, verbose=False)
        prompts = [ids[start : start + CHUNK] for start in range(0, len(ids) - CHUNK + 1, CHUNK)][:chunks]
        results = llm.generate(prompts, SamplingParams(max_tokens=0, prompt_logprobs=0))
    scored = range(CHUNK // 2 + 1, CHUNK)
    return np.array([r.prompt_logprobs[i][r.prompt_token_ids[i]].logprob for r in results for i in scored])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--chunks", type=int, default=16)
    options = parser.parse_args()
    text = options.text.read_text()
    exact, rounded = (logprobs(options.model, text, options.chunks, backend) for backend in ("reference", "cpu"))
    errors = exact - rounded
    print(f"dequantised {math.exp(-exact.mean()):.4f}, C kernels {math.exp(-rounded.mean()):.4f}")
    print(f"difference {math.expm1(errors.mean()):+.2%} ± {errors.std() / len(errors) ** 0.5:.2%}")
    print(f"root mean square of the logprobs' differences {np.sqrt(np.square(errors).mean()):.4f}")


if __name__ == "__main__":
    main()
