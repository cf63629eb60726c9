"""Write options.md from the structs that declare the options: `.venv/bin/python docs/make_options.py`."""

from pathlib import Path

from msgspec import inspect

from tercet.core.config import EngineConfig
from tercet.core.protocol.params import SamplingParams
from tercet.frontend.batch.options import BatchConfig
from tercet.frontend.cli.flags import SHORT, Flag, flags_of
from tercet.frontend.cli.options import (
    CommonFlags,
    GenerateFlags,
    SchemaFlags,
    ServeFlags,
    TranscribeFlags,
    VerifyFlags,
)
from tercet.frontend.http.server_config import ServerConfig
from tercet.frontend.tasks.speech.options import REQUEST_OPTIONS, SpeechOptions
from tercet.frontend.tools.bench.workloads import BenchConfig, Workload

PAGE = Path(__file__).with_name("options.md")
HEAD = """# Options

<!-- make_options.py writes this page. Change the structs, and run it. -->

This page lists every option. The same name works in Python and on the command line, where dashes replace the
underscores:

```python
llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=2048, enable_prefix_caching=False)
```

```sh
tercet serve HuggingFaceTB/SmolLM2-135M-Instruct --max-model-len 2048 --no-enable-prefix-caching
```

A *switch* is `True` or `False` in Python, and `--name` or `--no-name` as a flag. [The command line](cli.md#flags)
shows how lists and JSON values are written. The tables use a few terms:

- The *KV cache* is the memory that holds the attention keys and values of the tokens computed so far.
- A *step* is one pass of the model over all running requests.
- A *sequence* is one output in the making. A request with several samples or beams has several.
- A *worker* is a process that runs the model on one device. The *core* is the process that schedules its steps.
"""
SECTIONS = [
    (
        "Engine",
        "These are keyword arguments of `LLM` and `AsyncLLM`, and flags of each command that loads a model.",
        [EngineConfig],
    ),
    (
        "Sampling",
        "These are fields of `SamplingParams`, of HTTP requests and of batch lines, and flags of `generate`, `chat` and"
        " `batch`. A setting that you leave out takes the checkpoint's default, and is off if there is none."
        " [Sampling](sampling.md) explains them.",
        [SamplingParams],
    ),
    ("Server", "Flags of `serve`.", [ServeFlags, ServerConfig]),
    ("Generate and chat", "Flags of `generate`. `chat` has the first two.", [GenerateFlags]),
    ("Transcribe", "Flags of `transcribe`.", [TranscribeFlags]),
    (
        "Speech",
        "These are keyword arguments of `LLM.transcribe`, fields of a transcription over HTTP and of its batch lines,"
        " and flags of `transcribe` and `batch`.",
        [SpeechOptions],
    ),
    ("Batch", "Flags of `batch`.", [BatchConfig]),
    ("Verify", "Flags of `verify`.", [VerifyFlags]),
    ("Bench", "Flags of `bench`.", [BenchConfig, Workload]),
    ("Schemas", "A flag of `generate`, `chat` and `batch`.", [SchemaFlags]),
    ("Config files and logs", "Flags of each command that loads a model.", [CommonFlags]),
]


def values(flag: Flag) -> str:
    if flag.switch:
        return "switch"
    text = flag.metavar.strip("{}").replace(",", ", ")
    text = {"INT": "integer", "FLOAT": "number", "TEXT": "text"}.get(text, text)
    signs = {"ge": "≥", "gt": ">", "le": "≤"}
    kind = flag.kinds[0]
    if isinstance(kind, inspect.IntType | inspect.FloatType):
        bounds = [(sign, getattr(kind, name)) for name, sign in signs.items()]
        text += "".join(
            f", {sign} {bound:.10g}" for sign, bound in bounds if bound is not None and abs(bound) < 2**31 - 1
        )
    return f"list of {text}" if flag.many else text


def render() -> str:
    page = HEAD
    for title, about, structs in SECTIONS:
        page += f"\n## {title}\n\n{about}\n\n| Name | Values | Default | Meaning |\n| --- | --- | --- | --- |\n"
        for flag in (flag for struct in structs for flag in flags_of(struct, REQUEST_OPTIONS)):
            name = flag.field.name
            short = f" (`{SHORT[name]}`)" if name in SHORT else ""
            default = f"`{flag.default_text}`" if flag.default_text else ""
            page += f"| `{name}`{short} | {values(flag)} | {default} | {flag.help} |\n"
    return page


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
