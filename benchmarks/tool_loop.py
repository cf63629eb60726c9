"""What each turn of an agent's tool loop costs: the tokens that are computed, and the work before the model runs.

    python -m benchmarks.tool_loop HuggingFaceTB/SmolLM2-135M-Instruct

The model is made to call a strict function ten times, through the Responses API, and each result is a page of text.
"""

import random
import sys
import time
from unittest import mock

from tercet.core.config import EngineConfig
from tercet.frontend.api.config import ApiConfig
from tercet.frontend.api.openai import response_events
from tercet.frontend.api.served import ServedModel
from tercet.frontend.engine.handle import Engine
from tercet.frontend.inputs.tokenizer import TextEncoder

TURNS = 10
WORDS = ["river", "stone", "market", "winter", "letter", "garden", "bridge", "signal", "and", "the", "near", "was"]
PAGE = {"type": "object", "properties": {"page": {"type": "integer", "minimum": 1, "maximum": 99}}}
TOOL = {"type": "function", "name": "read_page", "description": "Read a page of the book.", "strict": True}
TOOL["parameters"] = PAGE | {"required": ["page"], "additionalProperties": False}


def run_loop(engine: Engine) -> None:
    model, rng, grammars = ServedModel(engine, ApiConfig()), random.Random(0), set()
    body = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    items = [{"role": "user", "content": f"Read the first {TURNS} pages of the book, one after another."}]
    print("turn  prompt  new  computed  characters  tokenised  prepare ms  first token ms")
    known = 0  # the last turn's prompt and output
    for turn in range(1, TURNS + 1):
        with mock.patch.object(TextEncoder, "encode", autospec=True, side_effect=TextEncoder.encode) as encode:
            began = time.perf_counter()
            responder = response_events.respond(model, body | {"input": items})
            seconds = time.perf_counter() - began
        (request,) = responder.requests
        grammars.add(str(request.resolved.structured_outputs))
        stream = engine.submit(request)
        reply = responder.response([result := stream.result()])
        prompt, tokenised = result.num_prompt_tokens, sum(len(call.args[1]) for call in encode.call_args_list)
        print(
            f"{turn:4} {prompt:7} {prompt - known:4} {prompt - result.num_cached_tokens:9} {len(request.prompt):11} "
            f"{tokenised:10} {seconds * 1e3:11.1f} {(stream.first_token_at - stream.submitted_at) * 1e3:15.0f}"
        )
        known, (call,) = prompt + result.num_generated_tokens, reply["output"]
        page = " ".join(rng.choices(WORDS, k=150))
        items += [call, {"type": "function_call_output", "call_id": call["call_id"], "output": page}]
    print(f"Distinct grammars: {len(grammars)}")


if __name__ == "__main__":
    with Engine.start(EngineConfig(model=sys.argv[1], max_model_len=4096)) as started:
        run_loop(started)
