"""vLLM's scripts, flags and config files."""

import copy
import io
import logging
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import pytest
from huggingface_hub import constants

import tercet
from tercet import LLM, SamplingParams
from tercet.checkpoints import progress
from tercet.checkpoints.files import find_file, hub_cache
from tercet.core.config import EngineConfig, GenerationOverrides
from tercet.frontend import compat
from tercet.frontend.http.server_config import ServerConfig
from tercet.inputs import TokensPrompt
from tercet.outputs import RequestOutput
from tercet.sampling_params import StructuredOutputsParams
from tercet.workers.loader.checkpoint import open_checkpoint
from tercet.workers.loader.defaults import generation_defaults, stop_strings
from tests.checkpoints import tiny_checkpoint
from tests.conftest import SMOLLM
from tests.frontend.cli.test_cli import served  # noqa: F401
from tests.helpers import wait_until

CONFIG = """\ufeff# as vLLM reads it
model: m
max-model-len: 32K
max_num_batched_tokens: 2.5k
served-model-name: [a, 1.10]
api-key: 007
port: 9
dtype: half
revision:
enforce-eager: true
no-enable-prefix-caching: true
disable-log-requests: false
override-generation-config: {temperature: 0.5, max_new_tokens: 7}
limit-mm-per-prompt: '{"image": 1, "video": 0}'
swap-space: 4
enable-chunked-prefill: true
uvicorn-log-level: info
"""


def test_a_config_file_gives_flags_and_the_command_line_overrides_it(served, caplog):  # noqa: F811
    Path("c.yaml").write_text(CONFIG, "utf-8", newline="\r\n")
    engine, http, _ = served("--config", "c.yaml")
    assert engine == EngineConfig(
        model="m",
        max_model_len=32_768,
        max_num_batched_tokens=2500,
        dtype="float16",
        enforce_eager=True,
        enable_prefix_caching=False,
        override_generation_config=GenerationOverrides(temperature=0.5, max_tokens=7),
        limit_mm_per_prompt={"image": 1},
    )
    assert http == ServerConfig(
        served_model_name=["a", "1.10"], api_key=["007"], port=9, enable_log_requests=True, uvicorn_log_level="info"
    )
    (note,) = caplog.messages
    assert "--swap-space (" in note and "--enable-chunked-prefill (" in note
    words = "other --config c.yaml --api-key k --disable-log-requests --max-model-len -1 -O3 --no-enforce-eager"
    engine, http, _ = served(*words.split(), "--hf-overrides.rope.factor", 2, "--hf-overrides.rope.kind=yarn")
    assert (engine.model, engine.max_model_len, engine.enforce_eager) == ("other", None, False)
    assert engine.hf_overrides == {"rope": {"factor": 2, "kind": "yarn"}}
    assert (http.api_key, http.enable_log_requests) == (["k"], False)
    Path("c.yaml").write_text("enable-log-requests: true\nrunner: generate")
    engine, http, _ = served("m", "--config", "c.yaml", "--disable-log-requests")
    assert (engine.convert, http.enable_log_requests) == ("none", False)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("port: 1\napi-key: [secret", "not YAML"),
        ("- port", "a line like"),
        ("prot: 1", "Did you mean --port?"),
        ("port: [1, 2]", "one value"),
        ("enforce-eager: maybe", "--enforce-eager takes"),
        ("config: other.yaml", "another config file"),
    ],
)
def test_a_wrong_config_file_gets_one_line(no_model, text, cause):
    Path("c.yaml").write_text(text)
    said = no_model.refusal("serve", "m", "--config", "c.yaml", status=2)
    assert cause in said and "secret" not in said


def test_all_refusals_come_in_one_message_from_one_table(no_model):
    options = {"cpu_offload_gb": 4, "kv_cache_dtype": "nvfp4", "block_size": 8, "max_num_seq": 2, "hf_token": "secret"}
    with pytest.raises(ValueError) as caught:
        LLM("m", swap_space=4, **options)
    words = [word for name, value in options.items() for word in (f"--{name}", value)]
    for message in (str(caught.value), no_model.refusal("serve", "m", "--swap-space", 4, *words, status=2)):
        assert all(name in message.replace("-", "_") for name in (*options, "max_num_seqs"))
        assert compat.RULES["cpu_offload_gb"].reason in message and "swap" not in message and "secret" not in message


def test_usual_keyword_arguments_work_and_one_line_names_the_needless(caplog):
    needless = {"swap_space": 4, "disable_log_stats": True, "tokenizer_mode": "auto", "cpu_offload_gb": 0}
    needless |= {"enable_chunked_prefill": True, "distributed_executor_backend": "mp"}
    honoured = {"dtype": "half", "load_format": "safetensors", "max_model_len": "1K", "num_gpu_blocks_override": 9}
    honoured |= {"task": "embed", "kv_cache_dtype": "fp8_e4m3"}
    unset = {"max_num_seqs": None, "tokenizer_revision": None}
    config = compat.engine_config({"model": "m"} | needless | honoured | unset)
    assert config == EngineConfig(
        model="m", dtype="float16", max_model_len=1024, num_kv_blocks=9, convert="embed", kv_cache_dtype="fp8"
    )
    (note,) = caplog.messages
    assert all(name in note for name in needless)


def test_overrides_replace_the_checkpoints_defaults(caplog):
    overrides = {"temperature": 0.5, "top_k": 3, "max_new_tokens": 7, "stop_strings": ["END", ""]}
    config = compat.engine_config({"model": str(tiny_checkpoint("llama")), "override_generation_config": overrides})
    defaults = generation_defaults(open_checkpoint(config))
    assert (defaults.temperature, defaults.top_k, defaults.max_tokens) == (0.5, 3, 7)
    assert stop_strings(open_checkpoint(config)) == ["END"] and "not honoured" not in caplog.text
    with pytest.raises(ValueError, match="top_p"):
        LLM("m", override_generation_config={"top_p": 2})


def test_downloads_go_to_the_download_dir_and_are_reported(tmp_path, monkeypatch, caplog):
    for name in ("QUIET_SECONDS", "BAR_SECONDS"):
        monkeypatch.setattr(progress, name, 0)
    caplog.set_level(logging.INFO, progress.log.name)
    before = constants.HF_HUB_CACHE, os.environ.get("HF_HUB_CACHE")
    with hub_cache(str(tmp_path)):
        assert find_file(SMOLLM, "config.json", None).is_relative_to(tmp_path)
        assert os.environ["HF_HUB_CACHE"] == str(tmp_path)
    assert (constants.HF_HUB_CACHE, os.environ.get("HF_HUB_CACHE")) == before
    assert any(message.startswith("Downloading config.json") for message in caplog.messages)


def test_loading_shows_lines_in_a_log_and_a_bar_on_a_terminal(monkeypatch, caplog):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    caplog.set_level(logging.INFO, progress.log.name)
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    with progress.watched("Loading", 9_000_000, lambda: 4_000_000, shown=True):
        wait_until(lambda: "Loading: 4 of 9 MB" in caplog.text)
    assert not screen.getvalue()
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_PROGRESS_BARS", None)
    screen.isatty = lambda: True
    with progress.watched("Loading", 9_000_000, lambda: 4_000_000, shown=True):
        wait_until(lambda: "4.00M/9.00M" in screen.getvalue())


def test_a_process_that_showed_progress_can_be_stopped_without_a_warning():
    program = """
import multiprocessing, os
from tercet.checkpoints.progress import ByteProgress
multiprocessing.set_start_method("forkserver")  # the default from Python 3.14 on
ByteProgress(total=1).close()
os._exit(0)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stderr == b""


def test_a_script_for_vllm_runs(tiny_llm):
    params = tiny_llm.get_default_sampling_params()
    params.structured_outputs, params.stop = StructuredOutputsParams(choice=["yes"], regex=None), ["!"]
    other = params.clone()
    other.stop.clear()
    other.detokenize = False
    assert params.stop == ["!"] and other.structured_outputs.choice == ["yes"]
    assert pickle.loads(pickle.dumps(params)) == copy.deepcopy(params) == params
    began = time.time()
    plain, bare = tiny_llm.generate([TokensPrompt(prompt_token_ids=[7])] * 2, [params, other])
    assert (plain.outputs[0].text, bare.outputs[0].text) == ("yes", "")
    assert tiny_llm.get_tokenizer().decode(bare.outputs[0].token_ids[:-1]) == "yes"
    metrics = plain.metrics
    assert (
        began - 1 < metrics.arrival_time < time.time() and metrics.num_generation_tokens == plain.num_generated_tokens
    )
    assert metrics.queued_ts <= metrics.scheduled_ts <= metrics.first_token_ts <= metrics.last_token_ts
    assert isinstance(plain, RequestOutput) and metrics.arrival_time < metrics.first_token_time <= metrics.finished_time
    with pytest.raises(ValueError, match="needs detokenize"):
        tiny_llm.generate("a", SamplingParams(stop="!", detokenize=False))


def test_what_is_absent_says_what_to_use(tiny_llm):
    assert tercet.__version__[0].isdigit() and not hasattr(tercet, "Nothing")
    with pytest.raises(ImportError, match="use_beam_search"):
        from tercet import BeamSearchParams  # noqa: F401
    with pytest.raises(AttributeError, match="use_beam_search"):
        tiny_llm.beam_search([])


def test_short_forms_of_other_options_are_honoured(served, no_model):  # noqa: F811
    engine, _, _ = served("m", "--language-model-only", "--spec-method", "ngram", "--spec-tokens", 3, "--enable-eplb")
    expected = {"limit_mm_per_prompt": {"image": 0}, "speculative_config": {"method": "ngram"}}
    expected["speculative_config"]["num_speculative_tokens"] = 3
    assert engine == EngineConfig.from_options(model="m", **expected)
    assert engine == compat.engine_config(
        {"model": "m", "language_model_only": True, "spec_method": "ngram", "spec_tokens": 3}
    )
    words = ["serve", "m", "--language-model-only", "--limit-mm-per-prompt.image", "2", "--nnodes", "2"]
    said = no_model.refusal(*words, status=2)
    assert "--language-model-only contradicts" in said and "--nnodes 2 is not supported" in said
