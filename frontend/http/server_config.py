"""The server's options, declared once. Flags and the options page derive from this."""

from typing import Annotated, Literal

from msgspec import Meta, field

from tercet.core.config import doc
from tercet.frontend.api.config import ApiConfig

BACKLOG = 4096


class ServerConfig(ApiConfig, frozen=True, kw_only=True, forbid_unknown_fields=True):
    host: Annotated[
        str, doc("The address to listen on. 0.0.0.0 opens the server to the network, and :: does so for IPv6 too.")
    ] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535), doc("The port to listen on. With 0, a free port is chosen.")] = 8000
    api_key: Annotated[
        list[str], doc("Callers must send one of these keys as a bearer token. You can also set TERCET_API_KEY.")
    ] = field(default_factory=list)
    allowed_origins: Annotated[
        list[str], doc("The sites whose pages may call the server from a browser (CORS), or * for all.")
    ] = field(default_factory=list)
    allowed_hosts: Annotated[
        list[str],
        doc("More names that callers may use for the server, or * for all. One on loopback without a key needs them."),
    ] = field(default_factory=list)
    allow_credentials: Annotated[bool, doc("Let those pages send their cookies and client certificates.")] = False
    allow_runtime_lora_updating: Annotated[
        bool,
        doc("Let callers add and remove adapters. They can then make the server read its files, and download others."),
    ] = False
    enable_training_routes: Annotated[
        bool, doc("Serve vLLM's routes for trainers. Callers can then pause the models and put them to sleep.")
    ] = False
    weight_transfer_config: Annotated[
        dict[Literal["backend"], Literal["nccl"]] | None,
        doc('With {"backend": "nccl"}, they can also replace the weights, from any address that they name.'),
    ] = None
    return_sampling_mask: Annotated[
        bool, doc("Have /inference/v1/generate list, for each token, the ids that it could have been.")
    ] = False
    root_path: Annotated[str, doc("The path under which a proxy shows the server, such as /llm.")] = ""
    ssl_certfile: Annotated[str | None, doc("Serve HTTPS with this certificate, a PEM file.")] = None
    ssl_keyfile: Annotated[str | None, doc("The certificate's private key, unless its own file holds that.")] = None
    ssl_ca_certs: Annotated[str | None, doc("The authorities that callers' certificates are checked against.")] = None
    ssl_cert_reqs: Annotated[
        Literal[0, 1, 2], doc("A caller's certificate is ignored (0), optional (1) or needed (2).")
    ] = 0
    shutdown_timeout: Annotated[
        float, Meta(ge=0, le=1e6), doc("How many seconds open requests get to finish after SIGTERM.")
    ] = 30.0
    take_over: Annotated[
        bool,
        doc("Once ready, take the port from your Tercet server that has it. That one then drains and exits."),
    ] = False
    metrics_prefix: Annotated[
        str,
        Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*:?\Z"),
        doc("What stands before the colon in each metric's name. With vllm, the dashboards made for vLLM work."),
    ] = "tercet"
    otlp_traces_endpoint: Annotated[
        str | None,
        doc("Send a span for each request to this OpenTelemetry collector, such as http://localhost:4317."),
    ] = None
    enable_log_requests: Annotated[
        bool, doc("Log each request's id, route, status, tokens and latency. Prompts and outputs are never logged.")
    ] = False
    disable_log_stats: Annotated[bool, doc("Log no line of throughput, queue and cache while the server is busy.")] = (
        False
    )
    log_stats_interval: Annotated[float, Meta(ge=0.1, le=1e6), doc("The seconds between those lines.")] = 10.0
    uvicorn_log_level: Annotated[
        Literal["trace", "debug", "info", "warning", "error", "critical"], doc("How much the HTTP library itself logs.")
    ] = "warning"
