"""What a request gives back, whole or as deltas."""

import base64
import io
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from tercet.core.protocol.controls import FIRST_VERSION
from tercet.core.protocol.messages import FinishReason

T = TypeVar("T")


@dataclass(slots=True)
class Logprob:
    """A token under the model's raw distribution."""

    logprob: float
    rank: int  # 1 + the number of tokens that are strictly likelier
    decoded_token: str | None  # None without a tokenizer


Logprobs = dict[int, Logprob]  # by token id: the token at this position first, then the best ones, best first


@dataclass(slots=True)
class CompletionOutput:
    """One sample or beam. In a delta, `text`, `token_ids` and `logprobs` hold only what is new."""

    index: int
    text: str
    token_ids: list[int]  # with the token that ended it, which `text` leaves out
    logprobs: list[Logprobs] | None = None  # one for each token, if the request set `logprobs`
    cumulative_logprob: float = 0.0  # of all its tokens so far
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # the entry of `stop` or `stop_token_ids` that ended it
    score: float | None = None  # a beam's
    # With enable_return_routed_experts, once it has ended: a numpy array [tokens - 1, layers, experts for each token],
    # for the prompt and the output together. The model never reads the last token.
    routed_experts: Any = field(default=None, compare=False)
    # If the weights changed under it: each version, with the place in the whole output of the first token that it made.
    weight_versions: list[tuple[int, str]] | None = None


@dataclass(slots=True)
class RequestMetrics:
    """When a request passed each stage, under vLLM's names. A stage that it never reached has 0."""

    arrival_time: float  # Unix seconds; the next four are `time.monotonic()`
    queued_ts: float
    scheduled_ts: float
    first_token_ts: float
    last_token_ts: float
    first_token_latency: float
    num_generation_tokens: int

    # vLLM's older names, in Unix seconds

    @property
    def first_token_time(self) -> float | None:
        return self.arrival_time + self.first_token_latency if self.first_token_ts else None

    @property
    def finished_time(self) -> float | None:
        return self.arrival_time + self.last_token_ts - self.queued_ts if self.last_token_ts else None


@dataclass(slots=True)
class RequestOutput:
    """A request's result. A delta lists only the outputs that have news, and only the first has `prompt_logprobs`."""

    request_id: str
    prompt: str | None  # None if it was given as ids
    prompt_token_ids: list[int]  # the decoder's
    encoder_prompt_token_ids: list[int] | None
    prompt_logprobs: list[Logprobs | None] | None  # one for each of `prompt_token_ids`; the first is None
    num_cached_tokens: int
    outputs: list[CompletionOutput]
    finished: bool
    num_generated_tokens: int = 0  # so far, in all samples, those that `best_of` discards included
    num_truncated_tokens: int = 0  # cut from the prompt by `truncate_prompt_tokens`
    image_size: tuple[int, int] | None = None  # width and height of the first image, upright
    model_image_size: tuple[int, int] | None = None  # width and height of what the model saw
    index: int = 0  # its prompt's place in the call
    vector: bytes | None = None  # what a model that embeds or classifies gives in place of tokens, in float32
    metrics: RequestMetrics | None = field(default=None, compare=False)  # once it has finished
    weight_version: str = FIRST_VERSION  # the last that it ran on

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.prompt_token_ids) + len(self.encoder_prompt_token_ids or ())


@dataclass(slots=True)
class Segment:
    """A stretch of speech, with the fields of OpenAI's API. Its four scores are those of its whole window."""

    id: int
    seek: int  # where its window begins, in hundredths of a second
    start: float  # seconds
    end: float
    text: str  # with the space that joins it to the one before
    tokens: list[int]  # with its timestamps
    temperature: float
    avg_logprob: float
    compression_ratio: float  # a high one means that the text repeats itself
    no_speech_prob: float
    cut_off: bool = False  # the model ran out of tokens here, so the speech that follows may be missing


@dataclass(slots=True)
class Transcription:
    """A recording's text."""

    text: str
    language: str | None  # its code; None if it was to be detected, and the recording has no speech
    duration: float  # seconds
    segments: list[Segment]
    num_generated_tokens: int = 0  # with those of attempts that were discarded
    cut_off: bool = False  # a window ran out of tokens, so some speech may be missing
    weight_version: str = FIRST_VERSION  # the last that it ran on


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]  # one for each class; logits, where the model or the request has no activation
    label: str  # of the likeliest class

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True)
class PoolingRequestOutput(Generic[T]):
    """The result of `embed`, `classify` or `score` for one input."""

    request_id: str
    outputs: T
    prompt_token_ids: list[int]  # of a pair, the query's and then the document's
    num_cached_tokens: int
    num_truncated_tokens: int  # cut from the input, to fit the model or `truncate_prompt_tokens`
    weight_version: str = FIRST_VERSION


def npy_in_base64(array: Any) -> str:
    """How a numpy array stands in JSON, as in vLLM."""
    import numpy as np  # which most frontends never need

    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return base64.b64encode(file.getvalue()).decode()


def accumulate(whole: RequestOutput, delta: RequestOutput) -> RequestOutput:
    """Turn `delta` into the whole output so far, given the whole before it."""
    outputs = {output.index: output for output in whole.outputs}
    for new in delta.outputs:
        if old := outputs.get(new.index):
            new.text, new.token_ids = old.text + new.text, old.token_ids + new.token_ids
            new.logprobs = None if old.logprobs is None else old.logprobs + (new.logprobs or [])
        outputs[new.index] = new
    delta.prompt_logprobs, delta.outputs = whole.prompt_logprobs, [outputs[index] for index in sorted(outputs)]
    return delta
