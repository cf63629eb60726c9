"""`EngineArgs`, its flags, and the engines that programs for vLLM drive."""

import argparse
import asyncio
import dataclasses
import pickle
import subprocess
import sys

import pytest

from tercet import AsyncEngineArgs, AsyncLLMEngine, EngineArgs, GenerationError, LLMEngine, SamplingParams
from tercet.core.config import EngineConfig
from tercet.frontend import compat
from tercet.frontend.engine.handle import Engine
from tercet.sampling_params import RequestOutputKind
from tercet.utils import FlexibleArgumentParser
from tercet.utils.print_utils import print_embeddings
from tercet.v1.engine.async_llm import AsyncLLM
from tests.frontend.http.servers import server_thread
from tests.frontend.scripted import scripted_engine

CUMULATIVE, DELTA, FINAL_ONLY = RequestOutputKind


def parsed(words, **defaults):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model="m", **defaults)
    return parser.parse_args(words.split())


def ids(outputs):
    return {output.request_id: output.outputs[0].token_ids for output in outputs}


def test_engine_args_that_are_left_alone_change_nothing(caplog):
    args = EngineArgs("m")
    assert (args.tensor_parallel_size, args.swap_space, repr(args)) == (1, None, "EngineArgs(model='m')")
    for options in (dataclasses.asdict(args), vars(pickle.loads(pickle.dumps(args))), vars(parsed(""))):
        assert compat.engine_config(options) == EngineConfig.from_options(model="m")
    assert not caplog.messages
    args.hf_overrides["a"] = 1
    assert EngineArgs().hf_overrides == {}
    with pytest.raises(TypeError, match="max_num_seq"):
        EngineArgs(max_num_seq=2)


@pytest.mark.parametrize("kind", [AsyncLLM, AsyncLLMEngine, LLMEngine])
def test_an_engine_starts_with_its_args(kind, monkeypatch):
    monkeypatch.setattr(Engine, "start", lambda config: config)
    args = AsyncEngineArgs(model="m", dtype="half", task="embed", language_model_only=True, spec_tokens=3)
    args = dataclasses.replace(args, spec_method="ngram", num_gpu_blocks_override=9)
    drafts = {"method": "ngram", "num_speculative_tokens": 3}
    expected = {"dtype": "float16", "convert": "embed", "num_kv_blocks": 9, "limit_mm_per_prompt": {"image": 0}}
    assert kind.from_engine_args(args)._engine == EngineConfig.from_options(
        model="m", speculative_config=drafts, **expected
    )
    with pytest.raises(ValueError, match="cpu_offload_gb' 4 is not supported"):
        kind.from_engine_args(EngineArgs("m", cpu_offload_gb=4))


def test_flags_are_read_as_the_command_reads_them(tmp_path):
    file = tmp_path / "c.yaml"
    file.write_text(
        "max-num-seqs: 3\nblock_size: 64\nenforce-eager: false\ndeterministic: true\nlora-modules: [a=b, c=d]"
    )
    words = "--max_model_len=2K -tp 2 --no-enable-prefix-caching --hf-overrides.rope.factor 2 --swap-space 4 "
    words += f"--override-generation-config.top_k 5 --config {file} --block-size 32 --num-gpu-blocks-override 9"
    args = parsed(words, enforce_eager=True, runner="pooling")
    expected = {"max_model_len": 2048, "tensor_parallel_size": 2, "enable_prefix_caching": False, "max_num_seqs": 3}
    expected |= {"hf_overrides": {"rope": {"factor": 2}}, "override_generation_config": {"top_k": 5}, "block_size": 32}
    expected |= {"deterministic": True, "lora_modules": ["a=b", "c=d"], "num_kv_blocks": 9}
    for options in (vars(args), dataclasses.asdict(EngineArgs.from_cli_args(args))):
        assert compat.engine_config(options) == EngineConfig.from_options(model="m", **expected)


@pytest.mark.parametrize(
    ("words", "cause"),
    [("--max-num-seqs x", "takes a whole number"), ("--config absent.yaml", "absent.yaml"), ("--nope", "--nope")],
)
def test_a_bad_flag_ends_the_program_with_its_cause(words, cause, capsys):
    with pytest.raises(SystemExit):
        parsed(words)
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_a_programs_own_flags_stay_its_own():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=7)
    parser.set_defaults(model="early")
    EngineArgs.add_cli_args(parser)
    parser.add_argument("--chat-template")
    parser.add_argument("--max-num-seqs", type=int, default=5)
    args = parser.parse_args(["--chat-template", "t"])
    assert EngineArgs.from_cli_args(args) == EngineArgs("early", seed=7, max_num_seqs=5)
    assert "--max-model-len" in parser.format_help() and "--swap-space" not in parser.format_help()


def test_steps_give_each_request_its_kind_of_output():
    engine, core = scripted_engine()
    stepped = LLMEngine._over(engine)
    for kind in RequestOutputKind:
        stepped.add_request(kind.name, "a", SamplingParams(output_kind=kind))
    with pytest.raises(ValueError, match="already has the id"):
        stepped.add_request("DELTA", "a", SamplingParams())
    seen = []
    for token in (7, 8):
        for request in range(3):
            core.emit([token], request=request)
        seen.append(ids(stepped.step()))
    assert seen == [{"CUMULATIVE": [7], "DELTA": [7]}, {"CUMULATIVE": [7, 8], "DELTA": [8]}]
    for request in range(3):
        core.end(request=request)
        core.finish(request=request)
    last = stepped.step()
    assert ids(last) == {"CUMULATIVE": [7, 8], "DELTA": [], "FINAL_ONLY": [7, 8]}
    assert all(output.finished for output in last)
    assert not stepped.has_unfinished_requests() and stepped.step() == []


def test_a_failure_or_an_abort_costs_no_other_request_its_tokens():
    engine, core = scripted_engine()
    stepped = LLMEngine._over(engine)
    for name in ("fails", "aborted", "good"):
        stepped.add_request(name, "a", SamplingParams())
    for request in range(3):
        core.emit([7], request=request)
    core.finish(GenerationError("It broke."), request=0)
    stepped.abort_request(["aborted", "unknown"])
    stepped.add_request("aborted", "b", SamplingParams())
    assert core.aborts == [(1, None)] and ids(stepped.step()) == {"fails": [7], "good": [7]}
    core.emit([8], request=2)
    assert ids(stepped.step()) == {"good": [7, 8]} and stepped.get_num_unfinished_requests() == 3
    with pytest.raises(GenerationError, match="'fails': It broke"):
        stepped.step()
    assert stepped.get_num_unfinished_requests() == 2


def test_every_kind_of_output_adds_up_to_what_generate_gives(tiny_llm):
    def params(kind):
        return SamplingParams(max_tokens=12, ignore_eos=True, seed=1, output_kind=kind)

    async def read(kind):
        outputs = AsyncLLM._over(tiny_llm._engine).generate(request_id="r", prompt="a", sampling_params=params(kind))
        return [output.outputs[0].token_ids async for output in outputs]

    whole = tiny_llm.generate("a", params(DELTA))[0].outputs[0].token_ids
    assert len(whole) == 12 and asyncio.run(read(FINAL_ONLY)) == [whole] and asyncio.run(read(CUMULATIVE))[-1] == whole
    assert [token for delta in asyncio.run(read(DELTA)) for token in delta] == whole
    stepped, tokens = LLMEngine._over(tiny_llm._engine), []
    stepped.add_request("r", "a", params(DELTA))
    while stepped.has_unfinished_requests():
        tokens += ids(stepped.step()).get("r", [])
    assert tokens == whole


def test_output_kind_is_refused_over_http():
    with server_thread(scripted_engine()[0]) as server:
        assert "output_kind" in server.refusal("/v1/completions", prompt="a", output_kind=1)


def test_a_long_vector_is_printed_in_part(capsys):
    print_embeddings([1.0, 2.0])
    print_embeddings([0.5] * 9, prefix="Long")
    assert capsys.readouterr().out == "Embeddings: [1.0, 2.0] (size=2)\nLong: [0.5, 0.5, 0.5, 0.5, ...] (size=9)\n"


def test_importing_the_package_loads_none_of_this():
    program = "import sys, tercet; print([name for name in sys.modules if name.startswith('tercet.')])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
