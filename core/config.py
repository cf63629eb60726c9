"""The engine's options, declared once. Keyword arguments, flags and the options page derive from this."""

import contextlib
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct

from tercet.core.speculation import SpeculativeConfig, read_speculation
from tercet.core.wording import describe

MAX_RANK = 4096  # of an adapter
Count = Annotated[int, Meta(ge=1)]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]
Seconds = Annotated[float, Meta(gt=0, le=1e6)]


def doc(text: str) -> Meta:
    return Meta(description=text)


class GenerationOverrides(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    repeat_last_n: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    max_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = msgspec.field(default=None, name="max_new_tokens")
    stop_strings: list[str] | None = None


class EngineConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: Annotated[
        str,
        doc(
            "A name on the Hugging Face Hub, a folder that transformers or peft saved, a .gguf file, or"
            " owner/repo:Q4_K_M for a GGUF file on the Hub."
        ),
    ]
    tokenizer: Annotated[
        str | None, doc("A Hub name or folder to take the tokenizer from, in place of the model's.")
    ] = None
    revision: Annotated[str | None, doc("The branch, tag or commit of the model on the Hub.")] = None
    download_dir: Annotated[
        str | None, doc("The folder that holds downloaded models, in place of the Hugging Face cache.")
    ] = None
    trust_remote_code: Annotated[bool, doc("Let transformers run Python code that comes with the checkpoint.")] = False
    skip_tokenizer_init: Annotated[bool, doc("Load no tokenizer. Prompts and outputs are then token ids only.")] = False
    hf_overrides: Annotated[dict[str, Any], doc("Values that replace those in the model's config.json.")] = {}
    convert: Annotated[
        Literal["auto", "embed", "none"],
        doc(
            "embed makes any model give embeddings, and none makes a decoder generate whatever its folder says. auto "
            "goes by the config's architectures and the files of sentence-transformers."
        ),
    ] = "auto"
    load_format: Annotated[
        Literal["auto", "dummy"], doc("dummy uses random weights in place of the checkpoint's, to measure speed.")
    ] = "auto"
    generation_config: Annotated[
        Literal["auto", "vllm"],
        doc("auto uses the checkpoint's sampling defaults, such as its temperature. vllm ignores them."),
    ] = "auto"
    override_generation_config: Annotated[
        GenerationOverrides | None,
        doc(
            "Defaults that replace the checkpoint's: temperature, top_k, top_p, min_p, the three penalties, "
            "repeat_last_n, max_new_tokens and stop_strings. A request's own settings still win, and its stop strings "
            "are added to these."
        ),
    ] = None
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        doc(
            "The number type of the weights and activations. On a CPU, auto is bfloat16 if the processor multiplies "
            "that type and the model is a generator that is stored in it or in a quantised GGUF file. Otherwise it is "
            "float32, which gives transformers' tokens. On a GPU it is bfloat16, or float16 if the config or the card "
            "asks for that; but Gemma 2, Gemma 3 and GLM-4, which overflow in float16, take float32 on a card without "
            "bfloat16."
        ),
    ] = "auto"
    kv_cache_dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "fp8", "fp8_e5m2"],
        doc(
            "The number type of the KV cache. auto is that of dtype. With half the bits, twice the tokens fit, at some "
            "cost in accuracy. fp8 is E4M3, with the checkpoint's scales if it has any. Sums stay in float32."
        ),
    ] = "auto"
    quantization: Annotated[
        Literal[
            "int8",
            "fp8",
            "awq",
            "awq_marlin",
            "gptq",
            "gptq_marlin",
            "auto-round",
            "compressed-tensors",
            "modelopt",
            "modelopt_fp4",
            "gguf",
        ]
        | None,
        doc(
            "int8 and fp8 quantise float weights to 8 bits as they load. With fp8, a GPU that has that type rounds "
            "activations to it too. A checkpoint that is already quantised needs no flag: naming its format, as vLLM "
            "allows, only checks that it has that format."
        ),
    ] = None
    device: Annotated[
        str,
        Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)$"),
        doc("Where the model runs: cpu, cuda or cuda:N. auto takes CUDA if it is present."),
    ] = "auto"
    ops_backend: Annotated[
        Literal["auto", "reference", "cpu", "triton"],
        doc("The kernels to use: plain torch (reference), C (cpu) or Triton. auto takes the fastest for the device."),
    ] = "auto"
    deterministic: Annotated[
        bool, doc("On a GPU, make each result independent of what else is running. With the C kernels it always is.")
    ] = False
    enforce_eager: Annotated[
        bool, doc("Run every step from Python, without the recorded graphs that make decoding faster.")
    ] = False
    seed: Annotated[
        Annotated[int, Meta(ge=0, le=2**63 - 1)] | None,
        doc("Makes runs repeatable: requests without a seed get one derived from this. It also seeds dummy weights."),
    ] = None

    max_model_len: Annotated[
        Count | None,
        doc(
            "The most tokens in a prompt and its output together. The default is the model's context, lowered if the "
            "KV cache is smaller."
        ),
    ] = None
    max_num_seqs: Annotated[
        Count, doc("The most sequences that run at once. Each sample or beam of a request is one.")
    ] = 256
    max_num_batched_tokens: Annotated[
        Count | None,
        doc(
            "The most tokens that one step computes. A longer prompt takes several steps. The default is 256 on a CPU,"
            " or 512 for a model whose hidden size is at most 640, or 1024 if that is an encoder that embeds or ranks."
            " On a GPU it is 8192, or 2048 if the CPU computes all of a prompt's experts. Unless it is set, a CPU takes"
            " less of a prompt while other requests decode, so that none of them waits half a second."
        ),
    ] = None
    block_size: Annotated[
        Literal[16, 32, 64, 128], doc("The tokens in a block, the unit in which the KV cache is handed out.")
    ] = 16
    num_kv_blocks: Annotated[
        Count | None,
        doc(
            "The size of the KV cache, in blocks. The default fills a GPU. On a CPU it holds about 65,536 tokens, or "
            "768 MiB if that is more, but takes at most half of the free memory."
        ),
    ] = None
    gpu_memory_utilization: Annotated[
        float, Meta(gt=0, le=1), doc("The share of a GPU's memory that the engine may take.")
    ] = 0.9
    cpu_moe: Annotated[
        bool,
        doc("Keep the experts in host memory and run them on the CPU, while the GPU runs the rest of the model."),
    ] = False
    n_cpu_moe: Annotated[int, Meta(ge=0), doc("As cpu_moe, for the experts of only the model's first N layers.")] = 0
    stream_experts: Annotated[
        bool,
        doc(
            "For a long prompt, send the experts that are in host memory to the GPU, one layer at a time. They then "
            "take twice the host memory."
        ),
    ] = False
    kv_cache_share: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        doc(
            "To leave room for other models, give the KV cache only this share of the memory that it could take, "
            "though enough for one context. gpu_memory_utilization then bounds all that is on the card. A server of "
            "several models sets it for each."
        ),
    ] = None
    enable_prefix_caching: Annotated[
        bool, doc("Do not compute again the start of a prompt, or an encoder's input, that is still in the KV cache.")
    ] = True
    kv_offloading_size: Annotated[
        Annotated[float, Meta(ge=0, le=2**30)] | None,
        doc(
            "Keep copies of cached KV and recurrent states in this many GiB of host memory, so that prompts still hit "
            "after the KV cache has evicted them."
        ),
    ] = None
    kv_offloading_dir: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        doc(
            "Keep those copies in this folder instead, within kv_offloading_size. They then serve a restarted engine "
            "and other replicas too."
        ),
    ] = None
    admission_policy: Annotated[
        Literal["max-utilization", "no-evict"],
        doc(
            "max-utilization starts every request that fits now, and pauses some if the KV cache runs out. no-evict "
            "starts a request only if it is sure to fit until its end."
        ),
    ] = "max-utilization"
    num_speculative_tokens: Annotated[
        int,
        Meta(ge=0, le=32),
        doc(
            "Guess up to this many tokens ahead from repeats in the text, and check them in one step. The output "
            "stays the same."
        ),
    ] = 0
    speculative_config: Annotated[
        dict[str, Any] | None,
        doc(
            'Have a small model draft tokens, as in {"model": NAME, "num_speculative_tokens": 8}, or guess them from '
            'repeats and earlier answers, with {"method": "suffix"}. The model may be a trained head. A checkpoint '
            'with an MTP head may draft with it unasked, which {"method": "none"} prevents. The output stays the same.'
        ),
    ] = None

    enable_lora: Annotated[bool, doc("Let each request choose a LoRA adapter. lora_modules turns this on too.")] = False
    lora_modules: Annotated[
        list[str], doc("The adapters that requests may name, each as name=path. A path may be a name on the Hub.")
    ] = []
    max_loras: Annotated[
        int, Meta(ge=1, le=1024), doc("The most adapters that run at once. Any further ones take turns with them.")
    ] = 8
    max_lora_rank: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_RANK)] | None,
        doc("Set aside room for adapters of this rank, and refuse higher ones. By default the room grows as needed."),
    ] = None

    tensor_parallel_size: Annotated[Count, doc("Split each layer among this many devices.")] = 1
    enable_expert_parallel: Annotated[
        bool, doc("Give each of the tensor_parallel_size devices whole experts, in place of a slice of every expert.")
    ] = False
    pipeline_parallel_size: Annotated[
        Count, doc("Divide the layers into this many stages, each on its own devices.")
    ] = 1
    data_parallel_size: Annotated[
        Count, doc("Run this many copies of the model, and spread the requests over them.")
    ] = 1
    data_parallel_backend: Annotated[
        Literal["mp", "ray"],
        doc("Where those copies run: as processes on this machine (mp), or wherever a Ray cluster has room (ray)."),
    ] = "mp"
    worker_endpoint: Annotated[
        str | None, doc("The endpoint at which workers on other machines join, such as tcp://10.0.0.1:5556.")
    ] = None
    num_remote_workers: Annotated[
        int, Meta(ge=0), doc("How many workers run on other machines. They take the last ranks.")
    ] = 0
    worker_join_timeout: Annotated[Seconds, doc("Seconds to wait for a worker to join before the engine gives up.")] = (
        300.0
    )

    max_logprobs: Annotated[
        int, Meta(ge=0), doc("The highest logprobs or prompt_logprobs that a request may ask for.")
    ] = 20
    logprobs_mode: Annotated[
        LogprobsMode,
        doc("What logprobs hold: logprobs or logits, as the model gives them (raw) or as a token is drawn from them."),
    ] = "raw_logprobs"
    enable_return_routed_experts: Annotated[
        bool, doc("Give each output its routed_experts: the experts that each token took in each layer.")
    ] = False
    logits_processors: Annotated[
        list[str], doc("The logits processors, each as module:name, that requests may ask for.")
    ] = []
    mmproj: Annotated[
        str | None,
        doc(
            "The file with which a model in GGUF takes pictures: a path, owner/repo:TAG, or a tag in the model's "
            "repository. By default it is the one beside the model."
        ),
    ] = None
    mm_processor_kwargs: Annotated[dict[str, Any], doc("Keyword arguments for the model's image processor.")] = {}
    limit_mm_per_prompt: Annotated[
        dict[Literal["image"], Annotated[int, Meta(ge=0)]], doc("The most images in a prompt.")
    ] = msgspec.field(default_factory=lambda: {"image": 4})
    max_image_pixels: Annotated[Count, doc("The most pixels in an image, before it is resized.")] = 80_000_000
    max_audio_seconds: Annotated[Seconds, doc("The longest recording to transcribe, in seconds.")] = 21_600.0
    max_queued_requests: Annotated[
        Count,
        doc(
            "The most unfinished requests in the engine. More are refused over HTTP and ZeroMQ, and wait in Python "
            "and batches."
        ),
    ] = 16_384
    max_queued_bytes: Annotated[Count, doc("The same limit, for the bytes that unfinished requests hold.")] = 2**31
    worker_timeout: Annotated[Seconds, doc("Restart a worker that has made no progress for this many seconds.")] = 120.0
    max_worker_restarts: Annotated[
        int, Meta(ge=0), doc("Give up after this many restarts in a row, of workers or of a core, that fail.")
    ] = 5

    zmq: Annotated[str | None, doc("Accept ZeroMQ clients at this endpoint, such as tcp://127.0.0.1:5555.")] = None
    zmq_keys: Annotated[
        str | None, doc("A folder made by `tercet keys`. Only holders of its keys can connect to the tcp endpoints.")
    ] = None
    zmq_insecure: Annotated[bool, doc("Allow a tcp endpoint that other machines can reach, even without keys.")] = False
    zmq_controls: Annotated[
        bool,
        doc("Let the clients at zmq pause the engine, put it to sleep, and name files with new weights for it."),
    ] = False

    def __post_init__(self) -> None:
        if (self.worker_endpoint is None) != (self.num_remote_workers == 0):
            raise ValueError("worker_endpoint and num_remote_workers go together")
        if self.num_remote_workers > self.num_workers:
            raise ValueError(f"num_remote_workers is above the {self.num_workers} that the parallel sizes call for")
        if self.data_parallel_size > 1 and (self.zmq or self.worker_endpoint):
            raise ValueError("zmq and worker_endpoint belong to one core, so they need data_parallel_size 1")
        if self.zmq_controls and not self.zmq:
            raise ValueError("zmq_controls goes with zmq")
        if self.kv_cache_share is not None and self.num_kv_blocks is not None:
            raise ValueError("kv_cache_share and num_kv_blocks both size the KV cache, so give only one")
        if self.kv_offloading_dir is not None and not self.kv_offloading_size:
            raise ValueError("kv_offloading_dir needs kv_offloading_size, the GiB that the folder may take")
        if self.kv_offloading_size and not self.enable_prefix_caching:
            raise ValueError("kv_offloading_size extends the prefix cache, so it needs enable_prefix_caching")
        if len(self.named_adapters) < len(self.lora_modules):
            raise ValueError("lora_modules gives one name to several adapters")
        if self.data_parallel_backend == "ray":
            if self.zmq or self.zmq_keys or self.zmq_insecure or self.worker_endpoint:
                raise ValueError(
                    "with Ray each replica gets an endpoint and keys, so leave out zmq* and worker_endpoint"
                )
            if ":" in self.device:
                raise ValueError("Ray assigns the GPUs, so device takes no number")
        if self.stream_experts and not self.has_host_experts:
            raise ValueError("stream_experts is for experts in host memory, so it needs cpu_moe or n_cpu_moe")
        if self.stream_experts and self.deterministic:
            raise ValueError("stream_experts chooses kernels by the size of a step, which deterministic rules out")
        if self.enable_return_routed_experts and self.pipeline_parallel_size > 1:
            raise ValueError("enable_return_routed_experts needs pipeline_parallel_size 1. Use tensor_parallel_size")
        speculation = self.speculation
        if speculation and (speculation.model or speculation.head_method) and self.pipeline_parallel_size > 1:
            raise ValueError(
                "a head or a draft model needs pipeline_parallel_size 1. Use tensor_parallel_size, or 'ngram' drafts"
            )

    @classmethod
    def from_options(cls, **options: Any) -> Self:
        """Check keyword arguments, which the constructor does not."""
        try:
            return msgspec.convert(options, cls)
        except msgspec.ValidationError as error:
            raise ValueError(f"Bad engine option: {describe(error)}") from None

    @property
    def speculation(self) -> SpeculativeConfig | None:
        return read_speculation(self.speculative_config, self.num_speculative_tokens)

    @property
    def has_host_experts(self) -> bool:
        return self.cpu_moe or self.n_cpu_moe > 0

    @property
    def takes_adapters(self) -> bool:
        return self.enable_lora or bool(self.lora_modules)

    @property
    def named_adapters(self) -> dict[str, str]:
        """The path of each of the `lora_modules`, by its name."""
        return dict(map(_name_and_path, self.lora_modules))

    @property
    def num_workers(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size


def _name_and_path(module: str) -> tuple[str, str]:
    name, _, path = module.partition("=")
    if module.startswith("{"):  # as vLLM also takes it
        with contextlib.suppress(msgspec.DecodeError, KeyError, RecursionError):
            given = msgspec.json.decode(module, type=dict[str, str | None])
            name, path = given["name"] or "", given["path"] or ""
    if not (0 < len(name) <= 256 and path):
        raise ValueError(f"lora_modules takes name=path, with a name of up to 256 characters, not {module[:300]!r}")
    return name, path
