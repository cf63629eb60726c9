"""GGUF files that llama-quantize wrote, through the real processes."""

import re

from tercet import LLM, SamplingParams
from tercet.core.config import EngineConfig
from tercet.frontend.tools.verify.run import TIE, TOLERANCE, verify
from tercet.testing import Reference, check_outputs_equal
from tests.gguf_files import LLAMA, QWEN2
from tests.helpers import free_port


def test_verify_is_strict_where_nothing_is_rounded_even_with_blocks_cut_between_workers(capsys):
    assert verify(EngineConfig(model=str(LLAMA), device="cpu", ops_backend="reference", tensor_parallel_size=2))
    assert "in 4 of 4 cases (the same tokens and text" in capsys.readouterr().out


def test_shards_run_in_a_pipeline_for_a_frontend_that_connects():
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    greedy = SamplingParams(temperature=0, max_tokens=12, logprobs=2)
    endpoint = f"tcp://127.0.0.1:{free_port()}"
    options = {"ops_backend": "reference", "pipeline_parallel_size": 2, "zmq": endpoint}
    with LLM(str(QWEN2), device="cpu", **options), LLM.connect(endpoint) as llm:
        results = llm.chat(chat, greedy)
        (constrained,) = llm.chat(chat, SamplingParams(structured_outputs={"regex": "the [0-9]{3} é"}))
    check_outputs_equal(Reference(str(QWEN2)).chat(chat, greedy), results, tolerance=TOLERANCE, tie=TIE)
    assert re.fullmatch("the [0-9]{3} é", constrained.outputs[0].text)
