"""/api/chat and /api/generate. Each body becomes the fields of a chat in OpenAI's form."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from tercet.core.config import doc
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.params import Natural
from tercet.frontend.api.chat import MAX_MESSAGES, ChatInput, PreparedChat, TemplateOptions, prepare_chat
from tercet.frontend.api.fields import Label, convert, honoured, present, read, unsupported
from tercet.frontend.api.generation_settings import ChatSettings, read_chat_settings
from tercet.frontend.api.infill import prepare_infill
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.ollama.common import REPEAT_LAST_N, OllamaBody
from tercet.frontend.api.ollama.replies import ChatReply, GenerateReply
from tercet.frontend.api.openai import chat_completions
from tercet.frontend.api.replies.parser import ReplyForm
from tercet.frontend.api.replies.tools import CallChoice, chat_call
from tercet.frontend.api.served import ServedModel
from tercet.frontend.inputs.infill import Gap


class CalledFunction(Struct):
    name: Label
    arguments: Json | None = None  # Go writes an empty map as null


class EarlierCall(Struct):
    function: CalledFunction
    id: str = ""


class OllamaMessage(Struct):
    role: Label
    content: str = ""
    thinking: str = ""
    images: Annotated[list[str], doc("Each in base64.")] = []
    tool_calls: list[EarlierCall] = []
    tool_name: str = ""
    tool_call_id: str = ""


class GenerationBody(OllamaBody, kw_only=True):
    stream: bool = True
    format: Annotated[Literal["", "json"] | Json | None, doc('A JSON Schema, or "json" for any object.')] = None
    think: Annotated[bool | Label | None, doc("Whether to reason, or an effort such as high.")] = None
    logprobs: bool = False
    top_logprobs: Natural = 0
    truncate: Annotated[bool, doc("Only false. A prompt that does not fit is refused.")] = False
    shift: Annotated[bool, doc("Only false. An output ends where the context does.")] = False


class OllamaChatBody(GenerationBody, kw_only=True):
    messages: Annotated[list[Json], Meta(max_length=MAX_MESSAGES)] = field(default_factory=list)
    tools: list[Json] = field(default_factory=list)


class OllamaGenerateBody(GenerationBody, kw_only=True):
    prompt: str = ""
    suffix: Annotated[str, doc("The text after the output, for a model that fills in the middle.")] = ""
    system: str = ""
    images: Annotated[list[str], doc("Each in base64.")] = field(default_factory=list)
    raw: Annotated[bool, doc("Continue the prompt as it is, without the chat template.")] = False


def chat(model: ServedModel, given: Any) -> ChatReply:
    body = convert(honoured(given, OllamaChatBody), OllamaChatBody)
    settings, options = _read_settings(model, body)
    messages = [read(each, OllamaMessage, f"messages[{place}].") for place, each in enumerate(body.messages)]
    if messages and _is_begun_answer(messages[-1]) and options.continue_final_message is None:
        options.continue_final_message = True
    fields = {"messages": _chat_messages(messages), "tools": body.tools}
    conversation = chat_completions.conversation_of(read(fields, chat_completions.ChatBody), fields, options)
    return ChatReply(model, settings, _prepare(model, settings, conversation))


def generate(model: ServedModel, given: Any) -> GenerateReply:
    if present(given).get("context"):
        raise InvalidRequestError("context is not supported, and Ollama has deprecated it. Use /api/chat.")
    body = convert(honoured(given, OllamaGenerateBody), OllamaGenerateBody)
    settings, options = _read_settings(model, body)
    is_base_model = not (model.template or body.system or body.images)
    if body.raw or body.suffix or is_base_model:
        return GenerateReply(model, settings, _prepare_without_template(model, settings, body))
    messages = [OllamaMessage("user", body.prompt, images=body.images)]
    if body.system:
        messages.insert(0, OllamaMessage("system", body.system))
    conversation = ChatInput(_chat_messages(messages), options=options)
    return GenerateReply(model, settings, _prepare(model, settings, conversation))


def _read_settings(model: ServedModel, body: GenerationBody) -> tuple[ChatSettings, TemplateOptions]:
    model.check_name(body.model)
    if body.truncate or body.shift:
        raise unsupported("truncate" if body.truncate else "shift")
    fields = body.settings
    if "repeat_penalty" in fields:
        fields.setdefault("repeat_last_n", REPEAT_LAST_N)
    fields |= present(
        {
            "model": body.model,
            "stream": body.stream,
            "format": body.format or None,
            "logprobs": body.logprobs,
            "top_logprobs": body.top_logprobs,
        }
    )
    if isinstance(body.think, str):
        fields["reasoning_effort"] = body.think
    elif body.think is not None and model.template:
        fields["enable_thinking"] = body.think
    return read_chat_settings(model, fields)


def _prepare(model: ServedModel, settings: ChatSettings, conversation: ChatInput) -> PreparedChat:
    return prepare_chat(model, settings.single_request(conversation, CallChoice()))


def _prepare_without_template(model: ServedModel, settings: ChatSettings, body: OllamaGenerateBody) -> PreparedChat:
    if body.system or body.images:
        raise InvalidRequestError("system and images need the chat template, so they cannot go with raw or suffix.")
    if body.raw and body.suffix:
        raise InvalidRequestError("raw leaves the prompt as it is, so it cannot go with suffix.")
    asked = settings.single_request(ChatInput([]), CallChoice())
    options: Json = {
        "priority": asked.priority,
        "cache_salt": asked.cache_salt,
        "lora_request": model.adapter(body.model),
        "stop_at_context": True,
    }
    if body.suffix:
        request = prepare_infill(model.engine, Gap(body.prompt, body.suffix), asked.params, **options)
    else:
        request = model.engine.prepare(body.prompt, asked.params, **options)
    return PreparedChat(asked, request, ReplyForm())


def _is_begun_answer(last: OllamaMessage) -> bool:
    """Ollama goes on with it, which is how its clients continue a reply or put words at its start."""
    return last.role.lower() == "assistant" and bool(last.content) and not last.tool_calls


def _chat_messages(messages: list[OllamaMessage]) -> list[Json]:
    """Ollama's clients give calls no ids, and tell a result's call by its function's name."""
    converted = []
    unanswered: dict[str, str] = {}  # functions' names, by their calls' ids
    for place, message in enumerate(messages):
        fields: Json = {"role": message.role.lower(), "content": _content(message)}
        if message.thinking:
            fields["reasoning"] = message.thinking
        if message.tool_calls:
            unanswered = {}
            fields["tool_calls"] = []
            for index, call in enumerate(message.tool_calls):
                call_id = call.id or f"call_{place}_{index}"
                unanswered[call_id] = call.function.name
                fields["tool_calls"].append(chat_call(call_id, call.function.name, call.function.arguments or {}))
        if fields["role"] == "tool":
            fields["tool_call_id"] = _answered_call(message, unanswered)
            fields["name"] = message.tool_name or None
        converted.append(fields)
    return converted


def _answered_call(result: OllamaMessage, unanswered: dict[str, str]) -> str | None:
    """Takes the call out of `unanswered`."""
    call_id = result.tool_call_id
    if call_id not in unanswered:
        fitting = (each for each, name in unanswered.items() if result.tool_name in ("", name))
        call_id = next(fitting, call_id)
    unanswered.pop(call_id, None)
    return call_id or None


def _content(message: OllamaMessage) -> str | list[Json]:
    if not message.images:
        return message.content
    parts: list[Json] = []
    for image in message.images:
        url = image if image.startswith("data:") else f"data:;base64,{image}"
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return [*parts, {"type": "text", "text": message.content}]
