"""The engine's options, declared once. Keyword arguments, flags and the options page derive from this."""

import difflib
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0, le=1e6)]


def doc(text: str) -> Meta:
    return Meta(description=text)


class EngineConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: Annotated[str, doc("A hub name, or a folder that transformers saved.")]
    tokenizer: Annotated[str | None, doc("A hub name or folder for the tokenizer, if not the model's.")] = None
    revision: Annotated[str | None, doc("The model's branch, tag or commit on the hub.")] = None
    trust_remote_code: Annotated[bool, doc("Let transformers run code that comes with the checkpoint.")] = False
    skip_tokenizer_init: Annotated[bool, doc("Load no tokenizer: token ids in, token ids out.")] = False
    hf_overrides: Annotated[dict[str, Any], doc("Values that replace those in config.json.")] = {}
    load_format: Annotated[Literal["auto", "dummy"], doc("With dummy, the weights are random.")] = "auto"
    generation_config: Annotated[
        Literal["auto", "vllm"], doc("With vllm, the checkpoint's sampling defaults are not used.")
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        doc("The type of weights and KV. auto is float32 on a CPU, and the checkpoint's 16-bit type on a GPU."),
    ] = "auto"
    quantization: Annotated[Literal["int8"] | None, doc("Quantise the weights as they load.")] = None
    device: Annotated[
        str, Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), doc("cpu, cuda or cuda:N. auto takes CUDA if it is present.")
    ] = "auto"
    ops_backend: Annotated[
        Literal["auto", "reference", "cpu", "triton"], doc("The kernels. auto takes the fastest for the device.")
    ] = "auto"
    deterministic: Annotated[
        bool, doc("On a GPU, make results independent of the batch, as they always are on the C kernels.")
    ] = False
    enforce_eager: Annotated[bool, doc("Do not replay decoding steps from graphs.")] = False
    seed: Annotated[
        Annotated[int, Meta(ge=0, le=2**63 - 1)] | None,
        doc("Seeds the seeds that requests get when they bring none, and dummy weights."),
    ] = None

    max_model_len: Annotated[
        Count | None, doc("The most tokens in a sequence. The default is the model's, lowered to fit the pool.")
    ] = None
    max_num_seqs: Annotated[Count, doc("The most sequences that run at once, samples and beams included.")] = 256
    max_num_batched_tokens: Annotated[
        Count | None, doc("The tokens that one step computes. The default is 256 on a CPU and 8192 on a GPU.")
    ] = None
    block_size: Annotated[Literal[16, 32, 64, 128], doc("The tokens in a KV block.")] = 16
    num_kv_blocks: Annotated[
        Count | None, doc("The blocks in the pool. The default fills a GPU, and is modest on a CPU.")
    ] = None
    gpu_memory_utilization: Annotated[
        float, Meta(gt=0, le=1), doc("The share of a GPU's memory that the engine may take.")
    ] = 0.9
    enable_prefix_caching: Annotated[bool, doc("Reuse the KV of prefixes and encoder inputs seen before.")] = True
    admission_policy: Annotated[
        Literal["max-utilization", "no-evict"],
        doc("Admit what fits now and preempt later, or admit only what fits to its end."),
    ] = "max-utilization"
    num_speculative_tokens: Annotated[
        int, Meta(ge=0, le=32), doc("Guess up to this many tokens a step by n-gram lookup. It changes no token.")
    ] = 0

    tensor_parallel_size: Annotated[Count, doc("The workers that share each layer.")] = 1
    pipeline_parallel_size: Annotated[Count, doc("The stages that the layers are divided into.")] = 1
    data_parallel_size: Annotated[Count, doc("The cores, each with its own copy of the model.")] = 1
    worker_endpoint: Annotated[
        str | None, doc("Where workers on other machines join, such as tcp://10.0.0.1:5556.")
    ] = None
    num_remote_workers: Annotated[
        int, Meta(ge=0), doc("How many of the workers, the last ranks, join at worker_endpoint.")
    ] = 0
    worker_join_timeout: Annotated[Seconds, doc("Seconds to wait for a missing remote worker.")] = 300.0

    max_logprobs: Annotated[int, Meta(ge=0), doc("The most alternatives that a request may ask for a token.")] = 20
    logits_processors: Annotated[list[str], doc("Processors, as module:name, that requests may ask for.")] = []
    mm_processor_kwargs: Annotated[dict[str, Any], doc("Arguments for the image processor.")] = {}
    limit_mm_per_prompt: Annotated[
        dict[Literal["image"], Annotated[int, Meta(ge=0)]], doc("The most images in a prompt.")
    ] = msgspec.field(default_factory=lambda: {"image": 4})
    max_image_pixels: Annotated[Count, doc("The most pixels in an image, before it is resized.")] = 80_000_000
    max_queued_requests: Annotated[Count, doc("The most unfinished requests. More are refused.")] = 16_384
    max_queued_bytes: Annotated[Count, doc("The most bytes in unfinished requests. More are refused.")] = 2**31
    worker_timeout: Annotated[Seconds, doc("Seconds without progress after which a worker is replaced.")] = 120.0
    max_worker_restarts: Annotated[
        int, Meta(ge=0), doc("Restarts in a row that complete no step, after which the engine gives up.")
    ] = 5

    zmq: Annotated[str | None, doc("An endpoint for direct clients, such as tcp://127.0.0.1:5555.")] = None
    zmq_keys: Annotated[str | None, doc("A folder of CURVE keys that protect the tcp endpoints.")] = None
    zmq_insecure: Annotated[bool, doc("Allow an endpoint beyond loopback without keys.")] = False

    def __post_init__(self) -> None:
        if (self.worker_endpoint is None) != (self.num_remote_workers == 0):
            raise ValueError("worker_endpoint and num_remote_workers go together")
        if self.num_remote_workers > self.num_workers:
            raise ValueError(f"num_remote_workers is above the {self.num_workers} that the parallel sizes call for")
        if self.data_parallel_size > 1 and (self.zmq or self.worker_endpoint):
            raise ValueError("zmq and worker_endpoint belong to one core, so they need data_parallel_size 1")

    @classmethod
    def from_options(cls, **options: Any) -> Self:
        """Check keyword arguments, which the constructor does not."""
        for name in options.keys() - set(cls.__struct_fields__):
            close = difflib.get_close_matches(name, cls.__struct_fields__, n=1)
            raise TypeError(f"There is no engine option {name!r}." + (f" Did you mean {close[0]!r}?" if close else ""))
        try:
            return msgspec.convert(options, cls)
        except msgspec.ValidationError as error:
            raise ValueError(f"Bad engine option: {error}".replace("$.", "")) from None

    @property
    def num_workers(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size
