"""OpenAI's API with vLLM's additions. It needs no web server, so batches use it too."""

import dataclasses
import functools
import time
from collections.abc import Callable, Collection
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tercet.core.protocol.errors import InvalidRequestError, TercetError
from tercet.core.protocol.messages import Adapter
from tercet.core.protocol.params import SamplingParams
from tercet.core.protocol.validation import ContextLengthError
from tercet.frontend.api.config import ApiConfig
from tercet.frontend.api.field_names import SYNONYMS
from tercet.frontend.api.fields import honoured, present, read
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.media import has_tools_images, with_media
from tercet.frontend.api.openai import bodies, llama_cpp
from tercet.frontend.api.openai.bodies import ChatBody, ChatInput, CompletionBody
from tercet.frontend.api.openai.completions import ChatResponder, CompletionResponder, TgiChatResponder
from tercet.frontend.api.replies.blocks import Chat
from tercet.frontend.api.replies.tools import plan_calls, read_choice
from tercet.frontend.api.responder import MAX_PROMPTS, Refusal, status_of, with_default_length
from tercet.frontend.engine.handle import Engine
from tercet.frontend.inputs.chat.reasoning import reasoning_of, reasoning_state, with_thinking_switch
from tercet.frontend.inputs.chat.syntax import (
    CALL_SYNTAXES,
    REASONING_SYNTAXES,
    THINK,
    CallSyntax,
    ReasoningSyntax,
    marks_of,
)
from tercet.frontend.inputs.chat.template import ChatTemplate
from tercet.frontend.inputs.prompts import PreparedRequest

DEFAULT_MAX_TOKENS = 16  # OpenAI's, for completions
ANY_MODEL = ("", "dummy", "tgi")  # the names that Hugging Face's clients send when the user gives none
CONTEXT_IS_FULL = "context_length_exceeded"
ERROR_TYPES = {401: "authentication", 404: "not_found", 424: "generation", 429: "rate_limit", 503: "server"}


def error_reply(error: TercetError) -> tuple[int, Json]:
    status = status_of(error)
    kind = ERROR_TYPES.get(status, "invalid_request") + "_error"
    details: Json = {"message": str(error), "type": kind, "param": None, "code": status}
    if isinstance(error, ContextLengthError):
        details["code"] = CONTEXT_IS_FULL
    elif isinstance(error, Refusal):
        details |= {"param": error.param, "code": error.openai_code or status}
    return status, {"error": details}


class OpenAI:
    """The methods that take a body may tokenise, fetch and decode images. Any number of threads may call them."""

    def __init__(self, engine: Engine, config: ApiConfig) -> None:
        self.names = config.served_model_name or [engine.info.model]
        # By name. It is replaced and never changed, as other threads read it.
        self.adapters = {adapter.name: adapter for adapter in engine.info.adapters or ()}
        if taken := self.adapters.keys() & {*ANY_MODEL, *self.names}:
            raise InvalidRequestError(f"{min(taken)!r} is a name of the plain model, so no adapter can have it.")
        self.engine, self._config = engine, config
        self.own_template = config.read_template()
        self.template = self.own_template or engine.chat_template
        self._created = int(time.time())
        self._added_tokens: dict[str, int] = {} if engine.tokenizer is None else engine.tokenizer.get_added_vocab()
        self._tag_ids = functools.lru_cache(16)(self._find_tag_ids)

    def completion(self, given: Any) -> CompletionResponder:
        body = self._checked(read(self._fields(given, CompletionBody), CompletionBody))
        has_limit = not llama_cpp.asks_for_no_limit(given)
        prompts: Any = body.prompt
        if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
            prompts = [prompts]
        params = body.params()
        words = len(params.bad_words or ()) + len(params.dry_sequence_breakers or ())
        size = len(msgspec.json.encode(params)) + bodies.WORD_BYTES * words
        if len(prompts) > (most := min(MAX_PROMPTS, max(1, bodies.MAX_SETTINGS_BYTES // size))):
            raise InvalidRequestError(f"With these settings a request takes {most:,} prompts, not {len(prompts):,}.")
        if body.echo and body.logprobs is not None:
            if self.engine.info.encoder:
                raise InvalidRequestError("An encoder's input has no logprobs, so echo cannot go with logprobs.")
            params.prompt_logprobs = body.logprobs if body.prompt_logprobs is None else body.prompt_logprobs
        requests: list[PreparedRequest] = []
        adapter = self.adapter(body.model)
        for place, prompt in enumerate(prompts):
            try:
                requests.append(self._prepare_prompt(prompt, params, body, adapter, has_limit))
            except InvalidRequestError as error:
                if len(prompts) > 1:
                    error.args = (f"prompt[{place}]: {error}",)
                raise
            if len(prompts) * (requests[0].resolved.best_of or 1) > (limit := bodies.MAX_REQUEST_SEQUENCES):
                raise InvalidRequestError(f"Prompts times n or best_of may be at most {limit:,}. Send them in parts.")
        return CompletionResponder(self.engine, self.reply_name(body.model), body, requests)

    def chat(self, given: Any) -> ChatResponder:
        chat = self.prepare_chat(given)
        # Other clients name the model "tgi" too, but only that package always sends both of these fields.
        from_tgi_package = chat.body.model == "tgi" and given.keys() >= {"repetition_penalty", "logit_bias"}
        return (TgiChatResponder if from_tgi_package else ChatResponder)(
            self.engine, self.reply_name(chat.body.model), chat
        )

    def prepare_dialect(self, fields: Json, dialect: type[Struct]) -> Chat:
        """The chat of an API with other fields. Agents ask these for longer replies than a small context holds."""
        try:
            return self.prepare_chat(fields, dialect)
        except InvalidRequestError:
            lengths = [fields[name] for name in SYNONYMS["max_tokens"] if name in fields]
            if len(lengths) != 1 or type(lengths[0]) is not int:
                raise
            others = {name: value for name, value in fields.items() if name not in SYNONYMS["max_tokens"]}
            chat = self.prepare_chat(others, dialect)
            if (chat.request.resolved.max_tokens or 0) > lengths[0]:  # so the length was not the cause
                raise
            return chat

    def prepare_chat(self, given: Any, dialect: type[Struct] | None = None) -> Chat:
        """Every dialect's chat comes here, in OpenAI's fields."""
        fields = self._fields(given, ChatBody, ChatInput, taken=dialect.__struct_fields__ if dialect else ())
        body, options = self._checked(read(fields, ChatBody)), read(fields, ChatInput)
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.")
        params = body.params(logprobs=body.top_logprobs if body.logprobs else None)
        if body.max_completion_tokens is not None:
            params.max_tokens = body.max_completion_tokens
        is_free = not params.structured_outputs and read_choice(body.tool_choice)[0] in ("auto", "none")
        template = self._template(options)
        named = REASONING_SYNTAXES[self._config.reasoning_parser] if self._config.reasoning_parser else None
        reasoning = reasoning_of(params, named or (template.reasoning if template else None))
        calls = template.calls if template else CALL_SYNTAXES["hermes"]
        form, params.structured_outputs = plan_calls(
            body, options.tools, params.structured_outputs, calls, reasoning, self._added_tokens
        )
        if form.calls and is_free and not self._config.enable_auto_tool_choice:
            raise InvalidRequestError(
                'The server does not read the calls that this model makes by itself. Set tool_choice to "required" '
                "or to a name, or start it with --enable-auto-tool-choice."
            )
        if form.calls and calls.end_token in self._added_tokens and not params.ignore_eos:
            params.stop_token_ids = [*(params.stop_token_ids or ()), self._added_tokens[calls.end_token]]

        # A grammar of calls says itself where an answer begins. A reply that is continued has begun already.
        before = replace(reasoning, answer_start="") if reasoning and form.calls else reasoning
        request: PreparedRequest = self._through_template(
            self.engine.prepare_chat,
            options,
            fields,
            params=params,
            priority=body.priority,
            cache_salt=body.cache_salt,
            lora_request=self.adapter(body.model),
            reasoning=None if options.continue_final_message and params.thinking_token_budget is None else before,
        )
        if reasoning is None and dialect and is_free:  # their clients expect no tags in a reply's text
            reasoning = THINK
        is_content = is_free and not body.separate_reasoning  # a constraint holds for the whole content
        if reasoning and (form.calls or not is_content):
            is_open = reasoning_state(request.prompt or "", reasoning) == "open"
            form = replace(form, reasoning=reasoning, reasoning_is_open=is_open, reasoning_is_content=is_content)
        kept_token_ids = self._tag_ids(form.calls, form.reasoning)
        return Chat(body, dataclasses.replace(request, kept_token_ids=kept_token_ids), form)

    def tokenize(self, fields: Any) -> Json:
        body, engine = read(fields, bodies.TokenizeBody), self.engine
        self.adapter(body.model)
        if len(msgspec.json.encode(fields)) > bodies.MAX_TOKENIZED_BYTES:
            raise Refusal(413, f"At most {bodies.MAX_TOKENIZED_BYTES:,} bytes are tokenised at once. Send parts.")
        ids = self.chat_ids(fields) if body.prompt is None else engine.tokenize(body.prompt, body.add_special_tokens)
        names = engine.tokenizer.convert_ids_to_tokens(ids) if body.return_token_strs and ids else None
        return {"count": len(ids), "max_model_len": engine.info.max_model_len, "tokens": ids, "token_strs": names}

    def chat_ids(self, fields: Any) -> list[int]:
        """A chat's prompt, even if the context cannot hold it."""
        return list(self._through_template(self.engine.tokenize_chat, read(fields, ChatInput), fields))

    def chat_text(self, fields: Any) -> tuple[str, bool]:
        """A chat's prompt with its breaks, however long, and whether the tokenizer is to add its special tokens."""
        source = self._through_template(self.engine.render_chat, read(fields, ChatInput), fields)
        return source.text, source.add_special_tokens

    def detokenize(self, fields: Any) -> Json:
        body = read(fields, bodies.DetokenizeBody)
        self.adapter(body.model)
        return {"prompt": self.engine.detokenize(body.tokens)}

    def tokenizer_info(self) -> Json:
        names = ("bos_token", "eos_token", "pad_token", "unk_token")
        return {name: getattr(self.engine.tokenizer, name, None) for name in names} | {"chat_template": self.template}

    def model(self, name: str) -> Json:
        return self._card(name, self.adapter(name))

    def models(self) -> list[Json]:
        return [self._card(*entry) for entry in (dict.fromkeys(self.names) | self.adapters).items()]

    def _card(self, name: str, adapter: Adapter | None) -> Json:
        info = self.engine.info
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "tercet"}
        root, parent = (info.model, None) if adapter is None else (adapter.path, self.names[0])
        return card | {"root": root, "parent": parent, "max_model_len": info.max_model_len, "permission": []}

    def adapter(self, model: str) -> Adapter | None:
        """None for the plain model. Any other name is refused."""
        if (adapter := self.adapters.get(model)) is None and model not in (*ANY_MODEL, *self.names):
            others = ", or for an adapter that /v1/models lists" * bool(self.adapters)
            raise Refusal(404, f"There is no model {model[:256]!r} here. Ask for {self.names[0]!r}{others}.")
        return adapter

    def reply_name(self, model: str) -> str:
        return self.names[0] if model in (*ANY_MODEL, *self.names) else model

    def _fields(self, given: Any, *kinds: type[Struct], taken: Collection[str] = ()) -> Json:
        """A body of generation, in Tercet's own names and values."""
        fields = llama_cpp.with_own_values(given, self.engine)
        fields = honoured(fields, *kinds, llama_cpp.LlamaCppFields, taken=taken)
        return llama_cpp.translated(fields, self.engine, is_chat=ChatBody in kinds)

    def _checked(self, body: bodies.G) -> bodies.G:
        self.adapter(body.model)
        if body.stream_options is not None and not body.stream:
            raise InvalidRequestError("stream_options needs stream to be true.")
        return body

    def _prepare_prompt(
        self, prompt: Any, params: SamplingParams, body: CompletionBody, adapter: Adapter | None, has_limit: bool
    ) -> PreparedRequest:
        def prepare(params: SamplingParams) -> PreparedRequest:
            options: Json = {"priority": body.priority, "cache_salt": body.cache_salt, "lora_request": adapter}
            return self.engine.prepare(prompt, params, add_special_tokens=body.add_special_tokens, **options)

        info = self.engine.info
        if info.encoder or info.defaults.max_tokens or not has_limit:
            return prepare(params)
        return with_default_length(prepare, params, DEFAULT_MAX_TOKENS)

    def _find_tag_ids(self, calls: CallSyntax | None, reasoning: ReasoningSyntax | None) -> frozenset[int]:
        marks = "\0".join(marks_of(calls, reasoning))
        return frozenset(token_id for token, token_id in self._added_tokens.items() if token in marks)

    def _template(self, options: ChatInput) -> ChatTemplate | None:
        if options.chat_template is not None and not self._config.trust_request_chat_template:
            raise InvalidRequestError("A request's chat_template runs only with --trust-request-chat-template.")
        text = options.chat_template or self.own_template
        return self.engine.template(text, options.tools, self._config.tool_call_parser)

    def _through_template(self, function: Callable[..., Any], options: ChatInput, fields: Json, **more: Any) -> Any:
        variables = present({"reasoning_effort": options.reasoning_effort, "enable_thinking": options.enable_thinking})
        variables = with_thinking_switch(variables | options.chat_template_kwargs)  # it outranks the server's switch
        messages = list(map(present, options.messages))  # a template would take a null for a field that is there
        render = functools.partial(
            function,
            tools=fields.get("tools"),  # as they were sent, since a template writes them whole
            documents=options.documents,
            chat_template=self._template(options),
            chat_template_kwargs=self._config.default_chat_template_kwargs | variables,
            add_generation_prompt=options.add_generation_prompt,
            continue_final_message=options.continue_final_message,
            add_special_tokens=options.add_special_tokens,
            split_special_tokens=options.split_special_tokens,
            **more,
        )
        info = self.engine.info
        try:
            return render(with_media(messages, self._config, info, decode_tools_images=False))
        except InvalidRequestError as error:
            if isinstance(error, ContextLengthError) or not (info.max_images and has_tools_images(messages)):
                raise
        # A tool may have returned a damaged image. Only now is that worth decoding each one twice.
        return render(with_media(messages, self._config, info, decode_tools_images=True))
