"""Code completion: the `suffix` of other routes, and llama.cpp's /infill, which editors call."""

import dataclasses
import re
import time
from typing import Annotated, Any

from msgspec import Meta, field
from msgspec.structs import replace

from tercet.core.config import doc
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.params import Natural, SamplingParams
from tercet.core.protocol.validation import prompt_too_long
from tercet.frontend.api import llama_cpp
from tercet.frontend.api.fields import convert, unsupported
from tercet.frontend.api.generation_settings import GenerationSettings, generation_fields
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.responder import MAX_PROMPTS, GenerationResponder
from tercet.frontend.api.served import ServedModel
from tercet.frontend.engine.handle import Engine
from tercet.frontend.engine.task import Task, run_requests
from tercet.frontend.inputs.infill import Gap, NearbyFile, infill_prompt
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.outputs import RequestOutput

OUTPUT_SHARE = 0.25  # of the context: what a cut prompt leaves to an output of no stated length


class InfillBody(GenerationSettings, kw_only=True):
    input_prefix: Annotated[str, doc("The text before the gap.")]
    input_suffix: Annotated[str, doc("The text after the gap.")]
    prompt: Annotated[str, doc("More of the prefix: the cursor's own line.")] = ""
    input_extra: Annotated[list[NearbyFile], Meta(max_length=MAX_PROMPTS), doc("Other files, as context.")] = field(
        default_factory=list
    )
    n_indent: Annotated[Natural, doc("End before a line that is indented by fewer characters.")] = 0
    t_max_predict_ms: Annotated[
        float, doc("End with the first line that ends this long after the first token. 0 sets no limit.")
    ] = 0
    response_fields: Annotated[
        list[str], Meta(max_length=64), doc("Reply with only these fields. One may be such as timings/prompt_n.")
    ] = field(default_factory=list)


KINDS = (InfillBody, llama_cpp.LlamaCppFields)


def prepare_infill(engine: Engine, gap: Gap, params: SamplingParams, **options: Any) -> PreparedRequest:
    """As `Engine.prepare`. Here `truncate_prompt_tokens` cuts what is farthest from the gap."""
    limit = engine.info.max_model_len
    room = params.truncate_prompt_tokens or limit
    if room == -1:
        room = limit - min(params.max_tokens or limit, int(limit * OUTPUT_SHARE))
    if params.truncation_side:
        raise InvalidRequestError("With a suffix both ends of a prompt may be cut, so leave truncation_side out.")
    prompt = infill_prompt(engine.text_encoder, gap, min(room, limit))
    if prompt.num_truncated_tokens and not params.truncate_prompt_tokens:
        raise prompt_too_long(limit + prompt.num_truncated_tokens, limit, counted_all=False)
    params = replace(params, truncate_prompt_tokens=None)
    if not params.ignore_eos:
        params.stop_token_ids = [*(params.stop_token_ids or ()), *prompt.end_token_ids]
    request = engine.prepare(prompt.token_ids, params, **options)
    return dataclasses.replace(request, num_truncated_tokens=prompt.num_truncated_tokens)


def respond(model: ServedModel, given: Any) -> "InfillResponder":
    body = convert(generation_fields(model, given, *KINDS), InfillBody)
    body.check_single_output()
    if body.logprobs is not None:
        raise unsupported("n_probs")
    params = body.params()
    if params.truncate_prompt_tokens is None:  # editors send whole files, and leave the cutting to the server
        params.truncate_prompt_tokens = -1
    request = prepare_infill(
        model.engine,
        Gap(body.input_prefix + body.prompt, body.input_suffix, body.input_extra),
        params,
        priority=body.priority,
        cache_salt=body.cache_salt,
        lora_request=model.adapter(body.model),
        stop_at_context=True,
    )
    return InfillResponder(model, body, request)


class LineLimits:
    """Passes text on until a line is indented too little, or one ends after the time is up."""

    def __init__(self, min_indent: int, seconds: float) -> None:
        self.is_reached = False
        self._min_indent = min_indent
        self._seconds = seconds
        self._deadline: float | None = None
        self._new_line: str | None = None  # held back while all of it is indentation

    def feed(self, text: str) -> str:
        now = time.monotonic()
        if self._deadline is None:
            self._deadline = now + self._seconds
        passed = []
        for line in re.findall(r"[^\n]*\n|[^\n]+", text):
            if self._new_line is not None:
                line = self._new_line + line
                indent = len(line) - len(line.lstrip(" \t"))
                if indent == len(line) < self._min_indent:
                    self._new_line = line
                    break
                self._new_line = None
                self.is_reached |= indent < self._min_indent
            if self.is_reached:
                break
            passed.append(line)
            if line.endswith("\n"):
                self._new_line = ""
                self.is_reached = self._seconds > 0 and now > self._deadline
        return "".join(passed)


class InfillResponder(GenerationResponder):
    """It reads deltas for a whole reply too, since its limits may end the request early."""

    def __init__(self, model: ServedModel, body: InfillBody, request: PreparedRequest) -> None:
        super().__init__([request], body.stream, prompt_copies=0)
        self._engine = model.engine
        self._name = model.reply_name(body.model)
        self._wanted_fields = body.response_fields
        self._limits = LineLimits(body.n_indent, body.t_max_predict_ms / 1000)
        self._texts: list[str] = []
        self._ending: Json = {}

    def task(self) -> Task[list[RequestOutput]]:
        return run_requests(self.requests, stream=True)

    def gather(self, delta: RequestOutput) -> None:
        self._texts.append(self._read(delta))

    def response(self, result: list[RequestOutput]) -> Json:
        return self._last("".join(self._texts))

    def events(self, delta: RequestOutput) -> list[Json]:
        text = self._read(delta)
        return [{"index": 0, "content": text, "stop": False}] if text else []

    def last_events(self, result: list[RequestOutput]) -> list[Json]:
        return [self._last("")]

    def _read(self, delta: RequestOutput) -> str:
        text = self._limits.feed(delta.outputs[0].text)
        if delta.outputs[0].finish_reason:
            self._ending = _ending(delta, self._limits.is_reached)
        elif self._limits.is_reached:
            self._engine.abort(delta.request_id)
        return text

    def _last(self, content: str) -> Json:
        reply: Json = {"index": 0, "content": content, "stop": True, "model": self._name} | self._ending
        if not self._wanted_fields:
            return reply
        by_path = dict(reply)
        for name, value in reply["timings"].items():
            by_path[f"timings/{name}"] = value
        return {path: by_path[path] for path in self._wanted_fields if path in by_path}


def _ending(last: RequestOutput, met_line_limit: bool) -> Json:
    (output,) = last.outputs
    word = ""
    if met_line_limit or output.finish_reason != "stop":
        stop_type = "limit"
    elif isinstance(output.stop_reason, str):
        stop_type, word = "word", output.stop_reason
    else:
        stop_type = "eos"
    timings: Json = {"cache_n": last.num_cached_tokens}
    if times := last.metrics:
        num_computed = last.num_prompt_tokens - last.num_cached_tokens
        timings |= _timing("prompt", num_computed, times.first_token_ts - times.scheduled_ts)
        timings |= _timing("predicted", last.num_generated_tokens, times.last_token_ts - times.first_token_ts)
    return {
        "stop_type": stop_type,
        "stopping_word": word,
        "tokens_predicted": last.num_generated_tokens,
        "tokens_evaluated": last.num_prompt_tokens,
        "tokens_cached": last.num_cached_tokens,
        "truncated": last.num_truncated_tokens > 0,
        "timings": timings,
    }


def _timing(stage: str, num_tokens: int, seconds: float) -> Json:
    seconds = max(seconds, 0.0)
    return {
        f"{stage}_n": num_tokens,
        f"{stage}_ms": 1000 * seconds,
        f"{stage}_per_token_ms": 1000 * seconds / max(num_tokens, 1),
        f"{stage}_per_second": num_tokens / seconds if seconds else 0.0,
    }
