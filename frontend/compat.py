"""vLLM's names for options, which Python and the command line both read through this module.

A name is honoured, or accepted because there is nothing to do for it, or refused with the reason. An option that
Tercet really has never comes to the table.
"""

import difflib
import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec

from tercet.core.config import EngineConfig

log = logging.getLogger(__name__)


class OptionError(TypeError, ValueError):
    """Everything that is wrong with the options, be it their names or their values."""


class Rule(NamedTuple):
    accepts: Callable[[Any], bool]
    reason: str  # how Tercet behaves
    is_switch: bool = False


def _any(reason: str) -> Rule:
    return Rule(lambda _: True, reason)


def _only(*values: Any, reason: str) -> Rule:
    return Rule(lambda value: value in (*values, "", [], {}), reason)


def _switch(reason: str, only: bool | None = None) -> Rule:
    return Rule(lambda value: only in (None, bool(value)), reason, is_switch=True)


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


def _are_probes(paths: Any) -> bool:
    return {path.strip() for path in str(paths).split(",")} <= UNLOGGED_PATHS


UNLOGGED_PATHS = {"/health", "/live", "/metrics", "/ping", "/ready", "/version"}
TASK = "a model's task comes from its checkpoint, unless convert is set"
RULES: dict[str, Rule] = {
    # The model
    "tokenizer_mode": _only("auto", "hf", "slow", "mistral", reason="transformers chooses the tokenizer"),
    "config_format": _only("auto", "hf", reason="the config is read from config.json, or from a GGUF file"),
    **_each("tokenizer_revision code_revision", _only(reason="one revision serves for all of a model's files")),
    "hf_token": Rule(lambda value: value is True, "the token comes from HF_TOKEN or from `hf auth login`"),
    "task": _only("auto", "classify", "score", "transcription", reason=TASK),
    "runner": _only("auto", "pooling", reason=TASK),
    **_each("pooler_config override_pooler_config", _only(reason="the checkpoint's own files say how it pools")),
    "model_impl": _only("auto", "vllm", reason="a model runs on transformers' code only if it has no native code"),
    **_each("rope_scaling rope_theta", _only(reason="the config's values hold. Change them in hf_overrides")),
    "disable_sliding_window": _switch("a model's windows always hold", only=False),
    "enable_prompt_embeds": _switch("prompts are text or token ids", only=False),
    "logprobs_mode": _only("raw_logprobs", reason="logprobs are always those of the raw distribution"),
    **_each("ignore_patterns safetensors_load_strategy", _any("only the files that are needed are fetched and mapped")),
    "use_tqdm_on_load": _switch("loading shows a bar on a terminal"),
    # Memory and scheduling
    "swap_space": _any("a paused request is computed again, and never swapped out"),
    "preemption_mode": _only("recompute", reason="a paused request is computed again"),
    "cpu_offload_gb": _only(0, reason="weights stay on the device. Use a quantised checkpoint, or more devices"),
    "kv_cache_dtype": _only("auto", reason="KV has the type that dtype sets"),
    "calculate_kv_scales": _switch("KV is not quantised"),
    "kv_cache_memory_bytes": _only(reason="the cache is sized by num_kv_blocks or gpu_memory_utilization"),
    **_each("kv_transfer_config kv_events_config kv_offloading_size", _only(reason="KV stays in its engine")),
    "prefix_caching_hash_algo": _any("prefixes are hashed with SHA-256"),
    "enable_chunked_prefill": _switch("prefill is always chunked. max_num_batched_tokens sets the chunk", only=True),
    "long_prefill_token_threshold": _only(0, reason="max_num_batched_tokens sets the chunk"),
    "max_num_partial_prefills": _any("prompts share each step's max_num_batched_tokens"),
    "scheduling_policy": _only("fcfs", "priority", reason="requests run by priority, and then by arrival"),
    **_each("async_scheduling disable_async_output_proc", _switch("a step is always planned while the last one runs")),
    "num_scheduler_steps": _any("a step is always planned while the last one runs"),
    "use_v2_block_manager": _switch("there is one block manager"),
    "enable_sleep_mode": _switch("an engine cannot sleep. Close it and start another", only=False),
    # Kernels and devices
    **_each(
        "compilation_config optimization_level max_seq_len_to_capture cuda_graph_sizes cudagraph_capture_sizes "
        "max_cudagraph_capture_size",
        _any("nothing is compiled, and steps are recorded as graphs unless enforce_eager is set"),
    ),
    "attention_backend": _any("there is one attention kernel for each device"),
    "disable_cascade_attn": _switch("there is one attention kernel for each device"),
    "disable_custom_all_reduce": _switch("devices always talk through torch.distributed"),
    "distributed_executor_backend": _only(
        "mp", "uni", reason="workers are processes. For more machines see data_parallel_backend and worker_endpoint"
    ),
    "max_parallel_loading_workers": _any("each worker reads only its own share"),
    "enable_expert_parallel": _switch("tensor_parallel_size divides the experts' work"),
    # Features
    "max_cpu_loras": _any("an adapter that is not running stays in its files"),
    "lora_dtype": _only("auto", reason="adapters have the type of the activations"),
    "fully_sharded_loras": _switch("an adapter is divided as the layers that it changes are"),
    "guided_decoding_backend": _any("llguidance enforces every constraint"),
    "structured_outputs_config": Rule(
        lambda value: isinstance(value, Mapping) and value.keys() <= {"backend", "disable_fallback"},
        "llguidance enforces every constraint, and its options go with each request",
    ),
    **_each("mm_processor_cache_gb mm_encoder_tp_mode", _any("images are encoded and cached by the workers")),
    **_each("disable_mm_preprocessor_cache skip_mm_profiling", _switch("images are encoded and cached by the workers")),
    "allowed_local_media_path": _any("only a server's callers are kept from local files"),
    "served_model_name": _any("only a server or a batch names its model"),
    "chat_template": _only(reason="a template goes with each call to chat()"),
    "chat_template_content_format": _any("the template is tried, to see which form of content it takes"),
    "enable_reasoning": _switch("reasoning_parser alone decides where reasoning goes"),
    **_each("tool_parser_plugin reasoning_parser_plugin middleware", _only(reason="the server loads no plug-ins")),
    # The server
    "uds": _only(reason="the server listens on TCP"),
    "api_server_count": _only(1, reason="there is one server process. More can join a core with --connect"),
    "headless": _switch("an engine without HTTP is `tercet core`", only=False),
    "disable_frontend_multiprocessing": _switch("the engine always has processes of its own"),
    "response_role": _only("assistant", reason="replies have the role assistant"),
    **_each("allowed_methods allowed_headers", _only(["*"], reason="an allowed origin may use any method and header")),
    "enable_ssl_refresh": _switch("certificates are read once, at the start", only=False),
    **_each(
        "enable_request_id_headers enable_prompt_tokens_details enable_tokenizer_info_endpoint",
        _switch("it is always on"),
    ),
    "disable_fastapi_docs": _switch("there are no FastAPI pages"),
    **_each("return_tokens_as_token_ids enable_force_include_usage", _switch("each request asks for it", only=False)),
    # Logs
    "disable_log_stats": _switch("only a server logs statistics, and every result has its metrics"),
    **_each("enable_log_requests disable_log_requests", _switch("only a server logs requests")),
    "disable_uvicorn_access_log": _switch("requests are logged only with --enable-log-requests"),
    "disable_access_log_for_endpoints": Rule(_are_probes, "only probes and /metrics are left out of the log"),
    "max_log_len": _any("prompts are never logged"),
    "enable_log_outputs": _switch("outputs are never logged", only=False),
    "log_config_file": _only(reason="--log-format and TERCET_LOG_LEVEL shape the log"),
    "enable_metrics": _switch("only `tercet serve` has metrics, and always", only=False),
    **_each("otlp_traces_endpoint collect_detailed_traces", _only(reason="no traces are sent. Scrape /metrics")),
}
# vLLM's name, and Tercet's with the change to the value.
RENAMED: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "num_gpu_blocks_override": ("num_kv_blocks", lambda count: count),
    "disable_log_requests": ("enable_log_requests", lambda is_off: not is_off),
}
CONVERSIONS = {"embed": "embed", "embedding": "embed", "generate": "none"}  # a task or a runner, as a value of convert
# Tercet's option, and vLLM's other spellings of its values. None stands for the default.
SPELLINGS: dict[str, dict[str, Any]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "load_format": dict.fromkeys(["hf", "safetensors", "pt", "gguf"], "auto"),  # the files show which it is
    "max_model_len": {"auto": None, "-1": None},
    "device": {"gpu": "cuda"},
}
SIZE = re.compile(r"(\d{1,12}(?:\.\d{1,12})?)([kmgKMG])")
SIZED = ("max_model_len", "max_num_batched_tokens", "max_queued_bytes", "max_body_bytes", "max_tokens")


def respelled(name: str, value: Any) -> Any:
    """The value of one of Tercet's options, from any way in which vLLM takes it."""
    if name in SIZED and (size := SIZE.fullmatch(str(value))):  # 32K is 32,768, and 32k is 32,000
        return int(Decimal(size[1]) * (1024 if size[2].isupper() else 1000) ** ("kmg".index(size[2].lower()) + 1))
    if name == "limit_mm_per_prompt" and isinstance(value, Mapping):  # no prompt has these, so any limit holds
        return {kind: count for kind, count in value.items() if kind not in ("video", "audio")}
    if name == "dtype":
        value = str(value).removeprefix("torch.")
    return SPELLINGS.get(name, {}).get(str(value), value)


class Translation:
    """Sorts the options that Tercet does not have. `spell` writes a name as the user would."""

    def __init__(self, known: Collection[str], spell: Callable[[str], str]) -> None:
        self.values: dict[str, Any] = {}  # of Tercet's options
        self.problems: list[str] = []
        self._known, self._spell = known, spell
        self._unneeded: list[str] = []

    def add_foreign(self, name: str, value: Any) -> bool:
        """Returns whether the name is one of vLLM's."""
        if name in RENAMED and (ours := RENAMED[name][0]) in self._known:
            self.values[ours] = RENAMED[name][1](value)
        elif name in ("task", "runner") and str(value) in CONVERSIONS and "convert" in self._known:
            self.values.setdefault("convert", CONVERSIONS[value])
        elif (rule := RULES.get(name)) is None:
            return False
        elif rule.accepts(value):
            self._unneeded.append(f"{self._spell(name)} ({rule.reason.partition('. ')[0]})")
        else:
            is_word = isinstance(value, str | int) and name != "hf_token" and value is not True
            shown = f" {value!s:.40}" if is_word else ""
            self.problems.append(f"{self._spell(name)}{shown} is not supported: {rule.reason}.")
        return True

    def suggestion(self, name: str, others: Iterable[str] = ()) -> str:
        close = difflib.get_close_matches(name, [*self._known, *others], n=1, cutoff=0.75)
        return f" Did you mean {self._spell(close[0])}?" if close else ""

    def notes(self) -> list[str]:
        """One line, if there is anything to say."""
        return [f"These options of vLLM's change nothing here: {'; '.join(self._unneeded)}."] * bool(self._unneeded)


def engine_config(options: Mapping[str, Any]) -> EngineConfig:
    """From keyword arguments. As in vLLM, None leaves an option at its default."""
    types = {field.name: field.type for field in msgspec.structs.fields(EngineConfig)}
    translation = Translation(types, repr)
    for name, value in options.items():
        if name in types:
            if value is not None and (value := respelled(name, value)) is not None:
                translation.values[name] = value
        elif (value is not None or name not in RULES | RENAMED) and not translation.add_foreign(name, value):
            translation.problems.append(f"There is no engine option {name!r}.{translation.suggestion(name)}")
    for name, value in translation.values.items():
        try:
            msgspec.convert(value, types[name])
        except msgspec.ValidationError as error:
            translation.problems.append(f"Bad engine option {name}: {str(error).replace('$', name)}.")
    if translation.problems:
        raise OptionError(" ".join(translation.problems))
    for note in translation.notes():
        log.warning("%s", note)
    return EngineConfig.from_options(**translation.values)


# What a program may look for in the package or on an `LLM`, and what to do instead.
ABSENT = {
    **dict.fromkeys(
        ("EngineArgs", "AsyncEngineArgs", "from_engine_args"),
        "Give the options to LLM(...) or AsyncLLM(...) as keywords",
    ),
    **dict.fromkeys(("LLMEngine", "llm_engine"), "Use LLM.stream or LLM.as_completed, and LLM.stats"),
    "AsyncLLMEngine": "Use AsyncLLM",
    **dict.fromkeys(("BeamSearchParams", "beam_search"), "Use SamplingParams(use_beam_search=True, n=width)"),
    "GuidedDecodingParams": "Use SamplingParams(structured_outputs=StructuredOutputsParams(...))",
    "RequestOutputKind": "AsyncLLM.generate gives the growing output, and AsyncLLM.stream the deltas",
    "reset_prefix_cache": "Give later prompts another cache_salt",
    **dict.fromkeys(("sleep", "wake_up"), "Close the engine and start another"),
    **dict.fromkeys(("collective_rpc", "apply_model"), "The model runs in other processes, which take no code"),
    **dict.fromkeys(("encode", "reward"), "Use LLM.embed or LLM.classify, which give one vector for a text"),
    "get_metrics": "Use LLM.stats",
}


def missing_name(owner: str, name: str, absent_error: type[Exception] = AttributeError) -> Exception:
    """`from module import name` would drop an `AttributeError`'s message, so a module asks for an `ImportError`."""
    if name in ABSENT:
        return absent_error(f"Tercet does not have vLLM's {name}. {ABSENT[name]}.")
    return AttributeError(f"{owner} has no attribute {name!r}")
