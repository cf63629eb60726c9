"""Each option of vLLM 0.26 that Tercet does not have: the values that are accepted, and the reason."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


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
MACHINES = "one frontend runs all replicas. For more machines see data_parallel_backend and worker_endpoint"
# Those that vLLM's server has, and its `EngineArgs` lacks.
SERVER_RULES: dict[str, Rule] = {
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
    "exclude_tools_when_tool_choice_none": _switch("the prompt describes every tool that is sent", only=False),
    **_each("grpc tokens_only", _switch("token ids go to /v1/completions, or over ZeroMQ", only=False)),
    "fingerprint_mode": _only("full", reason="system_fingerprint names Tercet and its version"),
    "fingerprint_value": _only(reason="system_fingerprint names Tercet and its version"),
    "ssl_ciphers": _only(reason="the ciphers are the HTTP library's. Put a proxy in front to choose others"),
    **_each("h11_max_incomplete_event_size h11_max_header_count", _only(reason="a request's head has a fixed limit")),
    "enable_offline_docs": _switch("the page and /openapi.json need no network"),
    "chat_template": _only(reason="a template goes with each call to chat()"),
    "chat_template_content_format": _any("the template is tried, to see which form of content it takes"),
    "max_log_len": _any("prompts are never logged"),
    "log_config_file": _only(reason="--log-format and TERCET_LOG_LEVEL shape the log"),
    "enable_log_outputs": _switch("outputs are never logged", only=False),
    "enable_log_deltas": _switch("outputs are never logged"),
    "log_error_stack": _switch("an unexpected error is always logged with its stack"),
    "disable_uvicorn_access_log": _switch("requests are logged only with --enable-log-requests"),
    "disable_access_log_for_endpoints": Rule(_are_probes, "only probes and /metrics are left out of the log"),
}
RULES: dict[str, Rule] = {
    **SERVER_RULES,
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
    **_each("ignore_patterns safetensors_load_strategy", _any("only the files that are needed are fetched and mapped")),
    "use_tqdm_on_load": _switch("loading shows a bar on a terminal"),
    "hf_config_path": _only(reason="the config is the model's own. Change its values in hf_overrides"),
    "quantization_config": _only(reason="a checkpoint says how it is quantised, and quantization rounds a plain one"),
    "allow_deprecated_quantization": _switch("no format is deprecated"),
    "use_fp64_gumbel": _switch("the sampler's noise is float32", only=False),
    "diffusion_config": _only(reason="diffusion models are not served"),
    "reasoning_config": _only(reason="reasoning's tags come from the template, or from a request's reasoning_tags"),
    **_each(
        "safetensors_prefetch_num_threads safetensors_prefetch_block_size model_loader_extra_config "
        "pt_load_map_location",
        _any("there is one loader"),
    ),
    **_each(
        "model_class_overrides io_processor_plugin worker_extension_cls scheduler_cls tool_server",
        _only(reason="no plug-ins are loaded"),
    ),
    "worker_cls": _only("auto", reason="no plug-ins are loaded"),
    "additional_config": _only(reason="every option has a name of its own"),
    "weight_transfer_config": _only(
        reason="only `tercet serve` receives weights by NCCL. In Python, call load_weights"
    ),
    "return_sampling_mask": _switch("only `tercet serve` returns sampling masks", only=False),
    "enable_scale_out": _switch("a server always has /inference/v1/generate"),
    # Memory and scheduling
    "swap_space": _any("a paused request is computed again, and never swapped out"),
    "preemption_mode": _only("recompute", reason="a paused request is computed again"),
    "cpu_offload_gb": _only(0, reason="only experts leave the device, with cpu_moe. Or use a quantised checkpoint"),
    "calculate_kv_scales": _switch("an FP8 cache has the checkpoint's scales, or none", only=False),
    "kv_cache_memory_bytes": _only(reason="the cache is sized by num_kv_blocks or gpu_memory_utilization"),
    **_each("kv_transfer_config kv_events_config", _only(reason="engines share KV only through kv_offloading_dir")),
    "kv_offloading_backend": _only("native", reason="KV is offloaded to host memory, or to kv_offloading_dir"),
    "prefix_caching_hash_algo": _any("prefixes are hashed with SHA-256"),
    "enable_chunked_prefill": _switch("prefill is always chunked. max_num_batched_tokens sets the chunk", only=True),
    "long_prefill_token_threshold": _only(0, reason="max_num_batched_tokens sets the chunk"),
    "max_num_partial_prefills": _any("prompts share each step's max_num_batched_tokens"),
    "scheduling_policy": _only("fcfs", "priority", reason="requests run by priority, and then by arrival"),
    **_each("async_scheduling disable_async_output_proc", _switch("a step is always planned while the last one runs")),
    "num_scheduler_steps": _any("a step is always planned while the last one runs"),
    "use_v2_block_manager": _switch("there is one block manager"),
    "enable_sleep_mode": _switch("an engine can always sleep"),
    "enable_cumem_allocator": _switch("torch's allocator holds the memory"),
    "kv_cache_dtype_skip_layers": _only(reason="every layer's KV has the type that kv_cache_dtype sets"),
    "ec_transfer_config": _only(reason="an encoder's results stay in its engine"),
    "kv_sharing_fast_prefill": _switch("every layer computes every token of a prompt"),
    "disable_hybrid_kv_cache_manager": _switch("all layers' caches share one pool"),
    **_each(
        "offload_backend cpu_offload_params offload_num_in_group offload_prefetch_step offload_params",
        _any("weights stay on the device"),
    ),
    "offload_group_size": _only(0, reason="only experts leave the device, with cpu_moe. Or use a quantised checkpoint"),
    **_each(
        "mamba_backend mamba_cache_dtype mamba_ssm_cache_dtype mamba_cache_philox_rounds gdn_prefill_backend",
        _any("recurrent layers choose their own kernels, and keep their state in float32"),
    ),
    "enable_mamba_cache_stochastic_rounding": _switch("recurrent layers keep their state in float32"),
    **_each("mamba_block_size mamba_cache_mode prefix_match_unit", _any("the scheduler chooses where a hit can end")),
    **_each(
        "max_num_scheduled_tokens max_long_partial_prefills prefill_schedule_interval",
        _any("prompts share each step's max_num_batched_tokens"),
    ),
    "disable_chunked_mm_input": _switch("an image is cut only where that changes no result"),
    "scheduler_reserve_full_isl": _switch("a request is admitted when it fits, or by admission_policy"),
    "watermark": _any("a request is admitted when it fits, or by admission_policy"),
    "performance_mode": _any("one scheduler serves every load"),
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
    **_each(
        "attention_config kernel_config ir_op_priority moe_backend linear_backend mm_encoder_attn_backend",
        _any("each operation has one kernel for each device"),
    ),
    **_each(
        "enable_flashinfer_autotune enable_bf16x3_router_gemm specialize_active_lora",
        _switch("each operation has one kernel for each device"),
    ),
    **_each("override_attention_dtype mm_encoder_attn_dtype", _only(reason="attention has the type that dtype sets")),
    "device_ids": _only(reason="CUDA_VISIBLE_DEVICES chooses the cards"),
    "numa_bind": _switch("processes are not bound. Start the command under numactl", only=False),
    **_each("numa_bind_nodes numa_bind_cpus", _only(reason="processes are not bound. Start the command under numactl")),
    "ray_workers_use_nsight": _switch("no profiler is built in", only=False),
    "profiler_config": _only(reason="no profiler is built in"),
    # More machines
    "nnodes": _only(1, reason=MACHINES),
    **_each("node_rank data_parallel_rank data_parallel_start_rank", _only(0, reason=MACHINES)),
    **_each("data_parallel_size_local data_parallel_address", _only(reason=MACHINES)),
    **_each(
        "data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb enable_elastic_ep",
        _switch(MACHINES, only=False),
    ),
    **_each(
        "master_addr master_port data_parallel_rpc_port data_parallel_supervisor_port dp_supervisor_probe_interval_s "
        "dp_supervisor_probe_timeout_s dp_supervisor_probe_failure_threshold distributed_timeout_seconds "
        "cpu_distributed_timeout_seconds",
        _any("the core connects its workers, and watches them"),
    ),
    **_each(
        "decode_context_parallel_size prefill_context_parallel_size",
        _only(1, reason="a sequence is not divided among devices. Use tensor_parallel_size"),
    ),
    **_each(
        "dcp_comm_backend dcp_kv_cache_interleave_size cp_kv_cache_interleave_size",
        _any("a sequence is not divided among devices"),
    ),
    **_each(
        "all2all_backend eplb_config expert_placement_strategy ubatch_size dbo_decode_token_threshold "
        "dbo_prefill_token_threshold",
        _any("tensor_parallel_size divides the experts' work"),
    ),
    **_each(
        "enable_ep_weight_filter enable_eplb enable_dbo", _switch("tensor_parallel_size divides the experts' work")
    ),
    "disable_nccl_for_dp_synchronization": _switch("replicas do not wait for each other"),
    # Features
    "enable_tower_connector_lora": _switch("adapters change only the language model", only=False),
    "lora_target_modules": _only(reason="an adapter's own config names its modules"),
    "default_mm_loras": _only(reason="each request names its adapter"),
    **_each("enable_mixed_moe_lora_format enable_moe_shared_loras", _switch("adapters have PEFT's form", only=False)),
    "enable_mm_embeds": _switch("images come as images", only=False),
    "mm_encoder_only": _switch("an encoder runs in the same worker as its model", only=False),
    "interleave_mm_strings": _switch("texts and images keep their order in a message", only=True),
    "media_io_kwargs": _only(reason="images are decoded in one way, and there is no video"),
    **_each(
        "mm_processor_cache_type mm_shm_cache_max_object_size_mb mm_tensor_ipc mm_ipc_gpu_memory_gb "
        "mm_encoder_fp8_scale_save_margin",
        _any("images are encoded and cached by the workers"),
    ),
    **_each(
        "mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path", _only(reason="an encoder's attention is not in FP8")
    ),
    "video_pruning_rate": _any("there is no video"),
    "enable_flash_late_interaction": _switch("a text has one vector"),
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
    "enable_reasoning": _switch("reasoning is separate whenever its syntax is known"),
    **_each("tool_parser_plugin reasoning_parser_plugin middleware", _only(reason="the server loads no plug-ins")),
    "renderer_num_workers": _any("the server has its own threads for templates and tokenising"),
    "stream_interval": _only(1, reason="a stream sends each step's tokens, or more to a slow reader"),
    "fail_on_environ_validation": _switch("unknown variables in the environment are not read", only=False),
    # Logs
    "show_hidden_metrics_for_version": _any("no metric is hidden"),
    "kv_cache_metrics_sample": _any("the cache's metrics count every block"),
    **_each(
        "kv_cache_metrics cudagraph_metrics enable_mfu_metrics enable_per_request_metrics enable_server_load_tracking "
        "enable_layerwise_nvtx_tracing enable_logging_iteration_details",
        _switch("/metrics and /stats have all that is measured", only=False),
    ),
    "aggregate_engine_logging": _switch("one line counts all replicas"),
    "jit_monitor_mode": _only("warn", reason="compiling is not watched"),
    "jit_monitor_verbose": _switch("compiling is not watched", only=False),
    "disable_log_stats": _switch("only a server logs statistics, and every result has its metrics"),
    **_each("enable_log_requests disable_log_requests", _switch("only a server logs requests")),
    "enable_metrics": _switch("only `tercet serve` has metrics, and always", only=False),
    "otlp_traces_endpoint": _only(reason="only `tercet serve` sends traces"),
    "collect_detailed_traces": _only(
        reason="a span times its request's queue, prefill and decoding, and no single step"
    ),
}
