"""The commands. Each imports what it needs as it runs, so that help is quick and the children start early."""

import contextlib
import itertools
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from msgspec import Struct

from tercet.checkpoints.files import hub_cache
from tercet.core.config import EngineConfig
from tercet.core.protocol.errors import EngineError, TercetError
from tercet.core.protocol.params import SamplingParams
from tercet.core.transport.contexts import environment
from tercet.core.transport.forks import ENGINE_MODULES, fork_server
from tercet.core.transport.log_format import configure_logging
from tercet.core.transport.processes import ENDING_SIGNALS
from tercet.frontend.api.config import ApiConfig
from tercet.frontend.api.json_text import decode
from tercet.frontend.api.replies.formats import from_schema
from tercet.frontend.batch.options import API_OPTIONS, BatchConfig
from tercet.frontend.cli.checks import check_settings
from tercet.frontend.cli.flags import Flag, UsageError, Values, flags_of, parse, values_for, with_flags
from tercet.frontend.cli.options import (
    SECTIONS,
    ChatFlags,
    CommonFlags,
    GenerateFlags,
    KeysFlags,
    SchemaFlags,
    ServeFlags,
    TranscribeFlags,
    VerifyFlags,
)
from tercet.frontend.cli.signals import end_on_signal
from tercet.frontend.http.server_config import ServerConfig
from tercet.frontend.tasks.speech.options import (
    REQUEST_OPTIONS,
    SAMPLING_SETTINGS,
    SpeechOptions,
    check_audio_extra,
    check_sampling,
)
from tercet.frontend.terminal import VISIBLE, say, show, start_engine
from tercet.frontend.tools.bench.workloads import COMMON, PRESETS, BenchConfig, Workload

if TYPE_CHECKING:
    from tercet.frontend.engine.handle import Engine

S = TypeVar("S", bound=Struct)

log = logging.getLogger(__name__)

SOME_ROWS_FAILED = 3
ADAPTER_OPTIONS = ("enable_lora", "lora_modules", "max_loras", "max_lora_rank")


def generate(values: Values) -> int:
    """Print a model's answer to one prompt, as it is written."""
    from tercet.frontend.cli import talk

    options, params = _build(GenerateFlags, values), _params(values)
    if not options.prompt and not options.image:
        raise UsageError("Give a prompt after the model, or - to read one from standard input.")
    if not options.prompt and len(options.image) > 1 and not os.path.exists(options.image[-1]):
        raise UsageError(f"{options.image[-1][:100]!r} is no file. If it is the prompt, put it before --image.")
    if not options.json and (params.logprobs, params.prompt_logprobs) != (None, None):
        raise UsageError("Logprobs are printed only with --json.")
    if options.prompt == "-":
        options.prompt = _read_text(None).removesuffix("\n")
    _check_files(options.image)
    document = talk.find_document(options.image)
    with start_engine(_engine_config(values)) as engine:
        talk.generate(engine, options, params, document)
    return 0


def transcribe(values: Values) -> int:
    """Print what is said in a recording, or write subtitles for it."""
    from tercet.frontend.cli import talk

    options, params = _build(TranscribeFlags, values), check_sampling(_params(values))
    if options.audio != "-":
        _check_files([options.audio])
    check_audio_extra()
    audio = sys.stdin.buffer.read() if options.audio == "-" else options.audio
    with start_engine(_engine_config(values)) as engine:
        talk.transcribe(engine, audio, options.response_format, params, _build(SpeechOptions, values))
    return 0


def chat(values: Values) -> int:
    """Hold a conversation with a model in the terminal."""
    from tercet.frontend.cli import talk

    options, params = _build(ChatFlags, values), _params(values)
    _check_files(options.image)
    with start_engine(_engine_config(values)) as engine:
        talk.chat(engine, options, params)
    return 0


def serve(values: Values) -> int:
    """Serve one model or several over HTTP, with OpenAI's API, TGI's API and a chat page."""
    from tercet.frontend.cli import ollama_store, serving
    from tercet.frontend.http import server

    offers = []
    connect = values.get("connect")
    if serving.wants_a_table(values):
        offers = serving.offers_of(values)
    elif connect:
        _refuse_engine_options(values, "--connect", but=("tokenizer", "trust_remote_code", "zmq_keys"))
    elif "model" not in values:
        raise UsageError("Name a model, or a running core with --connect.")
    else:
        values = ollama_store.with_stored(values)
    for number in ENDING_SIGNALS:  # either is a server's ordinary end
        end_on_signal(number, signal.default_int_handler, 0)
    try:
        if offers:
            server.serve_several(offers, _build(ServerConfig, values), values.get("models_max"))
        else:
            server.serve(_engine_config({"model": ""} | values), _build(ServerConfig, values), connect)
    except ValueError as error:
        raise UsageError(str(error)) from None
    except EngineError as error:
        log.error("%s", with_flags(str(error), flags_of(EngineConfig)).translate(VISIBLE))
        return 1
    return 0


def core(values: Values) -> int:
    """Run a model without HTTP, for ZeroMQ clients and `tercet serve --connect`."""
    from tercet.frontend.cli.core import run_core

    config = _engine_config(values)
    if config.zmq is None:
        raise UsageError("Give the endpoint to listen on, such as --zmq tcp://127.0.0.1:5555.")
    run_core(config, _build(ServerConfig, values).shutdown_timeout)
    return 0


def batch(values: Values) -> int:
    """Run a file of requests, a table or a folder. If it is interrupted, run it again to resume."""
    from tercet.frontend.batch.run import run_batch

    params = _params(values)
    if (path := values.get("prompt_file")) is not None:
        if "prompt" in values:
            raise UsageError("Give only one of --prompt and --prompt-file.")
        values["prompt"] = _read_text(path).removesuffix("\n")

    @contextlib.contextmanager
    def start(config: EngineConfig) -> Iterator["Engine"]:
        with start_engine(config) as engine:
            check_settings(params, config, engine.info)  # or each row would fail by itself
            yield engine

    options = _build(BatchConfig, values), _engine_config(values), _build(ApiConfig, values)
    return 0 if run_batch(*options, params, start, _build(SpeechOptions, values)) else SOME_ROWS_FAILED


def verify(values: Values) -> int:
    """Check that a model gives the same answers here as in transformers."""
    options, prompts = _build(VerifyFlags, values), None
    if options.prompts is not None:
        prompts = [line for line in _read_text(options.prompts).split("\n") if line.strip()]
        if not prompts:
            raise UsageError(f"{options.prompts} has no prompts.")
    _check_files([options.audio] if options.audio else [])
    from tercet.frontend.tools.verify.run import verify

    return 0 if verify(_engine_config(values), prompts, options.image, options.audio) else 1


def bench(values: Values) -> int:
    """Measure the throughput and latency of a model, or of any OpenAI-compatible server."""
    import msgspec

    from tercet.frontend.tools.bench import run as bench

    options = _build(BenchConfig, values)
    model, preset = PRESETS[options.workload]
    workload = _build(Workload, COMMON | preset | {"seed": int.from_bytes(os.urandom(4))} | values)
    if options.url is not None:
        _refuse_engine_options(values, "--url", but=("model", "seed"))
        report = bench.bench_server(options.url, values.get("model"), options.api_key, workload)
    elif options.api_key is not None:
        raise UsageError("--api-key goes with --url.")
    else:
        config = _engine_config({"model": model} | values)
        check_settings(workload.params(min(workload.output_len)), config)
        with start_engine(config) as engine:
            report = bench.bench_engine(engine, config, workload)
    show(msgspec.json.encode(report).decode() + "\n" if options.json else bench.table(report))
    return 0


def keys(values: Values) -> int:
    """Make the keys that let ZeroMQ clients and workers connect from other machines."""
    from tercet.core.transport.sockets import create_keys

    create_keys(folder := values["folder"])
    say(f"Start the core with --zmq-keys {folder}. Give each client a folder with server.key and client.key_secret.")
    return 0


class Command(NamedTuple):
    run: Callable[[Values], int]
    groups: Callable[[], dict[str, list[Flag]]]  # by their titles in the help
    positional: tuple[str, ...] = ("model",)


def _groups(command: str, own: type[Struct], **more: list[Flag]) -> dict[str, list[Flag]]:
    without = () if command in ("serve", "core", "batch") else ADAPTER_OPTIONS  # only their requests can name one
    model, *engine = flags_of(EngineConfig, without, optional=command in ("serve", "bench"))  # these can join a server
    groups: dict[str, list[Flag]] = {}
    for title, flags in {command: [model, *flags_of(own), *flags_of(CommonFlags)], **more, "model": engine}.items():
        for flag in flags:
            title = SECTIONS.get(flag.field.name, title)
            groups.setdefault(title, []).append(flag)
    return groups


def _sampling_flags(*without: str) -> list[Flag]:
    return [*flags_of(SchemaFlags), *flags_of(SamplingParams, without)]


def _server_flags(*names: str) -> list[Flag]:
    return [flag for flag in flags_of(ServerConfig) if flag.field.name in names]


def _transcribe_groups() -> dict[str, list[Flag]]:
    sampling = [flag for flag in flags_of(SamplingParams) if flag.field.name in SAMPLING_SETTINGS]
    return _groups("transcribe", TranscribeFlags, speech=flags_of(SpeechOptions, REQUEST_OPTIONS), sampling=sampling)


COMMANDS = {
    "generate": Command(
        generate, lambda: _groups("generate", GenerateFlags, sampling=_sampling_flags()), ("model", "prompt")
    ),
    "chat": Command(
        chat, lambda: _groups("chat", ChatFlags, sampling=_sampling_flags("n", "logprobs", "prompt_logprobs"))
    ),
    "transcribe": Command(transcribe, _transcribe_groups, ("model", "audio")),
    "serve": Command(serve, lambda: _groups("serve", ServeFlags, server=flags_of(ServerConfig))),
    "core": Command(core, lambda: _groups("core", Struct, server=_server_flags("shutdown_timeout"))),
    "batch": Command(
        batch,
        lambda: _groups(
            "batch",
            BatchConfig,
            sampling=_sampling_flags(),
            chat=_server_flags(*API_OPTIONS),
            speech=flags_of(SpeechOptions, REQUEST_OPTIONS),
        ),
    ),
    "verify": Command(verify, lambda: _groups("verify", VerifyFlags)),
    "bench": Command(bench, lambda: _groups("bench", BenchConfig, workload=flags_of(Workload, optional=True))),
    "keys": Command(keys, lambda: {"keys": flags_of(KeysFlags)}, ("folder",)),
}


def dispatch(words: Sequence[str]) -> int:
    name = words[0] if words else "--help"
    if name in ("-h", "--help"):
        lines = "".join(f"  {name:12}{command.run.__doc__}\n" for name, command in COMMANDS.items())
        show(f"usage: tercet COMMAND [MODEL] [flags]\n\n{lines}\n{HELP_END}")
        return 0
    if name == "--version":
        from importlib.metadata import version

        show(f"tercet {version('tercet')}\n")
        return 0
    if (command := COMMANDS.get("batch" if name == "run-batch" else name)) is None:  # vLLM's name
        raise UsageError(f"There is no command {name!r}. There are {', '.join(COMMANDS)}.")
    notes: list[str] = []
    values = parse(f"tercet {name}", command.run.__doc__ or "", command.groups(), command.positional, words[1:], notes)
    if values.get("verbose"):
        os.environ["TERCET_LOG_LEVEL"] = "DEBUG"  # the children read it too
    variables = {"TERCET_LOG_FORMAT": _build(ServeFlags, values).log_format} if name == "serve" else {}
    with environment(**variables), hub_cache(values.get("download_dir")), _fork_server_for(name, values):
        try:
            configure_logging()
        except ValueError:
            raise UsageError("TERCET_LOG_LEVEL must be debug, info, warning or error.") from None
        for note in notes:
            log.warning("%s", note)
        try:
            return command.run(values)
        except (TercetError, UsageError) as error:
            error.args = (with_flags(str(error), itertools.chain(*command.groups().values())),)
            raise


def _fork_server_for(command: str, values: Values) -> contextlib.AbstractContextManager[None]:
    """A server that runs models on this machine has torch imported at once, and once for all of them."""
    is_elsewhere = values.get("connect") or values.get("num_remote_workers")
    if command != "serve" or is_elsewhere or values.get("data_parallel_backend") == "ray":
        return contextlib.nullcontext()
    if values.get("skip_tokenizer_init"):
        return fork_server(ENGINE_MODULES)
    return fork_server()


HELP_END = """MODEL is a name on the Hugging Face Hub, a folder or a .gguf file.
`tercet COMMAND --help` lists a command's flags. To begin:

  tercet generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
"""


def _build(struct: type[S], values: Values) -> S:
    return struct(**values_for(struct, values))


def _params(values: Values) -> SamplingParams:
    params = _build(SamplingParams, values).checked()
    if (path := values.get("json_schema")) is not None:
        if not isinstance(schema := decode(Path(path).read_bytes(), path), dict):
            raise UsageError(f"{path} must hold a JSON Schema, which is an object.")
        if "json" in (others := params.structured_outputs or {}):
            raise UsageError("Give the schema in only one of --json-schema and --structured-outputs.")
        params.structured_outputs = others | {"json": from_schema(schema, path)["json"]}
    check_settings(params, _engine_config(values))
    return params


def _engine_config(values: Values) -> EngineConfig:
    try:
        return EngineConfig.from_options(**values_for(EngineConfig, values))
    except ValueError as error:
        raise UsageError(str(error)) from None


def _refuse_engine_options(values: Values, flag: str, but: tuple[str, ...]) -> None:
    if given := [name for name in values_for(EngineConfig, values) if name not in but]:
        raise UsageError(f"With {flag} no engine starts here, so {given[0]} would have no effect. Leave it out.")


def _check_files(paths: list[str]) -> None:
    """A mistyped name should not cost the time that a model takes to load."""
    for path in paths:
        os.stat(path)


def _read_text(path: str | None) -> str:
    """Of a file, or else of standard input."""
    try:
        content = sys.stdin.buffer.read() if path is None else Path(path).read_bytes()
        return content.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise UsageError(f"{path or 'Standard input'} is not UTF-8 text. Save it as UTF-8.") from None
