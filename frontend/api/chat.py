"""One typed request for a chat. Every dialect builds a `ChatRequest`, and it is prepared here."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from tercet.core.config import doc
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.params import SamplingParams
from tercet.core.protocol.validation import ContextLengthError
from tercet.frontend.api.fields import Label, present
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.media import has_tools_images, with_media
from tercet.frontend.api.replies.parser import ReplyForm
from tercet.frontend.api.replies.tools import CallChoice, ChatTool, plan_calls
from tercet.frontend.api.served import ServedModel
from tercet.frontend.inputs.chat.reasoning import reasoning_of, reasoning_state, with_thinking_switch
from tercet.frontend.inputs.chat.syntax import CALL_SYNTAXES, REASONING_SYNTAXES, THINK, ReasoningSyntax
from tercet.frontend.inputs.chat.template import ChatTemplate
from tercet.frontend.inputs.prompts import PreparedRequest, Source

MAX_MESSAGES = 16_384
MAX_TOOLS = 512

T = TypeVar("T")


class TemplateOptions(Struct, kw_only=True):
    """What the chat template gets besides the messages and the tools."""

    documents: list[dict[str, str]] | None = None
    chat_template: Annotated[str | None, doc("Needs --trust-request-chat-template.")] = None
    chat_template_kwargs: Json = {}
    reasoning_effort: Annotated[Label | None, doc('"none" turns thinking off, and any other turns it on.')] = None
    enable_thinking: Annotated[bool | None, doc("Passed to the chat template.")] = None
    add_generation_prompt: Annotated[bool | None, doc("On unless continue_final_message is.")] = None
    continue_final_message: bool | None = None
    add_special_tokens: bool = False
    split_special_tokens: Annotated[bool, doc("A control token that the chat's own text spells stays text.")] = True


class ChatInput(Struct):
    """All that decides a chat's prompt."""

    messages: list[Json]  # in the form that chat templates read, which is OpenAI's
    tools: list[ChatTool] = []
    options: TemplateOptions = field(default_factory=TemplateOptions)


class ChatRequest(Struct, kw_only=True):
    conversation: ChatInput
    params: SamplingParams
    model_name: str = ""  # of the model or of one of its adapters
    priority: int = 0
    cache_salt: str = ""
    stop_at_context: bool = False  # a `max_tokens` that the context cannot hold is lowered

    call_choice: CallChoice = CallChoice()
    parallel_calls: bool = True

    stream: bool = False
    include_reasoning: bool = True
    separate_reasoning: bool = True
    assumes_think_tags: bool = False  # they mark reasoning even if the template shows none


class PreparedChat(NamedTuple):
    """A chat that is ready to run, and how its reply is read."""

    asked: ChatRequest
    request: PreparedRequest
    form: ReplyForm


def prepare_chat(model: ServedModel, chat: ChatRequest) -> PreparedChat:
    """It may tokenise, and fetch and decode images. Raises `InvalidRequestError`."""
    adapter = model.adapter(chat.model_name)
    template = _template(model, chat.conversation)
    reasoning = reasoning_of(chat.params, _own_reasoning(model, template))
    is_free = not chat.params.structured_outputs and chat.call_choice.mode in ("auto", "none")
    form, params = _with_calls(model, chat, template, reasoning)
    if form.calls and is_free and not model.config.enable_auto_tool_choice:
        raise InvalidRequestError(
            "The server does not read the calls that this model makes by itself. "
            'Set tool_choice to "required" or to a name, or start it with --enable-auto-tool-choice.'
        )
    if chat.stop_at_context and _leaves_no_room(params, model.engine.info.max_model_len):
        params.max_tokens = None

    prepare = functools.partial(
        model.engine.prepare_chat,
        params=params,
        priority=chat.priority,
        cache_salt=chat.cache_salt,
        lora_request=adapter,
        stop_at_context=chat.stop_at_context,
        reasoning=_reasoning_before_answer(chat, reasoning, form),
    )
    request = _through_template(model, chat.conversation, template, prepare)

    if reasoning is None and chat.assumes_think_tags and is_free:
        reasoning = THINK
    is_content = is_free and not chat.separate_reasoning  # a constraint holds for the whole content
    if reasoning and (form.calls or not is_content):
        is_open = reasoning_state(request.prompt or "", reasoning) == "open"
        form = replace(form, reasoning=reasoning, reasoning_is_open=is_open, reasoning_is_content=is_content)
    if tag_ids := model.tag_ids(form.calls, form.reasoning):
        request = dataclasses.replace(request, kept_token_ids=tag_ids)
    return PreparedChat(chat, request, form)


def prompt_ids(model: ServedModel, conversation: ChatInput) -> list[int]:
    """A chat's prompt, even if the context cannot hold it."""
    template = _template(model, conversation)
    return _through_template(model, conversation, template, model.engine.tokenize_chat)


def prompt_source(model: ServedModel, conversation: ChatInput) -> Source:
    """A chat's prompt as text with its breaks, however long."""
    template = _template(model, conversation)
    return _through_template(model, conversation, template, model.engine.render_chat)


def _template(model: ServedModel, conversation: ChatInput) -> ChatTemplate | None:
    requested = conversation.options.chat_template
    if requested is not None and not model.config.trust_request_chat_template:
        raise InvalidRequestError("A request's chat_template runs only with --trust-request-chat-template.")
    text = requested or model.own_template
    return model.engine.template(text, conversation.tools, model.config.tool_call_parser)


def _own_reasoning(model: ServedModel, template: ChatTemplate | None) -> ReasoningSyntax | None:
    if model.config.reasoning_parser:
        return REASONING_SYNTAXES[model.config.reasoning_parser]
    return template.reasoning if template else None


def _with_calls(
    model: ServedModel,
    chat: ChatRequest,
    template: ChatTemplate | None,
    reasoning: ReasoningSyntax | None,
) -> tuple[ReplyForm, SamplingParams]:
    """How the reply's calls are read, and a copy of the settings that makes the model write them."""
    syntax = template.calls if template else CALL_SYNTAXES["hermes"]
    form, constraint = plan_calls(
        chat.conversation.tools,
        chat.call_choice,
        chat.parallel_calls,
        chat.params.structured_outputs,
        syntax,
        reasoning,
        model.added_tokens,
    )
    params = replace(chat.params, structured_outputs=constraint)
    if form.calls and syntax.end_token in model.added_tokens and not params.ignore_eos:
        end_id = model.added_tokens[syntax.end_token]
        params.stop_token_ids = [*(params.stop_token_ids or ()), end_id]
    return form, params


def _leaves_no_room(params: SamplingParams, max_model_len: int) -> bool:
    """Whether the prompt is to be cut to make room for an output that would fill the context."""
    return params.truncate_prompt_tokens == -1 and (params.max_tokens or 0) >= max_model_len


def _reasoning_before_answer(
    chat: ChatRequest,
    reasoning: ReasoningSyntax | None,
    form: ReplyForm,
) -> ReasoningSyntax | None:
    """The reasoning that a constraint must leave room for."""
    has_begun = chat.conversation.options.continue_final_message
    if has_begun and chat.params.thinking_token_budget is None:
        return None
    if reasoning and form.calls:  # a grammar of calls says itself where an answer begins
        return replace(reasoning, answer_start="")
    return reasoning


def _through_template(
    model: ServedModel,
    conversation: ChatInput,
    template: ChatTemplate | None,
    function: Callable[..., T],
) -> T:
    """Call one of the engine's functions that take messages and the template's options."""
    _check_size(conversation)
    options = conversation.options
    render = functools.partial(
        function,
        tools=[tool.definition for tool in conversation.tools],
        documents=options.documents,
        chat_template=template,
        chat_template_kwargs=model.config.default_chat_template_kwargs | _variables(options),
        add_generation_prompt=options.add_generation_prompt,
        continue_final_message=bool(options.continue_final_message),
        add_special_tokens=options.add_special_tokens,
        split_special_tokens=options.split_special_tokens,
    )
    # A template would take a null for a field that is there.
    messages = list(map(present, conversation.messages))
    if model.config.default_system_prompt and messages[0].get("role") not in ("system", "developer"):
        messages.insert(0, {"role": "system", "content": model.config.default_system_prompt})
    info = model.engine.info
    try:
        return render(with_media(messages, model.config, info, decode_tools_images=False))
    except ContextLengthError:
        raise
    except InvalidRequestError:
        if not (info.max_images and has_tools_images(messages)):
            raise
    # A tool may have returned a damaged image. Only now is that worth decoding each one twice.
    return render(with_media(messages, model.config, info, decode_tools_images=True))


def _check_size(conversation: ChatInput) -> None:
    """One message or tool of a dialect may stand for several here, or for none."""
    count = len(conversation.messages)
    if not 1 <= count <= MAX_MESSAGES:
        raise InvalidRequestError(f"A chat takes 1 to {MAX_MESSAGES:,} messages, not {count:,}.")
    if len(conversation.tools) > MAX_TOOLS:
        raise InvalidRequestError(f"A chat takes at most {MAX_TOOLS} tools.")


def _variables(options: TemplateOptions) -> Json:
    """The request's own variables for the template. Its effort outranks the server's switch."""
    variables: dict[str, Any] = {}
    if options.reasoning_effort is not None:
        variables["reasoning_effort"] = options.reasoning_effort
    if options.enable_thinking is not None:
        variables["enable_thinking"] = options.enable_thinking
    return with_thinking_switch(variables | options.chat_template_kwargs)
