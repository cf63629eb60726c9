"""The options of `tercet bench`, and the requests that they make.

Prompts are random ids and every request runs to its max_tokens, so that all engines do the same work.
"""

import random
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from tercet.core.config import Count, doc
from tercet.core.protocol.params import SamplingParams

CHAT, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
Length = Annotated[int, Meta(ge=1, le=1 << 20)]
Lengths = Annotated[list[Length], Meta(min_length=1, max_length=2)]
Requests = list[tuple[list[int], int]]  # prompts, each with its max_tokens


class BenchConfig(Struct, frozen=True, kw_only=True):
    url: Annotated[str | None, doc("Load no model, and measure the OpenAI-compatible server at this URL.")] = None
    api_key: Annotated[str | None, doc("The API key of the server at --url.")] = None
    workload: Annotated[
        Literal["single", "mixed", "prefix", "seq2seq", "beam", "large-single", "large-prompt", "large-mixed"],
        doc("A named set of requests, with its usual model. The workload flags replace its values."),
    ] = "mixed"
    json: Annotated[bool, doc("Print JSON in place of a table.")] = False


class Workload(Struct, frozen=True, kw_only=True):
    num_prompts: Annotated[Length, doc("How many requests to send.")]
    input_len: Annotated[Lengths, doc("The tokens in each prompt: one number, or the least and the most.")]
    output_len: Annotated[Lengths, doc("The tokens to generate: one number, or the least and the most.")]
    prefix_len: Annotated[
        int, Meta(ge=0, le=1 << 20), doc("The length of a shared prefix that is put before every prompt.")
    ]
    beams: Annotated[Count, doc("The number of beams. 1 turns beam search off.")]
    max_concurrency: Annotated[int, Meta(ge=1, le=2048), doc("The most requests open at once.")]
    vocab_size: Annotated[
        int, Meta(ge=2), doc("Prompts use token ids under this. The default is 30000, or less if the model has fewer.")
    ]
    seed: Annotated[
        int, Meta(ge=0), doc("Makes the prompts repeatable. By default each run has new ones, so that none is cached.")
    ]

    def params(self, max_tokens: int) -> SamplingParams:
        return SamplingParams(
            max_tokens=max_tokens, temperature=0, ignore_eos=True, use_beam_search=self.beams > 1, best_of=self.beams
        )

    def requests(self) -> Requests:
        """Their lengths are the same for every seed."""
        lengths, draws = random.Random(0), random.Random(self.seed)
        ids = range(self.vocab_size // 30 + 1, self.vocab_size)  # special tokens tend to come first

        def length(bounds: list[int]) -> int:
            return lengths.randint(min(bounds), max(bounds))

        prefix = draws.choices(ids, k=self.prefix_len)
        return [
            (prefix + draws.choices(ids, k=length(self.input_len)), length(self.output_len))
            for _ in range(self.num_prompts)
        ]


class Timing(NamedTuple):
    """What became of one request."""

    arrivals: list[float]  # of each piece of the output, in seconds since the request was sent
    tokens: int
    cached_tokens: int


COMMON = {"prefix_len": 0, "beams": 1, "max_concurrency": 64, "vocab_size": 30_000}
PRESETS: dict[str, tuple[str, dict[str, object]]] = {
    "single": (CHAT, {"num_prompts": 2, "input_len": [64], "output_len": [128], "max_concurrency": 1}),
    "mixed": (CHAT, {"num_prompts": 32, "input_len": [32, 256], "output_len": [16, 192]}),
    "prefix": (CHAT, {"num_prompts": 32, "input_len": [16, 48], "output_len": [32], "prefix_len": 768}),
    "seq2seq": (T5, {"num_prompts": 64, "input_len": [32, 256], "output_len": [8, 96]}),
    "beam": (T5, {"num_prompts": 16, "input_len": [64, 192], "output_len": [48], "beams": 4}),
    "large-single": (LARGE, {"num_prompts": 1, "input_len": [16], "output_len": [64], "max_concurrency": 1}),
    "large-prompt": (LARGE, {"num_prompts": 1, "input_len": [512], "output_len": [1], "max_concurrency": 1}),
    "large-mixed": (LARGE, {"num_prompts": 8, "input_len": [32, 128], "output_len": [16, 64]}),
}
