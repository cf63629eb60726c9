"""The public wire between clients (DEALER) and a core (ROUTER).

Each message is one frame of MessagePack: a map whose "type" names the struct. Fields at their
default may be left out. A client ignores types and fields that it does not know; the core refuses
them.
"""

import operator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import astuple

from tercet.core.config import LogprobsMode
from tercet.core.protocol.controls import FIRST_VERSION, Activity, ControlAction
from tercet.core.protocol.errors import ErrorCode
from tercet.core.protocol.params import MAX_SEQUENCES, Natural, TokenParams

VERSION = 1
MAX_FRAME_BYTES = 1 << 29
MAX_IMAGES = 4096  # tiles count singly
HEARTBEAT_MS = 1000
HEARTBEAT_TIMEOUT_MS = 3000

Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
RequestId = Int64 | Annotated[str, Meta(max_length=256)]
Side = Annotated[int, Meta(ge=1, le=1 << 24)]
FinishReason = Literal["stop", "length", "abort"]
ReplicaState = Literal["ready", "recovering", "unresponsive", "down"]
PoolingTask = Literal["embed", "classify"]


class ToCore(Struct, tag=str.lower, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Hello(ToCore):
    """The first message. The core answers with `Welcome`, or with `Error`."""

    version: int


class Pooling(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """Asks for one vector for the whole prompt, in place of tokens."""

    task: PoolingTask
    dimensions: Side | None = None  # an embedding is cut to so many values, before it is normalised
    use_activation: bool | None = None  # whether to normalise, or to turn logits into probabilities; None: as the model
    skipped_tokens: Natural = 0  # an instruction at the prompt's start, which the model reads but does not pool
    pair_start: Natural | None = None  # where the second text of a pair begins, for models with token types


class Adapter(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A LoRA adapter. Its name alone picks one of those in `EngineInfo.adapters`."""

    name: Annotated[str, Meta(max_length=256)]
    path: Annotated[str, Meta(max_length=4096)] = ""  # a folder that the workers can read, or a name on the hub
    digest: Annotated[str, Meta(max_length=64)] = ""  # SHA-256 in hex, of its config's bytes and then its weights'


class SampleSoFar(Struct, array_like=True):
    index: Natural
    token_ids: list[int]
    sampler_state: Annotated[float, Meta(ge=-1e30, le=1e30)] | None = None  # as it came with the last of those


class Resume(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """What a client already has of a request that another core began.

    Only the rest is sent to it.
    """

    samples: Annotated[list[SampleSoFar], Meta(max_length=MAX_SEQUENCES)] = []  # those that go on; none: all begin anew
    num_prompt_logprobs: Natural = 0


class Request(ToCore):
    """Every request is answered by exactly one `Finished`, after all its other outputs."""

    id: RequestId  # unique among this client's unfinished requests
    prompt_token_ids: list[int] = []  # the decoder's; with an encoder, empty means the model's standard start
    params: TokenParams | None = None
    encoder_token_ids: list[int] = []
    # Each is [channels, height, width] in float32, little-endian, as the image processor gives it.
    images: Annotated[list[bytes], Meta(max_length=MAX_IMAGES)] = []
    priority: Int64 = 0  # lower runs earlier
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""  # only requests with the same salt share KV
    # The height and width of each image, in multiples of those of `image_shape`. Without them, each
    # has that shape.
    image_sizes: Annotated[list[tuple[Side, Side]], Meta(max_length=MAX_IMAGES)] = []
    pooling: Pooling | None = None  # in place of `params`
    adapter: Adapter | None = None
    resume: Resume | None = None


class Abort(ToCore):
    """End a request, or only one of its samples. An id that is not open is ignored."""

    id: RequestId
    index: int | None = None


class GetStats(ToCore):
    """Answered by one `Stats`."""


class Subscribe(ToCore):
    """Turn on or off a `Stats` for every step."""

    enabled: bool = True


class Control(ToCore):
    """An action for the core and all its workers.

    Answered by one `ControlDone`, once all have done it.
    """

    id: RequestId
    action: ControlAction


class ToClient(Struct, tag=str.lower, omit_defaults=True):
    pass


class SpeechInfo(Struct, kw_only=True):
    """Of a model that transcribes.

    Its one image is a log-mel spectrogram: [1, mel bins, frames].
    """

    end_token_id: int  # the ids below it are text
    no_timestamps_token_id: int  # the ids above it are timestamps, two frames apart
    max_initial_timestamp: int  # how many of those an output's first may lie after the window's start
    begin_suppress_token_ids: list[int]  # no output begins with these
    multilingual: bool
    language: str | None  # the checkpoint's default
    max_audio_seconds: float


class PoolingInfo(Struct, kw_only=True, omit_defaults=True):
    """Describes a model that gives a vector for a prompt, and generates nothing."""

    task: PoolingTask
    size: int  # of the vector
    activation: Literal["normalize", "softmax", "sigmoid"] | None = None  # unless a request says otherwise
    dimensions: int | None = None  # likewise
    labels: list[str] = []  # a classifier's
    whole_prompts: bool = False  # one step computes all of a prompt, and the prefix cache is not used
    padding_id: int | None = None  # dropped from a prompt's end, as a decoder classifies by its last real token
    # For a client that tokenises.
    prompts: dict[str, str] = {}  # instructions that go before a text, by name
    default_prompt_name: str | None = None
    pools_prompt: bool = True  # if not, an instruction's tokens are to be skipped
    lower_case: bool = False
    message_format: Literal["flat", "structured"] | None = None  # of a text's content, if it takes the chat template
    template_options: dict[str, Any] = {}
    similarity: Literal["cosine", "dot", "euclidean", "manhattan"] = "cosine"


class RoutedExpertsInfo(Struct, frozen=True, kw_only=True):
    """The experts of one token are [num_layers, per_token] numbers of this type, little-endian."""

    num_layers: int
    layers: list[int]  # those that have experts; the others give zeros
    per_token: int
    dtype: Literal["uint8", "uint16"]


class EngineInfo(Struct, kw_only=True, omit_defaults=True):
    """What a client needs to know to build requests."""

    model: str
    model_type: str  # as in config.json
    tokenizer: str | None  # a hub name or folder; None with skip_tokenizer_init
    revision: str | None
    vocab_size: int
    max_model_len: int  # the decoder's prompt and output together
    encoder: Literal["text", "image"] | None  # what an encoder-decoder reads
    max_encoder_len: int
    decoder_prompt: list[int]  # an encoder-decoder's standard start
    prompts_need_start: bool  # whether its first token goes before a decoder prompt that lacks it
    image_shape: tuple[int, int, int] | None  # channels, height, width
    image_tokens: int  # the positions that one image takes, in the encoder's output or in the prompt
    image_token_id: int | None  # what marks those positions in the prompt of a model without an encoder
    mm_processor_kwargs: dict[str, Any]
    max_images: int  # pictures in a prompt, before a processor cuts them into tiles
    max_image_pixels: int
    defaults: TokenParams  # the checkpoint's generation defaults
    logits_processors: list[str]
    max_logprobs: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_queued_requests: int
    block_size: int
    num_kv_blocks: int
    device: str
    dtype: str
    ops_backend: str
    weight_bytes: int
    kv_bytes: int

    # These are left out for models that have no use for them.
    kv_cache_dtype: str | None = None  # if it is not `dtype`
    kv_windows: list[int] | None = None  # of each group of layers, or 0 where it keeps every token
    num_states: int = 0  # the rows of the pool of recurrent states
    # Where images may be of any size, `image_shape` and `image_tokens` are those of one cell of an
    # image's grid.
    max_image_tokens: int = 0
    bidirectional_images: bool = False  # an image's tokens all see each other, so one step computes them
    image_processor: dict[str, Any] | None = None  # the settings that an mmproj file implies
    model_digest: str = ""  # equal where config and weights are
    weight_version: str = FIRST_VERSION
    stop_strings: list[str] = []  # the checkpoint's own, for a client that makes text
    speech: SpeechInfo | None = None
    pooling: PoolingInfo | None = None
    routed_experts: RoutedExpertsInfo | None = None  # with enable_return_routed_experts
    adapters: list[Adapter] | None = None  # with enable_lora, those that were named at the start
    max_loras: int = 0  # this and the next, with enable_lora
    max_lora_rank: int = 0
    is_quantized: bool = False  # the checkpoint is, and so takes no new weights
    logprobs_mode: LogprobsMode = "raw_logprobs"

    @property
    def whole_prompts(self) -> bool:
        return self.pooling is not None and self.pooling.whole_prompts

    @property
    def windows(self) -> list[int]:
        return self.kv_windows or [0]


# The fields of `EngineInfo` that say that a model has no encoder and takes no images.
TEXT_DECODER: dict[str, Any] = {
    "encoder": None,
    "max_encoder_len": 0,
    "decoder_prompt": [],
    "prompts_need_start": True,
    "image_shape": None,
    "image_tokens": 0,
    "image_token_id": None,
    "mm_processor_kwargs": {},
    "max_images": 0,
    "max_image_pixels": 0,
}


class Welcome(ToClient):
    version: int
    info: EngineInfo


class Error(ToClient):
    """On its own, a fault that belongs to no open request.

    With "engine_failed", the core's last message.
    """

    code: ErrorCode
    message: str


class ControlDone(ToClient):
    id: RequestId
    error: Error | None = None


class TokenLogprobs(Struct, array_like=True):
    """One token as `logprobs_mode` has it, and the best tokens there, best first."""

    logprob: float
    rank: int  # 1 + the number of tokens that are strictly likelier
    top_token_ids: list[int]
    top_logprobs: list[float]


class Started(Struct, array_like=True):
    """The request has left the queue."""

    id: RequestId
    num_cached_tokens: int


class Versioned(Struct, array_like=True):
    """What follows of the request comes from these weights. Without this, it comes from the first version."""

    id: RequestId
    weight_version: str


class PromptLogprobs(Struct, array_like=True):
    """The next entries for a prompt. The first of all is for its second token."""

    id: RequestId
    entries: list[TokenLogprobs]


class PromptExperts(Struct, array_like=True):
    """The experts that all but the last of a prompt's tokens took. They come once, no later than the first token."""

    id: RequestId
    values: bytes  # as `RoutedExpertsInfo` says


class Vector(Struct, array_like=True):
    """The answer to a request with `pooling`."""

    id: RequestId
    values: bytes  # float32, little-endian


class Ended(Struct, array_like=True):
    """One sequence has all its tokens."""

    id: RequestId
    index: int
    finish_reason: FinishReason
    stop_token_id: int | None = None  # the entry of `stop_token_ids` that ended it
    score: float | None = None  # a beam's


class Finished(Struct, array_like=True):
    id: RequestId
    error: Error | None = None


class Outputs(ToClient):
    """What one step brought one client, to be read in the order of the fields, but `finished` last.

    It may be empty.
    """

    started: list[Started] = []
    prompt_logprobs: list[PromptLogprobs] = []
    # Columns with an entry for each new token. Beams arrive whole at their end, best first.
    ids: list[RequestId] = []
    indexes: list[int] = []  # which of the request's sequences
    token_ids: list[int] = []
    logprobs: list[float] = []
    details: dict[int, TokenLogprobs] = {}  # by entry, for requests that set `logprobs`
    ended: list[Ended] = []
    finished: list[Finished] = []
    vectors: list[Vector] = []
    # By entry: what the sampler remembers after that token, for `Resume`. Only the worker knows its
    # meaning.
    sampler_states: dict[int, float] = field(default={}, name="mirostat_mus")
    prompt_experts: list[PromptExperts] = []
    # One more column, if `EngineInfo` has it: the experts of the token before, whose logits chose this one.
    routed_experts: list[bytes] = []
    versions: list[Versioned] = []  # they hold for this message too


class Counts(Struct):
    prompt_tokens: int = 0  # computed for prompts, encoders and recomputation
    generated_tokens: int = 0
    cache_queries: int = 0  # tokens looked up in the prefix cache
    cache_hits: int = 0  # tokens found there
    encoder_runs: int = 0
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    offload_queries: int = 0  # of `cache_queries`, the tokens that the pool lacked, if KV is offloaded
    offload_hits: int = 0  # of `cache_hits`, the tokens that were loaded back
    offload_saved_bytes: int = 0
    offload_loaded_bytes: int = 0
    offload_failures: int = 0  # blocks and states that could not be saved, or were found and could not be loaded

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*map(operator.add, astuple(self), astuple(other)))

    def __sub__(self, other: "Counts") -> "Counts":
        return Counts(*map(operator.sub, astuple(self), astuple(other)))


class ReplicaStats(Struct, kw_only=True):
    """One of the cores behind a frontend. The counts go on across its restarts."""

    endpoint: str
    state: ReplicaState
    losses: int  # how often it has died or been cut off
    running: int
    waiting: int
    paused: int
    used_blocks: int
    free_blocks: int
    worker_restarts: int
    total: Counts


class Stats(ToClient, kw_only=True):
    reply: bool  # to `GetStats`; otherwise a subscriber's
    state: Literal["ready", "recovering"]
    iteration: int  # the steps completed
    timestamp: float  # Unix seconds
    step_seconds: float
    running: int  # requests
    waiting: int
    paused: int  # preempted, and waiting to go on
    running_sequences: int
    used_blocks: int
    free_blocks: int  # those that only the cache holds are free
    weight_bytes: int
    kv_bytes: int
    worker_restarts: int
    step: Counts  # of the last step
    total: Counts  # since the start
    replicas: list[ReplicaStats] = []  # in a frontend's reply, whose other fields are their sums
    activity: Activity = Activity()
    weight_version: str = FIRST_VERSION


ClientMessage = Hello | Request | Abort | GetStats | Subscribe | Control
CoreMessage = Welcome | Error | Outputs | Stats | ControlDone
